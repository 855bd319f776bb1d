"""What one rank runs for a plan, once the operands are in place."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._layout.placement import Partial
from dtensor._moves.agreement import Agreeing, dims_with_empty_parts, doubtful_dims
from dtensor._moves.pieces import blank, fill_with_identity
from dtensor._moves.share import Share
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.metadata import Unknown, infer
from dtensor._planning.plan import Plan
from dtensor._planning.signature import talks_along
from dtensor._runtime.dry_run import with_dry_run
from dtensor._runtime.terms import minding_infinities, rounding_once
from dtensor._torch import honouring_conjugates, kernel_of

Kernel = Callable[..., Any]


def bind_kernel(plan: Plan, coordinate: Coordinate | None) -> Kernel:
    """What the rank at `coordinate` calls on its local tensors. None is outside the mesh."""
    if coordinate is None:
        return functools.partial(_outside_mesh, plan)
    if plan.wide is not None:
        return rounding_once(bind_kernel(plan.wide, coordinate), plan, plan.wide)
    kernel = kernel_of(plan.call.op) if plan.signature is None else _by_rule(plan, coordinate)
    tensors = [*plan.call.operands, *flattened(plan.results)]
    is_complex = any(isinstance(tensor, Layout) and tensor.dtype.is_complex for tensor in tensors)
    if is_complex and not plan.call.schema.is_view:
        kernel = functools.partial(run_complex, kernel)
    return minding_infinities(kernel, plan)


def run_complex(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel that may conjugate on its way, as `pinv` does. No result is left lazy."""
    with honouring_conjugates():
        return map_nested(
            lambda item: item.resolve_conj().resolve_neg() if isinstance(item, Tensor) else item,
            kernel(*args, **kwargs),
        )


def _by_rule(plan: Plan, coordinate: Coordinate) -> Kernel:
    share = Share(plan, coordinate)
    kernel = _local_kernel(plan, coordinate, share)
    # Ranks that meet inside the kernel must all raise at the same point, so all make a dry run.
    if dims_with_empty_parts(plan) and (
        kernel_communicates(plan) or any(share.length(factor) == 0 for factor in share.divided)
    ):
        kernel = with_dry_run(kernel, plan, functools.partial(_local_kernel, plan))
    if mesh_dims := doubtful_dims(plan):
        return Agreeing(kernel, plan, share, plan.call.mesh.ranks_along(coordinate, mesh_dims))
    return kernel


def _local_kernel(plan: Plan, coordinate: Coordinate, share: Share) -> Kernel:
    op, signature = plan.call.op, plan.signature
    assert signature is not None, "a plan with no signature runs the operator itself"
    is_ring = share.is_divided(*signature.ring[1:])
    handled = [*(signature.when or ()), *(signature.ring if is_ring else ())]
    lacking = [f for f in share.divided if f not in handled and share.length(f) == 0]
    # Kernels fail on empty input in many ways, some fatal, so a rank with no work runs none.
    shapes = [shape for shape in share.shapes if shape is not None]
    if lacking and (not signature.added or all(0 in shape for shape in shapes)):
        return functools.partial(_nothing_to_do, plan, coordinate)
    kernel = kernel_of(op)
    if signature.local and (
        signature.always or signature.when is None or share.is_divided(*handled)
    ):
        kernel = functools.partial(signature.local, share)
    if signature.arguments is not None and (replaced := signature.arguments(share)):
        kernel = _with_arguments(kernel, plan, replaced)
    return kernel


def kernel_communicates(plan: Plan) -> bool:
    signature = plan.signature
    return signature is not None and any(
        plan.call.mesh.shape[mesh_dim] > 1
        for factor, chain in plan.splits.items()
        if talks_along(signature, factor)
        for mesh_dim, _ in chain
    )


def _with_arguments(kernel: Kernel, plan: Plan, replaced: Mapping[str, Any]) -> Kernel:
    given = plan.call.schema.names[: len(plan.call.args)]
    by_position = [(given.index(name), value) for name, value in replaced.items() if name in given]
    by_name = {name: value for name, value in replaced.items() if name not in given}

    def run(*args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        for position, value in by_position:
            arguments[position] = value
        return kernel(*arguments, **(kwargs | by_name if by_name else kwargs))

    return run


def _nothing_to_do(plan: Plan, coordinate: Coordinate, /, *args: Any, **kwargs: Any) -> Any:
    like = _device_of_results(plan, args, kwargs)

    def make(layout: Any) -> Any:
        if not isinstance(layout, Layout):
            return layout
        local = blank(like, layout.local_shape(coordinate), layout.stride, layout.dtype)
        pending = [p.reduce_op for p in layout.placements if isinstance(p, Partial)]
        return fill_with_identity(local, pending[0]) if pending else local

    return args[0] if plan.call.schema.is_inplace else map_nested(make, plan.results)


def _outside_mesh(plan: Plan, /, *args: Any, **kwargs: Any) -> Any:
    like = _device_of_results(plan, args, kwargs)
    return map_nested(
        lambda item: like.new_empty(0, dtype=item.dtype) if isinstance(item, Layout) else item,
        results_outside_mesh(plan),
    )


def results_outside_mesh(plan: Plan) -> Any:
    results = infer(plan.call) if plan.results is Unknown else plan.results
    if results is Unknown:
        raise ShardingError(
            f"This rank is not in {plan.call.mesh}, so it cannot tell what {plan.call.op} gives. "
            "Make the call only where the mesh's get_coordinate() is not None."
        )
    return results


def _device_of_results(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if isinstance(device := kwargs.get("device"), torch.device):
        return torch.empty(0, device=device)
    tensors: list[Tensor] = [slot.get(args, kwargs) for slot in plan.call.slots]
    # A scalar on the CPU may go with tensors on any device.
    return next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])


def checking_results(kernel: Kernel, plan: Plan, coordinate: Coordinate) -> Kernel:
    """Catch a wrong rule at its first use, before its result can spread."""

    def run(*args: Any, **kwargs: Any) -> Any:
        _check_results(plan, coordinate, result := kernel(*args, **kwargs))
        return result

    return run


def _check_results(plan: Plan, coordinate: Coordinate, result: Any) -> None:
    if torch.compiler.is_exporting():
        return  # An export's decomposition of attention gives its unused statistic another shape.
    for layout, local in zip(flattened(plan.results), flattened(result), strict=True):
        if isinstance(layout, Layout) and isinstance(local, Tensor):
            shape = layout.local_shape(coordinate)
            if local.shape != shape or local.dtype != layout.dtype:
                raise ShardingError(
                    f"The sharding rule of {plan.call.op} is wrong for the operands "
                    f"{plan.targets}: this rank's part of {layout} should have shape "
                    f"{list(shape)}, but is {local.dtype}{list(local.shape)}. Correct it with "
                    "dtensor.rule."
                )
