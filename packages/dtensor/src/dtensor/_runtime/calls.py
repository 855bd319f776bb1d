"""The path of a call: its key, the program for that key, and running it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dtensor._caches import new_table, recall, remember
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.plan import Plan, make_plan
from dtensor._planning.record import record_of
from dtensor._runtime import compiled
from dtensor._runtime.decomposed import decomposing
from dtensor._runtime.families import family_of
from dtensor._runtime.lowering import lower, own_kernel
from dtensor._runtime.program import Effect, Program, execute, key_of, programs
from dtensor._runtime.rule_check import check_rule
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.steps import Step, labelled, step_of
from dtensor._torch import Operator

# By a key without its rank, for the ranks that one process simulates.
_plans: dict[Any, Plan] = new_table()


def run(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a call by its operator's rule."""
    if (result := compiled.run(op, tuple(args), kwargs)) is not NotImplemented:
        return result
    key = key_of(record := record_of(op), args, kwargs)
    if (program := recall(programs, key)) is not None:
        return labelled(program.step, record, functools.partial(execute, program), args, kwargs)
    step = step_of(record, args, kwargs)
    return labelled(step, record, functools.partial(_answer_miss, key, step), args, kwargs)


def _answer_miss(
    key: tuple[Any, ...], step: Step | None, op: Operator, args: Sequence[Any], kwargs: Any
) -> Any:
    detour = key[1].detour and key[1].detour(args)
    family = None if detour else family_of(key, args, kwargs)
    if family is not None and (answer := family.answer()) is not None:
        remember(programs, key, answer[0]._replace(step=step))
        return execute(answer[1], op, args, kwargs)
    plan = _plan(key, op, args, kwargs)
    program, first = lower(plan, key[0], args, kwargs)
    if plan.is_last_resort and (decomposed := decomposing(plan, program)) is not None:
        program = first = decomposed
    if detour:
        program, first = (_behind(detour, each, op) for each in (program, first))
    result = execute(first, op, args, kwargs)
    if step is not None and program.kernel is not own_kernel(key[1], args, kwargs):
        step = step._replace(may_send=True)
    remember(programs, key, program._replace(step=step))
    compiled.add_shortcuts(key[1])
    if family is not None:
        family.learn(plan, program)
    return result


def _behind(detour: Callable[..., Any], program: Program, op: Operator) -> Program:
    planned = functools.partial(execute, program)
    return Program(lambda *args, **named: detour(planned, op, args, named), effect=Effect.COMPOSES)


def _plan(key: tuple[Any, ...], op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan:
    if (plan := recall(_plans, key[1:])) is None:
        check_rule(plan := make_plan(call_of(op, args, kwargs)))
        remember(_plans, key[1:], plan)
    return plan


def call_of(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """A call as rules see it. Plain tensors count as replicated on the first DTensor's mesh."""
    mesh = next(arg._layout.mesh for arg in flattened((args, kwargs)) if isinstance(arg, Sharded))

    def described(arg: Any) -> Any:
        if isinstance(arg, Sharded):
            return arg._layout
        return replicated_layout(arg, mesh) if isinstance(arg, Tensor) else arg

    return Call(op, *map_nested(described, (args, kwargs)))
