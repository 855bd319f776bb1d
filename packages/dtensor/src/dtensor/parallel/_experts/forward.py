"""The `forward` of a module whose experts are split: from global tensors to local ones and back."""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from dtensor._caches import cached
from dtensor._conversion import boundary
from dtensor._conversion.data_mesh import dims_within, lies_across
from dtensor._conversion.transforms import layout_of
from dtensor._errors import EagerOnlyError, ShardingError
from dtensor._layout import split
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import dims_in, root_of, shared_root
from dtensor._layout.placement import REPLICATE, Partial, Shard
from dtensor._layout.positions import indices
from dtensor._moves.runs import Run, present_capture, refuse_capture, run_of
from dtensor._runtime.claims import claim
from dtensor._runtime.labels import active_ledger
from dtensor._torch import is_making_graph
from dtensor.parallel._experts import routing
from dtensor.parallel._experts.calls import Compute, ExpertCall, after, averaging, standing_in
from dtensor.parallel._experts.forms import form_of, ids_of_rows
from dtensor.parallel._experts.grid import Along, along, laid, part_of
from dtensor.parallel._experts.hidden import on_mesh
from dtensor.parallel._experts.trial import refusing_draws, try_experts
from dtensor.parallel._experts.window import Window
from funcol._internals import ANONYMOUS
from subclass_core import skip_dynamo

_TRAVELS = "Its tokens travel to their experts, in numbers that depend on all ranks' routing."

# The kinds of call that each module has passed. A captured step must not see it change.
_tried: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()


class Loan(NamedTuple):
    """Says that `fully_shard` gives each rank along the experts' mesh dimension a batch."""

    dtype: torch.dtype | None
    """Its `param_dtype`."""


class _Setting(NamedTuple):
    """How one call lies, by the dimensions of `root`."""

    root: DeviceMesh
    tokens: Along
    """Where the tokens are to lie. Ranks that have tensors of their own are left out."""
    terms: Along
    """Where the ranks compute terms of the result for the same tokens."""
    spread: Along
    """Where they have different tokens, and so compute terms of the parameters' gradients."""
    experts: int | None
    hidden: int | None

    @property
    def travels(self) -> bool:
        return self.experts in self.spread

    def ranks(self, dims: Any) -> tuple[int, ...]:
        return self.root.ranks_along(self.root._own_coordinate(), sorted(dims))


@final
class ExpertForward:
    """Its method `forward` is the module's. Unlike a closure, it can be copied and pickled.

    Attributes:
        experts: The 1-D mesh that splits the experts, if any does.
        hidden: That of their hidden features.
        stacks: The names of the stacked parameters.
        is_apart: Whether plain tokens are each rank's own along `experts`.
    """

    loan: Loan | None = None

    def __init__(
        self,
        module: nn.Module,
        style: Any,
        experts: DeviceMesh | None,
        hidden: DeviceMesh | None,
        stacks: tuple[str, ...],
        is_apart: bool,
    ) -> None:
        self.module, self.style, self.experts, self.hidden = module, style, experts, hidden
        self.stacks, self.is_apart, self.inner = stacks, is_apart, vars(module).get("forward")

    @skip_dynamo
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call(args, kwargs)
        tokens = call.given(call.form.tokens)
        layout = layout_of(tokens)
        is_own = self.experts is not None and (self.is_apart or self.loan is not None)
        if is_own and layout is not None and self.experts is not None:
            is_own = not lies_across(layout.mesh, self.experts, get_rank())
        lying = layout and (layout.mesh, layout.placements, layout.order)
        setting = _setting(self.experts, self.hidden, lying, is_own, get_rank())
        if layout is not None and dims_in(layout.mesh, setting.root) is None:
            tokens = _regridded(tokens, setting)
        result = self._local(call, tokens, setting, is_own)
        if not setting.tokens:
            return result
        shape = (tokens.shape[0], result.shape[1])
        terms = laid(setting.root, setting.tokens | setting.terms, shape, result.dtype)
        total = boundary.trusted(boundary.from_local(result.contiguous(), terms))
        if layout is None:
            return boundary.copy_to_local(total, terms.replicated())
        home = layout.reduced()
        target = Layout.of(home.mesh, home.placements, shape, result.dtype, order=home.order)
        return boundary.trusted(boundary.redistribute(total, target))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExpertCall:
        module = self.module
        if (form := form_of(module, args, kwargs)) is None:
            tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
            found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
            raise ShardingError(
                f"{type(module).__name__} got ({found}), but "
                "ExpertParallel takes (tokens [T, H], expert ids [T, k], weights [T, k]), or (rows "
                "sorted by expert [N, H], counts [experts]). Apply it to the module that is "
                "called so, or leave this one out of the plan."
            )
        forward = self.inner or functools.partial(type(module).forward, module)
        count = dict(module.named_parameters())[self.stacks[0]].shape[0]
        return ExpertCall(forward, args, kwargs, form, count)

    def _local(self, call: ExpertCall, tokens: Tensor, setting: _Setting, is_own: bool) -> Any:
        """This rank's term of the result for its tokens."""
        rows, ids, weights = _operands(call, tokens, setting)
        run, deal = (
            run_of(rows),
            _deal(self.experts, call.count, self.hidden is not None, get_rank()),
        )
        is_split = len(deal.ranks) > 1 or bool(setting.spread)
        if is_split and run not in (Run.META, Run.PREDICTED):
            self._try(call, rows.device)
        parts = self._parameters(setting, is_own)
        shown = parts | {n: Window(n, parts[n], deal.own.start, deal.count) for n in self.stacks}
        compute = call.run if self.hidden is None else on_mesh(call.run, self.hidden)
        watches = is_split and run is Run.REAL and self.module.training

        def own_experts(rows: Tensor, ids: Tensor, weights: Tensor | None) -> Any:
            watch = (
                refusing_draws(self.module, rows.device) if watches else contextlib.nullcontext()
            )
            with standing_in(self.module, shown), watch:
                result = compute(rows, ids, weights)
            if not torch.is_grad_enabled():
                return result
            return after(result, [rows, *parts.values(), *([] if weights is None else [weights])])

        return _routed(own_experts, rows, ids, weights, setting, deal, run)

    def _try(self, call: ExpertCall, device: torch.device) -> None:
        module, places = self.module, (call.form.tokens, call.form.weights)
        shapes = [call.given(place).shape[1] for place in places if place is not None]
        key = (type(module), call.form, *shapes, *(layer.training for layer in module.modules()))
        if key not in (tried := _tried.setdefault(module, set())):
            try_experts(module, call, self.stacks, device)
            tried.add(key)

    def _parameters(self, setting: _Setting, is_own: bool) -> dict[str, Any]:
        """The parts of all parameters. With a hidden split, the stacks' are DTensors along it."""
        root, parts = setting.root, {}
        terms = setting.spread | {m: p for m, p in setting.terms.items() if m != setting.hidden}
        for name, parameter in self.module.named_parameters():
            lies = along(layout_of(parameter), root) if name in self.stacks else {}
            part = part_of(parameter, root, lies, terms, False)
            if self.loan is not None:
                if is_own and part.requires_grad and self.experts is not None:
                    part = averaging(part, self.experts.size())
                if self.loan.dtype is not None and part.is_floating_point():
                    part = part.to(self.loan.dtype)
            if setting.hidden in lies and self.hidden is not None:
                shape = (part.shape[0], *parameter.shape[1:])
                layout = Layout.of(self.hidden, [lies[setting.hidden]], shape, part.dtype)
                part = boundary.trusted(boundary.from_local(part, layout))
            parts[name] = part
        return parts


def forward_of(module: nn.Module) -> ExpertForward | None:
    """What `ExpertParallel` has given `module`, if anything."""
    found = getattr(vars(module).get("forward"), "__self__", None)
    return found if isinstance(found, ExpertForward) else None


@cached
def _setting(
    experts: DeviceMesh | None, hidden: DeviceMesh | None, lying: Any, is_own: bool, rank: int
) -> _Setting:
    meshes = tuple(mesh for mesh in (experts, hidden) if mesh is not None)
    root, present = root_of(meshes[0]), {}
    if lying is not None:
        mesh, placements, order = lying
        if (shared := shared_root((*meshes, mesh))) is not None:
            root, dims = shared, dims_in(mesh, shared) or ()
            present = {dims[m]: placements[m] for m in order}
        else:  # As on a mesh that has flattened several dimensions.
            is_cut = any(placement.is_shard(0) for placement in placements)
            present = dict.fromkeys(
                dims_within(root, mesh, rank), Shard(0) if is_cut else REPLICATE
            )
    by_expert, by_feature = (m and (dims_in(m, root) or ())[0] for m in (experts, hidden))
    tokens = {m: p if p.is_shard(0) and m != by_feature else REPLICATE for m, p in present.items()}
    spread = {m: Partial() for m, p in tokens.items() if p.is_shard()}
    if is_own:
        tokens.pop(by_expert, None)
        spread[by_expert] = Partial()
    terms = {m: Partial() for m in (by_expert, by_feature) if m is not None and m not in spread}
    return _Setting(
        root, tokens | dict.fromkeys(terms, REPLICATE), terms, spread, by_expert, by_feature
    )


@cached
def _deal(mesh: DeviceMesh | None, count: int, has_few_sizes: bool, rank: int) -> routing.Deal:
    if mesh is None:
        return routing.Deal((rank,), (range(count),), 0, has_few_sizes)
    runs = (split.runs(Shard(0), count, mesh.size(), place) for place in range(mesh.size()))
    return routing.Deal(
        mesh.ranks, tuple(range(*only) for (only,) in runs), mesh.get_local_rank(), has_few_sizes
    )


def _regridded(tensor: Any, setting: _Setting) -> Any:
    if (layout := layout_of(tensor)) is None or dims_in(layout.mesh, setting.root) is not None:
        return tensor
    return boundary.redistribute(
        tensor, laid(setting.root, setting.tokens, tensor.shape, tensor.dtype)
    )


def _operands(call: ExpertCall, tokens: Tensor, setting: _Setting) -> tuple[Any, Any, Any]:
    """This rank's tokens, with the ids and the weights of their experts."""

    def own(tensor: Tensor) -> Any:
        part = part_of(
            _regridded(tensor, setting), setting.root, setting.tokens, setting.terms, True
        )
        is_shared = layout_of(tensor) is None and len(ranks := setting.ranks(setting.tokens)) > 1
        if is_shared and (ledger := active_ledger()) is not None:
            claim(ledger, run_of(tensor), tensor, ranks, "ExpertParallel", ANONYMOUS)
        return part

    rows, given = own(tokens), call.given(call.form.routing)
    if call.form.weights is not None:
        return rows, own(given), own(call.given(call.form.weights))
    places = torch.arange(tokens.shape[0], device=rows.device)
    if setting.tokens:
        layout = laid(setting.root, setting.tokens, tokens.shape, tokens.dtype)
        places = indices(layout.positions(0, layout.mesh._own_coordinate()), rows.device)
    return rows, ids_of_rows(boundary.as_plain(given), places, tokens.shape[0]), None


def _routed(
    compute: Compute,
    rows: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    setting: _Setting,
    deal: routing.Deal,
    run: Run,
) -> Tensor:
    travels = setting.travels and len(deal.ranks) > 1
    others = [m for m in setting.spread if m in setting.tokens]
    if not travels or set(others) - {setting.experts}:
        routing.check_ids(ids, deal.count, setting.ranks(others), run)
    if travels:
        refuse_capture(_TRAVELS)
        if run is Run.TRACED or (is_making_graph() and present_capture() is None):
            raise EagerOnlyError(
                f"A graph cannot hold this call of ExpertParallel. {_TRAVELS} Replicate the "
                "tokens along the experts' mesh dimension, or run this module eagerly."
            )
        return routing.exchanging(compute, rows, ids, weights, deal, run)
    selects = run.may_branch and rows.is_cpu and len(deal.ranks) > 1
    if selects or len(rows) == 0:
        return routing.selecting(compute, rows, ids, weights, deal, run)
    return routing.masking(compute, rows, ids, weights, deal)
