"""Giving a parameter's place to a DTensor, so that its hooks, ties and optimizers follow."""

import gc
import sys
from collections.abc import Iterable
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.optim import Optimizer

import funcol
from dtensor._conversion.gradients import take_over_hooks
from dtensor._conversion.optimizer_state import cut_like, cut_moments
from dtensor._errors import ShardingError
from dtensor._moves.packed import is_packed
from dtensor._runtime.labels import born
from dtensor._tensor import DTensor
from dtensor._torch import children_of, parameters_of

Slot = tuple[nn.Module, str]
"""Where a parameter is registered."""


def inherit(heir: nn.Parameter, former: nn.Parameter) -> None:
    """Give the new parameter `heir` the hooks, attributes and gradient of `former`."""
    _inherit(heir, former, former.grad, vars(former))


def refill(parameter: nn.Parameter, value: DTensor) -> None:
    """Make this very parameter hold `value`, with no gradient.

    Raises:
        RuntimeError: It has to change its class or leave the meta device, and a graph holds it.
    """
    parameter.grad, value = None, born(value)
    if isinstance(parameter, DTensor) and parameter.is_meta == value.is_meta:
        parameter.data = value
    else:
        attributes = vars(parameter)
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        _inherit(parameter, parameter, None, attributes)


def _inherit(heir: Any, former: Tensor, grad: Tensor | None, attributes: dict[str, Any]) -> None:
    state = {*DTensor._fields.names, *DTensor._fields.transient}
    if is_packed(former):  # Its attributes are its values.
        state |= vars(former.detach()).keys()
    for name in attributes.keys() - state:
        vars(heir).setdefault(name, attributes[name])
    take_over_hooks(heir, former)
    if grad is not None:
        heir.grad = cut_like(heir, grad.to_dense() if grad.is_sparse else grad)


def slots_in(modules: Iterable[nn.Module]) -> dict[int, list[Slot]]:
    """Where each parameter of these very modules is registered, by its identity."""
    slots: dict[int, list[Slot]] = {}
    for layer in modules:
        for name, parameter in parameters_of(layer).items():
            if parameter is not None:
                slots.setdefault(id(parameter), []).append((layer, name))
    return slots


@final
class Holders:
    """The modules and optimizers, anywhere in the program, that hold parameters of some modules.

    A module does not know its parents. So if anything else refers to one of its parameters, the
    garbage collector's list of objects is searched, which takes up to a tenth of a second.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        inside = dict.fromkeys(layer for module in modules for layer in module.modules())
        self._slots = slots_in(inside)
        # Where optimizers list each parameter, by its identity.
        self._listed: dict[int, list[tuple[Optimizer, list[Tensor], int]]] = {}
        self._strangers: set[nn.Module] = set()
        if any(map(_is_held_elsewhere, self._slots.values())):
            self._search(inside)

    def _search(self, inside: dict[nn.Module, None]) -> None:
        # By type, because `isinstance` would run the code of proxies and lazy modules.
        objects = gc.get_objects()
        kinds = {
            kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | Optimizer)
        }
        found = [each for each in objects if type(each) in kinds]
        for optimizer in found:
            for group in vars(optimizer).get("param_groups", ()):
                for place, parameter in enumerate(listed := group["params"]):
                    self._listed.setdefault(id(parameter), []).append((optimizer, listed, place))
        others = [each for each in found if "_modules" in vars(each) and each not in inside]
        owners = [m for m in others if not self._slots.keys().isdisjoint(slots_in([m]))]
        if not owners:
            return
        relatives = _relatives(inside, others)
        # A graph that was traced from the model is a record of it, and no part of it.
        graphs = (m for m in others if isinstance(m, GraphModule) and m not in relatives)
        recorded = {layer for graph in graphs for layer in graph.modules()} - relatives
        tables = {id(parameters_of(layer)) for layer in inside}  # A shallow copy shares one.
        owners = [m for m in owners if m not in recorded and id(parameters_of(m)) not in tables]
        for key, slots in slots_in(owners).items():
            self._slots.get(key, []).extend(slots)
        if funcol.is_simulating():
            self._strangers = set(owners) - relatives

    def check(self, parameter: nn.Parameter, path: str) -> None:
        """Raise unless `replace` can keep the ties of `parameter`."""
        for owner, name in self._slots.get(id(parameter), ()):
            if owner in self._strangers:
                raise ShardingError(
                    f"Cannot shard {path!r}. It is tied to {type(owner).__name__}.{name}, which is "
                    "part of no model with it, and so may be another simulated rank's. Put both "
                    "in one module, such as an nn.ModuleList; or give each rank a copy of it."
                )

    def replace(self, parameter: nn.Parameter, successor: nn.Parameter) -> list[Slot]:
        """Put `successor` wherever `parameter` is, and return those places."""
        slots = self._slots.pop(id(parameter), [])
        wanted = (id(parameter), id(successor))
        slots = [(owner, n) for owner, n in slots if id(parameters_of(owner).get(n)) in wanted]
        self._slots.setdefault(id(successor), []).extend(slots)
        for owner, name in slots:
            setattr(owner, name, successor)
        places = self._listed.pop(id(parameter), [])
        self._listed.setdefault(id(successor), []).extend(places)
        for optimizer, listed, place in places:
            if listed[place] is parameter:
                listed[place] = successor
            if parameter in optimizer.state:
                optimizer.state[successor] = state = optimizer.state.pop(parameter)
                cut_moments(successor, state)
        return slots


def _is_held_elsewhere(slots: list[Slot]) -> bool:
    table, name = parameters_of(slots[0][0]), slots[0][1]
    # Shallow copies of a module share one table. A new object shows what the count itself adds.
    places = {(id(parameters_of(owner)), key) for owner, key in slots}
    lone = {name: object()}
    return sys.getrefcount(table[name]) - len(places) > sys.getrefcount(lone[name]) - 1


def _relatives(inside: Iterable[nn.Module], others: list[nn.Module]) -> set[nn.Module]:
    """The modules that are part of a model with one of `inside`."""
    family = set(inside)
    while parents := [
        m for m in others if m not in family and not family.isdisjoint(children_of(m).values())
    ]:
        family.update(parents)
    return {layer for module in family for layer in module.modules()}
