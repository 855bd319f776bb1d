"""Control collectives: the small messages by which ranks agree on an error, a shape or a state.

They are no part of the program's communication. Dispatch modes do not see them and no graph holds
them, but listeners hear of each. A prediction sends none, and gets only this rank's own answer.
They go between the hosts whatever the mesh's device, so that no host waits for its accelerator.
"""

import ctypes
import pickle
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import funcol
from dtensor._moves.events import ControlCollective, announce
from dtensor._moves.runs import Run, refuse_capture
from dtensor._torch import is_traced, unrecorded, without_transforms

_T = TypeVar("_T")
_GATHER = "all_gather_into_tensor"


class Failure(NamedTuple):
    """The error of the first rank that has one."""

    kind: type[Exception]
    text: str
    place: int
    """That rank's position in the group."""
    is_everywhere: bool


class Control(NamedTuple):
    """Ranks that keep in step for one purpose. Each of them must make the same calls."""

    purpose: str
    group: Any
    """In any form that funcol takes."""
    run: Run = Run.REAL
    tag: str = ""

    def send(self, kind: str, own: Tensor, sizes: list[int] | None = None) -> Tensor:
        """The largest values for "all_reduce", the first rank's for "broadcast", or else all."""
        announce(ControlCollective(self.purpose, kind, tuple(own.shape), own.dtype, self.group))
        if self.run is Run.PREDICTED:
            return own
        if is_traced():  # Or else a recorded operator's kernel sends it, as it will in a replay.
            refuse_capture(f"Its ranks exchange a message of their own, for {self.purpose}.")
        with unrecorded():
            own = own.cpu()
            if kind == "all_reduce":
                answer = funcol.all_reduce(own, "max", self.group, self.tag)
            elif kind == "broadcast":
                answer = funcol.broadcast(own, 0, self.group, self.tag)
            else:
                answer = funcol.all_gather_tensor(own, 0, self.group, self.tag, sizes=sizes)
            return funcol.wait_tensor(answer)

    def most(self, *own: int) -> list[int]:
        """The largest that any rank has of each number."""
        with unrecorded():
            return self.send("all_reduce", torch.tensor(own, device="cpu")).tolist()

    def rows(self, *own: int) -> list[list[int]]:
        """Each rank's numbers. All have equally many."""
        with unrecorded(), without_transforms():
            row = torch.tensor([own], dtype=torch.int64, device="cpu")
            return self.send(_GATHER, row).tolist()

    def values(self, own: _T) -> list[_T]:
        """Each rank's value, which may be anything that can be pickled."""
        data = bytearray(pickle.dumps(own))
        sizes = [size for (size,) in self.rows(len(data))]
        with unrecorded():
            parts = self.send(_GATHER, torch.frombuffer(data, dtype=torch.uint8), sizes).split(
                sizes
            )
        return [pickle.loads(as_bytes(part)) for part in parts]

    def differ(self, number: int) -> bool:
        """Whether any two ranks have different numbers."""
        most, least = self.most(number, -number)
        return most != -least

    def failure(self, own: tuple[type[Exception], str] | None) -> Failure | None:
        """What all ranks are to raise, given the class and the text of this one's error, if any.

        While no rank has one, it costs one number.
        """
        if self.most(int(own is not None)) == [0]:
            return None
        reports = self.values(own)
        place, found = next((place, each) for place, each in enumerate(reports) if each)
        return Failure(*found, place, reports.count(found) == len(reports))


def digest(description: object, tensors: Iterable[Tensor] = ()) -> int:
    """A number for ranks to compare, from the `repr` of `description` and the tensors' bits."""
    number = zlib.crc32(repr(description).encode())
    for tensor in tensors:
        values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        number = zlib.crc32(as_bytes(values), number)
    return number


def as_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which must outlive the result. It needs no NumPy."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
