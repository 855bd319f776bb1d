"""Shorthand for signatures in which dimension `i` of the first operand is factor `i`."""

from collections.abc import Collection
from typing import Any

from dtensor._planning.call import Call
from dtensor._planning.signature import Signature, Term


def numbered(ndim: int, *, whole: Collection[int] = ()) -> list[Term]:
    """Each dimension as its own factor, apart from those that must be `whole`."""
    return [None if dim in whole else dim for dim in range(ndim)]


def along(call: Call, whole: Collection[int] | None = None, **options: Any) -> Signature:
    """An operator whose tensors correspond, apart from the dimensions `whole`: by default `dim`."""
    dims = numbered(call.operands[0].ndim, whole=call.dims() if whole is None else whole)
    return Signature([dims] * len(call.operands), [dims], **options)


def replaced(ndim: int, dim: int, term: Term) -> list[Term]:
    """Each dimension as its own factor, with `term` for dimension `dim`."""
    return [term if other == dim else other for other in range(ndim)]


def leading(ndim: int, count: int) -> list[Term]:
    """The first `count` dimensions as their own factors, and the others whole."""
    return numbered(ndim, whole=range(count, ndim))


def reduced(ndim: int, dims: Collection[int], keepdim: bool) -> list[Term]:
    """The dimensions that a reduction over `dims` leaves."""
    return [None if dim in dims else dim for dim in range(ndim) if keepdim or dim not in dims]
