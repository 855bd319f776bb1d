"""The results of legacy collectives that have not arrived yet.

Such a result is an unfilled tensor. Its record hangs on its storage, so that views find it too,
and so that it goes away with a result that is dropped unread.
"""

import threading
import weakref
from typing import final

import torch
from torch import Tensor

from funcol._groups import Group, Request
from funcol._torch import has_storage, unobserved
from funcol._transports.interface import Finish


@final
class _Delivery:
    def __init__(self, finish: Finish) -> None:
        self.finish = finish
        self.lock = threading.Lock()


_deliveries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Delivery] = (
    weakref.WeakKeyDictionary()
)


def start(group: Group, request: Request, tensor: Tensor) -> Tensor:
    """Begin a collective and return its result, to be read only after `complete`."""
    call, finish = group.start(request, tensor)
    result = tensor.new_empty(call.result_shape)
    _deliveries[result.untyped_storage()] = _Delivery(finish)
    return result


def is_complete(tensor: Tensor) -> bool:
    return not _deliveries or type(tensor) is not Tensor or _delivery(tensor) is None


def complete(tensor: Tensor) -> Tensor:
    """Wait until the tensor's memory holds its values, and return the tensor."""
    if not is_complete(tensor) and (delivery := _delivery(tensor)) is not None:
        with delivery.lock:
            storage = tensor.untyped_storage()
            if storage in _deliveries:
                with unobserved():
                    # Through the storage: arriving is no write that autograd should count.
                    storage.copy_(delivery.finish().untyped_storage())
                del _deliveries[storage]
    return tensor


def _delivery(tensor: Tensor) -> _Delivery | None:
    return _deliveries.get(tensor.untyped_storage()) if has_storage(tensor) else None
