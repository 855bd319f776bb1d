"""Fake tensors in the place of a call's own, for as long as a prediction runs."""

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._layout.launch import is_present
from dtensor._tensor import DTensor
from dtensor._torch import FakeTensor, attach_gradient_hooks, gradient_hooks, without_modes
from dtensor.debug._explaining.reach import Reach
from dtensor.debug._torch import copy_accumulation_hooks

_METHODS = (types.MethodType, types.BuiltinMethodType)
_REPLACED = (Tensor, tuple, functools.partial, *_METHODS)


@final
class StandIns:
    """One fake tensor of `mode` for each tensor, so that what was tied stays tied.

    Meta tensors become fakes of `device_type`: kernels and models choose their way by the device.
    """

    def __init__(self, mode: Any, device_type: str) -> None:
        self.mode, self.device_type = mode, device_type
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def owns(self, tensor: Tensor) -> bool:
        local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        return isinstance(local, FakeTensor) and local.fake_mode is self.mode

    def of(self, value: Any) -> Any:
        """`value`, or a copy of it with stand-ins if it is a tensor or cannot be written to."""
        kind = type(value)
        if issubclass(kind, Tensor):
            if self.owns(value) or nn.parameter.is_lazy(value):
                return value
            if id(value) not in self._made:
                self._made[id(value)] = value, self._leaf_like(value)
            return self._made[id(value)][1]
        if kind is functools.partial and (args := self.of(value.args)) is not value.args:
            keywords = {name: self.of(item) for name, item in value.keywords.items()}
            return functools.partial(value.func, *args, **keywords)
        if kind in _METHODS and issubclass(type(value.__self__), Tensor):
            return getattr(self.of(value.__self__), value.__name__)
        if issubclass(kind, tuple) and not _are_same(items := list(map(self.of, value)), value):
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        return value

    def _leaf_like(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            fake: Tensor = DTensor._wrap(self.like(tensor._local_tensor), tensor._layout)
        else:
            fake = self.like(tensor)
        if isinstance(tensor, nn.Parameter):
            fake = nn.Parameter(fake, tensor.requires_grad)
        fake.requires_grad_(tensor.requires_grad)
        if tensor.is_leaf and tensor.requires_grad:
            attach_gradient_hooks(fake, gradient_hooks(tensor) or {})
            copy_accumulation_hooks(tensor, fake)
            fake.grad = self.of(tensor.grad)
        if isinstance(tensor, nn.Parameter) and not isinstance(tensor, FakeTensor | DTensor):
            vars(fake).update(vars(tensor))
        return fake

    def like(self, plain: Tensor) -> Tensor:
        """A fake tensor with no history. A number keeps its value, as an optimizer's step must."""
        is_placed = not plain.is_meta and is_present(plain.device.type)
        device = plain.device if is_placed else self.device_type
        if type(plain) is Tensor and plain.ndim == 0 and plain.is_cpu:
            with without_modes():
                number = plain.item()
            return torch.tensor(number, dtype=plain.dtype, device=device)
        if plain.layout != torch.strided:
            return self.mode.from_tensor(plain).detach()  # type: ignore[no-any-return]
        return torch.empty_strided(plain.shape, plain.stride(), dtype=plain.dtype, device=device)

    @contextlib.contextmanager
    def placed_in(self, reach: Reach) -> Iterator[None]:
        """Put stand-ins in `reach`. Afterwards state is as it was, whatever the call wrote."""
        with contextlib.ExitStack() as undo:
            for module in reach.modules:
                undo.callback(setattr, module, "__class__", type(module))  # For `fully_shard`.
            for container, is_state, names in reach.holders:
                before = _entries(container, names)
                after = [(self.of(key), self.of(value)) for key, value in before]
                if is_state or not _are_same(_flat(before), _flat(after)):
                    undo.callback(_assign, container, names, before)
                    _assign(container, names, after)
            yield


_Entries = list[tuple[Any, Any]]


def _entries(container: Any, names: Sequence[str] | None) -> _Entries:
    if isinstance(container, types.CellType):
        return [(None, container.cell_contents)]
    if isinstance(container, list):
        return [(None, value) for value in container]
    if names is None:
        return list(container.items())
    return [(name, container[name]) for name in names if isinstance(container[name], _REPLACED)]


def _assign(container: Any, names: Sequence[str] | None, entries: _Entries) -> None:
    if isinstance(container, types.CellType):
        container.cell_contents = entries[0][1]
    elif isinstance(container, list):
        if not _are_same(container, values := [value for _, value in entries]):
            container[:] = values
    else:
        if names is None and not _are_same(list(container), [key for key, _ in entries]):
            container.clear()
        for key, value in entries:
            if key not in container or container[key] is not value:
                container[key] = value


def _flat(entries: _Entries) -> list[Any]:
    return [part for entry in entries for part in entry]


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
