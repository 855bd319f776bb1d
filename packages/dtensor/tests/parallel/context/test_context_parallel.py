"""`context_parallel`, used as PyTorch's is."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import S2, assert_same, on_mesh, place, whole
from torch import nn
from torch.utils.checkpoint import checkpoint

import funcol
from dtensor import ShardingError, init_device_mesh
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    causal_shard,
    context_parallel,
    context_parallel_unshard,
    fully_shard,
    parallelize_module,
)

causal = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


class Block(nn.Module):
    """With a table of positions that is longer than the sequence, as torchtitan's."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.mixed, self.out, self.reentrant = nn.Linear(6, 8), nn.Linear(8, 6), reentrant
        self.register_buffer("table", torch.randn(50, 6))

    def attend(self, x):
        heads = self.mixed(x).view(*x.shape[:2], 2, 4).transpose(1, 2)
        return self.out(causal(heads, heads, heads).transpose(1, 2).flatten(2))

    def forward(self, x):
        x = (x + self.table[: x.size(1)]).requires_grad_()
        if self.reentrant is None:
            return self.attend(x)
        return checkpoint(self.attend, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize(("ways", "length"), [(2, 64), (3, 41), (4, 3), (1, 5)])
def test_attention_of_the_parts(ways, length):
    tensors = [torch.randn(2, heads, length, 4, dtype=torch.float64) for heads in (4, 2, 2)]

    def run(*given):
        leaves = [x.detach().requires_grad_() for x in given]
        output = causal(*leaves)
        return output.detach(), *torch.autograd.grad(output.square().sum(), leaves)

    def rank(mesh):
        buffers = [x.clone() for x in tensors]
        options = {"buffer_seq_dims": [2, 2, -2], "no_restore_buffers": {buffers[2]}}
        with context_parallel(mesh, buffers=buffers, **options):
            parts = run(*buffers)
        assert_same(context_parallel_unshard(mesh, parts, [2] * 4), run(*tensors))
        assert_same(buffers[:2], tensors[:2])
        return buffers[2].size(2)

    assert sum(on_mesh(rank, (ways,))) == length


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("group_size", [None, 1, 2])
def test_a_training_step(group_size, reentrant):
    model, x, y = Block(reentrant), torch.randn(2, 32, 6), torch.randn(2, 32, 6)
    F.mse_loss((plain := copy.deepcopy(model))(x), y).backward()

    def rank(mesh):
        own, inputs, labels = copy.deepcopy(model), x.clone(), y.clone()
        if group_size:
            split = {"unit": 4 * group_size, "group_size": group_size}
            split |= {"inner_unit": 4} if group_size > 1 else {}
            plan = {"mixed": ColwiseParallel(**split), "out": RowwiseParallel(**split)}
            parallelize_module(own, mesh["tp"], plan)
        fully_shard(own, mesh=mesh["cp"])
        buffers = [inputs, labels, own.table]
        with context_parallel(mesh["cp"], buffers=buffers, buffer_seq_dims=[1, 1, 0]):
            F.mse_loss(own(inputs), labels).backward()
        for actual, expected in zip(own.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(whole(actual.grad), expected.grad)

    on_mesh(rank, (2, 2 if group_size else 1), ("cp", "tp"))


def test_multihead_attention_with_a_mask():
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(1, 9, 8)
    expected, _ = layer(x, x, x, need_weights=False)
    seen = torch.rand(9, 9) < 0.7

    def rank(mesh):
        own, rows = x.clone(), seen.clone()
        with context_parallel(mesh, buffers=[own, rows], buffer_seq_dims=[1, 0]):
            parts = [layer(own, own, own, need_weights=False)[0]]
            parts += [F.scaled_dot_product_attention(own, own, own, m) for m in (rows, seen)]
            with pytest.raises(ShardingError, match="need_weights=False"):
                layer(own, own, own)
        masked = F.scaled_dot_product_attention(x, x, x, seen)
        assert_same(context_parallel_unshard(mesh, parts, [1] * 3), [expected, masked, masked])

    on_mesh(rank)


def compiled():
    mesh, model, x = init_device_mesh("cpu", (2,)), Block(), torch.randn(2, 9, 6)
    expected = model.attend(x)
    with context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]):
        part = torch.compile(model.attend, backend="aot_eager", fullgraph=True)(x)
        part.square().sum().backward()
    assert_same(context_parallel_unshard(mesh, [part], [1]), [expected])
    total = funcol.all_reduce(model.mixed.weight.grad, "sum", mesh)
    assert_same([total], torch.autograd.grad(expected.square().sum(), model.mixed.weight))


@pytest.mark.exhaustive
def test_a_compiled_block(on_ranks):
    on_ranks(compiled)


def test_dtensors_stay_whole():
    x = torch.randn(1, 2, 64, 4)

    def rank(mesh):
        placed = place(x, mesh, S2)
        with context_parallel(mesh):
            output = causal(placed, placed, placed)
        assert_same(output, causal(x, x, x))
        with context_parallel(mesh, buffers=[placed], buffer_seq_dims=[2]):
            output = causal(placed, placed, placed)
        assert (placed.placements, output.placements) == ((S2,), (causal_shard(2, 64, 2),))
        assert_same(context_parallel_unshard(mesh, [output], [2]), [causal(x, x, x)])

    on_mesh(rank)


def test_errors_leave_the_buffers_whole():
    def rank(mesh):
        x, line = torch.ones(1, 1, 8, 4), mesh["cp"]

        def refuses(kind, text, run=lambda: None, mesh=line, buffers=(x,), dims=(2,), **more):
            context = context_parallel(mesh, buffers=buffers, buffer_seq_dims=dims, **more)
            with pytest.raises(kind, match=text), context:
                run()
            assert x.size(2) == 8

        refuses(ValueError, "1 buffers and 2 dimensions", dims=(2, 2))
        refuses(ValueError, "Name it in both", no_restore_buffers={x.clone()})
        refuses(ShardingError, "one dimension of a mesh", mesh=mesh)
        refuses(ShardingError, "no dimension 4", dims=(4,))
        refuses(ShardingError, "fewer than 8", buffers=(x, torch.ones(5)), dims=(2, 0))
        refuses(ShardingError, "requires a gradient", buffers=(x.clone().requires_grad_(),))
        refuses(ShardingError, "no buffer says", lambda: causal(x, x, x), buffers=(), dims=())
        refuses(ShardingError, "key has 3", lambda: causal(x, *[x[:, :, :3]] * 2))
        local_mask = functools.partial(F.scaled_dot_product_attention, x, x, x, torch.ones(4, 4))
        refuses(ShardingError, "a column for each of the 8", local_mask)
        with pytest.raises(ShardingError, match=r"\[1, 4\] elements"):
            context_parallel_unshard(line, [torch.ones(1 + 3 * funcol.get_rank())], [0])

    on_mesh(rank, (1, 2), ("dp", "cp"))
