"""Putting gathered tensors in the slots of a unit's sharded parameters, for a while."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, final

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dtensor._api.parameters import Slot
from dtensor._conversion.gradients import is_ours
from dtensor._conversion.optimizer_state import cut_like
from dtensor._tensor import DTensor
from dtensor._torch import PARAMETER_MARK, gradient_hooks, gradient_of, parameters_of, version_of
from dtensor.parallel._fsdp.passes import Pass


class _Rank(threading.local):
    def __init__(self) -> None:
        self.unsharded: weakref.WeakKeyDictionary[Display, None] = weakref.WeakKeyDictionary()


_rank = _Rank()


@final
class Display:
    """What stands in a unit's slots. Passes may overlap, and the latest one's tensors are on top.

    Attributes:
        passes: The tensors of each pass that is shown, with their versions at its start.
        hidden: For each slot that they fill: the parameter at rest, and what stands there now.
        unsharded: The pass that `unshard()` shows.
    """

    def __init__(self) -> None:
        self.passes: dict[Pass, tuple[list[Tensor], list[int]]] = {}
        self.hidden: dict[Slot, tuple[DTensor, Tensor]] = {}
        self.unsharded: Pass | None = None
        # Its tensors, each with its parameter and the gradient that it began with.
        self._stand_ins: list[tuple[Tensor, DTensor, Tensor | None]] = []

    def at_rest(self, slot: Slot) -> Any:
        """The sharded parameter of `slot`, whatever stands there now; None if it is gone."""
        hidden = self.hidden.get(slot)
        return parameters_of(slot[0]).get(slot[1]) if hidden is None else hidden[0]

    def is_gathered(self, slot: Slot) -> bool:
        """Whether a pass stands in `slot`. What `unshard()` shows is not made for any batch."""
        return any(slot in use.slots for use in self.passes if use is not self.unsharded)

    @contextlib.contextmanager
    def showing(self, use: Pass, tensors: list[Tensor]) -> Iterator[None]:
        self.show(use, tensors)
        try:
            yield
        finally:
            self.hide(use)

    def show(self, use: Pass, tensors: list[Tensor]) -> None:
        """Put `tensors` in place of the sharded parameters."""
        self.passes[use] = tensors, list(map(version_of, tensors))
        self._fill_slots(use, tensors)

    def _fill_slots(self, use: Pass, tensors: list[Tensor]) -> None:
        for (owner, name), index in use.slots.items():
            table = parameters_of(owner)
            rest, shown = self.hidden.get((owner, name), (use.gathered.parameters[index],) * 2)
            if table.get(name) is shown:  # Else the program has replaced or removed it.
                table[name] = tensors[index]
                self.hidden[owner, name] = rest, tensors[index]

    def hide(self, use: Pass) -> None:
        if use not in self.passes:
            return
        tensors, versions = self.passes.pop(use)
        while self.hidden:
            (owner, name), (parameter, shown) = self.hidden.popitem()
            if parameters_of(owner).get(name) is shown:
                parameters_of(owner)[name] = parameter
        for other, (others, _) in self.passes.items():
            self._fill_slots(other, others)
        use.gathered.write_back(tensors, versions, use.is_global)

    def hide_all(self) -> None:
        self.end_unsharding()
        for use in list(self.passes):
            self.hide(use)

    def unshard(self, use: Pass, tensors: list[Tensor]) -> None:
        """Show `tensors`, and let them pass for parameters. Leaves would keep their gradients."""
        for tensor, parameter in zip(tensors, use.gathered.parameters, strict=True):
            if type(tensor) is not Tensor:
                vars(tensor)[PARAMETER_MARK] = True
            else:
                tensor.__class__ = nn.Parameter
            if parameter.grad is not None and parameter.dtype == tensor.dtype:
                tensor.grad = parameter.grad  # For clipping and for `zero_grad`.
            self._stand_ins.append((tensor, parameter, gradient_of(tensor)))
        self.unsharded = use
        _rank.unsharded[self] = None
        _reshard_before_steps()
        self.show(use, tensors)

    def end_unsharding(self) -> None:
        """Give the parameters the gradients and hooks that the program has given to those."""
        if (use := self.unsharded) is None:
            return
        stand_ins, self._stand_ins, self.unsharded = self._stand_ins, [], None
        self.hide(use)
        for tensor, parameter, given in stand_ins:
            if (grad := gradient_of(tensor)) is not given:
                parameter.grad = None if grad is None else cut_like(parameter, grad)
            hooks = gradient_hooks(tensor) or {}
            for key in [key for key, hook in hooks.items() if not is_ours(hook)]:
                parameter.register_hook(functools.partial(_unless_removed, hooks, key))


def _unless_removed(hooks: dict[Any, Any], key: Any, grad: Tensor) -> Any:
    return hooks[key](grad) if key in hooks else None


@functools.cache
def _reshard_before_steps() -> None:
    """A step changes the sharded parameters, and would leave the gathered ones stale."""
    register_optimizer_step_pre_hook(_reshard)


def _reshard(*arguments: Any) -> None:
    while not is_dynamo_compiling() and _rank.unsharded:
        display, _ = _rank.unsharded.popitem()
        display.end_unsharding()
