"""The shapes, strides and dtypes that an operator gives on whole tensors, without running it."""

import warnings
from typing import Any

import torch

from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE
from dtensor._layout.sizes import known
from dtensor._layout.strides import span
from dtensor._planning.call import Call, map_nested
from dtensor._torch import fake_tensors, unobserved
from dtensor._torch.symbols import size_tracker, symbolic_tensors

_META = torch.device("meta")


def like_second(grad: Any, tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """The meta kernel of a backward operator that takes a gradient, and then the input."""
    return tensor.new_empty(tensor.shape)


class Unknown:
    """Stands for results that only running the operator can tell."""


def infer(call: Call) -> Any:
    """What `call` returns, with a replicated layout for each tensor; or `Unknown`.

    A call that PyTorch refuses is `Unknown` too. It then runs on whole tensors, so every rank
    raises the very error that one device would.
    """
    record = call.record
    if record.needs_one_dtype and len({x.dtype for x in call.operands}) > 1:
        return Unknown
    faked = record.depends_on_device
    device = torch.device(call.mesh.device_type) if faked else _META
    if symbols := call.symbols():
        context = symbolic_tensors(symbols[0])
    else:
        context = fake_tensors() if faked else unobserved()
    try:
        with context, warnings.catch_warnings(action="ignore"):  # The real kernel gives them.
            args, kwargs = map_nested(lambda arg: _stand_in(arg, device), (call.args, call.kwargs))
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            result = (record.meta or call.op)(*args, **kwargs)
            if record.corrected is not None:
                result = record.corrected(call, result)
    except Exception:
        return Unknown
    tracked = size_tracker(symbols)

    def described(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        shape, stride, offset = map_nested(
            tracked, (item.shape, item.stride(), item.storage_offset())
        )
        placements = (REPLICATE,) * call.mesh.ndim
        return Layout.of(call.mesh, placements, shape, item.dtype, stride=stride, offset=offset)

    return map_nested(described, result)


def _stand_in(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.device):
        return device
    if not isinstance(value, Layout):
        return value
    if known(value.offset == 0):
        return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=device)
    length = value.offset + span(value.shape, value.stride)
    storage = torch.empty(length, dtype=value.dtype, device=device)
    return storage.as_strided(value.shape, value.stride, value.offset)
