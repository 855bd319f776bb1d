"""The table of sharding rules."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from dtensor import _caches as cache
from dtensor._errors import ShardingError
from dtensor._layout.guards import users_rules
from dtensor._planning.call import Call
from dtensor._planning.options import Options
from dtensor._planning.schema import describe, functional_variant
from dtensor._planning.signature import Linearity, Signature, check_names, parse
from dtensor._torch import CustomOpDef, Operator, OperatorPacket, custom_overload
from subclass_core import Fingerprint

Rule = Callable[[Call], Signature | Options | None]
_Rule = TypeVar("_Rule", bound=Rule)

Key = Operator | OperatorPacket | torch.Tag


rules: dict[Key, Rule] = {}
"""An overload's own rule counts first, then that of all its overloads, then that of a tag."""

_checked: dict[Key | None, bool] = {}
_overloads: dict[OperatorPacket, list[Operator]] = {}


@overload
def rule(ops: Any, /) -> Callable[[_Rule], _Rule]: ...
@overload
def rule(ops: Any, signature: str, /, **options: Any) -> None: ...
def rule(ops: Any, signature: str | None = None, /, **options: Any) -> Any:
    """Give operators a built-in rule. It takes what `dtensor.rule` does."""
    return registering(ops, signature, options, _enter)


def registering(
    ops: Any, signature: str | None, options: dict[str, Any], enter: Callable[[Key, Rule], None]
) -> Any:
    """Carry out a call of `rule`, with `enter` for each key of the table."""
    keys = _keys(ops)

    def register(function: _Rule) -> _Rule:
        for key in keys:
            enter(key, function)
        cache.forget_all()
        return function

    if signature is None:
        if options:
            raise ShardingError(
                f"rule() got {', '.join(options)} but no signature. Where it decorates a function, "
                "pass them to the Signature that the function returns."
            )
        return register
    fixed = Signature(signature, **options)
    for key in keys:
        if not isinstance(key, torch.Tag):
            _check_arguments(key, signature, fixed)
    register(size_blind(lambda call: fixed))
    return None


def _enter(key: Key, function: Rule) -> None:
    if isinstance(key, OperatorPacket):
        for earlier in _overloads.pop(key, ()):
            rules.pop(earlier, None)
            users_rules.pop(earlier, None)
    elif isinstance(key, Operator):
        _overloads.setdefault(key.overloadpacket, []).append(key)
    rules[key] = function


def enter_users_rule(key: Key, function: Rule, *, check: bool) -> None:
    _enter(key, function)
    _checked[key], users_rules[key] = check, Fingerprint(key, function, check)


def is_checked(op: Operator) -> bool:
    """Whether the rule of `op` is a user's, and must be tried on values before it is believed."""
    return bool(_checked) and _checked.get(_key_for(op), False)


def size_blind(function: _Rule) -> _Rule:
    """Mark a rule whose choice never depends on how long a split dimension is.

    A plan that just runs the operator then serves other lengths too; see `_dispatch/families.py`.
    """
    vars(function)["is_size_blind"] = True
    return function


def is_size_blind(function: Rule | None) -> bool:
    return getattr(function, "is_size_blind", False)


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


def _keys(ops: Any) -> list[Key]:
    if isinstance(ops, Operator | OperatorPacket | torch.Tag):
        return [ops]
    if isinstance(ops, CustomOpDef):
        return [custom_overload(ops)]
    if isinstance(ops, list | tuple | set):
        return [key for entry in ops for key in _keys(entry)]
    raise ShardingError(
        f"{ops!r} is not an operator. Name one from torch.ops, such as torch.ops.aten.mm."
    )


def rule_for(op: Operator) -> Rule | None:
    """The rule of `op`. An in-place operator with none has that of its functional variant."""
    return None if (key := _key_for(op)) is None else rules[key]


def _key_for(op: Operator) -> Key | None:
    variant = functional_variant(op) if describe(op).is_inplace else None
    candidates = [op] if variant is None else [op, variant]
    keys: list[Any] = [key for each in candidates for key in (each, each.overloadpacket)]
    keys += [tag for each in candidates for tag in each.tags]
    return next((key for key in keys if key in rules), None)
