"""`PythonState`: undoes what a run on fake tensors has done to real objects."""

import gc
from collections.abc import Callable, Iterable
from typing import Any, Self, final

import torch
from torch import Tensor, nn

from proxy_trace._formulas import SYMBOLIC
from proxy_trace._state.holders import Entries, Holder, Parts, Randomness, differences
from proxy_trace._state.reach import (
    CACHED_FUNCTION,
    Reach,
    python_generators,
    torch_generators,
)
from subclass_core._internals import FakeTensor, unrecorded

_STATEFUL = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, Tensor)


@final
class PythonState:
    """The objects that a call can reach, as they are now. A `with` block puts them back at its end.

    They are found through attributes, containers, closures, and the globals and methods that the
    code names. The arguments, modules, optimizers and random generators are put back whole, with
    all that they hold. The function's other variables, and a log that a hook appends to, keep
    what was written to them unless that includes a fake tensor. Tensors' elements are not saved.

    Args:
        fn: A function or a module.
        *args: For `fn`.
        **kwargs: For `fn`.

    Example:
        >>> from torch import nn
        >>> from proxy_trace import PythonState
        >>> model = nn.Sequential(nn.Dropout(0.5))
        >>> with PythonState(model):
        ...     model[0].p, model.note = 0.1, "changed"
        >>> model[0].p, hasattr(model, "note")
        (0.5, False)
    """

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._fn, self._arguments = fn, [*args, *kwargs.values()]
        self._replaced: set[Holder] = set()
        unnamed = (fn, *args, *torch_generators(), *python_generators())
        with unrecorded():
            self._reach = Reach().search([*(("", value) for value in unnamed), *kwargs.items()])
        self._misses = {f: f.cache_info().misses for _, f in self.find(CACHED_FUNCTION)}

    def find(self, kind: type) -> list[tuple[str, Any]]:
        """The instances of a class, nearest first, each with the name that it was found under.

        Args:
            kind: The class.
        """
        return list(self._reach.instances(kind))

    def replace(self, substitute: Callable[[Any], Any]) -> None:
        """Put `substitute(value)` in the place of each value and key, until the block ends.

        Args:
            substitute: Returns its argument to keep it. It is not given the insides of a tensor.
        """
        for _, value in list(self._reach.objects.values()):
            if issubclass(type(value), Tensor):
                continue
            for holder in self._reach.holders[id(value)]:
                if holder.is_searched and type(holder) is not Parts:
                    now = holder.read()
                    new = {substitute(key): substitute(entry) for key, entry in now.items()}
                    if differences(now, new):
                        self._replaced.add(holder)
                        holder.write(new)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with unrecorded():
            for holder in self._to_restore():
                holder.write(holder.before)
            for function, misses in self._misses.items():
                # The collector is the only way to look into such a cache.
                is_filled = function.cache_info().misses != misses
                if is_filled and self._holds_fake(gc.get_referents(function)):
                    function.cache_clear()

    def _to_restore(self) -> list[Holder]:
        reach = self._reach
        changes = reach.changes()
        chosen = self._replaced | {h for h in changes if type(h) is Randomness}
        if changes.keys() <= chosen:
            return list(changes)
        stateful = [value for _, value in reach.instances(_STATEFUL)]
        held = reach.held_by([*self._arguments, *stateful], into_logs=False)
        chosen.update(h for h in changes if h in held and not _only_logs(h, changes[h]))
        leaking = {h for h in changes.keys() - chosen if self._holds_fake(changes[h].values())}
        if leaking:  # A flag that says that a cache is filled must go with the cache.
            chosen.update(leaking, reach.held_by([self._fn]))
        return [holder for holder in changes if holder in chosen]

    def _holds_fake(self, values: Iterable[Any]) -> bool:
        return any(self._reach.new_within(values).instances((FakeTensor, *SYMBOLIC)))


def _only_logs(holder: Holder, changes: Entries) -> bool:
    return bool(changes) and all(map(holder.is_log, changes))
