"""Whether an operator with no rule is better taken apart than gathered.

Its decomposition runs on stand-ins that have a layout and no data, so all ranks decide alike.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, final

import torch

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.sizes import estimate
from dtensor._planning.call import Call, flattened, map_nested
from dtensor._planning.costs import LATENCY
from dtensor._planning.metadata import Unknown, infer
from dtensor._planning.plan import Plan, make_plan
from dtensor._planning.record import record_of
from dtensor._planning.route import route
from dtensor._planning.signature import talks_along
from dtensor._torch import (
    Operator,
    decomposition_of,
    is_composite,
    run_composite,
    without_modes,
)
from subclass_core import WrapperTensor, make_shell

_DEEPEST = 4


@final
class _Trial:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.cost, self.depth = mesh, 0, 0


@final
class _StandIn(WrapperTensor):
    placed: Layout
    trial: _Trial

    @classmethod
    def of(cls, layout: Any, trial: _Trial) -> Any:
        if not isinstance(layout, Layout):
            return layout
        geometry = (layout.shape, layout.stride, layout.offset)
        tensor = make_shell(cls, *geometry, dtype=layout.dtype, device="meta")
        tensor.placed, tensor.trial = layout, trial
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            return run_composite(func, *args, **kwargs)
        trial = next(arg.trial for arg in flattened((args, kwargs)) if isinstance(arg, cls))
        call = Call(func, *map_nested(lambda arg: _layout_of(arg, trial.mesh), (args, kwargs)))
        plan = make_plan(call)
        if plan.is_last_resort:
            decomposition = usable_decomposition(func)
            if decomposition is None or trial.depth == _DEEPEST:
                raise NotImplementedError(f"{func} would be gathered")
            trial.depth += 1
            result = decomposition(*args, **kwargs)
            trial.depth -= 1
            return result
        results = infer(call) if plan.results is Unknown else plan.results
        if results is Unknown or torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot be followed without data")
        trial.cost += _cost(plan)
        return (
            args[0] if call.schema.is_inplace else map_nested(lambda r: cls.of(r, trial), results)
        )


def _layout_of(arg: Any, mesh: DeviceMesh) -> Any:
    if isinstance(arg, _StandIn):
        return arg.placed
    return Layout.like(arg, mesh) if isinstance(arg, torch.Tensor) else arg


def usable_decomposition(op: Operator) -> Callable[..., Any] | None:
    """PyTorch's decomposition of `op`, unless it has none or could give another answer."""
    # A rule declines what may be bad input, and a decomposition checks less than the kernel does.
    # And another way of drawing random numbers would draw other ones.
    record = record_of(op)
    return None if record.rule or record.is_random else decomposition_of(op)


def results_if_cheaper(plan: Plan) -> Any:
    """The results that `plan`'s call must give, if its decomposition sends less; else `Unknown`."""
    call, decomposition = plan.call, usable_decomposition(plan.call.op)
    if decomposition is None or call.schema.written or call.schema.is_view:
        return Unknown
    if (expected := infer(call)) is Unknown:
        return Unknown
    trial = _Trial(call.mesh)
    with without_modes(), warnings.catch_warnings(action="ignore"):
        args, kwargs = map_nested(lambda arg: _StandIn.of(arg, trial), (call.args, call.kwargs))
        try:
            results = decomposition(*args, **kwargs)
        except Exception:
            return Unknown
    return expected if have_form(results, expected) and trial.cost <= _cost(plan) else Unknown


def have_form(results: Any, expected: Any) -> bool:
    """Whether `results` are tensors of the shapes and dtypes of the layouts `expected`."""

    def form(items: Any) -> list[Any]:
        kinds = torch.Tensor | Layout
        return [(tuple(x.shape), x.dtype) if isinstance(x, kinds) else x for x in flattened(items)]

    return form(results) == form(expected)


def _cost(plan: Plan) -> int:
    pairs = list(zip(plan.call.operands, plan.targets, strict=True))
    if plan.call.schema.is_inplace:
        pairs.append((plan.targets[0], plan.call.operands[0]))
    hops = [hop for pair in pairs for hop in route(*pair) if hop.communicates]
    signature = plan.signature
    talks = signature is not None and any(talks_along(signature, f) for f in plan.splits)
    return talks * LATENCY + sum(
        LATENCY + math.prod(map(estimate, hop.source.shape)) * hop.source.dtype.itemsize
        for hop in hops
    )
