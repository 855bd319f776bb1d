"""The table of sharding rules."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from dtensor._errors import ShardingError
from dtensor._planning import cache
from dtensor._planning.call import Call
from dtensor._planning.options import Options
from dtensor._planning.schema import describe, functional_variant
from dtensor._planning.signature import Linearity, Signature, check_names, parse
from dtensor._torch import CustomOpDef, Operator, OperatorPacket, custom_overload

Rule = Callable[[Call], Signature | Options | None]
_Rule = TypeVar("_Rule", bound=Rule)

rules: dict[Operator | OperatorPacket | torch.Tag, Rule] = {}
"""An overload's own rule counts first, then that of all its overloads, then that of a tag."""

_overloads: dict[OperatorPacket, list[Operator]] = {}


@overload
def rule(ops: Any, /) -> Callable[[_Rule], _Rule]: ...
@overload
def rule(ops: Any, signature: str, /, **options: Any) -> None: ...
def rule(ops: Any, signature: str | None = None, /, **options: Any) -> Any:
    """Say how operators may be sharded. It replaces any earlier rule for them.

    Their in-place and `out=` variants follow. A custom operator also needs a fake kernel
    (`register_fake`), from which the planner learns the shapes of its results.

    Args:
        ops: An overload such as `aten.add.Tensor`, all overloads such as `aten.add`, a
            `torch.library.custom_op`, or a list of these.
        signature: The text of a `Signature`. Without it, `rule` decorates a function from a
            `Call` to a `Signature`, or to None where the call must run on whole tensors.
        **options: The other fields of the `Signature`.

    Raises:
        ShardingError: `ops` is not an operator, or the signature cannot be read, or it names an
            argument or a factor that does not exist.

    Example:
        >>> import torch, funcol
        >>> from dtensor import SEPARATE, Shard, distribute_tensor, init_device_mesh, rule
        >>> @torch.library.custom_op("example::inner", mutates_args=())
        ... def inner(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        ...     return (x * y).sum()
        >>> @inner.register_fake
        ... def _(x, y):
        ...     return x.new_empty(())
        >>> rule(inner, "k, k ->", linear=SEPARATE)
        >>> def main():
        ...     x = distribute_tensor(torch.arange(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        ...     result = inner(x, x)
        ...     return result.placements, result.to_local().item(), result.item()
        >>> funcol.simulate(main, 2)[1]
        ((Partial(reduce_op='sum'),), 13, 14)
    """
    keys = _keys(ops)

    def register(function: _Rule) -> _Rule:
        for key in keys:
            if isinstance(key, OperatorPacket):
                for earlier in _overloads.pop(key, ()):
                    rules.pop(earlier, None)
            elif isinstance(key, Operator):
                _overloads.setdefault(key.overloadpacket, []).append(key)
            rules[key] = function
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


def _keys(ops: Any) -> list[Operator | OperatorPacket | torch.Tag]:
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
    variant = functional_variant(op) if describe(op).is_inplace else None
    candidates = [op] if variant is None else [op, variant]
    keys: list[Any] = [key for each in candidates for key in (each, each.overloadpacket)]
    keys += [tag for each in candidates for tag in each.tags]
    return next((rules[key] for key in keys if key in rules), None)
