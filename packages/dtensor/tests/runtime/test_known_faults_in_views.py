"""Small programs with writes, reshapes and plain operands that PyTorch's DTensor gets wrong."""

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    P,
    R,
    assert_same,
    check,
    collectives,
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
)

pytestmark = on_every_device


@pytest.mark.parametrize("placement", [S0, P], ids=str)
def test_zeroing_a_slice_reaches_the_base(placement):
    check(lambda x: x[1:3].zero_(), sample(4, 6), placements=[placement], grad=False)


def test_assigning_data_takes_effect():
    x = sample(4, 6)

    def rank(mesh):
        p = torch.nn.Parameter(place(x, mesh, S0))
        p.data = p.data * 2
        assert_same(p, x * 2)

    on_mesh(rank)


def test_reshapes_across_a_shard():
    check(lambda x: x.view(-1), sample(5, 3), placements=[S0], strict=True)
    check(lambda x: x.reshape(4, 3, 2), sample(4, 6), placements=[S1])


def test_a_row_sharded_embedding_is_used_twice():
    def twice(weight):
        y = F.embedding(here(torch.tensor([0, 5, 2])), weight)
        return y.relu(), y.exp()

    check(twice, sample(6, 4), placements=[S0])


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_plain_operands(placement):
    for fn in (
        lambda x: x + here(torch.arange(6.0)),
        lambda x: x[[0, 2]],
        lambda x: x.chunk(2, 1)[0],
    ):
        check(fn, sample(4, 6), placements=[placement])


@torch.library.custom_op("known_faults::reversed_rows", mutates_args=())
def reversed_rows(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


def test_a_replicated_tensor_needs_no_rule():
    check(lambda x: x.unfold(1, 3, 2), sample(4, 6), placements=[R], strict=True)
    check(reversed_rows, sample(4, 6), placements=[R], strict=True, grad=False)


@pytest.mark.parametrize("placement", [S0, P], ids=str)
def test_python_values_are_global_and_repr_sends_nothing(placement):
    x = here(torch.tensor([0.0, 0, 0, 2]))

    def rank(mesh):
        y = place(x, mesh, placement)
        assert (y.sum().item(), bool((y > 0).any())) == (2, True)
        assert y.tolist() == y.numpy(force=not y.is_cpu).tolist() == x.tolist()
        assert torch.equal(y, x)
        assert not torch.equal(y, x * 2)
        assert collectives(lambda: repr(y))[1] == {}

    on_mesh(rank)
