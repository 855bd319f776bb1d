"""How the tensors of one call lie, and taking a rank's parts of them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._caches import cached
from dtensor._conversion import boundary
from dtensor._conversion.data_mesh import dims_within
from dtensor._conversion.transforms import layout_of
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import dims_in, root_of, shared_root
from dtensor._layout.placement import REPLICATE, Partial, Shard
from dtensor._layout.positions import indices
from dtensor._moves.runs import run_of
from dtensor._runtime.claims import claim
from dtensor._runtime.labels import active_ledger
from dtensor.parallel._experts.calls import ExpertCall
from dtensor.parallel._experts.forms import ids_of_rows
from dtensor.parallel._experts.grid import Along, along, laid, part_of
from funcol._internals import ANONYMOUS


class Setting(NamedTuple):
    """What the ranks do along each dimension of `root`."""

    root: DeviceMesh
    experts: int | None
    hidden: int | None
    tokens: Along
    """Where the tokens are to lie. It leaves out where ranks have tensors of their own."""
    terms: Along
    """Where ranks compute terms of the result for the same tokens."""
    spread: Along
    """Where they have different tokens, and so compute terms of the parameters' gradients."""

    def ranks(self, dims: Iterable[int]) -> tuple[int, ...]:
        return self.root.ranks_along(self.root._own_coordinate(), sorted(dims))

    def operands(self, call: ExpertCall) -> tuple[Any, Any, Any]:
        """This rank's tokens, with the ids and the weights of their experts."""
        tokens, routing = call.given(call.form.tokens), call.given(call.form.routing)
        rows = self._part(tokens)
        if call.form.weights is not None:
            return rows, self._part(routing), self._part(call.given(call.form.weights))
        self._claim(routing)
        places = torch.arange(tokens.shape[0], device=rows.device)
        if self.tokens:
            layout = laid(self.root, self.tokens, tokens.shape, tokens.dtype)
            places = indices(layout.positions(0, layout.mesh._own_coordinate()), rows.device)
        return rows, ids_of_rows(boundary.as_plain(routing), places, tokens.shape[0]), None

    def _part(self, tensor: Tensor) -> Any:
        self._claim(tensor)
        if (layout := layout_of(tensor)) and dims_in(layout.mesh, self.root) is None:
            target = laid(self.root, self.tokens, tensor.shape, tensor.dtype)
            tensor = boundary.redistribute(tensor, target)
        return part_of(tensor, self.root, self.tokens, self.terms, at_once=True)

    def _claim(self, tensor: Tensor) -> None:
        is_shared = layout_of(tensor) is None and len(ranks := self.ranks(self.tokens)) > 1
        if is_shared and (ledger := active_ledger()) is not None:
            claim(ledger, run_of(tensor), tensor, ranks, "ExpertParallel", ANONYMOUS)

    def parameter(self, parameter: Tensor, is_stack: bool) -> Any:
        """This rank's experts of a stack, as a DTensor along a hidden split; or all of any other.

        A stack is moved only if the program has put another tensor in its place.
        """
        lies: Along = {self.experts: Shard(0)} if is_stack and self.experts is not None else {}
        if is_stack and self.hidden is not None:
            present = along(layout_of(parameter), self.root).get(self.hidden)
            lies[self.hidden] = present if isinstance(present, Shard) and present.dim else REPLICATE
        terms = {m: p for m, p in (self.spread | self.terms).items() if m != self.hidden}
        part = part_of(parameter, self.root, lies, terms, at_once=False)
        if self.hidden is None or not is_stack:
            return part
        shape = (part.shape[0], *parameter.shape[1:])
        layout = laid(self.root, {self.hidden: lies[self.hidden]}, shape, part.dtype)
        return boundary.trusted(boundary.from_local(part, layout))

    def result(self, term: Tensor, tokens: Tensor) -> Any:
        """The sum of the ranks' terms, which lies as `tokens` do."""
        if not self.tokens:
            return term
        shape = (tokens.shape[0], term.shape[1])
        layout = laid(self.root, self.tokens | self.terms, shape, term.dtype)
        total = boundary.trusted(boundary.from_local(term.contiguous(), layout))
        if (home := layout_of(tokens)) is None:
            return boundary.copy_to_local(total, layout.replicated())
        placements = home.reduced().placements
        target = Layout.of(home.mesh, placements, shape, term.dtype, order=home.order)
        return boundary.trusted(boundary.redistribute(total, target))


def setting_of(
    experts: DeviceMesh | None, hidden: DeviceMesh | None, tokens: Layout | None, is_own: bool
) -> Setting:
    """With `is_own`, each rank along `experts` has a tensor of tokens of its own."""
    lying = tokens and (tokens.mesh, tokens.placements, tokens.order)
    return _setting(experts, hidden, lying, is_own, get_rank())


@cached
def _setting(
    experts: DeviceMesh | None, hidden: DeviceMesh | None, lying: Any, is_own: bool, rank: int
) -> Setting:
    meshes = tuple(mesh for mesh in (experts, hidden) if mesh is not None)
    root, present = root_of(meshes[0]), {}
    if lying is not None:
        mesh, placements, order = lying
        if (shared := shared_root((*meshes, mesh))) is not None:
            root, dims = shared, dims_in(mesh, shared) or ()
            present = {dims[m]: placements[m] for m in order}
        else:  # As on a mesh that has flattened several dimensions.
            cut = Shard(0) if any(p.is_shard(0) for p in placements) else REPLICATE
            present = dict.fromkeys(dims_within(root, mesh, rank), cut)
    by_expert, by_feature = (m and (dims_in(m, root) or ())[0] for m in (experts, hidden))
    tokens = {m: p if p.is_shard(0) and m != by_feature else REPLICATE for m, p in present.items()}
    spread: Along = {m: Partial() for m, p in tokens.items() if p.is_shard()}
    if is_own and by_expert is not None:
        tokens.pop(by_expert, None)
        spread[by_expert] = Partial()
    terms: Along = {
        m: Partial() for m in (by_expert, by_feature) if m is not None and m not in spread
    }
    tokens |= dict.fromkeys(terms, REPLICATE)
    return Setting(root, by_expert, by_feature, tokens, terms, spread)
