"""Running a function of local tensors on DTensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dtensor._conversion.replicas import agree_on_shape
from dtensor._conversion.transforms import is_dtensor, layout_of
from dtensor._errors import ShardingError
from dtensor._layout.checks import checked_layout
from dtensor._layout.layout import Layout
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.placement import Placement, Shard
from dtensor._tensor import DTensor
from dtensor._torch import tree_flatten, tree_unflatten
from dtensor._torch.dynamo import graph_node

_Placements = Sequence[Placement] | None


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Any = None,
    in_placements: Sequence[_Placements] | None = None,
    in_grad_placements: Sequence[_Placements] | None = None,
    device_mesh: Any = None,
    *,
    redistribute_inputs: bool = False,
) -> Any:
    """Make a function of local tensors take and return DTensors. Without `func`, a decorator.

    A call with no DTensor among its positional arguments goes to `func` unchanged. If an input is
    split unevenly, the ranks exchange the shapes of sharded results; otherwise these are taken to
    be even.

    Args:
        func: Gets each DTensor's local tensor.
        out_placements: How the result lies; or a tuple with an entry for each item of the
            flattened result, None for one that is not a tensor.
        in_placements: How each item of the flattened positional arguments must lie.
        in_grad_placements: How the gradient of each local tensor lies, as for `to_local`. That of
            a replicated input which meets sharded ones is usually `Partial`.
        device_mesh: The results' mesh; by default that of the first DTensor.
        redistribute_inputs: Move an input that lies otherwise, instead of raising.

    Raises:
        ShardingError: At a call, the placements do not match the arguments or the results.

    Example:
        >>> import torch, funcol
        >>> from dtensor import Partial, Shard, distribute_tensor, init_device_mesh, local_map
        >>> dot = local_map(torch.dot, [Partial()], in_placements=([Shard(0)], [Shard(0)]))
        >>> def main():
        ...     x = distribute_tensor(torch.arange(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        ...     result = dot(x, x)
        ...     return result.to_local().item(), result.item()
        >>> funcol.simulate(main, 2)
        [(1, 14), (13, 14)]
    """
    if func is None:
        return lambda func: local_map(
            func,
            out_placements,
            in_placements,
            in_grad_placements,
            device_mesh,
            redistribute_inputs=redistribute_inputs,
        )

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        items, structure = tree_flatten(args)
        wanted = _one_each("in_placements", in_placements, len(items))
        grads = _one_each("in_grad_placements", in_grad_placements, len(items))
        inputs = []
        for index, item in enumerate(items):
            if is_dtensor(item):
                if (placements := wanted[index]) is not None:
                    item = _placed_input(item, placements, redistribute_inputs)
                inputs.append(item)
                items[index] = _local_input(item, grads[index])
        result = func(*tree_unflatten(items, structure), **kwargs)
        if not inputs:
            return result
        mesh = None if device_mesh is None else as_mesh(device_mesh)
        items, structure = tree_flatten(result)
        single = not isinstance(out_placements, tuple) or any(
            isinstance(entry, Placement) for entry in out_placements
        )
        placed = _one_each(
            "out_placements", [out_placements] if single else out_placements, len(items)
        )
        outputs = [_output(*pair, mesh, inputs) for pair in zip(items, placed, strict=True)]
        return tree_unflatten(outputs, structure)

    return mapped


def _one_each(name: str, given: Sequence[_Placements] | None, count: int) -> Sequence[_Placements]:
    if given is not None and len(given) != count:
        raise ShardingError(
            f"local_map got {len(given)} {name} for {count} value(s). Give one list of placements "
            "for each tensor, and None for each other value."
        )
    return [None] * count if given is None else given


@graph_node
def _placed_input(tensor: DTensor, placements: Sequence[Placement], may_move: bool) -> DTensor:
    layout = layout_of(tensor)
    if may_move or checked_layout(layout, layout.mesh, placements) is layout:
        return DTensor.redistribute(tensor, placements=placements)
    raise ShardingError(
        f"local_map got {layout}, but in_placements says {list(placements)}. Redistribute "
        "it first, or pass redistribute_inputs=True."
    )


@graph_node
def _local_input(tensor: DTensor, grad_placements: _Placements) -> Tensor:
    return DTensor.to_local(tensor, grad_placements=grad_placements)


def _output(item: Any, placements: _Placements, mesh: Any, inputs: list[DTensor]) -> Any:
    if not isinstance(item, Tensor):
        if placements is not None:
            raise ShardingError(f"local_map's result {item!r} is no tensor. Give None for it.")
        return item
    return _wrapped_output(item, placements, mesh, inputs)


@graph_node
def _wrapped_output(item: Tensor, placements: _Placements, mesh: Any, inputs: list[DTensor]) -> Any:
    mesh = layout_of(inputs[0]).mesh if mesh is None else mesh
    even = all(_is_even(layout_of(tensor)) for tensor in inputs)
    sharded = any(isinstance(placement, Shard) for placement in placements or ())
    shape = agree_on_shape(item, mesh, placements, None, None) if sharded and not even else None
    return DTensor.from_local(item, mesh, placements, shape=shape)


def _is_even(layout: Layout) -> bool:
    """No part is larger than the first, so all are equal if enough of it make up the whole."""
    lengths = list(layout.local_shape((0,) * layout.mesh.ndim))
    for mesh_dim, shard in layout.splits:
        lengths[shard.dim] *= layout.mesh.shape[mesh_dim]
    return lengths == list(layout.shape)
