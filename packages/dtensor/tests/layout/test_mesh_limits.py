"""Absurd meshes are refused at once, in a process with little memory and time."""

import itertools
import pickle
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import funcol
from dtensor import DeviceMesh, Shard, ShardingError, distribute_tensor, init_device_mesh
from dtensor._layout.mesh import rebuild_mesh
from dtensor.debug import pretended_mesh
from dtensor.parallel import infer_plan

RANKS, DIMENSIONS = "at most 1,048,576 ranks", "at most 32 dimensions"


class Saved:
    def __init__(self, shape):
        self.shape = shape

    def __reduce__(self):
        return rebuild_mesh, ("cpu", (0,), self.shape)


def nested(shape):
    """Its rows are one object, so it takes no memory."""
    grid = range(shape[-1])
    for size in reversed(shape[:-1]):
        grid = [grid] * size
    return grid


WAYS = [
    lambda shape: init_device_mesh("cpu", shape),
    lambda shape: pretended_mesh("cpu", shape).__enter__(),
    lambda shape: DeviceMesh("cpu", nested(shape)),
    lambda shape: pickle.loads(pickle.dumps(Saved(shape))),
]
SHAPES = [
    ((2**20 + 1,), RANKS),
    ((10**30,), RANKS),
    ((1000, 1000, 1000), RANKS),
    ((1,) * 33, DIMENSIONS),
    ((1,) * 5000, DIMENSIONS),
]


def refuse_everything():
    for way, (shape, pattern) in itertools.product(WAYS, SHAPES):
        with pytest.raises(ShardingError, match=pattern):
            way(shape)
    endless, x = [], torch.ones(2)
    endless.append(endless)
    others = [
        (lambda: DeviceMesh("cpu", endless), DIMENSIONS),
        (lambda: DeviceMesh("cpu", torch.tensor(0).expand(10**6, 10**6)), RANKS),
        (lambda: DeviceMesh("cpu", torch.empty(10**12, 0)), "non-empty"),
        (lambda: DeviceMesh("cpu", [0, 10**12]), "ranks 0 to"),
        (lambda: DeviceMesh("cpu", [0] * 2**20), r"\[0, .*, \.\.\.\]"),
        (lambda: pretended_mesh("cpu", range(1, 10**12)).__enter__(), DIMENSIONS),
        (lambda: pickle.loads(pickle.dumps(Saved((2**20,)))), "damaged"),
        (lambda: infer_plan(nn.Linear(2, 2), 10**9, (x,)), RANKS),
        (lambda: distribute_tensor(x, DeviceMesh("cpu", [0]), order=range(10**12)), "order="),
    ]
    for call, pattern in others:
        with pytest.raises(ShardingError, match=pattern) as caught:
            call()
        assert len(str(caught.value)) < 500


def under_caps():
    infer_plan(nn.Linear(2, 2), 2, (torch.ones(2),))  # Its imports are not what is capped.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    refuse_everything()
    with pytest.raises(ShardingError, match="the job has ranks 0 to 0"):
        init_device_mesh("cpu", (2**20, *[1] * 31))
    torch.distributed.destroy_process_group()
    refuse_everything()
    with pretended_mesh("cpu", (1024, 128, 8), 2**20 - 1) as mesh:
        return mesh.get_coordinate()


def test_every_way_in_refuses_and_the_limit_itself_is_taken():
    assert funcol.spawn(under_caps, 1, timeout=240) == [(1023, 127, 7)]


def test_a_mesh_of_the_most_dimensions_works():
    def rank():
        mesh = init_device_mesh("cpu", (2, *[1] * 31))
        x = distribute_tensor(torch.arange(5), mesh, [Shard(0)] * 32)
        return [x.sum().item() for _ in range(2)]

    assert funcol.simulate(rank, 2) == [[10, 10]] * 2
