"""The wording of the errors of a save or a load."""

from collections.abc import Sequence

from dtensor._errors import CheckpointError

_SHOWN = 8
_MOST_DIMENSIONS = 64

# How the error of a load ends.
UNCHANGED = " Nothing was changed."
HALF_LOADED = " Some values are already overwritten: load again before using any."


class MissingFileError(CheckpointError, FileNotFoundError):
    """A file or folder is not there. Programs catch the second base class to start afresh."""


def listed(names: Sequence[str]) -> str:
    """The first few of `names`, for a message."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more


def only_a_part(name: str, function: str) -> CheckpointError:
    return CheckpointError(
        f"The ranks that are saving hold only a part of {name!r}. Call {function} on every rank of "
        "its mesh."
    )


def require_few_dimensions(count: int, name: str, file: object) -> None:
    if count > _MOST_DIMENSIONS:
        raise CheckpointError(
            f"{file} gives {name[:200]!r} {count} dimensions, and the limit is {_MOST_DIMENSIONS}. "
            "Restore the file from a copy."
        )
