"""Gathering a module's parameters, with one collective for each dtype."""

from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

import funcol
from dtensor._communication.oversight import is_predicting
from dtensor._layout.mesh import DeviceMesh
from dtensor._runtime.pieces import put, take
from dtensor._tensor import DTensor
from dtensor._torch import version_of
from dtensor.parallel._data.placing import Deal, deal


@final
class Gathered:
    """The whole values of some parameters, which can be dropped and fetched again."""

    def __init__(
        self, parameters: Sequence[DTensor], data: DeviceMesh, dtype: torch.dtype | None
    ) -> None:
        self.parameters, self.data = list(parameters), data
        self.dtypes = [dtype if dtype and p.is_floating_point() else p.dtype for p in parameters]
        self.deals = [deal(p._layout, data, funcol.get_rank()) for p in parameters]
        self.versions = [version_of(p) for p in parameters]
        self.states = list(map(_state, parameters))
        self.values: list[Tensor] | None = None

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
            self.values = other.values

    def fetch(self) -> list[Tensor]:
        if self.values is None:
            # Ordinary tensors, because those of inference mode do not count writes.
            with torch.inference_mode(False), torch.no_grad():
                found: dict[int, Tensor] = {}
                for dtype in dict.fromkeys(self.dtypes):
                    found |= self._gather(dtype)
                self.values = [found[index] for index in range(len(found))]
        return self.values

    def write_back(self, index: int) -> None:
        """Give a parameter what its module has written to the gathered copy."""
        parameter, dealt, value = self.parameters[index], self.deals[index], self.fetch()[index]
        if dealt.dim is not None:
            value = take(value, {dealt.dim: dealt.positions[self.data.get_local_rank(-1)]})
        with torch.no_grad():
            parameter.copy_(DTensor._wrap(value.to(parameter.dtype), parameter._layout))
        self.versions[index], self.states[index] = version_of(parameter), _state(parameter)

    def _gather(self, dtype: torch.dtype) -> dict[int, Tensor]:
        parts = {i: p._current() for i, p in enumerate(self.parameters) if self.dtypes[i] == dtype}
        deals = {i: self.deals[i] for i in parts if self.deals[i].dim is not None}
        found = {i: parts[i].to(dtype, copy=True) for i in parts if i not in deals}
        if not deals:
            return found
        group = shard_group(self.data)
        counts = [[dealt.count(peer) for dealt in deals.values()] for peer in range(len(group))]
        sizes = list(map(sum, counts))
        flat = torch.cat([parts[i].reshape(-1).to(dtype) for i in deals])
        if flat.is_meta:
            flat = flat.new_empty(sum(sizes))
        else:
            flat = funcol.wait_tensor(funcol.all_gather_tensor(flat, 0, group, sizes=sizes))
        if is_predicting():  # With no values to copy, spare an operator for each peer's piece.
            return found | {index: flat.new_empty(dealt.shape) for index, dealt in deals.items()}
        pieces = flat.split([count for row in counts for count in row])
        for column, (index, dealt) in enumerate(deals.items()):
            found[index] = _joined(pieces[column :: len(deals)], dealt)
        return found


def shard_group(data: DeviceMesh) -> tuple[int, ...]:
    """The ranks with which the caller shares a parameter."""
    return data.ranks_along(data.get_coordinate() or (), [data.ndim - 1])


def _state(parameter: DTensor) -> tuple[object, ...]:
    """This changes also with writes that autograd misses: through `.data`, or by a fused step."""
    memory = parameter._shared_memory()
    return version_of(parameter), memory, memory.writes


def _joined(pieces: Sequence[Tensor], dealt: Deal) -> Tensor:
    assert dealt.dim is not None, "a whole parameter is not gathered"
    whole = pieces[0].new_empty(dealt.shape)
    for piece, shape, positions in zip(pieces, dealt.shapes, dealt.positions, strict=True):
        put(whole, {dealt.dim: positions}, piece.view(shape))
    return whole
