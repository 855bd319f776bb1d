"""Keeping a graph from running on another rank or back end, or under other rules, than it was for.

A graph holds one rank's slices, one back end's collectives and what the rules made of each call.
Dynamo does not see them being chosen, since that happens below the operators that it records.
"""

from typing import Any

import torch

import funcol
from dtensor._caches import forget_all
from dtensor._layout.expiry import guard_on_generation
from dtensor._torch.dynamo import (
    guard_on_result,
    is_dynamo_active,
    is_dynamo_tracing,
    operators_and_values,
    when_traced,
)
from subclass_core import Fingerprint, add_to_cache_key, release_of

users_rules: dict[Any, Fingerprint] = {}
"""The rules that no release covers, by their keys in the table, which fills this."""


_planned_under: list[str] = []

_BUILT_IN = ("aten", "prims", "dtensor", "shardwise", "funcol_native", "funcol_legacy")


def situation() -> tuple[Any, ...]:
    """All that a graph depends on, apart from its inputs."""
    return _place(), *_digests(users_rules)


def _place() -> tuple[int, int, bool] | None:
    if not funcol.is_initialized():
        return None
    return funcol.get_rank(), funcol.get_world_size(), funcol.native_funcol_enabled()


def _digests(keys: Any) -> list[str]:
    return sorted([users_rules[key].digest() for key in list(keys)])


def cache_key() -> str:
    """What the disk cache must tell apart: the `situation`, and the code that traces the graph."""
    rules = [] if is_dynamo_active() else _digests(users_rules)  # Else `_key_by_rules`.
    return repr((_place(), rules, *map(release_of, ("dtensor", "funcol", "subclass_core"))))


def _key_by_rules(module: torch.fx.GraphModule) -> None:
    """Only a custom operator or another subclass can lead to a custom operator, in either pass."""
    operators, values = operators_and_values(module)
    packages = {
        type(value).__module__.partition(".")[0] for value in values if torch.is_tensor(value)
    }
    is_closed = all(map(_is_built_in, operators)) and packages <= {"torch", "dtensor"}
    reached = filter(_is_built_in, list(users_rules)) if is_closed else users_rules
    vars(module)["_rules_within_reach"] = repr(_digests(reached))


def _is_built_in(key: Any) -> bool:
    return isinstance(key, torch.Tag) or str(key).partition(".")[0] in _BUILT_IN


def _forget_outdated_plans() -> None:
    """A plan from before a change to what a rule reads must not be stored under the new key."""
    if (digests := _digests(users_rules)) != _planned_under:
        _planned_under[:] = digests
        forget_all()


def guard_on_situation() -> None:
    """If Dynamo is making a graph on this thread, tie that graph to the present `situation`."""
    if is_dynamo_active():
        _forget_outdated_plans()
        add_to_cache_key(cache_key())
        if is_dynamo_tracing() and when_traced(_key_by_rules):
            guard_on_result(situation)
            guard_on_generation()
