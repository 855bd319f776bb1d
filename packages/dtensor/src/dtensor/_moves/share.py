"""What a rule's local function knows about the rank that it runs on."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor

import funcol
from dtensor._layout import split
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._layout.positions import Positions, as_range, indices, total
from dtensor._layout.sizes import smaller
from dtensor._moves.runs import Run, run_of
from dtensor._planning.call import flattened
from dtensor._planning.plan import Plan
from dtensor._planning.signature import Factor
from funcol._internals import start_all_to_all


@final
class Share:
    """One rank's share of a call, as the `local` and `arguments` of a `Signature` get it.

    Only the library makes one. Its methods take factors by their names or numbers in the signature.

    Args:
        plan: Where the call's operands and results lie.
        coordinate: The rank's position in the mesh.

    Attributes:
        op: The operator.
        shapes: The local shape of each result; None for one that is not a tensor.
        shape: That of the first result.
    """

    def __init__(self, plan: Plan, coordinate: Coordinate) -> None:
        self.op = plan.call.op
        self.plan = plan
        self.before_collective: Callable[[], None] | None = None
        self.is_alone = False  # In a dry run, the others are taken to have this rank's values.
        self.shapes = [
            result.local_shape(coordinate) if isinstance(result, Layout) else None
            for result in flattened(plan.results)
        ]
        self.shape = (self.shapes[0] if self.shapes else None) or ()
        self._mesh, self.coordinate, self._sizes = plan.call.mesh, coordinate, plan.sizes
        self._splits = {
            factor: kept
            for factor, chain in plan.splits.items()
            if (kept := [(m, shard) for m, shard in chain if self._mesh.shape[m] > 1])
        }
        self._compact = {
            factor: self._held(factor, coordinate, split.dealt) for factor in self._splits
        }
        self._listed: dict[Factor, Positions] = {}

    def _held(self, factor: Factor, coordinate: Coordinate, deal: Any = split.runs) -> Positions:
        held: Positions = ((0, self._sizes[factor]),)
        for m, shard in self._splits.get(factor, ()):
            own = deal(shard, total(held), self._mesh.shape[m], coordinate[m])
            held = split.compose(held, own)
        return held

    @property
    def divided(self) -> list[Factor]:
        """The factors that the ranks divide among them."""
        return list(self._splits)

    def is_divided(self, *factors: Factor) -> bool:
        """Whether any of `factors` is divided.

        Args:
            *factors: Factors of the signature.
        """
        return any(factor in self._splits for factor in factors)

    def size(self, factor: Factor) -> int:
        """The global size of `factor`.

        Args:
            factor: A factor of the signature.
        """
        return self._sizes[factor]

    def length(self, factor: Factor) -> int:
        """How much of `factor` this rank has.

        Args:
            factor: A factor of the signature.
        """
        return total(self._own(factor))

    def positions(self, factor: Factor) -> Positions:
        """This rank's (start, stop) ranges of `factor`, ascending.

        With symbolic sizes there may be no such list. `indices` always works.

        Args:
            factor: A factor of the signature.
        """
        if isinstance(own := self._own(factor), tuple):
            return own
        if factor not in self._listed:
            self._listed[factor] = self._held(factor, self.coordinate)
        return self._listed[factor]

    def _own(self, factor: Factor) -> Positions:
        return self._compact.get(factor, ((0, self._sizes[factor]),))

    def all_positions(self, factor: Factor) -> list[Positions]:
        """The `positions` of each rank that divides `factor`, in the order of `all_gather`.

        Args:
            factor: A factor of the signature.
        """
        ranks = self._mesh.ranks_along(self.coordinate, self._mesh_dims((factor,)))
        return [self._held(factor, self._mesh.coordinate_of(rank) or ()) for rank in ranks]

    def count_before(self, factor: Factor, position: int) -> int:
        """How many of this rank's elements of `factor` come before a global position.

        Args:
            factor: A factor of the signature.
            position: The global position.
        """
        length = self._sizes[factor]
        position = smaller(position, length)
        for m, shard in self._splits.get(factor, ()):
            place = (shard, length, self._mesh.shape[m], self.coordinate[m])
            position, length = split.count_before(*place, position), split.local_length(*place)
        return position

    def indices(self, factor: Factor, device: torch.device) -> Tensor:
        """The global position of each of this rank's elements of `factor`.

        Args:
            factor: A factor of the signature.
            device: Where to make the result.
        """
        return indices(self._own(factor), device)

    def locate(self, factor: Factor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Find global positions among this rank's elements of `factor`.

        Args:
            factor: A factor of the signature.
            index: Global positions, in a tensor of any shape.

        Returns:
            The local positions, with 0 for those of other ranks; and whether this rank has each.
        """
        bounds = (0, 0) if self.length(factor) == 0 else as_range(self._own(factor))
        if bounds is not None:
            start, stop = bounds
            local, held = index - start, (index >= start) & (index < stop)
        else:
            own = self.indices(factor, index.device)
            local = torch.searchsorted(own, index.contiguous()).clamp_(max=own.size(0) - 1)
            local, held = local.to(index.dtype), own[local] == index
        return local * held, held

    def is_first(self, *factors: Factor) -> bool:
        """Whether this is the first of the ranks that divide `factors`.

        Args:
            *factors: Factors of the signature.
        """
        return all(self.coordinate[mesh_dim] == 0 for mesh_dim in self._mesh_dims(factors))

    def all_reduce(self, tensor: Tensor, reduction: str, *factors: Factor) -> Tensor:
        """Reduce `tensor` over the ranks that divide `factors`. The rule must say `communicates`.

        Args:
            tensor: This rank's term.
            reduction: One that `Partial` takes, such as "sum" or "max".
            *factors: Factors of the signature. If none is divided, `tensor` itself is returned.
        """
        if not (mesh_dims := self._mesh_dims(factors)) or self.is_alone:
            return tensor
        return funcol.wait_tensor(funcol.all_reduce(tensor, reduction, self._group(mesh_dims)))

    def all_gather(self, tensor: Tensor, dim: int, *factors: Factor) -> Tensor:
        """Join the tensors of the ranks that divide `factors`. The rule must say `communicates`.

        Args:
            tensor: This rank's. All have one shape.
            dim: The dimension to join them along.
            *factors: Factors of the signature. If none is divided, `tensor` itself is returned.
        """
        if not (mesh_dims := self._mesh_dims(factors)):
            return tensor
        if self.is_alone:
            return torch.cat([tensor] * len(self._group(mesh_dims)), dim)
        return funcol.wait_tensor(funcol.all_gather_tensor(tensor, dim, self._group(mesh_dims)))

    def ring_positions(self, factor: Factor) -> list[Positions]:
        """The `positions` of this rank, of the one that passes to it, and so on round the ring.

        Args:
            factor: A factor of the signature.
        """
        ranks = self._mesh.ranks_along(self.coordinate, self._mesh_dims((factor,)))
        held, at = self.all_positions(factor), self._place_among(ranks)
        return [held[at - step] for step in range(1 if self.is_alone else len(ranks))]

    def start_passing(self, vector: Tensor, count: int, factor: Factor) -> Callable[[], Tensor]:
        """Begin to send to the next rank that divides `factor`, and to receive from the one before.

        Args:
            vector: What to send: a contiguous vector, which must not change meanwhile.
            count: How many elements the rank before sends.
            factor: The second factor of the signature's `ring`.

        Returns:
            A function that waits, and returns the vector that has arrived.
        """
        group = self._group(self._mesh_dims((factor,)))
        at, sent, received = self._place_among(group), [0] * len(group), [0] * len(group)
        sent[(at + 1) % len(group)], received[at - 1] = vector.numel(), count
        if run_of(vector) is not Run.REAL:  # A graph holds only collectives that return a result.
            result = funcol.all_to_all_single(vector, received, sent, group)
            return lambda: funcol.wait_tensor(result)
        arrival = vector.new_empty(count)
        flight = start_all_to_all(vector, arrival, received, sent, group).checked()

        def wait(sent: Tensor = vector) -> Tensor:  # Held, so that this thread frees it.
            flight.wait_in_order()
            return arrival

        return wait

    def _place_among(self, ranks: tuple[int, ...]) -> int:
        return [self._mesh.coordinate_of(rank) for rank in ranks].index(self.coordinate)

    def _group(self, mesh_dims: list[int]) -> tuple[int, ...]:
        if self.before_collective is not None:
            self.before_collective()
        return self._mesh.ranks_along(self.coordinate, mesh_dims)

    def _mesh_dims(self, factors: tuple[Factor, ...]) -> list[int]:
        return sorted(m for factor in factors for m, _ in self._splits.get(factor, ()))
