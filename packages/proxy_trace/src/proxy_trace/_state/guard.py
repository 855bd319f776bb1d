"""The Python state that a graph depends on, and the check that it is still as traced."""

import itertools
from operator import is_
from types import MethodType
from typing import Any, final

import torch
from torch import Tensor, nn

from proxy_trace._checks import same_value
from proxy_trace._errors import TraceError
from proxy_trace._state.holders import (
    ABSENT,
    Attributes,
    Autograd,
    differences,
)
from proxy_trace._state.reach import ATOMS, Reach
from proxy_trace._state.selection import Selection, Usage, Watch, is_module, kind_of


@final
class StateGuard:
    """Made when the function has run, before anything is put back.

    Attributes:
        modules: Those whose `training` flag matters, each with its name and that flag.
        carried: An entry that the function both reads and changes, so that its next call would
            differ from the graph; or None.
        holders: Those that it watches.
    """

    def __init__(self, reach: Reach, roots: list[tuple[str, Any]], usage: Usage) -> None:
        self._constants = usage.constants
        self.modules: list[tuple[str, nn.Module, bool]] = []
        self.carried: str | None = None
        self._watches: list[Watch] = []
        for watch in Selection(reach, usage).watches(roots):
            holder, before = watch.holder, watch.holder.before
            # A scripted module keeps its flag, and the code that reads it, out of sight.
            if is_module(holder) and (watch.matters("training") or "training" not in before):
                training = before.get("training", holder.owner.training)
                self.modules.append((watch.path, holder.owner, training))
            for key, new in holder.changes().items():
                old = before.get(key, ABSENT)
                if not watch.matters(key) or self._is_same(old, new):
                    continue
                if _is_carried(reach, usage, watch, old, new):
                    self.carried = self.carried or watch.label(key)
                watch.filled[key] = kind_of(new)
            watch.is_closed &= not holder.is_reordered()
            if watch.keys or watch.is_closed or watch.names:
                self._watches.append(watch)
        self.holders = [watch.holder for watch in self._watches]
        views = [holder.live() for holder in self.holders]
        self._views = [view for each in views for view in each or ()]
        self._viewless = [w for w, each in zip(self._watches, views, strict=True) if each is None]
        self._objects = [w.holder.owner for w in self._watches if type(w.holder) is Attributes]
        self._forms = list(map(_form, self._constants.values()))
        self._passed: tuple[list[int], list[Any]] | None = None

    def check(self) -> None:
        """Raise if an entry has changed. While none has, this costs no Python step for most."""
        lengths, values = list(map(len, self._views)), list(map(type, self._objects))
        values += itertools.chain.from_iterable(self._views)
        passed = self._passed
        is_known = passed and lengths == passed[0] and all(map(is_, values, passed[1]))
        for watch in self._viewless if is_known else self._watches:
            before = watch.holder.before
            for key, new in differences(before, watch.holder.read()).items():
                old = before.get(key, ABSENT)
                is_free = not watch.matters(key) or watch.is_filling(key, new)
                if not is_free and not self._is_same(old, new):
                    raise changed(watch.label(key), old, new)
            if watch.is_closed and watch.holder.is_reordered():
                raise changed(watch.path, before, watch.holder.owner)
        self._passed = lengths, values
        for tensor, form in zip(self._constants.values(), self._forms, strict=True):
            if _form(tensor) != form:
                raise TraceError(
                    f"A tensor that the function closes over had the shape, dtype and device "
                    f"{form} when it was traced, but now has {_form(tensor)}. Trace again."
                )

    def _is_same(self, old: Any, new: Any) -> bool:
        if issubclass(type(old), Tensor) and issubclass(type(new), Tensor):
            # Of a tensor that no operator took, the function can only have used the metadata.
            is_unused = not any(id(t) in self._constants for t in _tensors_in(old))
            return old is new or (is_unused and _form(old) == _form(new))
        if type(old) is type(new) is tuple:
            return len(old) == len(new) and all(map(self._is_same, old, new))
        return is_same_value(old, new)


def is_same_value(old: Any, new: Any) -> bool:
    is_value = type(old) in ATOMS or type(old) is MethodType or type(old) is torch.Size
    return old is new or (is_value and same_value(old, new))


def changed(label: str, old: Any, new: Any) -> TraceError:
    """The error of a call that finds other state than the trace did."""
    if all(value is ABSENT or type(value) in ATOMS - {bytes} for value in (old, new)):
        what = f"was {old!r} when the function was traced, but is now {new!r}"
    else:
        verb = "added" if old is ABSENT else "removed" if new is ABSENT else "replaced or changed"
        what = f"has been {verb} since the function was traced"
    return TraceError(
        f"`{label}` {what}. The graph holds only for the state that it was traced in: trace "
        "again, or put that state back."
    )


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return (None if tensor.is_nested else tensor.shape), tensor.dtype, tensor.device


def _tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in Reach().new_within([value]).instances(Tensor)]


def _is_carried(reach: Reach, usage: Usage, watch: Watch, old: Any, new: Any) -> bool:
    """Whether a change that the function made is more than the filling of a cache."""
    if type(watch.holder) is Autograd:
        return False
    if old is ABSENT and isinstance(watch.holder.owner, list) and type(new) in ATOMS:
        return True
    if earlier := _tensors_in(old):
        return any(id(tensor) in usage.constants for tensor in earlier)
    if not (old is None or old is ABSENT or (isinstance(old, list | tuple | dict) and not old)):
        return True
    return any(usage.is_computed(t) for _, t in reach.new_within([new]).instances(Tensor))
