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


def check(folder, package, code, name="__init__.py"):
    path = folder / package / "src" / package / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code)
    return check_layers.violations(folder)


@pytest.mark.parametrize(("package", "imported"), list(itertools.product(PACKAGES, repeat=2)))
@pytest.mark.parametrize("form", ["import {}", "def f():\n    from {}.inner import name"])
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


@pytest.mark.parametrize(
    ("folder", "earlier", "later"),
    [
        ("dtensor", "_kernels", "_errors"),
        ("dtensor", "_planning", "_runtime"),
        ("dtensor", "_api", "checkpoint"),
        ("dtensor.parallel", "_tensor", "_fsdp"),
        ("dtensor.parallel", "_fsdp", "_infer"),
        ("funcol", "_transports", "_world"),
        ("funcol", "_operators", "_collectives"),
        ("proxy_trace", "_graph", "_recording"),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        "import {folder}.{layer}",
        "from {folder} import {layer}",
        "def f():\n    from {folder}.{layer}.inner import name",
        "if TYPE_CHECKING:\n    from {folder}.{layer} import name",
        "from ..{layer} import name",
        "import {folder}\n{folder}.{layer}.name",
        "import importlib\nimportlib.import_module('{folder}.{layer}')",
    ],
)
def test_layers_import_only_those_before_them(tmp_path, folder, earlier, later, form):
    def importing(own, layer):
        package, *inner = folder.split(".")
        code = form.format(folder=folder, layer=layer)
        return check(tmp_path, package, code, "/".join([*inner, own, "module.py"]))

    assert importing(earlier, earlier) == importing(later, earlier) == []
    (found,) = importing(earlier, later)
    assert f"{folder}.{earlier} imports {folder}.{later}, which is a later layer" in found


@pytest.mark.parametrize(
    ("name", "code", "count"),
    [
        ("_layout/mesh.py", "from dtensor import DTensor", 1),
        ("_layout/mesh.py", "import dtensor\ndtensor.DTensor", 1),
        ("_errors.py", "from ._layout import mesh", 1),
        ("parallel/_fsdp/unit.py", "from dtensor.parallel import fully_shard", 1),
        ("parallel/_fsdp/unit.py", "from dtensor import DTensor, _tensor", 0),
        ("debug/_counts.py", "from dtensor.parallel import fully_shard", 0),
    ],
)
def test_public_names_are_in_the_layer_of_their_init_file(tmp_path, name, code, count):
    assert len(check(tmp_path, "dtensor", code, name)) == count


@pytest.mark.parametrize(
    ("name", "folder"),
    [("_new.py", "dtensor"), ("_new/a.py", "dtensor"), ("parallel/_new.py", "dtensor.parallel")],
)
def test_an_unlisted_module_is_told_where_to_be_listed(tmp_path, name, folder):
    (found,) = check(tmp_path, "dtensor", "import dtensor._errors", name)
    assert found.startswith(f"{folder}._new has no layer. List it in LAYERS['{folder}'] in ")
    assert found.endswith("check_layers.py.")


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("from subclass_core._internals import Operator", 0),
        ("from subclass_core import _internals", 0),
        ("import funcol\nfuncol.__file__", 0),
        ("from subclass_core._torch import make_shell", 1),
        ("import funcol\nfuncol._world.context", 1),
    ],
)
def test_one_private_module_is_open_to_other_packages(tmp_path, code, count):
    assert len(check(tmp_path, "dtensor", code)) == count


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
    assert ("__init__.py:2: funcol imports dtensor" in result.stderr) == bool(status)
