"""The choice between the native and the legacy back end."""

import subprocess
import sys

import pytest
from resident_ranks import TIME_LIMIT

import funcol
from funcol import _backend, _extension

DISABLE, INSIST = "TORCH_DISABLE_NATIVE_FUNCOL", "_USE_NATIVE_C10D_FUNCTIONAL"


@pytest.fixture(autouse=True)
def _unread_environment(monkeypatch):
    monkeypatch.setattr(_backend.switch, "default", None)


@pytest.fixture
def _no_engine(monkeypatch):
    monkeypatch.setattr(_extension, "why_missing", "it was not built")


def test_native_is_the_default_and_use_backend_restores_it():
    assert funcol.native_funcol_enabled()
    with funcol.use_backend("legacy"):
        assert not funcol.native_funcol_enabled()
    assert funcol.native_funcol_enabled()


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match='Pass "native" or "legacy"'):
        funcol.use_backend("gloo")


@pytest.mark.parametrize(("value", "native"), [("1", False), ("0", True)])
def test_the_environment_chooses(monkeypatch, value, native):
    monkeypatch.setenv(DISABLE, value)
    assert funcol.native_funcol_enabled() is native


def test_contradicting_variables(monkeypatch):
    monkeypatch.setenv(DISABLE, "1")
    monkeypatch.setenv(INSIST, "1")
    with pytest.raises(funcol.BackendError, match="Unset one"):
        funcol.native_funcol_enabled()


@pytest.mark.usefixtures("_no_engine")
def test_a_missing_engine_is_reported_once():
    with pytest.warns(funcol.CollectiveWarning, match="it was not built") as caught:
        answers = [funcol.native_funcol_enabled() for _ in range(2)]
    assert (answers, len(caught)) == ([False, False], 1)


@pytest.mark.usefixtures("_no_engine")
def test_insisting_on_a_missing_engine(monkeypatch):
    with pytest.raises(funcol.BackendError, match="C\\+\\+17 compiler"):
        funcol.use_backend("native")
    monkeypatch.setenv(INSIST, "1")
    with pytest.raises(funcol.BackendError, match=INSIST):
        funcol.native_funcol_enabled()


EAGER_USE = """
import sys, torch, funcol

def step():
    funcol.all_reduce(torch.ones(2, requires_grad=True), "sum", (0, 1)).sum().backward()

funcol.simulate(step, 2)
print([name for name in ("torch._dynamo", "sympy") if name in sys.modules])
"""


def test_eager_use_loads_no_compiler():
    output = subprocess.check_output([sys.executable, "-c", EAGER_USE], timeout=TIME_LIMIT)
    assert output.strip() == b"[]"
