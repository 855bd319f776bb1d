"""Running code that rearranges tensors on meta stand-ins, to get its results as lazy tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtensor._conversion.boxes import Region, cut, whole
from dtensor._layout.strides import contiguous_strides
from dtensor._planning.call import flattened, map_nested
from dtensor.checkpoint._lazy import Joined, Lazy, Strided, values_of

# A cast is among them, since whoever reads the result converts it, and checks that it can.
_COPIES = {"clone", "contiguous", "flatten", "reshape", "to"}


@final
class Recording(TorchFunctionMode):
    """Views share their base's storage, so only the calls that make new storage are noted."""

    def __init__(self) -> None:
        super().__init__()
        self._contents: dict[torch.UntypedStorage, Lazy] = {}

    def stand_in(self, lazy: Lazy, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(lazy.shape, dtype=dtype or lazy.dtype, device="meta")
        self._contents[tensor.untyped_storage()] = lazy
        return tensor

    def lazy(self, tensor: Tensor) -> Lazy:
        """What a stand-in, or a result made from stand-ins, holds."""
        base = self._contents[tensor.untyped_storage()]
        if tensor.shape == base.shape and tensor.is_contiguous():
            return base
        return Strided(base, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in (torch.cat, torch.stack) and all(map(self._knows, args[0])):
            return self.stand_in(self._joined(func is torch.stack, *args, **kwargs))
        operands = [arg for arg in flattened((args, kwargs)) if self._knows(arg)]
        if operands and (name == "__setitem__" or "out" in kwargs or _is_in_place(name)):
            raise NotImplementedError("it writes into tensors, as for quantized weights")
        result = func(*args, **kwargs)
        if not operands or not isinstance(result, Tensor) or self._knows(result):
            return result
        if name in _COPIES and operands[0] is args[0]:
            source, shape = self.lazy(args[0]), tuple(result.shape)
            if source.shape != shape:
                source = Strided(source, shape, contiguous_strides(shape))
            return self.stand_in(source, result.dtype)
        call = map_nested(lambda arg: self.lazy(arg) if self._knows(arg) else arg, (args, kwargs))
        return self.stand_in(_Computed(func, call, result))

    def _knows(self, value: Any) -> bool:
        return type(value) is Tensor and value.untyped_storage() in self._contents

    def _joined(self, stack: bool, tensors: Sequence[Tensor], dim: int = 0) -> Lazy:
        parts = [self.lazy(tensor.unsqueeze(dim) if stack else tensor) for tensor in tensors]
        return Joined(parts, dim % len(parts[0].shape))


@final
class _Computed(Lazy):
    """The result of any other call, which needs its operands whole."""

    piece_bytes = math.inf

    def __init__(self, function: Callable[..., Tensor], call: Any, result: Tensor) -> None:
        self._function, self._call = function, call
        self.shape, self.dtype = tuple(result.shape), result.dtype

    def read(self, region: Region) -> Tensor:
        args, kwargs = map_nested(lambda a: values_of(a) if isinstance(a, Lazy) else a, self._call)
        return cut(self._function(*args, **kwargs), region)

    def operands(self, region: Region) -> list[tuple[Lazy, Region]]:
        return [(x, whole(x.shape)) for x in flattened(self._call) if isinstance(x, Lazy)]


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
