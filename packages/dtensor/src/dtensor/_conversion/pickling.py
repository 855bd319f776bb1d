"""A pickled DTensor holds one rank's part, which must never pass for the whole or for another's.

So the ranks that hold the other parts must pickle theirs too, to other files; and a part is
refused on a rank that it does not belong to.
"""

import contextlib
import os
import socket
import stat
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, final

import torch.distributed as dist

import funcol
from dtensor._errors import ShardingError
from dtensor._layout.launch import has_job, has_no_peers
from dtensor._layout.layout import Layout
from dtensor._moves.control import Control, digest
from dtensor._moves.runs import run_of
from dtensor._runtime.claims import confirm_read, sending
from dtensor._runtime.sharded import Sharded
from dtensor._torch import PARAMETER_MARK, default_store
from dtensor._torch.frames import pickling_caller

FIRST_MEETING_SECONDS = 20.0

# These hand a value on and store nothing. The process that receives it checks whose part it is.
_CARRIERS: tuple[str, ...] = (
    "copy.",
    "funcol.",
    "multiprocessing.",
    "torch.distributed.distributed_c10d.",
)
# `torch.export.save` pickles there under a guard that simulated ranks share. It stores the weights
# from another module, where the ranks do meet.
_CARRIERS += ("torch._export.serde.",)
_SAVED_BY, _UNCLAIMED = "_saved_by", "_unclaimed"
_WAYS_OUT = (
    "For one whole file, gather first on every rank, as with "
    "{name: value.full_tensor() for name, value in state.items()}, or use dtensor.checkpoint."
)


class _Thread(threading.local):
    saves_parts = False


_thread = _Thread()
_met: weakref.WeakKeyDictionary[Any, set[tuple[int, ...]]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def saving_parts() -> Iterator[None]:
    """A context in which this thread pickles its parts of DTensors without the other ranks.

    Outside it, `torch.save` and `pickle` meet the ranks that hold the other parts, and raise unless
    those save too. Use it where ranks save in turn, or at times far apart.

    Example:
        >>> import io, torch, dtensor, funcol
        >>> def main():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     x = dtensor.ones(4, device_mesh=mesh, placements=[dtensor.Shard(0)])
        ...     file = io.BytesIO()
        ...     if funcol.get_rank() == 0:
        ...         with dtensor.saving_parts():
        ...             torch.save(x, file)
        ...     return file.tell() > 0
        >>> funcol.simulate(main, 2)
        [True, False]
    """
    before, _thread.saves_parts = _thread.saves_parts, True
    try:
        yield
    finally:
        _thread.saves_parts = before


def sign(tensor: Sharded, state: dict[str, Any]) -> None:
    """Add to the pickled `state` of `tensor` whose part it holds."""
    state.pop(_UNCLAIMED, None)
    if not state.get(PARAMETER_MARK):
        for name in ("_data_mesh", "_compute_dtype"):
            state.pop(name, None)
    if has_job() and not has_no_peers() and run_of(tensor._local_tensor).has_values:
        state[_SAVED_BY] = rank = funcol.get_rank()
        group = _holders(tensor._layout, rank)
        if not _thread.saves_parts:
            caller, destination = pickling_caller()
            if not f"{caller}.".startswith(_CARRIERS):
                if len(group) > 1:
                    sending(tensor, _save_together, tensor._layout, group, destination)
                confirm_read(tensor)


def claim(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes for a loaded `state`, unless it is another rank's."""
    if _SAVED_BY not in state:
        return state
    state = dict(state)
    if has_job():
        _check_owner(state["_layout"], state.pop(_SAVED_BY))
    else:
        state[_UNCLAIMED] = state.pop("_local_tensor")
    return state


@final
class UnclaimedPart:
    """The `_local_tensor` of a DTensor that was loaded by no rank. Each use checks the caller."""

    def __get__(self, tensor: Any, cls: type | None = None) -> Any:
        if tensor is None or _UNCLAIMED not in vars(tensor):
            raise AttributeError("_local_tensor")
        if has_job():
            _check_owner(tensor._layout, vars(tensor)[_SAVED_BY])
        return vars(tensor)[_UNCLAIMED]


def _check_owner(layout: Layout, owner: int) -> None:
    rank = funcol.get_rank()
    is_whole = layout.is_replicated and owner in layout.mesh.ranks
    if rank != owner and not is_whole and _part(layout, rank) != _part(layout, owner):
        raise ShardingError(
            f"This DTensor holds rank {owner}'s part of {layout}, and rank {rank} has another. "
            f"Load on each rank the file that it saved. {_WAYS_OUT}"
        )


def _dividing(layout: Layout) -> list[int]:
    return [m for m, placement in enumerate(layout.placements) if not placement.is_replicate()]


def _part(layout: Layout, rank: int) -> list[int] | None:
    coordinate = layout.mesh.coordinate_of(rank)
    return None if coordinate is None else [coordinate[m] for m in _dividing(layout)]


def _holders(layout: Layout, rank: int) -> tuple[int, ...]:
    """The ranks whose parts make up one whole with that of `rank`."""
    coordinate = layout.mesh.coordinate_of(rank)
    return () if coordinate is None else layout.mesh.ranks_along(coordinate, _dividing(layout))


def _save_together(layout: Layout, group: tuple[int, ...], destination: Any) -> None:
    is_real = not funcol.is_simulating()
    if is_real and not _all_arrive(group):
        raise _alone(layout, group, f"They did not come within {FIRST_MEETING_SECONDS:g} s.")
    # Another thread's call would pair off with one of the main thread's.
    is_aside = is_real and threading.current_thread() is not threading.main_thread()
    tag = "dtensor.pickling" if is_aside else ""
    control = Control("saving parts", group, tag=tag)
    described = digest((tuple(layout.shape), layout.dtype, layout.placements))
    try:
        rows = control.rows(described, *_file_of(destination))
    except funcol.ReplicaMismatchError:
        raise
    except funcol.CollectiveError as error:
        finding = "They are saving another tensor." if "different tensors" in str(error) else ""
        raise _alone(layout, group, finding or "They did not.") from error
    if any(row[0] != described for row in rows):
        raise _alone(layout, group, "They are saving another tensor.")
    files = [tuple(row[1:]) for row in rows if any(row[1:])]
    if len(set(files)) < len(files):
        raise ShardingError(
            f"Ranks of {list(group)} are saving their parts of {layout} to the same file, which "
            f"would keep only one. Put the rank in the file's name. {_WAYS_OUT}"
        )


def _alone(layout: Layout, group: tuple[int, ...], finding: str) -> ShardingError:
    return ShardingError(
        f"Rank {funcol.get_rank()} is saving a DTensor, of which it holds only a part: {layout}. "
        f"The rest is lost unless all of the ranks {list(group)} save it too. {finding} "
        f"{_WAYS_OUT} If each rank saves its own file in its own time, do so under "
        "`with dtensor.saving_parts():`."
    )


def _all_arrive(group: tuple[int, ...]) -> bool:
    """Whether the ranks come to their first save, which is known to be common only once they do.

    A collective would not tell before its timeout: they may be waiting in `dist.barrier()`.
    """
    met = _met.setdefault(dist.group.WORLD, set())
    if group not in met:
        # Keys that an earlier job has left only make the collective come sooner.
        store, name = default_store(), f"dtensor/saving/{digest(group)}"
        store.set(f"{name}/{funcol.get_rank()}", "")
        deadline = time.monotonic() + FIRST_MEETING_SECONDS
        while not store.check([f"{name}/{rank}" for rank in group]):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        met.add(group)
    return True


def _file_of(destination: Any) -> tuple[int, int]:
    """Numbers that are equal for one file on one host; zeros for anything but a regular file."""
    try:
        is_path = isinstance(destination, str | os.PathLike)
        status = os.stat(destination if is_path else destination.fileno())
    except (AttributeError, OSError):
        return 0, 0
    if not stat.S_ISREG(status.st_mode):
        return 0, 0
    return digest((socket.gethostname(), status.st_dev)), status.st_ino % 2**63
