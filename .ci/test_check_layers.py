"""The layer check fails on each kind of forbidden import, and on nothing like one."""

import itertools
import subprocess
import sys

import check_layers
import pytest

PACKAGES = ("subclass_core", "proxy_trace", "funcol", "dtensor")
DOWNWARD = {
    ("proxy_trace", "subclass_core"),
    ("funcol", "subclass_core"),
    ("dtensor", "subclass_core"),
    ("dtensor", "proxy_trace"),
    ("dtensor", "funcol"),
}


def check(folder, package, code, name="inner/module.py"):
    path = folder / package / "src" / package / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code)
    return check_layers.violations(folder)


@pytest.mark.parametrize(("package", "imported"), list(itertools.product(PACKAGES, repeat=2)))
@pytest.mark.parametrize("form", ["import {}", "def f():\n    from {}._inner import name"])
def test_imports_go_one_way(tmp_path, package, imported, form):
    allowed = package == imported or (package, imported) in DOWNWARD
    assert len(check(tmp_path, package, form.format(imported))) == (0 if allowed else 1)


@pytest.mark.parametrize(
    "module",
    [
        "torch.distributed.tensor",
        "torch.distributed._tensor",
        "torch.distributed._functional_collectives",
        "torch.fx.experimental.proxy_tensor",
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        "import {module}",
        "import os, {module}.inner as other",
        "from {module} import *",
        "from {module}.inner import name",
        "from {parent} import {leaf} as other",
        "if TYPE_CHECKING:\n    from {module} import name",
        "import torch\n{module}.name()",
        "import {parent} as parent\nparent.{leaf}.name",
        "import torch\nparent = {parent}\nparent.{leaf}",
        "import torch\ngetattr({parent}, '{leaf}', None)",
        "import importlib\nimportlib.import_module('{module}')",
        "import importlib\nimportlib.import_module('{parent}').{leaf}",
        "from importlib import import_module as load\nload('.{leaf}', package='{parent}')",
        "__import__('{module}')",
        "__import__('{parent}', fromlist=['{leaf}'])",
    ],
)
def test_a_replaced_module_is_found_in_any_spelling(tmp_path, module, form):
    parent, _, leaf = module.rpartition(".")
    (found,) = check(tmp_path, "dtensor", form.format(module=module, parent=parent, leaf=leaf))
    assert f"uses {module}," in found


@pytest.mark.parametrize(
    "code",
    [
        '"""Replaces torch.distributed.tensor."""',
        "import torch\ntorch.tensor([1])\ntorch.distributed.all_reduce",
        "from torch.distributed import tensorboard",
        "from torch.fx.experimental import symbolic_shapes",
        "from . import dtensor\nfrom .funcol import name",
        "def f(dtensor):\n    return dtensor.shape",
        "import importlib\nimportlib.import_module(name)",
    ],
)
def test_lookalikes_pass(tmp_path, code):
    assert check(tmp_path, "subclass_core", code) == []


def test_stubs_are_checked_and_tests_are_not(tmp_path):
    (tmp_path / "funcol" / "tests").mkdir(parents=True)
    (tmp_path / "funcol" / "tests" / "test_peer.py").write_text("import torch.distributed.tensor")
    (found,) = check(tmp_path, "funcol", "import dtensor", "_engine.pyi")
    assert "_engine.pyi:1:" in found


def test_an_empty_folder_or_an_unknown_package_does_not_pass(tmp_path):
    assert "holds no */src" in check_layers.violations(tmp_path)[0]
    assert "has no layer" in check(tmp_path, "newcomer", "")[0]


@pytest.mark.parametrize(("code", "status"), [("\nimport dtensor", 1), ("import torch", 0)])
def test_the_command_sets_its_status(tmp_path, code, status):
    check(tmp_path, "funcol", code)
    command = [sys.executable, check_layers.__file__, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert ("module.py:2: funcol imports dtensor" in result.stderr) == bool(status)
