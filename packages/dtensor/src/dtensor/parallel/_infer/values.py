"""Values for the fake tensors whose values a model reads.

A small fake has a real *twin* for as long as it follows from the example, the buffers and
constants, as positions, masks and the sizes of images do. Integers that follow from weights, such
as a router's choices, are computed from made-up numbers. Any choice serves, since a plan changes
no result.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, final
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from dtensor._layout.strides import dense_strides
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.record import record_of
from dtensor._torch import NEEDS_KERNEL, Operator, unrecorded
from dtensor.parallel._infer.fakes import Fakes

_FEW_ELEMENTS, _MOST_ELEMENTS = 2**12, 2**22


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensors(nested: Any) -> list[Tensor]:
    return [item for item in flattened(nested) if isinstance(item, Tensor)]


@final
class Values:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._twins: Any = WeakTensorKeyDictionary()
        # The memory of twins that an unknown tensor was written to, and of made-up comparisons.
        self._lost = WeakSet[UntypedStorage]()
        self._guessed = WeakSet[UntypedStorage]()
        self._generator = torch.Generator().manual_seed(0)

    def know(self, fake: Tensor, given: Tensor) -> None:
        """`fake` stands for `given`, which is no weight."""
        if fake in self._twins or given.numel() > _MOST_ELEMENTS:
            return
        with unrecorded():
            if type(given) is Tensor and not given.is_meta:
                self._twins[fake] = given.detach().to("cpu", copy=True)
            elif not _is_inexact(given):
                self._twins[fake] = self._made_up(given)

    def run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """The operator's fake results, and whether they hand the model a number that is a guess."""
        operands, record = _tensors((args, kwargs)), record_of(op)
        schema, most = record.schema, max((x.numel() for x in operands), default=math.inf)
        # A fake kernel takes ten times as long as a meta view, or a real kernel on few elements.
        with contextlib.suppress(Exception):
            if schema.is_view and len(operands) == 1 and self._twin(operands[0]) is None:
                return self._fakes.view(op, *args, **kwargs), False
            is_plain = not (schema.is_view or schema.written or record.is_blank or record.is_random)
            if most <= _FEW_ELEMENTS and is_plain:
                return self._by_running(op, args, kwargs)
        try:
            results = (record.meta or op)(*args, **kwargs)
        except NEEDS_KERNEL:
            if operands and most > _MOST_ELEMENTS:
                raise
            return self._by_running(op, args, kwargs)
        outputs = _tensors(results)
        is_known = all(self._twin(x) is not None for x in operands) and not record.is_random
        is_wanted = is_known or (not all(map(_is_inexact, outputs)) and not schema.is_view)
        if is_wanted and all(x.numel() <= _MOST_ELEMENTS for x in (*operands, *outputs)):
            try:
                self._pair(operands, results, self._really(op, args, kwargs))
                return results, False
            except Exception:  # Made-up numbers may be out of range.
                pass
        named = schema.named(args, kwargs) if schema.written else {}
        twins = map(self._twin, _tensors([named[name] for name in schema.written]))
        self._lost.update(twin.untyped_storage() for twin in twins if twin is not None)
        return results, False

    def _by_running(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, bool]:
        real = self._really(op, args, kwargs)
        results = map_nested(lambda x: self._fakes.like(x) if isinstance(x, Tensor) else x, real)
        is_guess = self._pair(_tensors((args, kwargs)), results, real)
        return results, is_guess and not isinstance(results, Tensor | tuple | list)

    def _twin(self, fake: Tensor) -> Tensor | None:
        twin: Tensor | None = self._twins.get(fake)
        return None if twin is None or twin.untyped_storage() in self._lost else twin

    def _made_up(self, like: Tensor) -> Tensor:
        strides = dense_strides(like.shape, like.stride())
        made = torch.empty_strided(like.shape, strides, dtype=like.dtype, device="cpu")
        return made.uniform_(generator=self._generator) if _is_inexact(like) else made.zero_()

    def _really(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace != "aten":  # It may have effects, as a collective does.
            raise NotImplementedError(f"{op} has no kernel for fake tensors")
        made_up = functools.cache(self._made_up)  # For `x == x`.

        def real(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            return made_up(value) if (twin := self._twin(value)) is None else twin

        with unrecorded():
            args, kwargs = map_nested(real, (args, kwargs))
            result = op(*args, **kwargs)
            return result.zero_() if "empty" in op.__name__ else result

    def _pair(self, operands: list[Tensor], results: Any, real: Any) -> bool:
        """Note the twins of `results`, and tell whether those rest on a guess."""
        twins = [self._twin(x) for x in operands]
        is_made_up = any(twin is None for twin in twins)
        is_guess = any(x is not None and x.untyped_storage() in self._guessed for x in twins)
        for fake, twin in zip(_tensors(results), _tensors(real), strict=True):
            if is_made_up and _is_inexact(twin):
                self._lost.add(twin.untyped_storage())
                continue
            self._twins[fake] = twin
            if is_guess or (is_made_up and twin.dtype is torch.bool):
                self._guessed.add(twin.untyped_storage())
        return is_guess or is_made_up


@final
class ReadingItems(TorchFunctionMode):
    """`torch.tensor([x])` reads the memory of its items, past all dispatch modes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple):
            args = (
                map_nested(lambda x: x.item() if isinstance(x, Tensor) else x, args[0]),
                *args[1:],
            )
        return func(*args, **(kwargs or {}))
