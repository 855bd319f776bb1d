"""What `save` appends to `.metadata`, after the end of the pickle, where other readers stop."""

import pickle
import struct
from pathlib import Path
from typing import NamedTuple, Self

from dtensor._errors import CheckpointError
from dtensor.checkpoint._checksums import File, read_at

KeyPath = tuple[str | int, ...]
"""The way to a value, as the format has it: keys as text, and the indices of lists."""

_MARK = b"shardwise-seal-1"
_END = struct.Struct(f"<QQ{len(_MARK)}s")  # The seal's start, and a checksum of all before.


class Seal(NamedTuple):
    checksums: dict[tuple[str, int], int]
    """That of each chunk, by its file and offset."""
    keys: dict[KeyPath, bytes]
    """The pickle of each key that is not text."""
    empty: list[KeyPath]
    """The dicts with no keys, of which the format keeps no trace."""

    def append_to(self, listing: Path) -> None:
        start = listing.stat().st_size
        with listing.open("ab") as stream:
            pickle.dump(tuple(self), stream)
        file = File.at(listing)
        with listing.open("ab") as stream:
            stream.write(_END.pack(start, file.checksum(0, file.size), _MARK))

    @classmethod
    def of(cls, file: File, verify: bool) -> Self | None:
        """None for a file that PyTorch, or version 0.1.0, wrote."""
        if file.size < _END.size:
            return None
        end = bytearray(_END.size)
        with file.opened() as stream:
            read_at(stream, file.size - _END.size, memoryview(end))
            start, checksum, mark = _END.unpack(end)
            if mark != _MARK and end.endswith(pickle.STOP):
                return None
            if mark != _MARK or (verify and file.checksum(0, file.size - _END.size) != checksum):
                raise CheckpointError(f"{file} is truncated or damaged. Restore it from a copy.")
            stream.seek(start)
            return cls(*pickle.loads(stream.readall()))
