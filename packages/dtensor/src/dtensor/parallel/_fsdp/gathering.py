"""Gathering a module's parameters, with one collective for each dtype."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, final

import torch
from torch import Tensor, nn

import funcol
from dtensor._conversion.data_mesh import along_data
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Partial
from dtensor._moves.batch import Transfer
from dtensor._moves.moves import move
from dtensor._moves.packed import has_own_gather
from dtensor._moves.pieces import take
from dtensor._moves.runs import run_of
from dtensor._runtime.labels import sending_all
from dtensor._tensor import DTensor
from dtensor._torch import assert_on_device, unrecorded, version_of
from dtensor.parallel._fsdp import extensions
from dtensor.parallel._fsdp.placing import batches, deal
from dtensor.parallel._fsdp.policies import MixedPrecisionPolicy

_UNCOUNTED = (
    "A fully sharded parameter was written to through the .data of its local tensor, after its "
    "gather had begun. Write to the parameter or to to_local() itself."
)
_ENDS = ("max", "min")
_compare_memory = ctypes.CDLL(None).memcmp
_compare_memory.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)

# The gathers that have begun ahead of their use, and that no write-back has outdated.
_early: weakref.WeakKeyDictionary["Gathered", None] = weakref.WeakKeyDictionary()


class _Arrival(NamedTuple):
    indices: list[int]
    transfer: Transfer
    wholes: Callable[[Tensor], list[Tensor]]


@final
class Gathered:
    """The whole values of some parameters, which can be dropped and fetched again."""

    def __init__(
        self,
        parameters: Sequence[DTensor],
        owners: Sequence[nn.Module],
        dtypes: Sequence[torch.dtype],
        data: DeviceMesh,
        precision: MixedPrecisionPolicy,
    ) -> None:
        self.parameters, self.owners, self.dtypes = list(parameters), owners, dtypes
        self.data, self.precision = data, precision
        self.packed = [i for i, p in enumerate(parameters) if has_own_gather(p._local_tensor)]
        self.versions = [version_of(p) for p in parameters]
        self.states = list(map(_state, parameters))
        self.values: list[Tensor] | None = None
        self._sent: dict[int, Tensor] = {}  # This rank's parts of the values, as they were.
        self._arriving: list[_Arrival] = []

    @property
    def is_started(self) -> bool:
        return self.values is not None or bool(self._arriving)

    def drop(self) -> None:
        arriving, self._arriving, self.values, self._sent = self._arriving, [], None, {}
        for arrival in arriving:
            arrival.transfer.wait()

    def is_current(self, index: int) -> bool:
        """Whether autograd would take a parameter for unchanged."""
        return version_of(self.parameters[index]) == self.versions[index]

    def overlaps(self, other: "Gathered") -> bool:
        return not set(map(id, self.parameters)).isdisjoint(map(id, other.parameters))

    def borrow(self, other: "Gathered") -> None:
        """Share the values of `other`, if it holds these parameters as they are now."""
        if not self.is_started and other.values is not None and self._is_like(other):
            self.values, self._sent = other.values, other._sent

    def take_over(self, early: "Gathered") -> None:
        """Go on with the collectives that `early` has started, unless they are out of date."""
        if early in _early and early._has_sent_its_parts() and self._is_like(early):
            self._arriving, self._sent, early._arriving = early._arriving, early._sent, []
        early.drop()

    def start_early(self) -> None:
        self.start()
        _early[self] = None

    def start(self) -> None:
        """Begin the collectives, unless the values are here or on their way."""
        if self.is_started:
            return
        parameters, data, arriving = self.parameters, self.data, []
        sent: dict[int, Tensor] = {}
        # Ordinary tensors, because those of inference mode do not count writes.
        with torch.inference_mode(False), torch.no_grad():
            if packed := self.packed:
                begun = extensions.start_gather(
                    [parameters[i] for i in packed],
                    [self.owners[i] for i in packed],
                    [self.dtypes[i] for i in packed],
                    data,
                    self.precision,
                )
                arriving.append(_Arrival(packed, *begun))
            dtypes = [None if i in packed else dtype for i, dtype in enumerate(self.dtypes)]
            for indices, batch in batches(parameters, dtypes, data):
                block = batch.pack([parameters[i]._current() for i in indices])
                sent.update(zip(indices, batch.unpack(block), strict=True))
                transfer = sending_all(parameters, data, batch.all_gather, block)
                arriving.append(_Arrival(indices, transfer, batch.wholes))
        self._arriving, self._sent = arriving, sent

    def fetch(self) -> list[Tensor]:
        if self.values is None:
            self.start()
            found: dict[int, Tensor] = {}
            arriving, self._arriving = self._arriving, []
            with torch.inference_mode(False), torch.no_grad():
                for indices, transfer, wholes in arriving:
                    found.update(zip(indices, wholes(transfer.wait()), strict=True))
            self.values = [found[index] for index in range(len(found))]
        return self.values

    def _is_like(self, other: "Gathered") -> bool:
        return (
            list(map(id, self.parameters)) == list(map(id, other.parameters))
            and list(map(_state, other.parameters)) == other.states
        )

    def _has_sent_its_parts(self) -> bool:
        """Nothing counts a write to the `.data` of `to_local()`, or to its NumPy array."""
        for index, sent in self._sent.items():
            local, memory = self.parameters[index]._current(), self.parameters[index]._memory
            if memory and memory.is_exposed and type(local) is Tensor and run_of(local).has_values:
                with torch.no_grad(), unrecorded():
                    part = local.to(sent.dtype).contiguous()
                    if not part.is_cpu:
                        if _state(self.parameters[index]) == self.states[index]:
                            assert_on_device((_bytes(part) == _bytes(sent)).all(), _UNCOUNTED)
                    elif not _has_same_bytes(part, sent):
                        return False
        return True

    def write_back(self, shown: Sequence[Tensor], versions: Sequence[int], is_global: bool) -> None:
        """Give the parameters what was written to `shown` since those had `versions`.

        Autograd counts no write through `.data`, so they are found by comparing. A rank sees only
        those to its own part, and must keep no count by which it would differ from the others.
        """
        if (values := self.values) is None:
            return
        for reference in _early.keyrefs():  # Those of tied parameters may miss such a write.
            if (other := reference()) is not None and other.overlaps(self):
                del _early[other]
        with torch.no_grad():
            for index, (tensor, parameter) in enumerate(zip(shown, self.parameters, strict=True)):
                local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
                is_cast = local.dtype != parameter.dtype == self.dtypes[index]
                if index in self.packed:
                    if version_of(tensor) != versions[index]:
                        raise ShardingError(
                            f"A gathered {type(tensor).__name__} was written to, which cannot "
                            "reach its shards. Write to the parameter while it is sharded."
                        )
                elif is_cast or local.shape != values[index].shape:
                    whole = tensor._whole() if isinstance(tensor, DTensor) else tensor
                    parameter.data = whole.detach()
                elif version_of(tensor) != versions[index]:
                    values[index] = local.detach().to(self.dtypes[index])
                    self._copy_writes(index, is_global)
                elif type(local) in (Tensor, torch.nn.Parameter) and run_of(local).has_values:
                    with unrecorded():
                        self._find_writes(index, local)

    def _copy_writes(self, index: int, is_global: bool) -> None:
        parameter, value = self.parameters[index], self.fetch()[index]
        layout, part = parameter._layout.dense(value.dtype), self._part(index)
        if not is_global and value.is_floating_point():
            # Ranks may have written to different rows, as an embedding with a `max_norm` does.
            terms = (along_data(layout, self.data, (Partial(op),) * self.data.ndim) for op in _ENDS)
            most, least = (move(value, source, layout) for source in terms)
            part = torch.where(most == self._sent[index].view(most.shape), least, most)
        parameter.copy_(DTensor._wrap(self._merged(index, part), parameter._layout))
        self.versions[index] = version_of(parameter)

    def _find_writes(self, index: int, local: Tensor) -> None:
        parameter, values = self.parameters[index], self.fetch()
        if not local.is_set_to(values[index]):  # `.data` has been assigned.
            values[index] = local.detach().to(self.dtypes[index])
        part = self._part(index)
        # On an accelerator, reading the answer would cost more than writing.
        if not (part.is_cpu and _has_same_bytes(part, self._sent[index])):
            parameter._local_tensor.data.copy_(self._merged(index, part))
        if parameter._shared_memory().mirrors:  # Every rank takes them for stale.
            parameter._note_write()
            self.states[index] = _state(parameter)

    def _part(self, index: int) -> Tensor:
        shared = deal(self.parameters[index]._layout, self.data, funcol.get_rank())
        return take(self.fetch()[index], shared.cuts[shared.own])

    def _merged(self, index: int, part: Tensor) -> Tensor:
        """A parameter's part with the elements that changed. The rest may have more precision."""
        local = self.parameters[index]._local_tensor
        is_unchanged = part == self._sent[index]
        self._sent[index] = self._part(index).clone(memory_format=torch.contiguous_format)
        return torch.where(is_unchanged, local, part.to(local.dtype))


def _state(parameter: DTensor) -> tuple[object, ...]:
    """This changes also with writes that autograd misses, as to `.data` or the local part."""
    memory = parameter._shared_memory()
    return version_of(parameter), version_of(parameter._local_tensor), memory, memory.writes


def _has_same_bytes(part: Tensor, sent: Tensor) -> bool:
    """`torch.equal` takes several times as long."""
    part = part.contiguous()
    return not _compare_memory(part.data_ptr(), sent.data_ptr(), part.nbytes)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
