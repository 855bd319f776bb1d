"""Comparing stretches of files with their checksums, with the work shared among the ranks.

A checksum is the 64 bits of XXH3. With the standard library's CRC-32, a load takes twice as long.
"""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from io import FileIO
from itertools import compress, groupby
from pathlib import Path
from typing import NamedTuple, Self, TypeVar, final

import xxhash

from dtensor._errors import CheckpointError
from dtensor.checkpoint._team import Team

T = TypeVar("T")
BLOCK_BYTES = 1 << 20
_DIGITS = 16


class _Scratch(threading.local):
    """A new buffer for each block would cost a quarter of the time."""

    @cached_property
    def buffer(self) -> memoryview:
        return memoryview(bytearray(BLOCK_BYTES))


_scratch = _Scratch()


class File(NamedTuple):
    """A file as it was when a load first saw it. Another at that path would mix two saves."""

    path: Path
    identity: tuple[int, int, int]

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path, _identity(path.stat()))

    @property
    def size(self) -> int:
        return self.identity[1]

    @contextmanager
    def opened(self) -> Iterator[FileIO]:
        with self.path.open("rb", buffering=0) as stream:
            if _identity(os.fstat(stream.fileno())) != self.identity:
                raise CheckpointError(f"{self.path} changed while it was being read. Load again.")
            yield stream


class Span(NamedTuple):
    file: File
    start: int
    length: int

    def checksum(self) -> int:
        state = xxhash.xxh3_64()
        with self.file.opened() as stream:
            for done in range(0, self.length, BLOCK_BYTES):
                part = _scratch.buffer[: self.length - done]
                read_at(stream, self.start + done, part)
                state.update(part)
        return state.intdigest()


def checksum_of(data: bytes | memoryview, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(data, seed)


def spelled(checksum: int) -> str:
    return f"{checksum:0{_DIGITS}x}"


def block_checksums(data: memoryview, seed: int) -> str:
    starts = range(0, len(data), BLOCK_BYTES)
    return "".join(spelled(checksum_of(data[at : at + BLOCK_BYTES], seed)) for at in starts)


@final
class Blocks:
    """Verifies the blocks of `span` against `digits`, which `block_checksums` gave.

    Reading a block again costs more than its checksum, so one that passes by whole is done then.
    """

    def __init__(self, span: Span, seed: int, digits: str, error: Callable[[], Exception]) -> None:
        self._span, self._seed, self._digits, self._error = span, seed, digits, error
        self._done: set[int] = set()
        self._state, self._next = xxhash.xxh3_64(seed=seed), 0

    def see(self, offset: int, data: memoryview) -> None:
        """Take note of bytes that were read from `offset` of the span."""
        while data:
            number, into = divmod(offset, BLOCK_BYTES)
            part, data = data[: BLOCK_BYTES - into], data[BLOCK_BYTES - into :]
            if not into:
                self._state.reset()
                self._next = offset
            if self._next == offset:
                self._state.update(part)
                self._next += len(part)
                if self._next in ((number + 1) * BLOCK_BYTES, self._span.length):
                    self._compare(number, self._state.intdigest())
            offset += len(part)

    def pending(self, extent: range) -> Iterator[Span]:
        """The blocks that hold any of these bytes of the span, and are not verified yet."""
        file, start, length = self._span
        for at in range(extent.start - extent.start % BLOCK_BYTES, extent.stop, BLOCK_BYTES):
            if at // BLOCK_BYTES not in self._done:
                yield Span(file, start + at, min(BLOCK_BYTES, length - at))

    def verify(self, block: Span, data: memoryview) -> None:
        number = (block.start - self._span.start) // BLOCK_BYTES
        self._compare(number, checksum_of(data, self._seed))

    def _compare(self, number: int, found: int) -> None:
        if spelled(found) != self._digits[number * _DIGITS : (number + 1) * _DIGITS]:
            raise self._error()
        self._done.add(number)


def verify_blocks(pending: Iterable[tuple[Span, Blocks]]) -> None:
    """A file stays open for a run of its blocks, since opening it for each adds about a fifth."""
    buffer = _scratch.buffer
    for file, run in groupby(pending, lambda pair: pair[0].file):
        with file.opened() as stream:
            for block, blocks in run:
                read_at(stream, block.start, data := buffer[: block.length])
                blocks.verify(block, data)


def read_at(stream: FileIO, position: int, memory: memoryview) -> None:
    stream.seek(position)
    while memory:
        if not (count := stream.readinto(memory)):
            raise EOFError("the file has become shorter")
        memory = memory[count:]


def own_share(needed: dict[Span, T], team: Team) -> dict[Span, T]:
    """What this rank is to verify, of the spans that it will read. All ranks call.

    Only the ranks of one host share a span, since another host may have a copy of its own.
    """
    if team.size == 1:
        return needed
    host = socket.gethostname()
    own = [(file.identity, start, length) for file, start, length in needed]
    readers = defaultdict(list)
    for rank, (other, places) in enumerate(team.gather((host, own))):
        for place in places if other == host else ():
            readers[place].append(rank)
    work, chosen = [0] * team.size, {}
    for place, ranks in sorted(readers.items(), key=lambda item: len(item[1])):
        chosen[place] = rank = min(ranks, key=work.__getitem__)
        work[rank] += place[-1]
    return dict(compress(needed.items(), (chosen[place] == team.rank for place in own)))


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
