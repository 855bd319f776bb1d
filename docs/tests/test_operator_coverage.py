"""The page of operator coverage says what real calls do."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor.debug import CommDebugMode

aten = torch.ops.aten
EXTENSION = runpy.run_path(str(Path(__file__).parents[1] / "site" / "operator_coverage.py"))
Way = EXTENSION["Way"]

# Each is called on a matrix that is split by rows, and the sharded ones need nothing whole.
SHARDED = {
    "add": lambda x: x.add_(x),
    "mm": lambda x: x @ torch.ones(6, 2),
    "linear": lambda x: aten.linear(x, torch.ones(2, 6)),
    "median.dim": lambda x: x.median(1),
    "t": lambda x: x.t_(),
    "uniform": lambda x: x.uniform_(),
    "multinomial": lambda x: x.multinomial(1),
    "_foreach_mul": lambda x: torch._foreach_mul_([x], 2),
    "cos": lambda x: torch.cos(x, out=torch.empty_like(x)),
}
COMPOSITE = {
    "outer": lambda x: aten.outer(x[:, 0], torch.ones(2)),
    "softmax": lambda x: aten.softmax(x, 1),
    "max.other": lambda x: aten.max.other(x, x),
}
TRIED = {
    "view_copy.dtype": lambda x: aten.view_copy.dtype(x, torch.int32),
    "rrelu_with_noise_backward": lambda x: aten.rrelu_with_noise_backward(
        x, x, x, 0.1, 0.3, True, False
    ),
}
GATHERED = {
    "nonzero": torch.nonzero,
    "median.default": torch.median,
    "histogram": torch.histogram,
    "poisson": torch.poisson,
    "as_strided": lambda x: x.as_strided((2, 2), (1, 7)),
    "embedding_renorm": lambda x: torch.embedding_renorm_(x, torch.tensor([0]), 1.0, 2.0),
}


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names |= {func.__name__, func.overloadpacket.__name__}
        return func(*args, **(kwargs or {}))


def observed(call, mode_class):
    def rank():
        x = distribute_tensor(torch.ones(4, 6), init_device_mesh("cpu", (2,)), [Shard(0)])
        with mode_class() as mode:
            call(x)
        return mode

    return funcol.simulate(rank, 2)[0]


def listed_as(name):
    return EXTENSION["coverage"]()[0][name]


@pytest.mark.parametrize("name", SHARDED | TRIED)
def test_it_runs_on_the_parts(name):
    assert listed_as(name) is (Way.SHARDED if name in SHARDED else Way.TRIED)
    mode = observed((SHARDED | TRIED)[name], CommDebugMode)
    assert not mode.get_comm_counts()
    assert not mode.get_last_resort_counts()


@pytest.mark.parametrize("name", COMPOSITE)
def test_only_its_parts_arrive(name):
    assert listed_as(name) is Way.COMPOSITE
    seen = observed(COMPOSITE[name], Seen).names
    assert seen
    assert name not in seen


@pytest.mark.parametrize("name", GATHERED)
def test_it_takes_the_last_resort(name):
    assert listed_as(name) is Way.GATHERED
    (counted,) = observed(GATHERED[name], CommDebugMode).get_last_resort_counts()
    assert counted.startswith(f"aten.{name}")


def test_resizing_gathers_by_way_of_as_strided():
    assert listed_as("resize") is Way.GATHERED
    mode = observed(lambda x: x.resize_(3, 5), CommDebugMode)
    assert mode.get_last_resort_counts() == {"aten.as_strided.default": 1}


def test_reading_the_value_is_no_last_resort():
    assert listed_as("allclose") is Way.GATHERED
    mode = observed(lambda x: torch.allclose(x, x), CommDebugMode)
    assert mode.get_comm_counts()["all_gather_into_tensor"]
    assert not mode.get_last_resort_counts()
