"""Gathering a module's parameters, with one collective for each dtype."""

import ctypes
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor, nn

import funcol
from dtensor._conversion.data_mesh import along_data
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Partial
from dtensor._moves.batch import Batch
from dtensor._moves.moves import move
from dtensor._moves.packed import has_own_gather
from dtensor._moves.pieces import take
from dtensor._moves.runs import run_of
from dtensor._runtime.labels import sending_all
from dtensor._tensor import DTensor
from dtensor._torch import unrecorded, version_of
from dtensor.parallel._fsdp import extensions
from dtensor.parallel._fsdp.placing import batches, deal
from dtensor.parallel._fsdp.policies import MixedPrecisionPolicy

_ENDS = ("max", "min")
_compare_memory = ctypes.CDLL(None).memcmp
_compare_memory.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@final
class Gathered:
    """The whole values of some parameters, which can be dropped and fetched again."""

    def __init__(
        self,
        parameters: Sequence[DTensor],
        owners: Sequence[nn.Module],
        data: DeviceMesh,
        precision: MixedPrecisionPolicy,
    ) -> None:
        self.parameters, self.owners = list(parameters), owners
        self.data, self.precision, dtype = data, precision, precision.param_dtype
        self.packed = [i for i, p in enumerate(parameters) if has_own_gather(p._local_tensor)]
        self.dtypes = [dtype if dtype and p.is_floating_point() else p.dtype for p in parameters]
        self.versions = [version_of(p) for p in parameters]
        self.states = list(map(_state, parameters))
        self.values: list[Tensor] | None = None
        self._sent: dict[int, Tensor] = {}  # This rank's parts of the values, as they were.

    def drop(self) -> None:
        self.values, self._sent = None, {}

    def is_current(self, index: int) -> bool:
        """Whether autograd would take a parameter for unchanged."""
        return version_of(self.parameters[index]) == self.versions[index]

    def borrow(self, other: "Gathered") -> None:
        """Share the values of `other`, if it holds these parameters as they are now."""
        if (
            self.values is None
            and list(map(id, self.parameters)) == list(map(id, other.parameters))
            and list(map(_state, other.parameters)) == other.states
        ):
            self.values, self._sent = other.values, other._sent

    def fetch(self) -> list[Tensor]:
        if self.values is None:
            # Ordinary tensors, because those of inference mode do not count writes.
            with torch.inference_mode(False), torch.no_grad():
                found: dict[int, Tensor] = {}
                if self.packed:
                    packed = [self.parameters[i] for i in self.packed]
                    owners = [self.owners[i] for i in self.packed]
                    wholes = extensions.gather(packed, owners, self.data, self.precision)
                    found.update(zip(self.packed, wholes, strict=True))
                param_dtype = self.precision.param_dtype
                for dtype, deals in batches(self.parameters, self.data, param_dtype, self.packed):
                    batch = Batch(list(deals.values()), self.data)
                    block = batch.pack(self.parameters[i]._current().to(dtype) for i in deals)
                    self._sent.update(zip(deals, batch.unpack(block), strict=True))
                    buffer = sending_all(self.parameters, self.data, batch.all_gather, block)
                    found.update(zip(deals, batch.wholes(buffer), strict=True))
                    del buffer
                self.values = [found[index] for index in range(len(found))]
        return self.values

    def write_back(self, shown: Sequence[Tensor], versions: Sequence[int], is_global: bool) -> None:
        """Give the parameters what was written to `shown` since those had `versions`.

        Autograd counts no write through `.data`, so they are found by comparing. A rank sees only
        those to its own part, and must keep no count by which it would differ from the others.
        """
        if (values := self.values) is None:
            return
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
