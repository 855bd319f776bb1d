"""Decides, once for each class and operator, which function runs the operator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch

from subclass_core._aliasing import NO_ALIASING, Aliasing, aliasing_of, tensors_in
from subclass_core._errors import SubclassError
from subclass_core._fallback import become_view, how_to_register, run_unwrapped
from subclass_core._fieldwise import FIELDWISE, can_cast_fields, can_copy_fields, copy_fields
from subclass_core._fingerprints import Fingerprint
from subclass_core._internals import Operator, OperatorPacket, is_composite, run_composite
from subclass_core._torch import core_decompositions

if TYPE_CHECKING:
    from subclass_core._wrapper import WrapperTensor

aten = torch.ops.aten

Handler: TypeAlias = Callable[..., Any]
Fallback: TypeAlias = Literal["unwrap", "rewrap", "decompose", "raise"]

_VIEW_OF = {
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.as_strided_.default: aten.as_strided.default,
}


class OperatorTable(dict[Operator, tuple[Handler, Aliasing]]):
    """One class's handler for each operator, filled in on first use."""

    def __init__(self, cls: type[WrapperTensor]) -> None:
        super().__init__()
        self._cls = cls
        self._registered: dict[Operator, Handler] = {}
        self._tables = [
            table._registered
            for base in cls.__mro__[1:]
            if isinstance(table := vars(base).get("_operators"), OperatorTable)
        ]
        self._tables.insert(0, self._registered)
        self.fingerprint = Fingerprint(cls, cls._fallback, self._tables)

    def register(self, ops: list[Operator], handler: Handler) -> None:
        self._registered.update(dict.fromkeys(ops, handler))
        stale = [self._cls]
        while stale:
            cls = stale.pop()
            cls._operators.clear()
            stale += cls.__subclasses__()

    def __missing__(self, op: Operator) -> tuple[Handler, Aliasing]:
        handler = self._choose(op)
        # The operators that a composite runs are corrected one by one, and `reshape` may copy.
        self[op] = entry = (handler, NO_ALIASING if handler is run_composite else aliasing_of(op))
        return entry

    def _choose(self, op: Operator) -> Handler:
        for table in self._tables:
            if op in table:
                return table[op]
        if op is aten._to_copy.default:
            return partial(_convert, self._fallback(op))
        if op in FIELDWISE:
            return FIELDWISE[op]
        if op in _VIEW_OF:
            return partial(become_view, _VIEW_OF[op])
        if op is aten.copy_.default:
            return partial(_copy_into, self._fallback(op))
        if op is aten.detach_.default:
            return lambda op, wrapper: wrapper
        # These arrive only where autograd is off, as in inference mode.
        if _is_always_composite(op):
            return run_composite
        if is_composite(op, on_cuda=False) or is_composite(op, on_cuda=True):
            return partial(_by_device, self._fallback(op))
        return self._fallback(op)

    def _fallback(self, op: Operator) -> Handler:
        cls = self._cls
        if cls._fallback in ("unwrap", "rewrap"):
            return partial(run_unwrapped, cls, cls._fallback == "rewrap")
        if cls._fallback == "decompose" and op in core_decompositions():
            return partial(_decompose, cls)
        return partial(_refuse, cls)


def overloads_of(target: object) -> list[Operator]:
    """The operators that an argument of `implements` stands for."""
    if isinstance(target, OperatorPacket):
        ops = [getattr(target, name) for name in target.overloads()]
    elif isinstance(target, Operator):
        ops = [target]
    else:
        raise SubclassError(
            f"implements() takes operators, but got {target!r}. Name one under torch.ops, such as "
            "torch.ops.aten.mm or torch.ops.aten.add.Tensor."
        )
    ops = [op for op in ops if not _is_always_composite(op)]
    # An `out=` overload that is left over would not catch the calls that the author has in mind.
    if not ops or (len(ops) == 1 and ops[0] is not target and ops[0] is getattr(target, "out", 0)):
        raise SubclassError(
            f"PyTorch replaces {target} by other operators before a subclass sees it, so the "
            "handler would never run. Register those operators; fallback='raise' names each one."
        )
    return ops


def _is_always_composite(op: Operator) -> bool:
    return is_composite(op)


def _by_device(fallback: Handler, op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """For an operator that has a kernel on one device only, as `rms_norm`'s has on CUDA."""
    on_cuda = any(tensor.is_cuda for tensor in tensors_in(args))
    return (run_composite if is_composite(op, on_cuda=on_cuda) else fallback)(op, *args, **kwargs)


def _convert(fallback: Handler, op: Operator, wrapper: WrapperTensor, **options: Any) -> Any:
    handler = FIELDWISE[op] if can_cast_fields(wrapper, options.get("dtype")) else fallback
    return handler(op, wrapper, **options)


def _copy_into(fallback: Handler, op: Operator, target: Any, source: Any, *rest: Any) -> Any:
    if not can_copy_fields(target, source):
        return fallback(op, target, source, *rest)
    copy_fields(target, source, *rest)
    return target


def _decompose(cls: type[WrapperTensor], op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    result = core_decompositions()[op](*args, **kwargs)
    return _refuse(cls, op) if result is NotImplemented else result


def _refuse(cls: type[WrapperTensor], op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    detail = ", which has no decomposition" if cls._fallback == "decompose" else ""
    raise SubclassError(
        f"{cls.__name__} does not implement {op}{detail}. {how_to_register(cls, op)}\n"
        f"Or choose a fallback: `class {cls.__name__}(WrapperTensor, fallback='unwrap')`."
    )
