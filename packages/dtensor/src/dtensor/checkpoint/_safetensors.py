"""The safetensors format: a length, a JSON header, and each tensor's bytes in row-major order.

The `safetensors` library maps whole files into memory, writes only from a dict of whole tensors,
and does not say which tensor a truncated file cuts off. So the bytes are read and written here.
"""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from dtensor._layout.strides import contiguous_strides
from dtensor.checkpoint._boxes import boxes, cut, local_part
from dtensor.checkpoint._errors import CheckpointError, listed
from dtensor.checkpoint._tensors import as_bytes

_DTYPES = {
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
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_BLOCK_BYTES = 1 << 20


class Stored(NamedTuple):
    """A tensor in a file, whose bytes begin at `start`."""

    file: Path
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def read_header(file: Path) -> dict[str, Stored]:
    """The tensors of `file`, each of which has all its bytes."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(9)
        length = int.from_bytes(start[:8], "little")
        if start.startswith(b"version "):
            raise CheckpointError(f"{file} is a Git LFS pointer. Fetch it with `git lfs pull`.")
        if size > 8 and (length > _LONGEST_HEADER or start[8:] != b"{"):
            raise CheckpointError(
                f"{file} is not a safetensors file. Pickled weights, such as pytorch_model.bin, "
                "are not read: convert them first."
            )
        if size < 8 + max(length, 1):
            raise CheckpointError(f"{file} is truncated within its header. Fetch it again.")
        stream.seek(8)
        try:
            header = json.loads(stream.read(length))
        except ValueError as error:
            raise CheckpointError(f"The header of {file} is damaged: {error}") from error
    header.pop("__metadata__", None)
    tensors = [_stored(file, name, fields, 8 + length) for name, fields in header.items()]
    tensors.sort(key=lambda stored: (stored.start, stored.end))
    for earlier, later in pairwise(tensors):
        if later.start < earlier.end:
            raise CheckpointError(f"{file} is damaged: {earlier.name!r} overlaps {later.name!r}.")
    if lost := [stored.name for stored in tensors if stored.end > size]:
        raise CheckpointError(
            f"{file} is truncated: it has {size} of {tensors[-1].end} bytes, which cuts off "
            f"{listed(lost)}. Fetch it again."
        )
    return {stored.name: stored for stored in tensors}


def read_into(tensor: Tensor, stored: Stored) -> None:
    """Fill this rank's part of `tensor`, reading no other byte, and converting the dtype."""
    if tensor.numel() == 0:
        return
    local = local_part(tensor)
    try:
        with stored.file.open("rb", buffering=0) as stream:
            for offsets, box in boxes(tensor).items():
                _read_box(stream, stored, offsets, cut(local, box.local_offsets, box.sizes))
    except (OSError, EOFError) as error:
        raise CheckpointError(f"Cannot read {stored.name!r} from {stored.file}: {error}") from error


def header(tensors: Mapping[str, Tensor]) -> bytes:
    """What precedes the bytes of these tensors in a file."""
    fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise CheckpointError(f"{name!r} is {tensor.dtype}, which safetensors cannot hold.")
        span = [end, end := end + tensor.numel() * tensor.itemsize]
        fields[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _stored(file: Path, name: str, fields: Any, base: int) -> Stored:
    try:
        (start, end), shape = fields["data_offsets"], tuple(fields["shape"])
        if all(type(number) is int and number >= 0 for number in (start, end, *shape)):
            stored = Stored(file, name, _DTYPES[fields["dtype"]], shape, base + start)
            if stored.end == base + end:
                return stored
    except (KeyError, TypeError, ValueError):
        pass
    raise CheckpointError(f"{file} has a damaged or unsupported entry for {name!r}: {fields}")


def _read_box(stream: BinaryIO, stored: Stored, offsets: Sequence[int], target: Tensor) -> None:
    itemsize = stored.dtype.itemsize
    if target.numel() * itemsize > _BLOCK_BYTES:
        dim = next(dim for dim, size in enumerate(target.shape) if size > 1)
        head, tail = target.tensor_split(2, dim)
        _read_box(stream, stored, offsets, head)
        later = [offset + head.size(dim) * (d == dim) for d, offset in enumerate(offsets)]
        _read_box(stream, stored, later, tail)
        return
    # The box is contiguous in the file from its last narrowed dimension on.
    outer = max((d for d, size in enumerate(stored.shape) if target.size(d) != size), default=0)
    steps = [stride * itemsize for stride in contiguous_strides(stored.shape)]
    first = stored.start + sum(offset * step for offset, step in zip(offsets, steps, strict=True))
    block = torch.empty(target.shape, dtype=stored.dtype, device="cpu")
    memory, length = as_bytes(block), math.prod(target.shape[outer:]) * itemsize
    jumps = (range(0, target.size(d) * steps[d], steps[d]) for d in range(outer))
    for index, jump in enumerate(product(*jumps)):
        stream.seek(first + sum(jump))
        rest = memory[index * length : (index + 1) * length]
        while rest:
            if not (count := stream.readinto(rest)):  # type: ignore[attr-defined]
                raise EOFError("the file has become shorter")
            rest = rest[count:]
    target.copy_(block)
