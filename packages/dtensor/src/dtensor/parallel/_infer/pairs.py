"""Pairing column-parallel layers with the row-parallel ones that follow them."""

import collections
from collections.abc import Sequence
from typing import NamedTuple, final

from torch import Tensor, nn

from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Shard
from dtensor.parallel._infer.graph import LayerCall, Trace
from dtensor.parallel._infer.regions import Region, Unshardable
from dtensor.parallel._tensor.linear import output_dim

# A pair that is this much narrower inside, as a low-rank adapter is, does not repay its all-reduce.
_NARROWEST = 8


class Role(NamedTuple):
    is_row: bool
    split: Shard


_Roles = dict[LayerCall, Role]


def weight_of(layer: nn.Module) -> Tensor | None:
    """The layer's matrix, unless that is computed."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return weight if weight is not None and weight.ndim == 2 else None


def features(layer: nn.Module) -> tuple[int, int]:
    """How many features go in and come out. For an embedding, its rows go in."""
    weight, dim = weight_of(layer), output_dim(layer)
    assert weight is not None, "callers leave out a layer that computes its weight"
    assert dim is not None, "the trace marks only layers that a style knows"
    return weight.size(1 - dim), weight.size(dim)


@final
class Pairs:
    """Goes through the layers in order. One is a row if earlier ones can feed it; else a column.

    Attributes:
        roles: The role of each call of a paired layer.
        reasons: Why the others are not paired, by the `id` of their weights.
    """

    def __init__(self, trace: Trace, mesh: DeviceMesh) -> None:
        self._trace, self._mesh = trace, mesh
        self._regions: dict[LayerCall, _Roles] = {}
        self.reasons: dict[int, str] = {}
        feeders: dict[LayerCall, list[LayerCall]] = collections.defaultdict(list)
        for call in trace.calls:
            if isinstance(call.layer, nn.Embedding):
                continue
            if call not in self._regions:
                self._pair([c for c in feeders[call] if not self._is_row(c)])
            if call not in self._regions:
                try:
                    for row in self._region([call]).rows:
                        feeders[row].append(call)
                except Unshardable as error:
                    self._explain(call, str(error))
        self._drop_conflicts()
        self.roles = {call: region[call] for call, region in self._regions.items()}

    def _is_row(self, call: LayerCall) -> bool:
        return call in self._regions and self._regions[call][call].is_row

    def _explain(self, call: LayerCall, reason: str) -> None:
        self.reasons[id(weight_of(call.layer))] = reason

    def _region(self, columns: Sequence[LayerCall]) -> Region:
        for call in columns:
            self._check(call, "it")
        region = Region(self._trace, self._mesh, columns)
        for row in region.rows:
            self._check(row, f"the next layer, {row.name},")
            if row in columns:
                raise Unshardable(f"{row.name} would be both column- and row-parallel")
        if all(
            _NARROWEST * inner < outer for inner, outer in (features(r.layer) for r in region.rows)
        ):
            raise Unshardable("it is too narrow to repay an all-reduce")
        return region

    def _check(self, call: LayerCall, subject: str) -> None:
        if (weight := weight_of(call.layer)) is None:
            raise Unshardable(f"{subject} computes its weight")
        if id(weight) in self._trace.read_elsewhere:
            raise Unshardable(f"{subject} has a weight that is also read outside its forward")
        given, returned = (node.meta["val"].shape for node in (call.input, call.output))
        if (*given[-1:], *returned[-1:]) != features(call.layer) or len(given) != len(returned):
            raise Unshardable(f"{subject} does not act as a linear layer")

    def _solved(self, columns: Sequence[LayerCall]) -> _Roles:
        region = self._region(columns)
        return {call: Role(call in region.rows, s) for call, s in region.splits().items()}

    def _pair(self, feeders: Sequence[LayerCall]) -> None:
        """Shard all `feeders` together, or else as many as go together, the widest first."""
        kept = [
            c for feeder in feeders for c in self._regions.get(feeder, ()) if not self._is_row(c)
        ]
        kept, found = list(dict.fromkeys(kept)), {}
        if not (new := [call for call in feeders if call not in kept]):
            return
        try:
            found = self._solved([*kept, *new])
        except Unshardable:
            for call in sorted(new, key=lambda call: -features(call.layer)[1]):
                try:
                    found = self._solved([*kept, call])
                    kept.append(call)
                except Unshardable as error:
                    self._explain(call, str(error))
        self._regions |= dict.fromkeys(found, found)

    def _drop_conflicts(self) -> None:
        """A weight has one placement, however often and by however many layers it is used."""
        while True:
            roles = collections.defaultdict(set)
            for call in self._trace.calls:
                role = self._regions.get(call, {}).get(call)
                roles[id(weight_of(call.layer))].add(role and (role, output_dim(call.layer)))
            torn = (c for c in self._regions if len(roles[id(weight_of(c.layer))]) > 1)
            if (first := next(torn, None)) is None:
                return
            for call in self._regions[first]:
                self._explain(call, f"the uses of {first.name}'s weight need different splits")
                self._regions.pop(call, None)
