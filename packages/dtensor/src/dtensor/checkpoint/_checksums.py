"""Comparing stretches of files with their checksums, with the work shared among the ranks.

A checksum is the 64 bits of XXH3. With the standard library's CRC-32, a load takes twice as long.
"""

import os
import socket
import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from io import FileIO
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self, final

import xxhash

from dtensor._conversion.boxes import Region
from dtensor._errors import CheckpointError
from dtensor.checkpoint._lazy import Lazy, leaves
from dtensor.checkpoint._team import Team

BLOCK_BYTES = 1 << 20
_FEW_BYTES = 1 << 12  # They are read faster than another rank is asked to.


class _Scratch(threading.local):
    """A new buffer for each block would cost a quarter of the time. This one fits the cache."""

    @cached_property
    def buffer(self) -> memoryview:
        return memoryview(bytearray(BLOCK_BYTES // 4))


_scratch = _Scratch()


class File(NamedTuple):
    """A file as it was when a load first saw it. Another at that path would mix two saves."""

    path: Path
    identity: tuple[int, int, int]

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path, _identity(path.stat()))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        return self.identity[1]

    @contextmanager
    def opened(self) -> Iterator[FileIO]:
        with self.path.open("rb", buffering=0) as stream:
            if _identity(os.fstat(stream.fileno())) != self.identity:
                raise CheckpointError(f"{self.path} changed while it was being read. Load again.")
            yield stream

    def checksum(self, start: int, length: int) -> int:
        with self.opened() as stream:
            return Digest(start, length).finish(stream)


@final
class Digest:
    """The checksum of a stretch of a file, of which the bytes at `rest` are still to come.

    Reading costs more than a checksum does, so what a load reads anyway is not read again.
    """

    def __init__(self, start: int, length: int, seed: int = 0) -> None:
        self.start, self.rest = start, range(start, start + length)
        self._state = xxhash.xxh3_64(seed=seed)

    def see(self, position: int, data: memoryview) -> None:
        """Take note of bytes that were read from `position`, if the next ones are among them."""
        if position <= self.rest.start:
            self._state.update(part := data[self.rest.start - position : self.rest.stop - position])
            self.rest = self.rest[len(part) :]

    def finish(self, stream: FileIO) -> int:
        rest, buffer = self.rest, _scratch.buffer
        for start in rest[:: len(buffer)]:
            read_at(stream, start, part := buffer[: rest.stop - start])
            self._state.update(part)
        self.rest = rest[len(rest) :]
        return self._state.intdigest()


@dataclass(eq=False)
class Saved(Lazy):
    """Values of `name`, as they lie in `file`."""

    name: str
    file: File
    shape: tuple[int, ...]
    digests: dict[int, Digest] = field(default_factory=dict, init=False)
    """Those that `watch` has made, by their number. They hear of what is read."""

    @abstractmethod
    def watch(self, region: Region) -> Iterable[Digest]:
        """The stretches of the file that `region` comes from, and that can be verified."""

    @abstractmethod
    def verify(self, digest: Digest, stream: FileIO) -> None:
        """Raise unless that stretch is as it was saved."""

    @contextmanager
    def reading(self) -> Iterator[FileIO]:
        try:
            with self.file.opened() as stream:
                yield stream
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(f"Cannot read {self.name!r} from {self.file}: {error}") from error


def saved_in(lazy: Lazy, region: Region | None = None) -> list[Saved]:
    """The tensors in the files that `lazy` is made from."""
    return list({leaf: None for leaf, _ in leaves(lazy, region) if isinstance(leaf, Saved)})


def checksum_of(data: bytes | memoryview, seed: int = 0) -> str:
    """As the 16 digits that a safetensors header has."""
    return xxhash.xxh3_64_hexdigest(data, seed)


def verify_all(needed: dict[Digest, Saved]) -> None:
    """A file stays open for a run of its stretches, since opening it for each adds a fifth."""
    for file, run in groupby(needed.items(), lambda pair: pair[1].file):
        with file.opened() as stream:
            for digest, saved in run:
                saved.verify(digest, stream)


def read_at(stream: FileIO, position: int, memory: memoryview) -> None:
    while memory:
        if not (count := os.preadv(stream.fileno(), [memory], position)):
            raise EOFError("the file has become shorter")
        memory, position = memory[count:], position + count


def own_share(needed: dict[Digest, Saved], team: Team) -> dict[Digest, Saved]:
    """What this rank is to verify, of the stretches that it reads. All ranks call.

    Only the ranks of one host share a stretch, since another host may have a copy of its own.
    """
    if team.size == 1:
        return needed
    host = socket.gethostname()
    own = {d: (s.file.identity, d.rest) for d, s in needed.items() if len(d.rest) > _FEW_BYTES}
    readers = defaultdict(list)
    for rank, (other, places) in enumerate(team.gather((host, list(own.values())))):
        for place in places if other == host else ():
            readers[place].append(rank)
    work, chosen = [0] * team.size, {}
    for place, ranks in sorted(readers.items(), key=lambda item: len(item[1])):
        chosen[place] = rank = min(ranks, key=work.__getitem__)
        work[rank] += len(place[1])
    return {d: s for d, s in needed.items() if d not in own or chosen[own[d]] == team.rank}


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
