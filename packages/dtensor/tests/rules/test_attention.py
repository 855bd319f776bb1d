"""Fused attention whose query heads share key heads."""

import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, S2, R, check, check_all, here, on_every_device

from dtensor import Shard

pytestmark = on_every_device

attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


def heads(count, length=5):
    return torch.randn(2, count, length, 4, dtype=torch.float64)


@pytest.mark.parametrize("ways", [2, 4], ids=["uneven", "a rank with no head"])
@pytest.mark.parametrize("causal", [False, True])
def test_nine_query_heads_on_three_key_heads(ways, causal):
    found = check(
        functools.partial(attend, is_causal=causal),
        *(heads(9), heads(3), heads(3)),
        mesh_shape=(ways,),
        placements=[Shard(1, unit=3), S1, S1],
        strict=True,
    )
    assert found[0].is_shard(1)


@pytest.mark.parametrize(
    ("key_heads", "placements", "result"),
    [(2, [S0, S0, S0], S0), (2, [S1, R, R], S2), (1, [S2, R, R], S1)],
    ids=["batch", "queries", "one key head"],
)
def test_other_splits_without_communication(key_heads, placements, result):
    def as_in_a_model(*tensors):
        return attend(*(x.transpose(1, 2) for x in tensors))

    tensors = [x.transpose(1, 2) for x in (heads(4), heads(key_heads, 3), heads(key_heads, 3))]
    assert check(as_in_a_model, *tensors, placements=placements, strict=True) == (result,)


@pytest.mark.parametrize("shape", [(5, 5), (2, 1, 5, 5), (1, 6, 1, 5)], ids=str)
def test_a_plain_mask_is_cut_to_fit(shape):
    mask = here(torch.rand(shape) < 0.7)
    tensors, placements = (heads(6), heads(3), heads(3)), [Shard(1, unit=2), S1, S1]
    check(functools.partial(attend, attn_mask=mask), *tensors, placements=placements, strict=True)


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_any_placements_give_the_plain_result(mesh_shape, causal):
    fn = functools.partial(attend, is_causal=causal)
    check_all(fn, heads(6), heads(2), heads(2), mesh_shape=mesh_shape, limit=20)
