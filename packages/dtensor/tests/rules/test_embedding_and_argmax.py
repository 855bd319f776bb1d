"""Operators that need to know a shard's global positions."""

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    S2,
    P,
    R,
    check,
    check_all,
    here,
    on_every_device,
    on_mesh,
    only_on_cpu,
    place,
    sample,
)

from dtensor import Shard

pytestmark = on_every_device

TOKENS = torch.tensor([[0, 5, 2, 2], [4, 1, 5, 0], [3, 3, 3, 1]])
NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("tokens", "weight", "result"),
    [(None, S0, P), (R, Shard(0, period=3), P), (R, S1, S2), (S0, R, S0), (R, P, P)],
    ids=str,
)
@pytest.mark.parametrize("ways", [2, 4])
def test_embedding_without_communication(tokens, weight, result, ways):
    options = {"mesh_shape": (ways,), "placements": [tokens, weight], "strict": True}
    assert check(F.embedding, TOKENS, sample(6, 5), **options) == (result,)


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=str)
@pytest.mark.parametrize("options", [{"padding_idx": 5}, {"scale_grad_by_freq": True}], ids=str)
def test_embedding_with_any_placements_and_its_result_used_twice(mesh_shape, options):
    def embed(tokens, weight):
        y = F.embedding(tokens, weight, **options)
        return y * y + y

    check_all(embed, TOKENS, sample(6, 2), mesh_shape=mesh_shape, limit=20)


def test_rows_that_are_not_looked_up_do_not_leak():
    weight = sample(6, 2).index_fill(0, here(torch.tensor([0, 3])), NAN)
    check(F.embedding, torch.tensor([1, 5]), weight, placements=[None, S0])


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
@pytest.mark.parametrize("token", [-1, 2])
def test_a_token_beyond_the_vocabulary_raises_on_every_rank(token, placement):
    only_on_cpu("CUDA's kernel asserts, which ends the process's use of the GPU.")

    def rank(mesh):
        with pytest.raises(IndexError, match="out of range"):
            F.embedding(torch.tensor([0, token]), place(sample(2, 2), mesh, placement))

    on_mesh(rank, (3,))


VALUES = {
    "ties": torch.tensor([[0.0, 1, 1, 0, 1, 0], [1, 0, 1, 1, 0, 1]]),
    "nan": torch.tensor([[1, 2, NAN, 3, NAN, INF], [-INF, 0, NAN, 1, 1, NAN]]),
    "infinite": torch.tensor([[-INF] * 4, [INF] * 4]),
    "integers": torch.tensor([[-(2**63)] * 3, [2**63 - 1] * 3]),
    "one row": sample(1, 4),
}


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("x", VALUES.values(), ids=VALUES)
@pytest.mark.sampled
def test_the_first_extreme_wins_and_nan_beats_all(x, mesh_shape):
    def extremes(x):
        positions = x.argmax(), x.argmin(keepdim=True), x.argmax(1), x.argmin(0, keepdim=True)
        return *positions, *x.max(1), *x.min(0), x.max()

    check_all(extremes, x, mesh_shape=mesh_shape, reductions=(), limit=16, grad=False)


def test_the_gradient_goes_to_the_first_maximum():
    check_all(lambda x: x.max(1).values, VALUES["ties"].double(), mesh_shape=(3,))


def test_argmax_along_a_whole_dimension_needs_no_communication():
    assert check(lambda x: x.argmax(1), sample(5, 3), placements=[S0], strict=True) == (S0,)
