"""Views that rearrange, repeat or reinterpret dimensions, and their forms that return a copy."""

from collections.abc import Sequence
from typing import Any

import torch

from dtensor._layout.placement import REDUCTIONS
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import JOINT, Dims, Signature
from dtensor._rules.dims import numbered, reduced

aten = torch.ops.aten


def moving(inputs: Sequence[Dims], outputs: Sequence[Dims], **options: Any) -> Signature:
    """An operator that only moves elements about, so that any pending reduction passes."""
    return Signature(inputs, outputs, linear=JOINT, commutes=REDUCTIONS, **options)


def input_sizes(share: Share) -> dict[str, Any]:
    """The `arguments` of a view's backward operator, which is told the shape of its result."""
    return {"input_sizes": share.shape}


_ALIASES = [aten.alias, aten.detach, aten.lift_fresh]
_COPIES = [aten.alias_copy, aten.detach_copy, aten.lift_fresh_copy]
rule([*_ALIASES, *_COPIES], "... -> ...", linear=JOINT, commutes=REDUCTIONS)
rule(aten.view_as_real, "... -> ... _", linear=JOINT, blind_to="no size")
rule(aten.view_as_real_copy, "... -> ... _", linear=JOINT)
rule(aten.view_as_complex, "... _ -> ...", linear=JOINT, blind_to="no size")
rule(aten.view_as_complex_copy, "... _ -> ...", linear=JOINT)


@rule(aten.permute, blind_to="all sizes", binding="default")
@rule(aten.permute_copy)
def _permute(call: Call) -> Signature:
    ndim = call["self"].ndim
    return moving([numbered(ndim)], [[dim % ndim for dim in call["dims"]]])


@rule(aten.t, blind_to="all sizes", binding="default")
@rule(aten.transpose, blind_to="all sizes", binding="int")
@rule([aten.t_copy, aten.transpose_copy])
def _transpose(call: Call) -> Signature:
    dims = numbered(call["self"].ndim)
    first, second = (dim % max(len(dims), 1) for dim in (call.get("dim0", 0), call.get("dim1", 1)))
    swap = {first: second, second: first}
    return moving([dims], [[swap.get(dim, dim) for dim in range(len(dims))]])


@rule(aten.expand, blind_to="all sizes", local_view=torch.Tensor.expand)
@rule(aten.expand_copy)
def _expand(call: Call) -> Signature:
    return moving(["..."], ["..."], arguments=lambda share: {"size": share.shape})


@rule([aten.diagonal, aten.diagonal_copy])
def _diagonal(call: Call) -> Signature:
    ndim, pair = call["self"].ndim, (call.dim("dim1"), call.dim("dim2"))
    return moving([numbered(ndim, whole=pair)], [[*reduced(ndim, pair, False), None]])


@rule([aten.unfold, aten.unfold_copy])
def _unfold(call: Call) -> Signature:
    dims = numbered(call["self"].ndim, whole=[call.dim("dimension")])
    return moving([dims], [[*dims, None]])
