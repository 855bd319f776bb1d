"""The call check: whether the ranks' calls fit together, and what to say when they do not."""

import functools
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import final

import torch

from funcol._calls import WORD, Call
from funcol._errors import CollectiveMismatchError

# Ranks exchange reports of one size, because they have just failed to agree on any other.
REPORT_BYTES = 1024

# Frames of these packages lie between the user's line and a collective.
_LIBRARIES = frozenset({"funcol", "dtensor", "subclass_core", "proxy_trace", "torch"})


@final
class _Origin(threading.local):
    # The user's line, while this thread runs a collective that was asked for earlier.
    line = ""


origin = _Origin()


def calls_agree(digests: Iterable[int], balances: Iterable[int]) -> bool:
    return len(set(digests)) == 1 and sum(balances) % WORD == 0


LEEWAY = 64
_LANES = 0x0001_0001_0001_0001


class StampsDiffer(Exception):
    """All ranks' calls fit together, apart from their stamps. Nothing has been exchanged."""


def stamps_agree(stamps: Sequence[int]) -> bool:
    """Whether each of a stamp's four 16-bit lanes is within `LEEWAY` of the first rank's."""
    far = (2**16 - 2 * LEEWAY) * _LANES
    return not any((stamp - stamps[0] + LEEWAY * _LANES) & far for stamp in stamps)


def report(call: object, frame: FrameType | None = None) -> str:
    """Describe a call and the user's line that made it, in this thread or below `frame`."""
    return f"{call}    {origin.line or user_line(frame)}"


@functools.lru_cache(maxsize=4096)
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def user_line(frame: FrameType | None = None) -> str:
    frame = frame or sys._getframe()
    while frame.f_back and _is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def user_lines() -> list[int]:
    """The numbers of all the user's lines on this thread's stack."""
    lines = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not _is_library(frame.f_globals.get("__name__", "")):
            lines.append(frame.f_lineno)
        frame = frame.f_back
    return lines


def encode_report(call: Call) -> torch.Tensor:
    data = report(call).encode(errors="replace")[:REPORT_BYTES].ljust(REPORT_BYTES)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def decode_reports(data: torch.Tensor) -> list[str]:
    rows = data.view(-1, REPORT_BYTES).tolist()
    return [bytes(row).decode(errors="replace").rstrip() for row in rows]


def mismatch_error(
    number: int, ranks: Sequence[int], reports: Sequence[str]
) -> CollectiveMismatchError:
    lines = [f"collective {number} of group {list(ranks)} differs between ranks."]
    lines += [f"  rank {rank}: {text}" for rank, text in zip(ranks, reports, strict=True)]
    lines.append("Every rank must call the same collectives in the same order.")
    return CollectiveMismatchError("\n".join(lines))


def refuse_fault(call: Call) -> None:
    """Raise for a call that is wrong on its own, where no check will tell the other ranks."""
    if call.fault:
        raise CollectiveMismatchError(
            f"This rank's call contradicts itself.\n  {report(call)}\n"
            "Pass sizes that match the tensors of all ranks."
        )
