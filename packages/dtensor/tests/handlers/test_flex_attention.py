"""`flex_attention` on DTensors. It compiles even when it is called eagerly."""

import warnings

import pytest
import torch
from oracle import S0, S1, S2, assert_same, device_type, here, on_every_device, place, whole
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import dtensor
from dtensor import Shard
from dtensor.parallel import ColwiseParallel, RowwiseParallel, context_parallel, parallelize_module

pytestmark = on_every_device

CASES = {
    "uneven batches": (S0, S0),
    "heads": (Shard(1, unit=2), S1),
    "the queries of each key head": (Shard(1, period=2), None),
    "a rank with no head": (Shard(1, unit=6), Shard(1, unit=3)),
    "sequence": (S2, S2),
}


def mesh_for_flex():
    warnings.filterwarnings("ignore", "flex_attention called without")
    return dtensor.init_device_mesh(device_type(), (2,))


def attention(slopes):
    """Its functions and its block mask differ by batch and by head."""
    lengths = here(torch.tensor([200, 90, 140]))

    def seen(batch, head, query, key):
        return (key <= query) & (key < lengths[batch]) & (query - key < 30 * (head + 1))

    def biased(score, batch, head, query, key):
        return score + slopes[head] * (key - query) / (batch + 9)

    mask = create_block_mask(seen, 3, 6, 200, 200, device_type())
    return lambda *tensors, flex=flex_attention, **more: flex(
        *tensors, biased, mask, enable_gqa=True, **more
    )


def operands():
    return [here(torch.randn(3, heads, 200, 16)) for heads in (6, 3, 3)]


def compare(name):
    mesh, tensors = mesh_for_flex(), operands()
    learns = device_type() != "cpu"  # PyTorch has no backward pass there.
    slopes = here(torch.rand(6)).requires_grad_(learns)
    attend, (queries, keys) = attention(slopes), CASES[name]

    def run(*given):
        leaves = [x.requires_grad_(learns) for x in given]
        output, (sums, _) = attend(*leaves, return_aux=AuxRequest(lse=True))
        loss = output.square().sum() + sums.clamp(min=0).sum()
        return output, sums, *(torch.autograd.grad(loss, [*leaves, slopes]) if learns else ())

    found = run(*map(place, tensors, [mesh] * 3, (queries, keys, keys)))
    assert name == "sequence" or found[0].placements == (queries,)
    torch.testing.assert_close([*map(whole, found)], [*run(*tensors)], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [name if "key" in name else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES],
)
def test_functions_see_global_indices(name, on_ranks):
    on_ranks(compare, name)


def between_styles():
    mesh, x = mesh_for_flex(), here(torch.randn(2, 9, 8))
    model = here(nn.Sequential(nn.Linear(8, 48), nn.Linear(48, 8))).requires_grad_(False)

    def run():
        heads = model[0](x).unflatten(-1, (3, 16)).transpose(1, 2)
        with dtensor.strict():
            mixed = flex_attention(heads, heads, heads)
        return model[1](mixed.transpose(1, 2).flatten(2))

    expected = run()
    parallelize_module(model, mesh, {"0": ColwiseParallel(unit=16), "1": RowwiseParallel(unit=16)})
    assert_same(run(), expected)


def test_between_the_default_styles(on_ranks):
    on_ranks(between_styles)


def changing_sizes():
    mesh, flex = mesh_for_flex(), torch.compile(flex_attention, backend="aot_eager", fullgraph=True)

    def biased(score, batch, head, query, key):
        return score + batch * (key - query) / 8

    for batch, length in ((4, 8), (5, 9)):
        x = here(torch.randn(batch, 1, length, 16))
        assert_same(flex(*[place(x, mesh, S0)] * 3, biased), flex_attention(x, x, x, biased))


@pytest.mark.exhaustive
def test_a_compiled_call_with_another_batch(on_ranks):
    on_ranks(changing_sizes)


def under_context_parallel():
    x = here(torch.randn(1, 1, 8, 16))
    context = context_parallel(mesh_for_flex(), buffers=[x], buffer_seq_dims=[2])
    with context, pytest.raises(RuntimeError, match="would see only this rank's tokens"):
        flex_attention(x, x, x)


def test_parts_of_a_sequence_are_refused(on_ranks):
    on_ranks(under_context_parallel)


def compiled(backend):
    mesh, tensors = mesh_for_flex(), operands()
    attend = attention(here(torch.rand(6)))
    placed = map(place, tensors, [mesh] * 3, (Shard(1, unit=2), S1, S1))
    found = attend(*placed, flex=torch.compile(flex_attention, backend=backend, fullgraph=True))
    torch.testing.assert_close(found.full_tensor(), attend(*tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.real_gpu("Triton"))]
)
def test_compiled(backend, on_ranks):
    on_ranks(compiled, backend)
