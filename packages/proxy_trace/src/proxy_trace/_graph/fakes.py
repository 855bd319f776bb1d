"""Runs a trace on tensors that have no data, with fixed or symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from proxy_trace._errors import refusal
from proxy_trace._graph.operators import Traits
from proxy_trace._torch import NO_FAKE_KERNEL, new_shape_env, new_size
from subclass_core._internals import (
    NEEDS_DATA,
    FakeTensor,
    FakeTensorMode,
    Operator,
    active_fake_mode,
    copy_lazy_signs,
    count_dispatch_modes,
    unobserved,
)

Symbols = dict[Any, torch.SymInt]
"""The symbols of one argument, which its inner tensors and its gradient share."""


class Fakes:
    """Makes the fake tensors of one trace, and runs operators on them."""

    def __init__(self, tensors: Sequence[Any], *, symbolic: bool) -> None:
        given = [tensor.fake_mode for tensor in tensors if isinstance(tensor, FakeTensor)]
        mode = given[0] if given else active_fake_mode()
        if mode is None or (symbolic and mode.shape_env is None):
            mode = FakeTensorMode(shape_env=new_shape_env(), static_shapes=True)
        self.mode: FakeTensorMode = mode
        self.symbolic = symbolic
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._originals: dict[int, torch.Tensor] = {}

    def like(
        self, tensor: torch.Tensor, symbols: Symbols | None = None, *, by_value: bool = False
    ) -> torch.Tensor:
        """A fake with the metadata of `tensor` and a storage of its own.

        Given `symbols`, its sizes are symbolic: one symbol a dimension, or one a value.
        """
        if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            raise refusal(
                "Quantized, nested and MKL-DNN tensors have no fake form.",
                "Pass tracing_mode='real'.",
            )
        if tensor.layout != torch.strided:
            return self.mode.from_tensor(tensor.detach(), static_shapes=True)
        size: Sequence[Any] = tensor.size()
        stride: Sequence[Any] = tensor.stride()
        offset, dtype, device = tensor.storage_offset(), tensor.dtype, tensor.device
        if symbols is not None and all(type(n) is int for n in (*size, *stride)):
            size, stride = self.symbolic_geometry(size, stride, symbols, by_value)
        with unobserved():
            meta = torch.empty_strided(size, stride, dtype=dtype, device="meta")
            if not isinstance(offset, int) or offset:
                reach = offset + meta.untyped_storage().nbytes() // dtype.itemsize
                meta.set_(meta.new_empty(reach).untyped_storage(), offset, size, stride)
            fake = FakeTensor(self.mode, meta, device)
        copy_lazy_signs(fake, tensor)
        return fake

    def number_like(self, number: Any) -> Any:
        """A symbolic argument, such as a size that Dynamo passes, in this trace's terms."""
        if number.node.shape_env is self.mode.shape_env:
            return number
        if not isinstance(number, torch.SymInt):
            return float(number) if isinstance(number, torch.SymFloat) else bool(number)
        hint = number.node.hint
        if self.symbolic and hint is not None and hint >= 2:
            return new_size(self.mode.shape_env, hint)
        return int(number)

    def run(
        self, op: Operator, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run `op`, with a fake twin in place of each tensor that the function closes over."""
        if op is not torch.ops.aten.lift_fresh.default:
            given, args = args, tuple(map(self._twin, args))
            kwargs = {name: self._twin(value) for name, value in kwargs.items()}
            if traits.reshapes and args[0] is not given[0]:
                raise refusal(
                    f"{op} changes the shape of a tensor that the function closes over.",
                    "Pass that tensor as an argument, or use the out-of-place operator.",
                )
        if op is torch.ops.aten.convolution.default:
            # With symbolic kernel sizes, SymPy takes minutes over the sizes of a deep network.
            for length in args[1].shape[2:]:
                int(length)
        try:
            if count_dispatch_modes():
                with self.mode:
                    result = op(*args, **kwargs)
            else:  # Saves a trip through the dispatcher.
                result = self.mode.dispatch(op, (), args, kwargs)
        except NEEDS_DATA as error:
            raise refusal(
                f"{op} needs a tensor's data to give a Python value or a shape, and fake tensors "
                "have none.",
                "Keep the value in a tensor (torch.where), or pass tracing_mode='real'.",
            ) from error
        except NO_FAKE_KERNEL as error:
            raise refusal(
                f"{op} cannot run on fake tensors.",
                "Give it a kernel with torch.library.register_fake, or pass tracing_mode='real'.",
            ) from error
        return self._original(result) if traits.written else result

    def forget_lengths(self) -> None:
        """After a write, a mask may select another number of elements."""
        self.mode.epoch += 1

    def _twin(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if isinstance(value, FakeTensor) and value.fake_mode is self.mode:
                return value
            if id(value) not in self._twins:
                twin = self.like(value)
                self._twins[id(value)], self._originals[id(twin)] = (value, twin), value
            return self._twins[id(value)][1]
        if isinstance(value, list | tuple):
            return [self._twin(item) for item in value]
        return value

    def _original(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            items = list(map(self._original, result))
            return items if isinstance(result, list) else tuple(items)
        return self._originals.get(id(result), result)

    def symbolic_geometry(
        self, size: Sequence[int], stride: Sequence[int], symbols: Symbols, by_value: bool
    ) -> tuple[list[Any], list[Any]]:
        """Symbolic sizes, and strides that are products of them where the example's are."""

        def symbol(role: str, dim: int, value: int) -> Any:
            if value < 2:  # Broadcasting and contiguity treat 0 and 1 apart.
                return value
            key = (role, None if by_value else dim, value)
            if key not in symbols:
                symbols[key] = new_size(self.mode.shape_env, value)
            return symbols[key]

        sizes = [symbol("size", dim, value) for dim, value in enumerate(size)]
        strides: list[Any] = list(stride)
        spans: dict[int, Any] = {0: 0, 1: 1}
        for dim in sorted(range(len(size)), key=lambda dim: (stride[dim], size[dim])):
            step = stride[dim]
            if step in spans:
                strides[dim] = spans[step]
            elif size[dim] > 1:
                strides[dim] = symbol("stride", dim, step)
            if step and size[dim] > 1:
                spans[step * size[dim]] = strides[dim] * sizes[dim]
        return sizes, strides
