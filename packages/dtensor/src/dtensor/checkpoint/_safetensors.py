"""Reading a safetensors file, which the `safetensors` library parses and validates.

Only the bytes of a rank's part are then fetched here. For a slice, the library either reads the
whole tensor or maps the whole file, and a rank would then hold far more than its share.
"""

import json
import math
import operator
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import FileIO
from itertools import product
from pathlib import Path
from typing import Any, final

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dtensor._conversion.boxes import Region
from dtensor._errors import CheckpointError
from dtensor._layout.strides import contiguous_strides
from dtensor._moves.control import as_bytes
from dtensor.checkpoint._checksums import BLOCK_BYTES, Digest, File, Saved, checksum_of, read_at
from dtensor.checkpoint._errors import listed, require_few_dimensions
from dtensor.checkpoint._lazy import Lazy, volume

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
LONGEST_HEADER = 16 << 20  # Enough for 50,000 tensors. Parsing can take 30 times as much memory.

# What `save_safetensors` adds to a header's `__metadata__`, which other readers ignore.
SAVE, CHECKSUMS, EXTRA_STATE = "shardwise.save", "shardwise.xxh3", "shardwise.extra_state"
SIGNATURE = b" " * 8  # It ends our headers. Other writers add at most 7 spaces, to align the data.


def seed_of(name: str, code: str, shape: tuple[int, ...]) -> int:
    """What a tensor's checksums start from, so that they cover its entry in the header too."""
    return int(checksum_of(f"{name} {code} {list(shape)}".encode()), 16)


@final
@dataclass(eq=False)
class Header:
    file: File
    save: str | None
    """What all files of one save have in common."""
    checksums: dict[str, str]
    extra_state: str | None
    is_ours: bool
    tensors: dict[str, "Stored"] = field(default_factory=dict)

    def mismatch(self, name: str) -> CheckpointError:
        if self.is_ours:
            return CheckpointError(
                f"{self.file} is damaged: {name!r} does not match its checksum. Restore the "
                "file from a copy, or pass verify=False to load it as it is."
            )
        return CheckpointError(
            f"Another tool has rewritten {self.file} and kept the checksums in its metadata, "
            f"which {name!r} no longer matches. If the change is meant, pass verify=False, or "
            f"write the file without the metadata key {CHECKSUMS!r}."
        )

    def extra_states(self, verify: bool) -> dict[str, Any]:
        if self.extra_state is None:
            return {}
        found = checksum_of(self.extra_state.encode())
        if verify and self.checksums.get(EXTRA_STATE, found) != found:
            raise self.mismatch(EXTRA_STATE)
        return dict(json.loads(self.extra_state))


@final
@dataclass(eq=False)
class Stored(Saved):
    """A tensor whose bytes begin at `start`. Each block of them has a checksum."""

    header: Header = field(repr=False)
    code: str
    start: int

    piece_bytes = 1 << 20

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        if self.code not in DTYPES:
            raise CheckpointError(
                f"{self.name!r} in {self.file} is quantized to {self.code}, which is not read. "
                "Load a version of the model in float8 or a wider dtype."
            )
        return DTYPES[self.code]

    def read(self, region: Region) -> Tensor:
        sizes = [len(side) for side in region]
        values = torch.empty(sizes, dtype=self.dtype, device="cpu")
        memory, (length, offsets) = as_bytes(values), self._runs(region)
        with self.reading() as stream:
            descriptor, start = stream.fileno(), self.start
            for done, offset in zip(range(0, len(memory), length), offsets, strict=True):
                # A part of each row takes so many calls that their Python counts.
                run = memory[done : done + length]
                if os.preadv(descriptor, (run,), start + offset) != length:
                    read_at(stream, start + offset, run)
        if self.digests and length == len(memory):
            for number in _blocks(offset, offset + length - 1):
                if number in self.digests:
                    self.digests[number].see(self.start + offset, memory)
        return values

    def watch(self, region: Region) -> Iterator[Digest]:
        if self.name not in self.header.checksums or not volume(region):
            return
        seed, size = seed_of(self.name, self.code, self.shape), size_of(self)
        first, last = ([side[end] for side in region] for end in (0, -1))
        for number in _blocks(self._offset(first), self._offset(last)):
            at = number * BLOCK_BYTES
            digest = Digest(self.start + at, min(BLOCK_BYTES, size - at), seed)
            yield self.digests.setdefault(number, digest)

    def verify(self, digest: Digest, stream: FileIO) -> None:
        found, number = f"{digest.finish(stream):016x}", (digest.start - self.start) // BLOCK_BYTES
        if not self.header.checksums[self.name].startswith(found, number * len(found)):
            raise self.header.mismatch(self.name)

    def _runs(self, region: Region) -> tuple[int, Iterator[int]]:
        """A region is contiguous from its last narrowed dimension on: the bytes and the offsets."""
        outer = max((d for d, size in enumerate(self.shape) if len(region[d]) != size), default=0)
        first, steps = self._offset([side.start for side in region]), self._steps
        jumps = product(*(range(0, len(region[d]) * steps[d], steps[d]) for d in range(outer)))
        return volume(region[outer:]) * self.dtype.itemsize, map(first.__add__, map(sum, jumps))

    def _offset(self, index: list[int]) -> int:
        return sum(map(operator.mul, index, self._steps))

    @cached_property
    def _steps(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in contiguous_strides(self.shape)]


def size_of(tensor: Lazy) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _blocks(first: int, last: int) -> range:
    """The numbers of the blocks that hold a tensor's bytes from `first` to `last`."""
    return range(first // BLOCK_BYTES, last // BLOCK_BYTES + 1)


def read_header(path: Path) -> Header:
    file = File.at(path)
    with file.opened() as stream:
        length = _header_length(file, stream.read(9))
        stream.seek(length)
        is_ours = stream.read(8) == SIGNATURE
    try:
        with safe_open(path, "pt", backend="pread") as opened:
            metadata = opened.metadata() or {}
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()]
    except SafetensorError as error:
        fault = _cut_off(file, length) or f"is truncated or damaged ({str(error)[:300]})"
        raise CheckpointError(f"{path} {fault}. Fetch it again.") from error
    checksums = _checksums(metadata.get(CHECKSUMS, "{}"), path)
    header = Header(file, metadata.get(SAVE), checksums, metadata.get(EXTRA_STATE), is_ours)
    # The library has checked that the tensors follow each other, and fill the file.
    start = 8 + length
    for name, code, shape in entries:
        require_few_dimensions(len(shape), name, path)
        header.tensors[name] = Stored(name, file, shape, header, code, start)
        start += math.prod(shape) * _bits(code) // 8
    if is_ours and checksums and (unlisted := header.tensors.keys() - checksums.keys()):
        # Left as it is, a damaged name among the checksums would switch that tensor's off.
        checksums.update(dict.fromkeys(unlisted, ""))
    return header


def _header_length(file: File, start: bytes) -> int:
    """Name the usual reasons why a file is none, and keep an absurd header from the library."""
    length = int.from_bytes(start[:8], "little")
    if start.startswith(b"version "):
        raise CheckpointError(f"{file} is a Git LFS pointer. Fetch it with `git lfs pull`.")
    if file.size > 8 and (length >> 32 or start[8:] not in b"{ \t\r\n"):
        raise CheckpointError(
            f"{file} is not a safetensors file. Pickled weights, such as pytorch_model.bin, "
            "are not read: convert them first."
        )
    if length > LONGEST_HEADER:
        raise CheckpointError(
            f"{file} claims a header of {length} bytes, and the limit is "
            f"{LONGEST_HEADER >> 20} MiB. Fetch it again, or save the model in several files."
        )
    return length


def _cut_off(file: File, length: int) -> str | None:
    """What a truncated file lacks, which the library's refusal does not say."""
    with file.opened() as stream, suppress(Exception):
        entries = json.loads(stream.read(8 + length)[8:])
        entries.pop("__metadata__", None)
        ends = {name: 8 + length + entry["data_offsets"][1] for name, entry in entries.items()}
        if lost := [name for name, end in ends.items() if end > file.size]:
            size = f"{file.size} of {max(ends.values())} bytes"
            return f"is truncated: it has {size}, which cuts off {listed(lost)}"
    return None


def _checksums(text: str, path: Path) -> dict[str, str]:
    try:
        return {name: str(digits) for name, digits in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is damaged: its checksums cannot be read. Restore it from a copy."
        ) from error


def _bits(code: str) -> int:
    """Every dtype but BOOL has its width as the first number in its name, as F4 and BF16 do."""
    number = re.search(r"\d+", code)
    return int(number[0]) if number else 8
