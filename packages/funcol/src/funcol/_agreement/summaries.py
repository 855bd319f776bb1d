"""A tensor in 48 bytes, in which the order of its elements matters and their last bits need not.

Integers are hashed. Floats give their norm and three sums with fixed random weights, and two such
sums lie about as far apart as the tensors do. `engine/summary.cpp` takes contiguous CPU tensors.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from funcol._extension import engine
from subclass_core._internals import unrecorded, version_of, view_base, without_autocast

_PACKING = struct.Struct("=QII4d")
_WORD, _ODD = 2**64, 0x9E3779B97F4A7C15 - 2**64
# From here the columns' weights add up as random ones usually do, so a shift of a whole row shows.
_FIRST_COLUMN = 2**40 + 31_456
_WIDTH, _PIECE, _LARGEST = 32, 2**22, 1e300
_NUMBER = 1  # In the place of a shape's hash.
_MASKING = 1e37  # As the least float32 in a mask is, beside which no other element would count.
LARGE, _SAMPLE, _MOST_REPEATS = 2**16, 1024, 2**20


class Summary(NamedTuple):
    exact: int
    """A hash of the shape, and of the integers or of the floats that are left out of the sums."""
    bits: int
    """The width of a float; 0 for integers."""
    length: int
    """How many floats there are, as far as 31 bits can tell."""
    norm: float
    sums: tuple[float, ...]

    @classmethod
    def of(cls, packed: bytes) -> "Summary":
        exact, bits, length, norm, *sums = _PACKING.unpack(packed)
        return cls(exact, bits, length, norm, tuple(sums))

    @property
    def is_number(self) -> bool:
        return self.exact == _NUMBER

    def distance(self, other: "Summary") -> float:
        """About the norm of the difference between the two tensors."""
        if (self.exact, self.bits) != (other.exact, other.bits):
            return math.inf
        return max(math.dist(self.sums, other.sums) / 2, abs(self.norm - other.norm))


EXCHANGE = getattr(Tensor, "__dlpack_c_exchange_api__", None)
quickly: Callable[[Tensor], bytes | None] = (engine and engine.summarizer(EXCHANGE)) or (
    lambda tensor: None
)
"""The summary of a contiguous CPU tensor; or None."""

# For a large parameter: its state, and the summary of the latest view of it.
_remembered = WeakIdKeyDictionary()


def bits_of(packed: bytes) -> int:
    """`Summary.of(packed).bits`, with no `Summary` made for each claim."""
    return _PACKING.unpack(packed)[1]  # type: ignore[no-any-return]


def of_number(number: float) -> bytes:
    size = abs(number)
    if size < _LARGEST:
        return _PACKING.pack(_NUMBER, 64, 1, size, number + 0.0, 0, 0)
    return _PACKING.pack(_NUMBER, 1 if number > 0 else 2 if number < 0 else 3, 1, 0, 0, 0, 0)


def of_tensor(tensor: Tensor) -> bytes:
    """It waits for the tensor's device."""
    base = view_base(tensor) if type(tensor) is not Parameter else tensor
    if type(base) is not Parameter or tensor.numel() < LARGE or tensor.is_inference():
        return _measured(tensor)
    with unrecorded():  # A write through `.data` leaves the version, and shows in a sample.
        sample = tensor.detach()[tuple(slice(None, None, _step(tensor, n)) for n in tensor.shape)]
    state = version_of(base), tensor.data_ptr(), tensor.shape, tensor.stride(), _measured(sample)
    if (known := _remembered.get(base)) is None or known[0] != state:
        known = _remembered[base] = state, _measured(tensor)
    return known[1]  # type: ignore[no-any-return]


def _step(tensor: Tensor, size: int) -> int:
    return max(int(size / _SAMPLE ** (1 / tensor.ndim)), 1)


def _measured(tensor: Tensor) -> bytes:
    if (summary := quickly(tensor)) is not None:
        return summary
    with unrecorded():
        dense = _dense(tensor)
        return quickly(dense) or finished(begun(dense).cpu())


def _dense(tensor: Tensor) -> Tensor:
    """Real and contiguous, and without the repeats of a large expanded tensor."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.numel() > _MOST_REPEATS:
        tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    is_narrow = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.bfloat16() if is_narrow else tensor).contiguous()


def begun(tensor: Tensor) -> Tensor:
    """The summary's six words on the tensor's device, for which the host does not wait."""
    with without_autocast():
        flat = (tensor := _dense(tensor)).view(-1)
        exact = sum(_placed(size, _FIRST_COLUMN + dim) for dim, size in enumerate(tensor.shape))
        words = flat.new_zeros(6, dtype=torch.int64)
        words[0].fill_(_signed(exact))
        if flat.numel():
            (_add_floats if flat.is_floating_point() else _add_integers)(words, flat)
        if flat.is_floating_point():
            words[1].fill_(8 * flat.element_size() + min(len(flat), 2**31 - 1) * 2**32)
        return words


def finished(words: Tensor) -> bytes:
    return struct.pack("=6q", *words.tolist())


def _add_integers(words: Tensor, flat: Tensor) -> None:
    for index, piece in enumerate(flat.clone().view(torch.uint8).split(8 * _PIECE)):
        values = torch.cat([piece, piece.new_zeros(-len(piece) % 8)]).view(torch.int64)
        words[0].add_(_placed(values, _counted(values, index * _PIECE)).sum())


def _add_floats(words: Tensor, flat: Tensor) -> None:
    pieces, totals = flat.split(_PIECE), flat.new_zeros(4, dtype=torch.float64)
    sizes = [_ordinary(piece)[1].abs().max() for piece in pieces]
    largest = torch.stack(sizes).max().double().clamp(min=1e-300)
    columns = _weights(torch.arange(_WIDTH, device=flat.device) + _FIRST_COLUMN)
    for index, piece in enumerate(pieces):
        is_ordinary, values = _ordinary(piece)
        kinds = (piece > 0).long() + 2 * (piece < 0)
        words[0].add_((_placed(kinds, _counted(piece, index * _PIECE)) * ~is_ordinary).sum())
        values = values / largest
        rows = torch.cat([values, values.new_zeros(-len(values) % _WIDTH)]).view(-1, _WIDTH)
        weights = _weights(_counted(rows, index * _PIECE // _WIDTH + 1))
        totals[0].add_(values.square().sum())
        totals[1:].add_((rows @ columns * weights).sum(0))
    norm = totals[0].sqrt_().clone()
    scale = (norm * largest).clamp(max=_LARGEST) / norm.clamp(min=1e-300)
    words[2:].copy_((totals * scale).view(torch.int64))


def _ordinary(piece: Tensor) -> tuple[Tensor, Tensor]:
    """Which elements go into the sums; and those as doubles, with zeros for the rest."""
    values = piece.double()
    is_ordinary = values.abs() < (math.inf if piece.dtype == torch.float64 else _MASKING)
    return is_ordinary, values.where(is_ordinary, 0)


def _counted(rows: Tensor, start: int) -> Tensor:
    return torch.arange(start, start + len(rows), device=rows.device)


def _weights(numbers: Tensor) -> Tensor:
    fractions: Tensor = _scrambled(numbers).view(torch.int16).view(-1, 4)[:, 1:].double() / 2**15
    return fractions + (fractions >= 0) - 0.5


def _signed(word: int) -> int:
    return (word + _WORD // 2) % _WORD - _WORD // 2


def _scrambled(word: Any) -> Any:
    """Of an integer or of a tensor. Only the lowest 64 bits count."""
    return _folded(word * _ODD) * _ODD


def _folded(word: Any) -> Any:
    return word ^ ((word >> 32) & (2**32 - 1))


def _placed(word: Any, index: Any) -> Any:
    return _scrambled(_folded(_scrambled(word ^ _scrambled(index + 1))))
