"""How users give an operator a rule: as a signature, or as PyTorch's list of placements."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from dtensor._layout.guards import users_rules
from dtensor._planning.call import Call
from dtensor._planning.declaring import Rule, declare, fixed_rule, keys_of
from dtensor._planning.options import Options
from dtensor._planning.record import declared
from subclass_core import Fingerprint

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Rule = TypeVar("_Rule", bound=Rule)


@overload
def rule(ops: Any, /, *, check: bool = True) -> Callable[[_Rule], _Rule]: ...
@overload
def rule(ops: Any, signature: str, /, *, check: bool = True, **options: Any) -> None: ...
def rule(ops: Any, signature: str | None = None, /, *, check: bool = True, **options: Any) -> Any:
    """Say how operators may be sharded. It replaces any earlier rule for them.

    Their in-place and `out=` variants follow. A custom operator also needs a fake kernel
    (`register_fake`), from which the planner learns the shapes of its results.

    Args:
        ops: An overload such as `aten.add.Tensor`, all overloads such as `aten.add`, a
            `torch.library.custom_op`, or a list of these.
        signature: The text of a `Signature`. Without it, `rule` decorates a function from a
            `Call` to a `Signature`, or to None where the call must run on whole tensors.
        check: Whether to try each new plan on made-up values, and refuse the rule if the result
            is not the operator's. An operator that draws random numbers then runs whole. Turn it
            off for a kernel that cannot take such values, or whose shards may draw for themselves.
        **options: The other fields of the `Signature`.

    Raises:
        ShardingError: `ops` is not an operator, or the signature cannot be read, or it names an
            argument or a factor that does not exist. A false rule raises at a call of `ops`.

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
    named = keys_of(ops)

    def register(function: _Rule) -> _Rule:
        def unless_it_draws(call: Call) -> Any:
            """A kernel numbers its draws by its local tensors, so only whole ones will do."""
            is_off = 0 in (call.get("dropout_p"), call.get("dropout"))
            draws = call.op.namespace != "aten" and call.record.is_random and not is_off
            return None if draws else function(call)

        # Each new length of a split dimension is checked too, and a function may read any size.
        blind_to = "no size" if signature is None else "unsplit sizes"
        entered = unless_it_draws if check else function
        # A rule for all overloads replaces those that single ones have.
        keys = [*named, *(op for op in declared if getattr(op, "overloadpacket", None) in named)]
        declare(keys, rule=entered, is_checked=check, blind_to=blind_to)
        users_rules.update({key: Fingerprint(key, entered, check) for key in keys})
        return function

    if signature is None and not options:
        return register
    register(fixed_rule(ops, signature, options))
    return None


def register_sharding(op: Any, *, check: bool = True) -> Callable[[_Function], _Function]:
    """Decorate a function that lists the placements in which `op` may run on local tensors.

    The function takes the operator's arguments, with a layout (`shape`, `ndim`, `dtype`,
    `placements`, `mesh`) for each tensor. It returns pairs of a list for the results and a list
    for the arguments, with one placement for each tensor and None for anything else. Each mesh
    dimension takes the pair that is cheapest for it; all replicated is always allowed.

    Args:
        op: As `ops` of `rule`, which says the same more briefly and also covers units and periods.
        check: As for `rule`.

    Raises:
        ShardingError: `op` is not an operator. A false pair, or one that does not fit, raises at
            a call of `op`.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Shard, distribute_tensor, init_device_mesh, register_sharding
        >>> @torch.library.custom_op("example::row_sums", mutates_args=())
        ... def row_sums(x: torch.Tensor) -> torch.Tensor:
        ...     return x.sum(1)
        >>> @row_sums.register_fake
        ... def _(x):
        ...     return x.new_empty(x.shape[0])
        >>> @register_sharding(row_sums)
        ... def _(x):
        ...     return [([Shard(0)], [Shard(0)])]
        >>> def main():
        ...     mesh = init_device_mesh("cpu", (2,))
        ...     x = distribute_tensor(torch.tensor([[1, 2], [3, 4]]), mesh, [Shard(0)])
        ...     return row_sums(x).to_local()
        >>> funcol.simulate(main, 2)
        [tensor([3]), tensor([7])]
    """

    def register(function: _Function) -> _Function:
        def options(call: Call) -> Options:
            # The dispatcher leaves out trailing arguments that have their defaults.
            rest = [name for name in call.schema.positional if name not in call.kwargs]
            args = [call[name] for name in rest]
            return Options(list(function(*args, **call.kwargs)))

        rule(op, check=check)(options)
        return function

    return register
