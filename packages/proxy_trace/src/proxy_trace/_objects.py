"""Looks inside Python objects that are not containers, for what a graph could have kept."""

import operator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from proxy_trace._checks import same_value
from proxy_trace._formulas import SYMBOLIC


@dataclass(frozen=True)
class Snapshot:
    """The tensors that an object reaches, and the numbers and strings in its own attributes."""

    tensors: list[torch.Tensor]
    scalars: dict[str, Any]

    @staticmethod
    def of(value: object) -> "Snapshot":
        own = attributes_of(value).items()
        scalars = {name: item for name, item in own if isinstance(item, int | float | str)}
        return Snapshot(tensors_within(value), scalars)

    def describes(self, value: object) -> bool:
        """A scalar that was absent or None does not count: it is most likely a cache."""
        now = Snapshot.of(value)
        return (
            len(now.tensors) == len(self.tensors)
            and all(map(operator.is_, now.tensors, self.tensors))
            and all(same_value(now.scalars.get(name), old) for name, old in self.scalars.items())
        )


def attributes_of(value: object) -> dict[str, Any]:
    """An object's own attributes, those in slots too."""
    if isinstance(value, type | ModuleType):
        return {}
    state = object.__getstate__(value)
    parts: Any = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def tensors_within(root: object) -> list[torch.Tensor]:
    """The tensors that can be reached from `root` through containers and attributes."""
    return instances_within(root, (torch.Tensor,))


def instances_within(root: object, kinds: tuple[type, ...]) -> list[Any]:
    """The values of these kinds that can be reached from `root`, without entering a tensor."""
    pending, seen, found = [root], set(), []
    while pending:
        value = pending.pop()
        if isinstance(value, kinds):
            found.append(value)
        elif isinstance(value, slice):
            pending += (value.start, value.stop, value.step)
        elif id(value) not in seen and not isinstance(value, (torch.Tensor, *SYMBOLIC)):
            seen.add(id(value))
            if isinstance(value, dict):
                pending += value.values()
            elif isinstance(value, list | tuple | set | frozenset):
                pending += value
            pending += attributes_of(value).values()
    return found
