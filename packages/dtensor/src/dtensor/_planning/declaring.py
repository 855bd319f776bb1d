"""How rules, and the other fields of operators' records, are declared."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, overload

import torch

from dtensor._caches import forget_all
from dtensor._errors import ShardingError
from dtensor._planning.call import Call
from dtensor._planning.options import Options
from dtensor._planning.record import DEFAULTS, OF_THE_RULE, Key, declared, records
from dtensor._planning.schema import describe
from dtensor._planning.signature import Linearity, Signature, check_names, parse
from dtensor._torch import CustomOpDef, Operator, OperatorPacket, custom_overload

Rule = Callable[[Call], Signature | Options | None]
_Rule = TypeVar("_Rule", bound=Callable[..., Signature | Options | None])


def declare(ops: Any, /, **fields: Any) -> None:
    """Set fields in the records of `ops`, or of the operators that a function `ops` accepts."""
    if "rule" in fields:
        fields = {name: DEFAULTS[name] for name in OF_THE_RULE} | fields
    for key in [ops] if isinstance(ops, FunctionType) else keys_of(ops):
        declared[key] = declared.get(key, {}) | fields
    records.clear()
    forget_all()


@overload
def rule(ops: Any, /, **options: Any) -> Callable[[_Rule], _Rule]: ...
@overload
def rule(ops: Any, signature: str, /, **options: Any) -> None: ...
def rule(ops: Any, signature: str | None = None, /, **options: Any) -> Any:
    """Give operators a built-in rule, and those `options` that are fields of `Record`.

    The other options go to the `Signature`, or to the decorated function, after the call.
    """
    fields = {name: options.pop(name) for name in DEFAULTS.keys() & options.keys()}

    def register(function: _Rule) -> _Rule:
        declare(ops, rule=functools.partial(function, **options), **fields)
        return function

    if signature is None:
        return register
    declare(ops, rule=fixed_rule(ops, signature, options), **{"blind_to": "all sizes"} | fields)
    return None


def fixed_rule(ops: Any, text: str | None, options: dict[str, Any]) -> Rule:
    """The rule that always gives the signature `text`."""
    if text is None:
        raise ShardingError(
            f"rule() got {', '.join(options)} but no signature. Where it decorates a function, "
            "pass them to the Signature that the function returns."
        )
    keys, signature = keys_of(ops), Signature(text, **options)
    for key in keys:
        if isinstance(key, Operator | OperatorPacket):
            _check_arguments(key, text, signature)
    return lambda call: signature


def _check_arguments(key: Operator | OperatorPacket, text: str, signature: Signature) -> None:
    ops = [key] if isinstance(key, Operator) else [getattr(key, name) for name in key.overloads()]
    tensors = list(dict.fromkeys(name for op in ops for name in describe(op).tensors))
    if (count := len(parse(text)[0])) > len(tensors):
        raise ShardingError(
            f"The signature {text!r} has {count} operands. Give one for each tensor argument of "
            f"{key}: {', '.join(tensors)}."
        )
    for option in ("linear", "added", "unread"):
        if not isinstance(names := getattr(signature, option), Linearity):
            check_names(option, names, tensors, f"tensor arguments of {key}")
    if signature.anchor is not None:
        check_names("anchor", [signature.anchor], tensors, f"tensor arguments of {key}")


def keys_of(ops: Any) -> list[Key]:
    if isinstance(ops, Operator | OperatorPacket | torch.Tag):
        return [ops]
    if isinstance(ops, CustomOpDef):
        return [custom_overload(ops)]
    if isinstance(ops, list | tuple | set):
        return [key for entry in ops for key in keys_of(entry)]
    raise ShardingError(
        f"{ops!r} is not an operator. Name one from torch.ops, such as torch.ops.aten.mm."
    )
