"""What a transport needs to know about a rank's GPU, and the compiled module that drives it."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, final

import torch

from funcol._torch import current_stream_address

if TYPE_CHECKING:
    from funcol._cuda import Link

_UNCHANGED = contextlib.nullcontext()


class KernelError(Exception):
    """The kernel cannot be used. All members of a group raise this together."""


def load_kernel() -> Any:
    """Import `funcol._cuda`, which an installation may lack. That does not initialise CUDA."""
    try:
        return importlib.import_module("funcol._cuda")
    except ModuleNotFoundError:
        raise KernelError(
            "the CUDA kernel was not built; install shardwise-funcol again with nvcc on the PATH"
        ) from None
    except ImportError as error:
        raise KernelError(f"the CUDA kernel did not load: {error}") from None


@final
class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._index = device.index
        # Indexes differ between processes that see different GPUs.
        self.identity = _identity(device.index)

    def can_reach(self, identities: Sequence[str]) -> bool:
        """Tell whether peer access is possible. A GPU that this process cannot see may be tried."""
        return all(
            torch.cuda.can_device_access_peer(self._index, other)
            for other in range(torch.cuda.device_count())
            if other != self._index and _identity(other) in identities
        )

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """A link makes its GPU the current one. Within this, the caller's choice comes back."""
        is_current = torch.cuda.current_device() == self._index
        return _UNCHANGED if is_current else torch.cuda.device(self._index)

    def stream(self) -> int:
        return current_stream_address(self._index)

    def is_capturing(self) -> bool:
        with self.current():
            return torch.cuda.is_current_stream_capturing()

    def new_link(self, rank: int, group_size: int) -> "Link":
        make: Callable[[int, int, int], Link] = load_kernel().Link
        with self.current():
            return make(self._index, rank, group_size)


def find_gpu(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None


def _identity(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
