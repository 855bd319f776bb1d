"""The memory and the work that a rank needs to draw its part."""

import contextlib

import pytest
import torch
from oracle import (
    S1,
    on_mesh,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor
from dtensor import DTensor


class LargestAllocation(TorchDispatchMode):
    size = total = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.size = max(self.size, result.untyped_storage().nbytes())
            self.total += result.numel()
        return result


@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_initialising_needs_no_more_than_the_shard(context):
    def rank(mesh):
        with context(), LargestAllocation() as largest:
            x = dtensor.randn(1024, 768, device_mesh=mesh, placements=[S1])
            nn.init.kaiming_uniform_(x)
            nn.init.xavier_normal_(x.t())
            x.exponential_()
        return largest.size

    assert on_mesh(rank, (3,)) == [1024 * 256 * 4] * 3


def test_counter_based_work_shrinks_with_the_shard():
    def rank(mesh):
        with dtensor.counter_based_rng(), LargestAllocation() as seen:
            dtensor.rand(200, 120, device_mesh=mesh, placements=[S1])
        return seen.total

    assert max(on_mesh(rank, (4,))) < 0.3 * on_mesh(rank, (1,))[0]
