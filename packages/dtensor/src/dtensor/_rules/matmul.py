"""Products of matrices and vectors. `matmul` and `einsum` come down to these."""

from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import declare, rule
from dtensor._planning.schema import describe
from dtensor._planning.signature import SEPARATE, Signature, parse
from dtensor._planning.terms import FLOAT16, HALVES
from dtensor._rules import products

aten = torch.ops.aten

_PRODUCT = {"needs_one_dtype": True, "accumulates": FLOAT16, "blind_to": "all sizes"}

declare(aten.matmul, needs_one_dtype=True)


def _of_matrices(left: Tensor, right: Tensor, *dtype: Any) -> Any:
    if dtype:
        return None
    return products.mm if products.suit(left, left.shape[0], *right.shape) else torch.mm


def _with_bias(bias: Tensor, left: Tensor, right: Tensor, *dtype: Any, **factors: Any) -> Any:
    if dtype or factors:
        return None
    return products.addmm if products.suit(left, left.shape[0], *right.shape) else torch.addmm


rule(aten.mm, "m k, k n -> m n", linear=SEPARATE, kernel=_of_matrices, **_PRODUCT)
rule(aten.bmm, "b m k, b k n -> b m n", linear=SEPARATE, binding="default", **_PRODUCT)
rule(aten.mv, "m k, k -> m", linear=SEPARATE, **_PRODUCT)
rule([aten.dot, aten.vdot], "k, k ->", linear=SEPARATE, needs_one_dtype=True, accumulates=HALVES)
rule(aten._weight_int8pack_mm, "m _, n _, n -> m n")
rule([aten._cdist_forward, aten._euclidean_dist], "... p _, ... r _ -> ... p r")
rule(
    aten._cdist_backward,
    "... p r, ... p _, ... r _, ... p r -> ... p _",
    linear=describe(aten._cdist_backward.default).names[0],  # Torch 2.14 has renamed it.
)


def _broadcasting_first(share: Share, bias: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Where there is nothing to sum, the kernel of `addmv` returns its bias's shape."""
    return share.op(
        bias if bias.shape == share.shape else bias.expand(share.shape), *args, **kwargs
    )


@rule(aten.addmm, text="m k, k n -> m n", kernel=_with_bias, **_PRODUCT)
@rule(aten.addmv, text="m k, k -> m", local=_broadcasting_first, **_PRODUCT)
@rule(aten.addbmm, text="b m k, b k n -> m n", **_PRODUCT)
@rule(aten.baddbmm, text="b m k, b k n -> b m n", **_PRODUCT)
@rule(aten.addr, text="m, n -> m n", blind_to="all sizes")
def _added_to(call: Call, text: str, local: Any = None) -> Signature:
    """An operator that adds its first operand, which broadcasts, to the product `text`."""
    factors, (result,) = parse(text)
    bias = result[len(result) - call["self"].ndim :]
    return Signature([bias, *factors], [result], linear=SEPARATE, added="self", local=local)


def _in_whole_tiles(share: Share, left: Tensor, right: Tensor) -> Tensor:
    """CUDA's kernel wants over 16 rows and other sizes in eights, which a part need not have."""
    (m, k), n = left.shape, right.size(1)
    if m <= 16 or k % 8 or n % 8:
        left = torch.constant_pad_nd(left, [0, -k % 8, 0, -m % 32])
        right = torch.constant_pad_nd(right.t(), [0, -k % 8, 0, -n % 8]).contiguous().t()
    product: Tensor = share.op(left.contiguous(), right)
    return product[:m, :n].contiguous()


@rule(aten._int_mm, blind_to="all sizes")
def _of_bytes(call: Call) -> Signature:
    local = _in_whole_tiles if call.mesh.device_type == "cuda" else None
    return Signature("m k, k n -> m n", local=local)


@rule(aten._addmm_activation, blind_to="all sizes")
def _activated(call: Call) -> Signature:
    return Signature([["m", "n"][2 - call["self"].ndim :], "m _", "_ n"], ["m n"])


@rule(aten._trilinear, blind_to="all sizes", accumulates=FLOAT16)
def _trilinear(call: Call) -> Signature:
    ndim = call["i1"].ndim + len(call["expand1"])

    def without(name: str) -> list[int]:
        return sorted(set(range(ndim)) - {dim % ndim for dim in call[name]})

    inputs = [without(name) for name in ("expand1", "expand2", "expand3")]
    return Signature(inputs, [without("sumdim")], linear=SEPARATE)
