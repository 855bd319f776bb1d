"""The ranks that save or load together, and fail together."""

import errno
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, final

import torch
import torch.distributed as dist

import funcol
from dtensor._errors import CheckpointError
from dtensor.checkpoint._tensors import as_bytes

T = TypeVar("T")


@final
class Team:
    """The ranks of `group`, by default all. With `alone`, or with no job, just the caller."""

    def __init__(self, group: Any = None, alone: bool = False) -> None:
        self._group, self._device, self.rank, self.size = group, "cpu", 0, 1
        self.ranks = [funcol.get_rank() if funcol.is_initialized() else 0]
        if alone or not funcol.is_initialized():
            return
        if group is None:
            self._group = list(range(funcol.get_world_size()))
        if dist.is_initialized():
            self._device = _device_for(group if isinstance(group, dist.ProcessGroup) else None)
        self.ranks = self._gathered(torch.tensor(self.ranks, device="cpu")).tolist()
        self.rank, self.size = self.ranks.index(funcol.get_rank()), len(self.ranks)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        if self.size == 1:
            return [value]
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = self._gathered(torch.tensor([len(data)], device="cpu")).tolist()
        parts = self._gathered(data, sizes).split(sizes)
        return [pickle.loads(as_bytes(part)) for part in parts]

    @contextmanager
    def together(self, activity: str, outcome: str = "") -> Iterator[None]:
        """Wait for all ranks after the block. If it failed on one, raise on all, with `outcome`."""
        failure: Exception | None = None
        report: tuple[type[CheckpointError], str] | None = None
        try:
            yield
        except funcol.CollectiveError:
            raise
        except CheckpointError as error:
            failure, report = error.__cause__, (type(error), str(error))  # type: ignore[assignment]
        except Exception as error:
            failure, report = error, (CheckpointError, f"Cannot {activity}: {_reason(error)}")
        reports = self.gather(report)
        for rank, found in enumerate(reports):
            if found is not None:
                kind, text = found
                where = "" if reports.count(found) == self.size else f" (Found by rank {rank}.)"
                raise kind(f"{text.removesuffix('.')}.{where}{outcome}") from failure

    def first(self, activity: str, work: Callable[[], T]) -> T:
        """What `work` returns on the first rank, which alone runs it."""
        with self.together(activity):
            result = work() if self.rank == 0 else None
        return self.gather(result)[0]  # type: ignore[return-value]

    def _gathered(self, tensor: torch.Tensor, sizes: list[int] | None = None) -> torch.Tensor:
        whole = funcol.all_gather_tensor(tensor.to(self._device), 0, self._group, sizes=sizes)
        return funcol.wait_tensor(whole).cpu()


def _device_for(group: dist.ProcessGroup | None) -> str:
    """The CPU, if `group` serves it. A group that PyTorch sets up on a GPU has NCCL alone."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return "cpu" if "cpu" in devices else devices[0]


def _reason(error: Exception) -> str:
    """`torch.save` answers a failed write with an error of its own, which hides the cause."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return (
                f"there is no room for it ({cause.strerror}). Free some space, or name another "
                "folder. An earlier save is kept until the new one is complete."
            )
        cause = cause.__context__
    return f"{type(error).__name__}: {error}"
