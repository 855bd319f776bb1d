"""The tensors that a captured call takes: plain ones, and DTensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor._runtime.sharded import Sharded
from proxy_trace import TraceError
from proxy_trace._internals import Arguments

_OURS = frozenset({*Sharded.__annotations__, "_data_mesh", "_compute_dtype"})
_PLAIN = (Tensor, Parameter)


def describe(tensor: Any, arguments: Arguments) -> None:
    kind, own = type(tensor), tensor.__dict__
    if kind is Sharded._public:
        require_simple(tensor)
        arguments.key += (tensor._layout, tensor.requires_grad, tensor._gathered is None)
        if not _OURS.issuperset(own):
            arguments.add([tuple(attributes_of(tensor).items())])
        tensor = tensor._local_tensor
    elif kind in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested:
        arguments.key += (kind, tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
        if own:
            arguments.add([own])
    else:
        raise TraceError(f"It is given a {kind.__name__} that is no dense, plain tensor.")
    if type(tensor) not in _PLAIN or tensor.is_neg() or tensor.is_conj():
        raise TraceError("It is given a tensor whose memory does not hold its values.")
    # The stride of a single element says nothing, and changes with the length of a sequence.
    arguments.key += (tensor.is_contiguous() or _strides(tensor), tensor.is_inference())
    arguments.add_plain(tensor)


def is_value(kind: type) -> bool:
    return issubclass(kind, DeviceMesh | Placement)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple([s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)])


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that the program has given it."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def require_simple(tensor: Sharded) -> None:
    memory = tensor._memory
    if tensor._mirror is not None or (memory is not None and memory.exposed_mirrors):
        raise TraceError("It uses a view that took communication. Give it a clone().")
    if tensor._data_mesh is not None:
        raise TraceError("It uses a fully sharded parameter.")
