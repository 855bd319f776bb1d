"""The ranks that save or load together, and fail together."""

import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, final

import funcol
from dtensor._errors import CheckpointError
from dtensor._moves.control import Control, Failure
from dtensor._runtime.claims import confirm_save
from funcol._internals import join_errands, take_unseen_failure

T = TypeVar("T")


@final
class Team:
    """The ranks of `group`, by default all. With `alone`, or with no job, just the caller.

    Making one waits for all its ranks, and for any `async_save` of theirs. It raises if such a save
    has failed unseen.
    """

    def __init__(self, group: Any = None, alone: bool = False, tag: str = "") -> None:
        join_errands()
        self.rank, self.size = 0, 1
        self.ranks = [funcol.get_rank() if funcol.is_initialized() else 0]
        if not alone and funcol.is_initialized():
            group = list(range(funcol.get_world_size())) if group is None else group
            self._control = Control("checkpointing", group, tag=tag)
            self.ranks = list(funcol.get_group_ranks(group))
            self.rank, self.size = self.ranks.index(funcol.get_rank()), len(self.ranks)
        with self.together("save"):
            if (error := take_unseen_failure()) is not None:
                raise CheckpointError(
                    f"An earlier async_save failed, whose result() nobody asked for. {error}"
                ) from error

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return [value] if self.size == 1 else self._control.values(value)

    def confirm(self, state: Mapping[str, Any]) -> None:
        """Raise on all ranks unless they agree on the DTensors that they are about to save.

        They must have just met, since one that is late would count as absent.
        """
        if self.size > 1:
            try:
                confirm_save(state)
            except funcol.CollectiveMismatchError as error:
                found: tuple[type[Exception], str] | None = type(error), str(error)
            else:
                found = None
            if (first := self._control.failure(found)) is not None:
                raise first.kind(first.text)

    @contextmanager
    def together(self, activity: str, outcome: str = "") -> Iterator[None]:
        """Wait for all ranks after the block. If it failed on one, raise on all, with `outcome`."""
        failure: BaseException | None = None
        report: tuple[type[CheckpointError], str] | None = None
        try:
            yield
        except funcol.CollectiveError:
            raise
        except CheckpointError as error:
            failure, report = error.__cause__, (type(error), str(error))
        except Exception as error:
            failure, report = error, (CheckpointError, f"Cannot {activity}: {_reason(error)}")
        if self.size > 1:
            first = self._control.failure(report)
        else:
            first = report and Failure(*report, 0, True)
        if first is not None:
            where = "" if first.is_everywhere else f" (Found by rank {first.place}.)"
            raise first.kind(f"{first.text.removesuffix('.')}.{where}{outcome}") from failure

    def first(self, activity: str, work: Callable[[], T]) -> T:
        """What `work` returns on the first rank, which alone runs it."""
        with self.together(activity):
            result = work() if self.rank == 0 else None
        return self.gather(result)[0]  # type: ignore[return-value]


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
