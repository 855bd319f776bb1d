"""What stands for a stacked parameter while the experts' own `forward` runs."""

from collections.abc import Callable
from typing import Any, NoReturn, final

import torch
from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._rules.grouped import PRODUCT, ranges

_METADATA = frozenset(
    {"device", "dim", "dtype", "element_size", "is_cpu", "is_cuda", "is_floating_point"}
    | {"is_meta", "ndim", "requires_grad"}
)
_CASTS = frozenset({"bfloat16", "contiguous", "double", "float", "half", "to", "type_as"})
_GROUPED = ("_grouped_mm", "grouped_mm", "grouped_mm_fallback")


@final
class Window:
    """A stack of `count` experts, of which `held` has those from `first` on. The rest are zeros.

    It allows only what keeps the experts apart, so that the ranks' results add up to the whole.
    """

    def __init__(self, name: str, held: Tensor, first: int, count: int) -> None:
        self._name, self._held, self._first = name, held, first
        self.shape = torch.Size((count, *held.shape[1:]))

    def _like(self, held: Tensor) -> "Window":
        return Window(self._name, held, self._first, len(self))

    def __len__(self) -> int:
        return self.shape[0]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def transpose(self, dim0: int, dim1: int) -> "Window":
        if 0 in (dim0 % self._held.ndim, dim1 % self._held.ndim):
            self._refuse("a transpose of the experts' dimension")
        return self._like(self._held.transpose(dim0, dim1))

    @property
    def mT(self) -> "Window":
        return self.transpose(-2, -1)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        if dim % self._held.ndim:
            self._refuse("unbind")
        return tuple(self[expert] for expert in range(len(self)))

    def __iter__(self) -> Any:
        return iter(self.unbind())

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA:
            return getattr(self._held, name)
        if name in _CASTS:
            return lambda *args, **kwargs: self._like(getattr(self._held, name)(*args, **kwargs))
        if not name.startswith("_") and hasattr(Tensor, name):
            self._refuse(name)
        raise AttributeError(name)

    def __getitem__(self, index: Any) -> Tensor:
        held = self._held
        if isinstance(index, tuple) and index:
            picked = self[index[0]]
            if all(isinstance(each, int | slice) for each in index[1:]):
                return picked[(slice(None),) * (picked.ndim - held.ndim + 1) + index[1:]]
        if isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64):
            if index.ndim:
                return self._many(index)
            index = int(index)
        if type(index) is not int:
            self._refuse(f"the index {index!r}")
        if 0 <= (local := range(len(self))[index] - self._first) < held.shape[0]:
            return held[local]
        return torch.zeros_like(held[0]) if held.shape[0] else held.sum(0)

    def _many(self, ids: Tensor) -> Tensor:
        held, count = self._held, self._held.shape[0]
        if count == len(self):
            return held[ids]
        if count == 0:
            return held.sum(0).expand(*ids.shape, *held.shape[1:]).clone()
        local = ids.remainder(len(self)) - self._first
        near = local.clamp(0, count - 1)
        return held[near].masked_fill_((near != local).view(*ids.shape, *[1] * (held.ndim - 1)), 0)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", repr(func)).partition(".")[0]
        given = [value for value in (*args, *(kwargs or {}).values()) if value is not None]
        match given:
            case [Tensor(ndim=2) as rows, Window(ndim=3) as stack, Tensor() as offsets, *others]:
                if name in _GROUPED and others in ([], [rows.dtype]):
                    return stack._product(rows, offsets)
        flat = (x for each in given for x in (each if isinstance(each, list | tuple) else [each]))
        return next(value for value in flat if isinstance(value, Window))._refuse(name)

    def _product(self, rows: Tensor, offsets: Tensor) -> Any:
        own = slice(self._first, self._first + self._held.shape[0])
        return PRODUCT(rows, self._held, *(bound[own] for bound in ranges(offsets)))

    def _refuse(self, use: str) -> NoReturn:
        raise ShardingError(
            f"The experts' forward uses {self._name!r} in {use}, but a rank holds only some of the "
            "experts. ExpertParallel follows indexing by expert, transposes, casts and grouped "
            "products. Pick the expert first, or leave this module out of the plan."
        )

    def _arithmetic(self, *operands: Any) -> NoReturn:
        self._refuse("arithmetic")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _arithmetic
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __pow__ = _arithmetic
