"""The way of an ordinary call: look up this rank's step by the call's metadata, and run it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from dtensor._caches import new_table, recall, remember
from dtensor._dispatch import families, view_families
from dtensor._dispatch.decomposed import bind_decomposition
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.sizes import SYMBOLS
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.plan import Plan, make_plan
from dtensor._rng.calls import draws
from dtensor._runtime import replay
from dtensor._runtime.dense import refuse_sparse
from dtensor._runtime.plain import keep_gradient_plain
from dtensor._runtime.rule_check import check_rule
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.steps import DirectStep, bind, wrap_results
from dtensor._runtime.views import Step
from dtensor._torch import Operator, kernel_of

Handler = Callable[[type[Sharded], Operator, Sequence[Any], dict[str, Any]], Any]
"""A way for an operator to go: from the class, the operator and its arguments to its result."""

_plans: dict[Any, Plan] = new_table()
_steps: dict[Any, Step] = new_table()

_get_default_dtype = torch.get_default_dtype
_NO_KWARGS: dict[str, Any] = {}


def run_planned(
    cls: type[Sharded], op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    key: list[Any] = [get_rank(), id(op), _get_default_dtype()]
    local_args, local_kwargs = _localized(cls, op, args, key), _NO_KWARGS
    if kwargs:
        key += kwargs
        local_kwargs = dict(zip(kwargs, _localized(cls, op, kwargs.values(), key), strict=True))
    try:
        step = _steps[tuple(key)]
    except (KeyError, TypeError):
        step = functools.partial(_first_call, cls, op, tuple(key))
    if type(step) is DirectStep:
        _hand_over(step, op, args, kwargs)
    return step(args, kwargs, local_args, local_kwargs)


def _hand_over(step: DirectStep, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    # A recipe would repeat a random call without the ranks' agreeing on a generator state.
    if not draws(op, args, kwargs):
        replay.learn((id(op), is_pointwise(op), tuple(args), kwargs), step.recipe)


def is_pointwise(op: Operator) -> bool:
    """Such an operator's plan holds for any float, as an optimizer's changing step sizes need."""
    return torch.Tag.pointwise in op.tags


def _localized(cls: type[Sharded], op: Operator, args: Any, key: list[Any]) -> list[Any]:
    """What the local operator gets for `args`. Adds to `key` all that a plan may depend on."""
    local = []
    for arg in args:
        kind = type(arg)
        if kind is cls:
            key.append(arg._layout)
            arg = arg._local_tensor if arg._memory is None else arg._current()
        elif kind is int or arg is None:
            key.append(arg)
        elif kind is list or kind is tuple:
            if arg and type(arg[0]) is int:
                key.append(tuple(arg))
            else:
                key.append((list, len(arg)))
                arg = _localized(cls, op, arg, key)
        elif kind is float and is_pointwise(op):
            key.append(float)
        elif isinstance(arg, Tensor):
            refuse_sparse(arg, op, "was given")
            key.append((Tensor, arg.shape, arg.stride(), arg.dtype))
            if arg.requires_grad:  # Also with gradients off, as inside an autograd.Function.
                keep_gradient_plain(arg)
        elif kind in SYMBOLS:
            key.append([])  # No cache takes this key. Hashing the symbol would fix its value.
        else:
            key.append(kind if kind is torch.Generator else (kind, arg))
        local.append(arg)
    return local


def _first_call(cls: type[Sharded], op: Operator, key: tuple[Any, ...], *arguments: Any) -> Any:
    """Run a call that has no step yet: by a family's plan if there is one, else by its own."""
    args, kwargs, local_args, local_kwargs = arguments
    rank, family, step = key[0], None, None
    if (view := None if kwargs else view_families.guess(op, args)) is not None:
        step = view_families.step_for(view, cls, op, args, rank)
    elif (family := families.family_of(key)) is not None:
        step, kernel = families.whole_step(family), kernel_of(op)
        if step is None and (found := families.run(family, kernel, local_args, local_kwargs)):
            remember(_steps, key, cast(Step, DirectStep(cls, kernel, found[1])))
            return wrap_results(cls, *found)
    if step is not None:
        return remember(_steps, key, step)(*arguments)
    plan = _find_plan(key[1:], op, args, kwargs)
    first, later = bind(cls, plan, rank)
    if plan.is_last_resort and (decomposed := bind_decomposition(cls, plan, later)):
        first = later = decomposed
    result = first(*arguments)
    remember(_steps, key, later)
    if view is not None:
        view_families.learn(view, plan)
    elif family is not None:
        families.learn(family, plan, rank, later)
    return result


def plan_of(
    cls: type[Sharded], op: Operator, args: Sequence[Any], kwargs: dict[str, Any] = _NO_KWARGS
) -> Plan:
    """The plan of a call, without running it."""
    key: list[Any] = [id(op), _get_default_dtype()]
    _localized(cls, op, args, key)
    key += kwargs
    _localized(cls, op, kwargs.values(), key)
    return _find_plan(tuple(key), op, args, kwargs)


def direct_step_of(op: Operator, args: Sequence[Any]) -> DirectStep | None:
    """The step that this call has just taken, if nothing moved and it gave one tensor."""
    key: list[Any] = [get_rank(), id(op), _get_default_dtype()]
    _localized(type(args[0]), op, args, key)
    step: Any = recall(_steps, tuple(key))
    return step if type(step) is DirectStep and isinstance(step.results, Layout) else None


def _find_plan(key: Any, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    if (plan := recall(_plans, key)) is None:
        check_rule(plan := make_plan(call_of(op, args, kwargs)))
        remember(_plans, key, plan)
    return plan


def call_of(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """A call as rules see it. Plain tensors count as replicated on the first DTensor's mesh."""
    mesh = next(arg._layout.mesh for arg in flattened((args, kwargs)) if isinstance(arg, Sharded))

    def described(arg: Any) -> Any:
        if isinstance(arg, Sharded):
            return arg._layout
        return replicated_layout(arg, mesh) if isinstance(arg, Tensor) else arg

    return Call(op, *map_nested(described, (args, kwargs)))
