"""Writing safetensors files tensor by tensor, which the library does only from a whole dict."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

from torch import Tensor

from dtensor._errors import CheckpointError
from dtensor._moves.control import as_bytes
from dtensor.checkpoint._checksums import BLOCK_BYTES, checksum_of
from dtensor.checkpoint._lazy import Lazy
from dtensor.checkpoint._safetensors import (
    CHECKSUMS,
    DTYPES,
    EXTRA_STATE,
    LONGEST_HEADER,
    SAVE,
    SIGNATURE,
    seed_of,
    size_of,
)

_BLANK = checksum_of(b"")
_CODES = {dtype: code for code, dtype in DTYPES.items()}


@final
class Writer:
    """One file. Its header comes last, into room that placeholders of the same length keep."""

    def __init__(self, tensors: Mapping[str, Lazy], extra_state: str | None) -> None:
        self.tensors, self._extra_state = tensors, extra_state
        self._checksums = {
            name: _BLANK * -(-size_of(tensor) // BLOCK_BYTES) for name, tensor in tensors.items()
        }
        if extra_state is not None:
            self._checksums[EXTRA_STATE] = checksum_of(extra_state.encode())
        self._start = len(self._header(_BLANK))
        if self._start > LONGEST_HEADER:
            raise CheckpointError(
                f"A file of {len(tensors)} tensors would have a header of {self._start} bytes, and "
                f"the limit is {LONGEST_HEADER >> 20} MiB. Give a smaller max_shard_size."
            )

    def begin(self, path: Path) -> None:
        self._path = path
        path.write_bytes(bytes(self._start))

    def append(self, name: str, values: Tensor) -> None:
        """Write the next tensor."""
        values = values.resolve_conj().resolve_neg().cpu().contiguous()
        data, seed = as_bytes(values), seed_of(name, _CODES[values.dtype], tuple(values.shape))
        blocks = (data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
        self._checksums[name] = "".join(checksum_of(block, seed) for block in blocks)
        with self._path.open("ab") as stream:
            stream.write(data)

    @staticmethod
    def finish(writers: list["Writer"]) -> None:
        """The save is named for its contents, so that equal weights give equal files."""
        save = checksum_of(json.dumps([writer._checksums for writer in writers]).encode())
        for writer in writers:
            with writer._path.open("r+b") as stream:
                stream.write(writer._header(save))

    def _header(self, save: str) -> bytes:
        metadata = {"format": "pt", SAVE: save, CHECKSUMS: _json(self._checksums)}
        if self._extra_state is not None:
            metadata[EXTRA_STATE] = self._extra_state
        fields: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for name, tensor in self.tensors.items():
            if tensor.dtype not in _CODES:
                raise CheckpointError(f"{name!r} is {tensor.dtype}, which safetensors cannot hold.")
            code, span = _CODES[tensor.dtype], [end, end := end + size_of(tensor)]
            fields[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
        text = _json(fields).encode()
        text += b" " * (-len(text) % 8) + SIGNATURE
        return len(text).to_bytes(8, "little") + text


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
