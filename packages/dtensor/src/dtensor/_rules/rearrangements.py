"""Operators that copy elements to other places: flips, repeats, paddings, shuffles, triangles."""

from typing import Any

import torch
from torch import Tensor

from dtensor._layout.placement import REDUCTIONS
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import JOINT, Signature, Term
from dtensor._rules.dims import along, numbered, reduced
from dtensor._rules.views import input_sizes, moving

aten = torch.ops.aten


@rule(aten.flip, may_flatten=False)
@rule(aten.roll, may_flatten=True)
def _reordered(call: Call, may_flatten: bool) -> Signature:
    dims = numbered(
        call["self"].ndim, whole=call.dims("dims") if call["dims"] or may_flatten else ()
    )
    return moving([dims], [dims])


@rule(aten.rot90)
def _rot90(call: Call) -> Signature:
    ndim, turns = call["self"].ndim, call["k"] % 4
    first, second = (dim % ndim for dim in call["dims"])
    dims = numbered(ndim, whole=[(), [second], [first, second], [first]][turns])
    swap = {first: second, second: first} if turns % 2 else {}
    return moving([dims], [[dims[swap.get(dim, dim)] for dim in range(ndim)]])


@rule(aten.repeat)
def _repeat(call: Call) -> Signature:
    """A repeated dimension stays sharded, with its old length as the period."""
    ndim, repeats = call["self"].ndim, call["repeats"]
    new = len(repeats) - ndim
    copies = {f"r{dim}": count for dim, count in enumerate(repeats[new:])}
    result: list[Term] = [*[None] * new, *((name, dim) for dim, name in enumerate(copies))]
    return moving([numbered(ndim)], [result], sizes=copies, whole=list(copies))


@rule([aten.tril, aten.triu])
def _triangle(call: Call) -> Signature:
    lower, diagonal = call.op.name().startswith("aten::tril"), call["diagonal"]

    def cut(share: Share, tensor: Tensor, *_: Any) -> Tensor:
        above = share.indices("n", tensor.device) - share.indices("m", tensor.device).unsqueeze(1)
        kept = above <= diagonal if lower else above >= diagonal
        return torch.where(kept, tensor, tensor.new_zeros(()))

    return Signature("... m n -> ... m n", linear="self", local=cut, when="m n")


@rule(aten.diag_embed, linear="self")
@rule(aten.diagonal_backward, linear="grad_output", arguments=input_sizes)
def _onto_diagonal(call: Call, **options: Any) -> Signature:
    ndim = call.results[0].ndim
    pair = (call.dim("dim1", ndim), call.dim("dim2", ndim))
    return Signature([[*reduced(ndim, pair, False), None]], [numbered(ndim, whole=pair)], **options)


@rule(aten.unfold_backward)
def _unfold_backward(call: Call) -> Signature:
    ndim = len(call["input_sizes"])
    dims = numbered(ndim, whole=[call.dim(ndim=ndim)])
    return Signature([[*dims, None]], [dims], linear="grad_in", arguments=input_sizes)


_PADS = [f"{kind}_pad{ndim}d" for kind in ("reflection", "replication") for ndim in (1, 2, 3)]


@rule([getattr(aten, name) for name in _PADS], linear=JOINT, commutes=REDUCTIONS)
@rule([getattr(aten, f"{name}_backward") for name in _PADS], linear="grad_output", unread="self")
def _padded(call: Call, **options: Any) -> Signature:
    ndim, padding = call["self"].ndim, call.get("pad", call.get("padding"))
    return along(call, [ndim - 1 - place // 2 for place, n in enumerate(padding) if n], **options)


@rule(aten.constant_pad_nd)
def _constant_pad(call: Call) -> Signature:
    return _padded(call, linear="self" if call["value"] == 0 else ())


@rule([aten.pixel_shuffle, aten.pixel_unshuffle])
def _pixel_shuffle(call: Call) -> Signature:
    shapes = ["... (c a b) h w", "... c (h a) (w b)"]
    if (factor := call.get("upscale_factor")) is None:
        factor, shapes = call["downscale_factor"], shapes[::-1]
    return moving(shapes[:1], shapes[1:], sizes={"a": factor, "b": factor}, whole="a b")


@rule([aten.channel_shuffle, aten.native_channel_shuffle])
def _channel_shuffle(call: Call) -> Signature:
    groups, channels = call["groups"], call["self"].shape[1]
    sizes = {"g": groups, "c": channels // groups}
    return moving(["n (g c) ..."], ["n (c g) ..."], sizes=sizes, whole="g")
