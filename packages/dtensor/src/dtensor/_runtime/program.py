"""Programs, their keys, and the interpreter in Python.

`packages/dtensor/interpreter` is its twin in C++, for the usual calls. This one takes all: those
with symbolic sizes, stand-ins or mirrors, first calls, and every call where nothing is compiled.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._caches import new_table
from dtensor._errors import ShardingError
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.sizes import SYMBOLS
from dtensor._planning.record import Record
from dtensor._runtime import view_chains
from dtensor._runtime.plain import keep_gradient_plain
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.steps import Step
from dtensor._runtime.views import mirror_of
from dtensor._torch import Operator


class Effect(enum.IntEnum):
    """What a kernel's work amounts to. The compiled interpreter has these numbers too."""

    MAKES = 0
    VIEWS = 1
    """Its results are views of the first operand."""
    UPDATES = 2
    """It writes to the first operand, which is the result."""
    COMPOSES = 3
    """It takes the call's own arguments, not their local tensors, and gives the call's result."""


class Program(NamedTuple):
    """What one rank does for all the calls that have one key."""

    kernel: Callable[..., Any]
    """It gets the local tensors. Where they have to move, it is a `Moving`."""
    results: Any = None
    """Their layouts; or what finishes the call, from the local results and the call's arguments."""
    effect: Effect = Effect.MAKES
    constants: tuple[Any, ...] | None = None
    """If given, the kernel gets the first local tensor and these, and no other argument."""
    step: Step | None = None


programs: dict[Any, Program | None] = new_table()
"""None says that a method has to go through the dispatcher."""


def key_of(record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All that a program may depend on. The rank comes first; each tuple is a plain tensor."""
    key: list[Any] = [get_rank(), record, torch.get_default_dtype()]
    _describe(record, args, key)
    for name, value in kwargs.items():
        key.append(name)
        _describe(record, (value,), key)
    return tuple(key)


def _describe(record: Record, args: Sequence[Any], key: list[Any]) -> None:
    for arg in args:
        kind = type(arg)
        if kind is int or arg is None:
            key.append(arg)
        elif isinstance(arg, Sharded):
            key.append(arg._layout)
        elif isinstance(arg, list | tuple):
            key += (list if isinstance(arg, list) else tuple, len(arg))
            _describe(record, arg, key)
        elif isinstance(arg, Tensor):
            refuse_sparse(arg, record.op, "was given")
            key.append((arg.shape, arg.stride(), arg.dtype))
            if arg.requires_grad:  # Also with gradients off, as inside an autograd.Function.
                keep_gradient_plain(arg)
        elif kind is float:  # As numbers, 0.0 and -0.0 would be one key, and a NaN never the same.
            key += (float,) if record.is_pointwise else (float, arg.hex())
        elif kind in SYMBOLS:
            key.append([])  # No table takes this key. Hashing the symbol would fix its value.
        else:
            key += (kind,) if kind is torch.Generator else (kind, arg)


def refuse_sparse(tensor: Tensor, op: object, verb: str) -> None:
    """A sparse tensor has no parts that a placement could describe."""
    if tensor.layout is not torch.strided:
        raise ShardingError(
            f"{op} {verb} a tensor of layout {tensor.layout}, but DTensors are dense and do not "
            "mix with sparse tensors. Use to_dense() on the sparse tensor, full_tensor() on the "
            "DTensor, or sparse=False in the layer."
        )


def unwrap(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with local tensors, in lists of their own."""
    return _local(args), {name: _local((value,))[0] for name, value in kwargs.items()}


def _local(args: Sequence[Any]) -> list[Any]:
    return [
        arg._current()
        if isinstance(arg, Sharded)
        else (_local(arg) if isinstance(arg, list | tuple) else arg)
        for arg in args
    ]


def execute(program: Program, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kernel, results, effect, constants, _ = program
    if effect is Effect.COMPOSES:
        return kernel(*args, **kwargs)
    if effect is Effect.VIEWS:
        return view_chains.record(op, args, kwargs, view(program, op, args, kwargs))
    positional, named = unwrap(args, kwargs) if constants is None else unwrap(args[:1], {})
    local = kernel(*positional, *(constants or ()), **named)
    if effect is Effect.MAKES:
        return results(local, args, kwargs) if callable(results) else wrap(local, results)
    if isinstance(args[0], Sharded):
        args[0]._note_write()
    return args[0]


def view(
    program: Program, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mirror: Any = None
) -> Any:
    """The views of the first operand, or else of its `mirror`."""
    base = args[0]
    rest, named = unwrap(args[1:], kwargs) if program.constants is None else (program.constants, {})
    local = base._current() if mirror is None else mirror.local
    try:
        views = program.kernel(local, *rest, **named)
    except RuntimeError:
        if mirror is not None:
            raise
        # The global strides allow this view, but the local tensor lies differently in memory.
        return view(program, op, args, kwargs, mirror_of(base, base._layout, str(op)))
    return wrap(views, program.results, lambda *view: base._view(*view, mirror or base._mirror))


def wrap(local: Any, layouts: Any, make: Callable[..., Any] | None = None) -> Any:
    """A result that is no tensor stands in `layouts` itself."""
    if isinstance(layouts, Layout):
        return None if local is None else (make or Sharded._wrap)(local, layouts)
    if isinstance(layouts, list | tuple):
        return type(layouts)([wrap(*pair, make) for pair in zip(local, layouts, strict=True)])
    return layouts
