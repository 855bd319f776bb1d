"""Calls with `out=`: compute the result as usual, then write it where the output lies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._handlers.geometry import reach
from dtensor._layout.strides import expanded_dims
from dtensor._moves.events import CommEvent, announce
from dtensor._moves.moves import move
from dtensor._moves.pieces import copy_into
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.declaring import declare
from dtensor._planning.record import record_of
from dtensor._planning.route import communicates
from dtensor._planning.schema import describe, functional_variant
from dtensor._runtime.calls import run
from dtensor._runtime.program import refuse_sparse
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator, honouring_conjugates


def run_with_outs(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema, variant = describe(op), functional_variant(op)
    given = [kwargs[name] for name in schema.outs]
    options = {name: value for name, value in kwargs.items() if name not in schema.outs}
    outs, results = flattened(given), None
    for tensor in flattened((args, kwargs)):
        if isinstance(tensor, Tensor):
            refuse_sparse(tensor, op, "was given")
    # An output's dtype can decide the dtype of the computation, or be refused. So can its memory.
    if (
        variant is not None
        and not _may_convert(op, args, outs)
        and not _may_clash(op, flattened((args, options)), outs)
    ):
        results = flattened(variant(*args, **options))
        if [r.dtype for r in results] != [out.dtype for out in outs]:
            results = None
    if results is None:
        results = _run_whole(op, args, kwargs)
    for out, result in zip(outs, results, strict=True):
        _write(out, result)
    if isinstance(given[0], list):  # PyTorch leaves it to the kernel to count these writes.
        torch.autograd.graph.increment_version(outs)
    return None if not schema.returned else given[0] if len(given) == 1 else tuple(given)


def _may_convert(op: Operator, args: Sequence[Any], outs: list[Tensor]) -> bool:
    """Whether a trial of the functional variant could go wrong, or draw random numbers twice."""
    dtypes = [arg.dtype for arg in flattened(args) if isinstance(arg, Tensor)]
    return record_of(op).is_random and outs[0].dtype not in dtypes[:1]


def _may_clash(op: Operator, inputs: list[Any], outs: list[Tensor]) -> bool:
    """Whether an output repeats elements or lies over an input, which most kernels refuse."""
    for out in outs:
        if expanded_dims(out.shape, out.stride()):
            return True
        for given in inputs:
            if _overlap(given, out) and not (
                record_of(op).is_pointwise and _same_elements(given, out)
            ):
                return True
    return False


def _overlap(first: Any, second: Tensor) -> bool:
    if first is second:
        return True
    if not (isinstance(first, Sharded) and isinstance(second, Sharded)):
        return False
    if first._memory is None or first._memory is not second._memory or first.dtype != second.dtype:
        return False
    a, b = first._layout, second._layout
    return max(a.offset, b.offset) * a.dtype.itemsize < min(reach(a), reach(b))


def _same_elements(first: Any, second: Any) -> bool:
    return first is second or first._layout.replicated().same_as(second._layout.replicated())


def _run_whole(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = record_of(op).schema
    inputs = (args, {name: value for name, value in kwargs.items() if name not in schema.outs})
    layouts = [arg._layout for arg in flattened(inputs) if isinstance(arg, Sharded)]
    if sent := [(x, x.replicated()) for x in layouts if communicates(x, x.replicated())]:
        announce(CommEvent(str(op), sent, is_last_resort=True))
    outs = {name: kwargs[name] for name in schema.outs}
    clashing = [out for out in flattened(outs) if any(_overlap(x, out) for x in flattened(inputs))]
    # These keep their places in one memory, so that the kernel accepts or refuses the overlap.
    memories: dict[int, Tensor] = {}
    homes: dict[int, Tensor] = {}  # An input that is the output itself is resized with it.

    def in_shared_memory(tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, Sharded) or not any(_overlap(tensor, x) for x in clashing):
            return None
        memory, layout = tensor._shared_memory(), tensor._layout
        if id(memory) not in memories:
            length = reach(memory.layout) // layout.dtype.itemsize
            memories[id(memory)] = tensor._local_tensor.new_empty(length)
        home = memories[id(memory)].as_strided(layout.shape, layout.stride, layout.offset)
        return homes.setdefault(id(tensor), home)

    def whole(arg: Any) -> Any:
        if not isinstance(arg, Sharded):
            return arg
        values = move(arg._current(), arg._layout, arg._layout.replicated())
        if (home := in_shared_memory(arg)) is None:
            return values
        copy_into(home, values)
        return home

    def blank(out: Tensor) -> Tensor:
        if (home := in_shared_memory(out)) is not None:
            return home
        if not isinstance(out, Sharded) and any(out is x for x in clashing):
            return out
        repeats = expanded_dims(out.shape, out.stride())
        shape = [1 if dim in repeats else size for dim, size in enumerate(out.shape)]
        made = torch.empty(shape, dtype=out.dtype, device=out.device)
        return made.expand(out.shape) if repeats else made

    whole_args, whole_kwargs = map_nested(whole, inputs)
    blanks = map_nested(blank, outs)
    with honouring_conjugates():
        op(*whole_args, **whole_kwargs, **blanks)
    for name, given, changed in zip(schema.names, args, whole_args, strict=False):
        if isinstance(given, Sharded) and name in schema.written:
            given.copy_(changed)
    return flattened(blanks)


def _write(out: Tensor, result: Tensor) -> None:
    if out.shape != result.shape:
        if isinstance(out, Sharded) and isinstance(result, Sharded) and out.numel() == 0:
            copy: Any = result.clone()  # The result may be an input, as of `conj_physical`.
            out._become(copy)
            return
        out.resize_(result.shape)
    out.copy_(result)


def _add_products(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`addbmm_` treats its tensor as an output too: one that broadcasts is resized."""
    tensor, left, right = args
    if tensor.shape == (*left.shape[1:2], *right.shape[2:]):
        return run(op, args, kwargs)
    _write(tensor, torch.ops.aten.addbmm.default(*args, **kwargs))
    return tensor


declare(torch.ops.aten.addbmm_.default, handler=_add_products)
