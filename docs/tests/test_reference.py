"""Every public name is in the API reference with its arguments, and its examples are right."""

import doctest
import functools
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest

PACKAGES = ("subclass_core", "proxy_trace", "funcol", "dtensor")
# The names that must have an example.
MAIN = """
    WrapperTensor check_subclass make_fx DecompositionInterpreter get_isolated_graphmodule
    all_reduce all_gather_tensor reduce_scatter_tensor all_to_all_single broadcast permute_tensor
    simulate spawn use_backend DTensor DTensor.from_local DTensor.redistribute DeviceMesh
    init_device_mesh Shard Replicate Partial distribute_tensor distribute_module zeros randn
    local_map register_sharding rule strict counter_based_rng parallelize_module ColwiseParallel
    RowwiseParallel SequenceParallel fully_shard infer_plan save save_safetensors
    tensor_parallel_transformation CommDebugMode visualize_sharding explain check_replicas
"""


def public_modules():
    for package in PACKAGES:
        yield package
        for child in pkgutil.iter_modules(importlib.import_module(package).__path__):
            if not child.name.startswith("_"):
                yield f"{package}.{child.name}"


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] in PACKAGES


def members(cls):
    """The public methods and properties that our own classes give `cls`."""
    for name in sorted({name for base in cls.__mro__ if is_ours(base) for name in vars(base)}):
        value = getattr(cls, name, None)
        is_property = isinstance(value, property | functools.cached_property)
        if not name.startswith("_") and (is_property or (is_ours(value) and callable(value))):
            yield name, value


def public_names():
    for module in map(importlib.import_module, public_modules()):
        for name in module.__all__:
            value = getattr(module, name)
            if is_ours(value) and callable(value):
                yield f"{module.__name__}:{name}", value
            if inspect.isclass(value):
                yield from ((f"{module.__name__}:{name}.{n}", v) for n, v in members(value))


NAMES = dict(public_names())
BY_SHORT_NAME = {name.partition(":")[2]: value for name, value in NAMES.items()}


def parameters(value):
    if inspect.isclass(value) and not is_ours(value.__init__) and not is_ours(value.__new__):
        return set()
    if not callable(value) or typing.get_origin(value):
        return set()
    names = list(inspect.signature(value).parameters)
    is_method = inspect.isfunction(value) and "." in value.__qualname__
    return set(names[1:] if is_method and names[:1] in (["self"], ["cls"]) else names)


def described(value):
    """The names under `Args:` or `Attributes:`, and those of "the arguments of `other`"."""
    text = inspect.cleandoc(value.__doc__ or "")
    sections = re.findall(r"^(?:Args|Attributes):\n((?: +.*\n?|\n)+)", text, re.MULTILINE)
    names = set(re.findall(r"^    \**(\w+):", "\n".join(sections), re.MULTILINE))
    for other in re.findall(r"arguments\s+(?:are\s+those\s+)?of\s+`([\w.]+)`", text):
        if other in BY_SHORT_NAME and BY_SHORT_NAME[other] is not value:
            names |= described(BY_SHORT_NAME[other])
    return names


def test_each_public_module_has_a_page():
    pages = {page.stem for page in Path(__file__).parents[1].glob("reference/*.md")}
    assert set(public_modules()) <= pages


@pytest.mark.parametrize("name", NAMES)
def test_it_is_described_with_every_argument(name):
    assert NAMES[name].__doc__
    assert not parameters(NAMES[name]) - described(NAMES[name])


@pytest.mark.parametrize("name", MAIN.split())
def test_a_main_name_has_an_example(name):
    assert ">>> " in BY_SHORT_NAME[name].__doc__


@pytest.mark.parametrize("name", [n for n, v in NAMES.items() if ">>> " in (v.__doc__ or "")])
def test_the_example_prints_what_it_says(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(NAMES[name])
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed == 0
