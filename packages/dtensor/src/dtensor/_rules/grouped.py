"""Grouped products: each matrix of a stack multiplies its own range of rows.

PyTorch's operator takes ranges that start at row 0 and leave no gap, in aligned memory, and does
not fill the other rows. Ours takes any ascending ranges and gives zeros elsewhere, so that the
products of some of the matrices are one term of the whole.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.signature import SEPARATE, Signature
from dtensor._rules import products
from dtensor._rules.library import define
from dtensor._torch import grouped_mm

aten = torch.ops.aten


def ranges(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The starts and the stops of the groups that end at PyTorch's `offsets`."""
    return torch.cat([offsets.new_zeros(1), offsets])[:-1], offsets


def _listed(starts: Tensor, stops: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(map(slice, starts.tolist(), stops.tolist()))


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.numel() and right.numel() and products.suit(left, len(left), *right.shape):
        out.copy_(products.mm(left, right))
    else:
        torch.mm(left, right, out=out)


def _is_native(rows: Tensor, *sizes: int) -> bool:
    """Whether PyTorch has a kernel that leaves the ranges on the device."""
    fits = rows.is_cuda and rows.dtype == torch.bfloat16 and rows.numel() > 0
    return (
        fits
        and all(size > 0 and size % 8 == 0 for size in sizes)
        and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    )


def _packing(count: int, starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which of `count` rows are in no range, an order that puts them last, and the offsets then."""
    rows = torch.arange(count, dtype=starts.dtype, device=starts.device)
    begun, ended = (torch.searchsorted(x.contiguous(), rows, right=True) for x in (starts, stops))
    outside = begun == ended
    return outside, outside.byte().argsort(stable=True), (stops - starts).cumsum(0).int()


def native_product(rows: Tensor, stack: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    outside, order, offsets = _packing(len(rows), starts, stops)
    stack = stack if stack.mT.is_contiguous() else stack.contiguous()
    packed = grouped_mm(rows.index_select(0, order), stack, offsets)
    return (
        packed.new_empty(packed.shape)
        .index_copy_(0, order, packed)
        .masked_fill_(outside[:, None], 0)
    )


def native_outer(left: Tensor, right: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    _, order, offsets = _packing(len(left), starts, stops)
    stack = grouped_mm(left.index_select(0, order).t(), right.index_select(0, order), offsets)
    return stack.masked_fill_((starts == stops)[:, None, None], 0).contiguous()


def _product(rows: Tensor, stack: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    if len(stack) and _is_native(rows, *stack.shape[1:]):
        return native_product(rows, stack, starts, stops)
    result, filled = rows.new_empty(len(rows), stack.shape[2]), 0
    for group, own in _listed(starts, stops):
        if own.start < own.stop:
            if filled < own.start:
                result[filled : own.start].zero_()
            _multiply(rows[own], stack[group], result[own])
            filled = own.stop
    result[filled:].zero_()
    return result


def _outer(left: Tensor, right: Tensor, starts: Tensor, stops: Tensor, like: Any = None) -> Tensor:
    if len(starts) and _is_native(left, left.shape[1], right.shape[1]):
        return native_outer(left, right, starts, stops)
    result = left.new_empty(len(starts), left.shape[1], right.shape[1])
    for group, own in _listed(starts, stops):
        torch.mm(left[own].t(), right[own], out=result[group])
    return result


def _keep_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, stack, *bounds = ctx.saved_tensors
    of_rows = PRODUCT(grad, stack.mT, *bounds) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return of_rows, None, None, None
    # In the order of the stack's memory, or autograd would copy the gradient into that.
    if stack.stride(1) < stack.stride(2):
        return of_rows, OUTER(grad, rows, *bounds, stack.detach().mT).mT, None, None
    return of_rows, OUTER(rows, grad, *bounds, stack.detach()), None, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, *bounds = ctx.saved_tensors
    return PRODUCT(right, grad.mT, *bounds), PRODUCT(left, grad, *bounds), None, None, None


PRODUCT = define(
    "grouped_product(Tensor rows, Tensor stack, Tensor starts, Tensor stops)", _product
)
OUTER = define(
    "grouped_outer(Tensor left, Tensor right, Tensor starts, Tensor stops, Tensor like)", _outer
)
"""The gradient of a stack, which lies as `like` does. That is not read."""

torch.library.register_fake(
    PRODUCT, lambda rows, stack, *_: rows.new_empty(rows.shape[0], stack.shape[2])
)
torch.library.register_fake(OUTER, lambda left, *others: left.new_empty(others[-1].shape))
torch.library.register_autograd(PRODUCT, _product_backward, setup_context=_keep_operands)
torch.library.register_autograd(OUTER, _outer_backward, setup_context=_keep_operands)


def _among_own_rows(share: Share, *bounds: Tensor) -> list[Tensor]:
    if not share.is_divided("m"):
        return list(bounds)
    own = share.indices("m", bounds[0].device)
    return [torch.searchsorted(own, bound.long().contiguous()) for bound in bounds]


def _on_own_rows(share: Share, left: Tensor, right: Tensor, *others: Tensor) -> Any:
    return share.op(left, right, *_among_own_rows(share, *others[:2]), *others[2:])


def _anchor(call: Call, name: str) -> str | None:
    """Gathering a stack may be cheaper for one call, but a rank need have no room for it."""
    return None if any(p.is_partial() for p in call[name].placements) else name


_OWN_ROWS: dict[str, Any] = {"local": _on_own_rows, "when": "m"}


@rule(PRODUCT, accumulates=(torch.float16,))
def _of_product(call: Call) -> Signature:
    text, anchor = "m k, g k n, g, g -> m n", _anchor(call, "stack")
    return Signature(text, linear="rows", anchor=anchor, **_OWN_ROWS)


@rule(OUTER, ignores=("like",), accumulates=(torch.float16,))
def _of_outer(call: Call) -> Signature:
    text, anchor = "m k, m n, g, g, g k n -> g k n", _anchor(call, "like")
    return Signature(text, unread="like", anchor=anchor, **_OWN_ROWS)


# By the operands' numbers of dimensions. The offsets cut `m`.
_FORMS = {
    (2, 3): "m k, g k n, _ -> m n",
    (3, 2): "g n k, k m, _ -> n m",
    (2, 2): "k m, m n, _ -> _ k n",
    (3, 3): "g n k, g k p -> g n p",
}


def _by_our_operators(share: Share, left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Any:
    if left.ndim == right.ndim == 3:
        return torch.bmm(left, right)
    bounds = _among_own_rows(share, *ranges(args[0] if args else kwargs["offs"]))
    if left.ndim == right.ndim:
        return OUTER(left.t(), right, *bounds, left.new_empty(()).expand(share.shape))
    if share.is_divided("g"):
        bounds = [bound[share.indices("g", left.device)] for bound in bounds]
    if left.ndim == 2:
        return PRODUCT(left, right, *bounds)
    return PRODUCT(right.t(), left.mT, *bounds).t().contiguous()


def fits(left: Tensor, right: Tensor, offsets: Tensor | None) -> bool:
    """Whether PyTorch's operator is defined for operands of these shapes and dtypes."""
    if (left.ndim, right.ndim) not in _FORMS or left.shape[-1] != right.shape[-2]:
        return False
    if left.dtype != right.dtype or not left.is_floating_point() or left.dtype.itemsize == 1:
        return False
    if left.ndim == right.ndim == 3:
        return offsets is None and left.shape[0] == right.shape[0]
    if offsets is None or offsets.ndim != 1 or offsets.dtype != torch.int32:
        return False
    return all(x.shape[0] == offsets.shape[0] for x in (left, right) if x.ndim == 3)


def _result_of(left: Tensor, right: Tensor, offs: Any = None, *others: Any, **named: Any) -> Tensor:
    """PyTorch's meta kernel takes only bfloat16, though its real ones take more."""
    has_options = any(x not in (None, left.dtype) for x in (*others, *named.values()))
    if has_options or not fits(left, right, offs):
        raise ValueError("The operator itself is to answer this call.")
    groups = () if left.ndim != right.ndim else (left if offs is None else offs).shape[:1]
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


@rule(aten._grouped_mm, meta=_result_of)
def _of_pytorch(call: Call) -> Signature:
    left, right = call["self"], call["mat2"]
    stack = "mat2" if right.ndim == 3 else "self" if left.ndim == 3 else None
    return Signature(
        _FORMS[left.ndim, right.ndim],
        linear=SEPARATE if left.ndim == right.ndim == 3 else "mat2" if stack == "self" else "self",
        anchor=stack and _anchor(call, stack),
        local=_by_our_operators,
    )
