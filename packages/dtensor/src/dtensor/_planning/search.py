"""The one algorithm that turns a signature into placements, one mesh dimension at a time.

Along each mesh dimension the ranks do one of three things: divide a factor, carry a pending
reduction through the operator, or all compute the same. A ring divides two factors at once.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import final

import torch

from dtensor._layout.groups import members_dim
from dtensor._layout.layout import Layout, Splits, canonical_splits
from dtensor._layout.meshes import seen_from
from dtensor._layout.placement import (
    REDUCTIONS,
    REPLICATE,
    Partial,
    Placement,
    Shard,
    reductions_commute,
)
from dtensor._layout.sizes import estimate, known
from dtensor._planning import costs
from dtensor._planning.call import Call
from dtensor._planning.factors import Factors, factors_of
from dtensor._planning.projection import FactorSplits, lift, project
from dtensor._planning.signature import SEPARATE, Factor, Linearity, Signature, talks_along
from dtensor._planning.terms import is_additive


@final
@dataclass(frozen=True)
class Choice:
    """What is decided so far. Its lists have an entry for each operand, then for each result."""

    factor_splits: FactorSplits
    splits: list[Splits]
    pending: list[dict[int, Partial]]
    surcharge: float = 0
    """What the latest decision costs, apart from moving operands."""

    def placement(self, tensor: int, mesh_dim: int) -> Placement:
        shard = next((shard for m, shard in self.splits[tensor] if m == mesh_dim), None)
        return shard or self.pending[tensor].get(mesh_dim, REPLICATE)

    def applied(self, tensor: int, layout: Layout) -> Layout:
        mesh_dims = range(layout.mesh.ndim)
        order = [m for m, _ in self.splits[tensor]]
        order += [m for m in mesh_dims if m not in order]
        return layout.placed([self.placement(tensor, m) for m in mesh_dims], order)


@final
class Search:
    """The search for one call. Its indices count the operands, and then the results."""

    def __init__(self, call: Call, signature: Signature, factors: Factors) -> None:
        self.call, self.signature, self.factors = call, signature, factors
        self.operands = [seen_from(call.mesh, operand) for operand in call.operands]
        self.count = len(self.operands)
        self.results = {
            self.count + index: result
            for index, result in enumerate(call.results)
            if isinstance(result, Layout)
        }
        self.tensors = dict(enumerate(self.operands)) | self.results
        self.axes = factors.inputs + factors.outputs
        self.written = self._named(call.schema.written)
        self.added = self._named(signature.added)
        self.unread = self._named(signature.unread)
        # A dimension of size 0 is never divided, so an empty anchor may have to move. That is free.
        self.anchors = [
            index
            for index in self._named([signature.anchor] if signature.anchor else [])
            if not any(known(size == 0) for size in self.operands[index].shape)
        ]

    def run(self) -> Choice:
        choice = Choice({}, [() for _ in self.axes], [{} for _ in self.axes])
        nested = [operand for operand in self.operands if len(operand.splits) > 1]
        leader = max(nested, key=lambda o: costs.share_bytes(o, -1), default=self.operands[0])
        if self.anchors:
            leader = self.operands[self.anchors[0]]
        for mesh_dim in leader.order:
            if not all(operand.placements[mesh_dim].is_replicate() for operand in self.operands):
                choice = self._decide(replace(choice, surcharge=0), mesh_dim)
            elif mesh_dim == members_dim(self.call.mesh):
                choice = self._spread(choice, mesh_dim)
        return choice

    def _spread(self, choice: Choice, mesh_dim: int) -> Choice:
        """A group holds copies of a key head so that its ranks can divide that head's queries.

        Those are the rule's `spread`, or else the heads that an expanded operand only repeats.
        """
        if self.call.schema.is_view or self.written:
            return choice
        factors = [] if self.signature.spread is None else [self.signature.spread]
        for operand, axes in zip(self.operands, self.factors.inputs, strict=True):
            if operand.ndim > 2 and known(operand.stride[-3] == 0) and operand.shape[-3] != 1:
                factors += factors_of(axes[-3])[-1:]
        for factor in factors:
            option = self._divide(choice, mesh_dim, factor, Shard(0))
            is_free = option and not option.surcharge and option.pending == choice.pending
            if option and is_free and self._is_valid(option, mesh_dim):
                return option
        return choice

    def _decide(self, choice: Choice, mesh_dim: int) -> Choice:
        """The best option: one that needs no communication, if there is one, else the cheapest."""
        scored = [
            (self._score(option, mesh_dim), option)
            for option in (*self._keeping(choice, mesh_dim), *self._rings(choice, mesh_dim), choice)
            if option is not None and self._is_valid(option, mesh_dim)
        ]
        if all(communicates for (communicates, _), _ in scored):
            # These are guesses at a lower cost, which is not worth another graph.
            scored += [
                (self._score(option, mesh_dim, may_guard=False), option)
                for option in self._resharding(choice, mesh_dim)
                if option is not None and self._is_valid(option, mesh_dim)
            ]
        return min(scored, key=lambda pair: pair[0])[1]

    def _keeping(self, choice: Choice, mesh_dim: int) -> Iterator[Choice | None]:
        """The options that leave some operand as it lies."""
        tried: list[tuple[Factor, Shard]] = []
        for index, operand in enumerate(self.operands):
            placement = operand.placements[mesh_dim]
            if isinstance(placement, Shard):
                for guess in lift(self.factors, self.operands, index, mesh_dim):
                    if guess not in tried:
                        tried.append(guess)
                        yield self._divide(choice, mesh_dim, *guess)
            elif isinstance(placement, Partial) and placement.reduce_op in self.signature.commutes:
                for carriers in self._linear_groups():
                    if index in carriers:
                        yield self._carry(choice, mesh_dim, placement, carriers)

    def _rings(self, choice: Choice, mesh_dim: int) -> Iterator[Choice | None]:
        """The options in which operands that are split along a ring's second factor stay so."""
        if not self.signature.ring or self.factors.whole.intersection(self.signature.ring):
            return
        (resting, passed), sizes = self.signature.ring, self.factors.sizes
        ways = self.call.mesh.shape[mesh_dim]
        found: dict[Factor, list[Shard]] = {resting: [], passed: []}
        for index, operand in enumerate(self.operands):
            if operand.placements[mesh_dim].is_shard():
                for factor, shard in lift(self.factors, self.operands, index, mesh_dim):
                    if factor in found and shard not in found[factor]:
                        found[factor].append(shard)
        for inner in found[passed]:
            like = inner if known(sizes[resting] == sizes[passed]) else Shard(0)
            for outer in found[resting] or [like] * (estimate(sizes[resting]) >= ways):
                option = self._split(choice, mesh_dim, {resting: outer, passed: inner})
                if option is not None:
                    sent = [option.applied(i, self.tensors[i]) for i in self._having(passed)]
                    yield replace(option, surcharge=costs.ring_cost(sent, mesh_dim))

    def _resharding(self, choice: Choice, mesh_dim: int) -> Iterator[Choice | None]:
        """The options that divide some other factor of an operand that has to move anyway."""
        factors = dict.fromkeys(
            factor
            for operand, axes in zip(self.operands, self.factors.inputs, strict=True)
            if not operand.placements[mesh_dim].is_replicate()
            if not _is_wanted_whole(operand, mesh_dim)
            for axis in axes
            for factor in factors_of(axis)
        )
        for factor in factors:
            if estimate(self.factors.sizes[factor]) >= self.call.mesh.shape[mesh_dim]:
                yield self._divide(choice, mesh_dim, factor, Shard(0))

    def _divide(self, choice: Choice, mesh_dim: int, factor: Factor, shard: Shard) -> Choice | None:
        if factor in self.factors.whole or factor in self.signature.ring[1:]:
            return None
        return self._split(choice, mesh_dim, {factor: shard})

    def _split(self, choice: Choice, mesh_dim: int, shards: dict[Factor, Shard]) -> Choice | None:
        sizes, mesh_shape = self.factors.sizes, self.call.mesh.shape
        factor_splits = dict(choice.factor_splits)
        for factor, shard in shards.items():
            chain = (*factor_splits.get(factor, ()), (mesh_dim, shard))
            factor_splits[factor] = canonical_splits(chain, (sizes[factor],), mesh_shape)
        splits, pending = list(choice.splits), list(choice.pending)
        handled = any(factor in (self.signature.when or ()) for factor in shards)
        divided = [index for factor in shards for index in self._having(factor)]
        if len(set(divided)) < len(divided):
            return None  # A mesh dimension splits one dimension of a tensor.
        for index, tensor in self.tensors.items():
            if index in divided:
                found = project(self.axes[index], tensor.shape, factor_splits, sizes, mesh_shape)
                if found is None:
                    return None
                splits[index] = found
            elif index >= self.count and (by := self.signature.reduction(index - self.count)):
                pending[index] = {**pending[index], mesh_dim: Partial(by)}
        for index in self.added + self.written:
            if splits[index] is choice.splits[index]:
                if index in self.added and mesh_dim in pending[self.count]:
                    pending[index] = {**pending[index], mesh_dim: pending[self.count][mesh_dim]}
                elif index in self.written and not handled:
                    return None  # Its replicas would each get a different part of the write.
        talks = any(talks_along(self.signature, factor) for factor in shards)
        surcharge = costs.LATENCY / 4 if talks and mesh_shape[mesh_dim] > 1 else 0
        return Choice(factor_splits, splits, pending, surcharge)

    def _carry(
        self, choice: Choice, mesh_dim: int, partial: Partial, carriers: list[int]
    ) -> Choice | None:
        terms = [self.operands[index] for index in carriers]
        results = self.results.values()
        if not all(_widens(term.dtype, result.dtype) for term in terms for result in results):
            return None
        if partial.reduce_op in ("min", "max") and any(r.dtype.is_complex for r in results):
            return None  # Complex numbers have no order.
        if is_additive(partial) and self._may_overflow():
            return None
        pending = list(choice.pending)
        for index in (*carriers, *self.results):
            pending[index] = {**pending[index], mesh_dim: partial}
        # Putting off a reduction is no saving where the result is far larger than the terms.
        # A wider dtype does not count: the gradients of several casts should be added up first.
        itemsize = max((result.dtype.itemsize for result in results), default=0)
        growth = sum(costs.share_bytes(result, mesh_dim) for result in results) - sum(
            costs.share_bytes(costs.without_repeats(term), mesh_dim)
            * itemsize
            / term.dtype.itemsize
            for term in terms
            if term.placements[mesh_dim] == partial
        )
        # Nor does growth within a group: the terms of a key's gradient join those of the queries'.
        is_free = self.call.schema.is_view or mesh_dim == members_dim(self.call.mesh)
        surcharge = growth if growth > costs.LATENCY and not is_free else 0
        return replace(choice, pending=pending, surcharge=surcharge)

    def _may_overflow(self) -> bool:
        """Whether arithmetic could take a term out of range, though the total is within it."""
        only_moves = self.call.schema.is_view or self.signature.commutes == REDUCTIONS
        return not only_moves and any(r.dtype == torch.float16 for r in self.results.values())

    def _linear_groups(self) -> list[list[int]]:
        """The sets of operands that may be `Partial` together, while all others are replicated."""
        linear, call = self.signature.linear, self.call
        if linear is SEPARATE:
            return [[index, *self.added] for index in range(self.count) if index not in self.added]
        names = call.schema.tensors if isinstance(linear, Linearity) else linear
        # A Python number in place of a term would be counted once on each rank.
        if any(isinstance(call.get(name), int | float | complex) for name in names):
            return []
        return [self._named(names)]

    def _is_valid(self, option: Choice, mesh_dim: int) -> bool:
        if not all(reductions_commute(list(pending.values())) for pending in option.pending):
            return False
        for index in self.anchors:
            if option.placement(index, mesh_dim) != self.operands[index].placements[mesh_dim]:
                return False
        for index in self.written:
            if mesh_dim not in option.pending[index] and any(
                mesh_dim in pending for pending in option.pending[: self.count]
            ):
                return False
        return not self.call.schema.is_inplace or (
            option.placement(0, mesh_dim) == option.placement(self.count, mesh_dim)
        )

    def _score(self, option: Choice, mesh_dim: int, may_guard: bool = True) -> tuple[bool, float]:
        now = option.surcharge
        for index, operand in enumerate(self.operands):
            target = option.placement(index, mesh_dim)
            if index in self.unread and not self._is_split_by_factor(index, mesh_dim):
                continue
            now += costs.move_cost(operand, mesh_dim, target, option.splits[index], may_guard)
            if index in self.written:
                now += costs.return_cost(operand, mesh_dim, target)
        later = sum(
            costs.later_cost(result, mesh_dim, option.placement(index, mesh_dim))
            for index, result in self.results.items()
            if not self.call.schema.is_inplace
        )
        return now > 0, now + later

    def _is_split_by_factor(self, index: int, mesh_dim: int) -> bool:
        placement = self.operands[index].placements[mesh_dim]
        return isinstance(placement, Shard) and bool(self.axes[index][placement.dim])

    def _having(self, factor: Factor) -> list[int]:
        return [i for i in self.tensors if any(factor in factors_of(a) for a in self.axes[i])]

    def _named(self, names: Collection[str]) -> list[int]:
        return [index for index, slot in enumerate(self.call.slots) if slot.name in names]


def _is_wanted_whole(operand: Layout, mesh_dim: int) -> bool:
    """A sum that each rank will read all of: one number a row, or a repeated head's gradient."""
    is_column = operand.ndim > 1 and known(operand.shape[-1] == 1)
    is_shared = is_column or mesh_dim == members_dim(operand.mesh)
    return is_shared and operand.placements[mesh_dim].is_partial()


def _widens(term: torch.dtype, result: torch.dtype) -> bool:
    """Whether converting the terms of a reduction gives what converting its total does."""
    if term == result:
        return True
    inexact = term.is_floating_point or term.is_complex
    return inexact and term.itemsize > 1 and torch.promote_types(term, result) == result
