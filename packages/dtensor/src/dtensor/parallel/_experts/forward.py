"""The `forward` of a module whose experts are split: from global tensors to local ones and back."""

import contextlib
import functools
import weakref
from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._api.anchors import anchored
from dtensor._conversion.data_mesh import lies_across
from dtensor._conversion.transforms import layout_of
from dtensor._errors import EagerOnlyError, ShardingError
from dtensor._layout.launch import get_rank
from dtensor._layout.mesh import DeviceMesh
from dtensor._moves.runs import Run, present_capture, refuse_capture, run_of
from dtensor._torch import is_making_graph, is_transformed
from dtensor._torch.dynamo import leave_graph
from dtensor.parallel._experts import routing
from dtensor.parallel._experts.calls import Compute, ExpertCall, averaging, standing_in
from dtensor.parallel._experts.forms import form_of
from dtensor.parallel._experts.hidden import on_mesh
from dtensor.parallel._experts.setting import Setting, setting_of
from dtensor.parallel._experts.trial import refusing_draws, try_experts
from dtensor.parallel._experts.window import Window
from dtensor.parallel._tensor.style import StyledForward
from subclass_core import skip_dynamo

_TRAVELS = "Its tokens travel to their experts, in numbers that depend on all ranks' routing."

# The kinds of call that each module has passed. A captured step must not see that change.
_tried: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()


@final
class ExpertForward(StyledForward):
    """What `ExpertParallel` gives a module.

    Attributes:
        experts: The 1-D mesh that splits the experts, if any does.
        hidden: That of their hidden features.
        stacks: The names of the stacked parameters.
        is_apart: Whether plain tokens are each rank's own along `experts`.
        is_lent: Whether they are so because `fully_shard` has those ranks, and averages over them.
    """

    is_lent = False

    def __init__(
        self,
        module: nn.Module,
        experts: DeviceMesh | None,
        hidden: DeviceMesh | None,
        stacks: tuple[str, ...],
        is_apart: bool,
    ) -> None:
        super().__init__(module)
        self.module, self.experts, self.hidden = module, experts, hidden
        self.stacks, self.is_apart = stacks, is_apart

    @skip_dynamo
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leave_graph()
        if is_transformed():
            raise ShardingError(
                "torch.func and forward-mode autograd cannot follow tokens to their experts. Use "
                "torch.autograd.grad, or leave the experts out of the plan."
            )
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        if lost := [name for name in self.stacks if name not in parameters]:
            raise ShardingError(
                f"{lost[0]!r} is no parameter of {type(self.module).__name__} any more, as after a "
                "parametrization or an adapter. ExpertParallel cannot follow that. Take it off, or "
                "leave this module out of the plan."
            )
        call = self._call(args, kwargs, parameters[self.stacks[0]].shape[0])
        layout = layout_of(tokens := call.given(call.form.tokens))
        is_own = (
            self.experts is not None
            and (self.is_apart or self.is_lent)
            and (layout is None or not lies_across(layout.mesh, self.experts, get_rank()))
        )
        setting = setting_of(self.experts, self.hidden, layout, is_own)
        parts = {name: self._part(name, p, setting, is_own) for name, p in parameters.items()}
        return setting.result(self._term(call, setting, parts), tokens)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], experts: int) -> ExpertCall:
        module = self.module
        if (form := form_of(module, args, kwargs)) is None:
            tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
            found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
            raise ShardingError(
                f"{type(module).__name__} got ({found}), but ExpertParallel takes (tokens [T, H], "
                "expert ids [T, k], weights [T, k]), or (rows sorted by expert [N, H], counts "
                "[experts]). Apply it to the module that is called so, or leave this one out of "
                "the plan."
            )
        return ExpertCall(functools.partial(self.unstyled, module), args, kwargs, form, experts)

    def _part(self, name: str, parameter: Tensor, setting: Setting, is_own: bool) -> Any:
        part = setting.parameter(parameter, name in self.stacks)
        if self.is_lent and is_own:
            part = averaging(part, setting.root.size(setting.experts))
        # No gather has cast what `fully_shard` leaves in place.
        dtype = getattr(parameter, "_compute_dtype", None)
        return part.to(dtype) if dtype is not None and part.is_floating_point() else part

    def _term(self, call: ExpertCall, setting: Setting, parts: dict[str, Any]) -> Tensor:
        """This rank's term of the result for its tokens."""
        rows, ids, weights = setting.operands(call)
        deal = routing.deal_of(self.experts, call.experts, self.hidden is not None, get_rank())
        run, is_split = run_of(rows), len(deal.ranks) > 1 or bool(setting.spread)
        shown = parts | {n: Window(n, parts[n], deal.own.start, call.experts) for n in self.stacks}
        if is_split and run not in (Run.META, Run.PREDICTED):
            self._try(call, shown, rows.device)
        compute = call.run if self.hidden is None else on_mesh(call.run, self.hidden)

        def own_experts(rows: Tensor, ids: Tensor, weights: Tensor | None) -> Any:
            with standing_in(self.module, shown), contextlib.ExitStack() as checks:
                if is_split and run is Run.REAL and self.module.training:
                    checks.enter_context(refusing_draws(self.module, rows.device))
                result = compute(rows, ids, weights)
            # A rank whose experts got no token must still join their gradients' collectives.
            sources = (rows, weights, *parts.values())
            tracked = [source for source in sources if source is not None and source.requires_grad]
            return anchored([result], tracked)[0] if tracked and torch.is_grad_enabled() else result

        return _routed(own_experts, rows, ids, weights, setting, deal, run)

    def _try(self, call: ExpertCall, shown: dict[str, Any], device: torch.device) -> None:
        module, places = self.module, (call.form.tokens, call.form.weights)
        shapes = [call.given(place).shape[1] for place in places if place is not None]
        key = (call.form, *shapes, *(layer.training for layer in module.modules()))
        if key not in (tried := _tried.setdefault(module, set())):
            try_experts(module, call, shown, device)
            tried.add(key)


def _routed(
    compute: Compute,
    rows: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    setting: Setting,
    deal: routing.Deal,
    run: Run,
) -> Tensor:
    travels = setting.experts in setting.spread and len(deal.ranks) > 1
    cut = setting.spread.keys() & setting.tokens.keys()
    if not travels or cut - {setting.experts}:
        routing.check_ids(ids, deal.total, setting.ranks(cut), run)
    if travels:
        refuse_capture(_TRAVELS)
        if run is Run.TRACED or (is_making_graph() and present_capture() is None):
            raise EagerOnlyError(
                f"A graph cannot hold this call of ExpertParallel. {_TRAVELS} Replicate the "
                "tokens along the experts' mesh dimension, or run this module eagerly."
            )
        return routing.exchanging(compute, rows, ids, weights, deal, run)
    # A graph needs static shapes, and the host of an accelerator is not to wait for the routing.
    if (run.may_branch and rows.is_cpu and len(deal.ranks) > 1) or len(rows) == 0:
        return routing.selecting(compute, rows, ids, weights, deal, run)
    return routing.masking(compute, rows, ids, weights, deal)
