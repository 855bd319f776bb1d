"""The results of legacy collectives that have not arrived yet.

Such a result is an unfilled tensor. Its record hangs on its storage, so that views find it too,
and so that it goes away with a result that is dropped unread.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor

from funcol._transports.interface import Finish
from funcol._world.groups import Group, Request
from subclass_core._internals import has_storage, unrecorded


@final
class _Delivery:
    def __init__(self, finish: Finish) -> None:
        self.finish = finish
        self.lock = threading.Lock()


# A plain dictionary, because `wait_tensor` asks at every call whether it is empty.
deliveries: dict[weakref.ref[torch.UntypedStorage], _Delivery] = {}


@final
class _Deferral(threading.local):
    allowed = False


_deferral = _Deferral()


def call_deferred(operator: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a legacy operator, and let it return a result in flight. The caller must guard that."""
    _deferral.allowed = True
    try:
        return operator(*arguments)
    finally:
        _deferral.allowed = False


def run(group: Group, request: Request, tensor: Tensor) -> Tensor:
    """Do a legacy operator's work: all of it, unless it is under `call_deferred`."""
    # A result arrives through its storage, and lazy devices such as XLA have none to write to.
    if _deferral.allowed and (tensor.is_cpu or tensor.is_cuda):
        return start(group, request, tensor)
    return group.start(request, tensor)[1]()


def start(group: Group, request: Request, tensor: Tensor) -> Tensor:
    """Begin a collective and return its result, to be read only after `complete`."""
    call, finish = group.start(request, tensor)
    result = tensor.new_empty(call.result_shape)
    deliveries[weakref.ref(result.untyped_storage(), deliveries.pop)] = _Delivery(finish)
    return result


def is_complete(tensor: Tensor) -> bool:
    return not deliveries or type(tensor) is not Tensor or _delivery(tensor) is None


def complete(tensor: Tensor) -> Tensor:
    """Wait until the tensor's memory holds its values, and return the tensor."""
    if not is_complete(tensor) and (delivery := _delivery(tensor)) is not None:
        with delivery.lock:
            storage = tensor.untyped_storage()
            if weakref.ref(storage) in deliveries:
                with unrecorded():
                    # Through the storage: arriving is no write that autograd should count.
                    storage.copy_(delivery.finish().untyped_storage())
                del deliveries[weakref.ref(storage)]
    return tensor


def _delivery(tensor: Tensor) -> _Delivery | None:
    return deliveries.get(weakref.ref(tensor.untyped_storage())) if has_storage(tensor) else None
