"""One chunk of a checkpoint: a zip archive of `torch.save`, inside a larger file."""

import io
import math
import zipfile
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader

from dtensor._conversion.boxes import Region, cut
from dtensor._errors import CheckpointError
from dtensor.checkpoint._checksums import BLOCK_BYTES, Digest, Saved, read_at

_HEAD_BYTES = 1 << 12  # More than precedes a tensor's values in its archive.


@final
@dataclass(eq=False)
class Chunk(Saved):
    dtype: torch.dtype
    place: Any
    """Its record in `.metadata`."""
    checksum: int | None
    """With none, those of the archive are verified."""

    piece_bytes = math.inf

    def read(self, region: Region) -> Tensor:
        return cut(self.load("cpu", weights_only=True), region)

    def load(self, device: str | None, weights_only: bool) -> Any:
        with self.reading() as stream:
            digest = None if self.checksum is None else self.digests.get(0)
            window: Any = _Window(stream, self.place, digest)
            if transforms := self.place.transform_descriptors:  # Such as compression.
                undo: Any = FileSystemReader(self.file.path).transforms.transform_load_stream
                window = io.BytesIO(undo(None, transforms, window).read())
            elif digest is not None:
                window.read(_HEAD_BYTES)  # `torch.load` reads that out of order, and not all of it.
                window.seek(0)
            return torch.load(window, device, weights_only=weights_only)

    def watch(self, region: Region) -> list[Digest]:
        return [self.digests.setdefault(0, Digest(self.place.offset, self.place.length))]

    def verify(self, digest: Digest, stream: io.FileIO) -> None:
        if self.checksum is not None:
            if digest.finish(stream) == self.checksum:
                return
        elif self.place.transform_descriptors or self._is_sound(stream):
            return
        cause = "is from another save" if self._is_sound(stream) else "is damaged"
        raise CheckpointError(
            f"Cannot read {self.name!r} from {self.file}: it does not match its checksum, so the "
            f"file {cause}. Restore it from a copy, or pass verify=False to load it as it is."
        )

    def _is_sound(self, stream: io.FileIO) -> bool:
        """The archive has checksums of its own, which `torch.load` skips."""
        try:
            archive = zipfile.ZipFile(_Window(stream, self.place, None))
            # They are all 0 after `torch.serialization.set_crc32_options(False)`.
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
        except Exception:
            return False


@final
class _Window(io.RawIOBase):
    """A chunk as a file of its own. `digest` hears of what is read."""

    def __init__(self, stream: io.FileIO, place: Any, digest: Digest | None) -> None:
        self._stream, self._digest = stream, digest
        self._start, self._length, self._at = place.offset, place.length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = min(max(offset + (0, self._at, self._length)[whence], 0), self._length)
        return self._at

    def readinto(self, buffer: Any) -> int:
        memory = memoryview(buffer)[: self._length - self._at]
        for done in range(0, len(memory), BLOCK_BYTES):  # So that a block is still in the cache.
            position, block = self._start + self._at + done, memory[done : done + BLOCK_BYTES]
            read_at(self._stream, position, block)
            if self._digest is not None:
                self._digest.see(position, block)
        self._at += len(memory)
        return len(memory)
