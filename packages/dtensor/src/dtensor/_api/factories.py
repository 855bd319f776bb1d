"""New DTensors, of which each rank makes only its own part."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from dtensor._errors import ShardingError
from dtensor._layout.checks import check_fit, check_shape, checked_placements
from dtensor._layout.layout import Layout
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.placement import Placement
from dtensor._moves.moves import move
from dtensor._runtime.labels import born
from dtensor._tensor import DTensor
from dtensor._torch.dynamo import graph_node


def empty(
    *size: Any,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
) -> DTensor:
    """An uninitialised DTensor. Under `torch.device("meta")` it has no memory.

    Args:
        *size: The global shape, as integers or as one sequence.
        dtype: By default PyTorch's default dtype.
        layout: Must be `torch.strided`.
        requires_grad: Whether the result, a leaf, requires a gradient.
        device_mesh: The ranks; by default the mesh of an enclosing `with mesh:`.
        placements: How the result lies along each mesh dimension; by default replicated.

    Raises:
        ShardingError: The size is malformed, the layout is sparse, or the placements do not fit
            the mesh or the shape.
    """
    return _new(size, dtype, layout, requires_grad, device_mesh, placements)


def full(
    size: Any,
    fill_value: Any,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
) -> DTensor:
    """A DTensor filled with one value. The other arguments are those of `empty`, as are the errors.

    Args:
        size: The global shape.
        fill_value: The value of each global element. It also gives the default dtype.
    """
    return _new([size], dtype, layout, requires_grad, device_mesh, placements, fill_value)


def zeros(
    *size: Any,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
) -> DTensor:
    """A DTensor of zeros. Takes the arguments of `empty`, and raises its errors.

    Example:
        >>> import funcol, dtensor
        >>> def main():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     x = dtensor.zeros(3, 4, device_mesh=mesh, placements=[dtensor.Shard(0)])
        ...     return x.to_local().shape
        >>> funcol.simulate(main, 2)
        [torch.Size([2, 4]), torch.Size([1, 4])]
    """
    return _new([_shape_of(size)], dtype, layout, requires_grad, device_mesh, placements, 0.0)


def ones(
    *size: Any,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
) -> DTensor:
    """A DTensor of ones. Takes the arguments of `empty`, and raises its errors."""
    return _new([_shape_of(size)], dtype, layout, requires_grad, device_mesh, placements, 1.0)


def rand(
    *size: Any,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
) -> DTensor:
    """A DTensor with the values that `torch.rand` would give on the mesh's first rank.

    Takes the arguments of `empty`, and raises its errors.
    """
    blank = _new(size, dtype, layout, False, device_mesh, placements)
    blank.uniform_()
    return _finished(blank, requires_grad)


def randn(
    *size: Any,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: Any = None,
    placements: Sequence[Placement] | None = None,
) -> DTensor:
    """A DTensor with the values that `torch.randn` would give on the mesh's first rank.

    Takes the arguments of `empty`, and raises its errors.

    Example:
        >>> import torch, funcol, dtensor
        >>> def main():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     torch.manual_seed(0)
        ...     x = dtensor.randn(3, 4, device_mesh=mesh, placements=[dtensor.Shard(1)])
        ...     torch.manual_seed(0)
        ...     return torch.equal(x.full_tensor(), torch.randn(3, 4))
        >>> funcol.simulate(main, 2)
        [True, True]
    """
    blank = _new(size, dtype, layout, False, device_mesh, placements)
    blank.normal_()
    return _finished(blank, requires_grad)


def _new(
    size: Any, dtype: Any, layout: Any, requires_grad: bool, mesh: Any, placements: Any, *fill: Any
) -> DTensor:
    return _finished(_made(size, dtype, layout, as_mesh(mesh), placements, *fill), requires_grad)


@graph_node
def _made(size: Any, dtype: Any, layout: Any, mesh: Any, placements: Any, *fill: Any) -> DTensor:
    if layout != torch.strided:
        raise ShardingError(f"A DTensor cannot have the layout {layout}. Use torch.strided.")
    shape, mesh = _shape_of(size), as_mesh(mesh)
    if fill:
        dtype = torch.full((), fill[0], dtype=dtype, device="cpu").dtype
    dtype = torch.empty(0, dtype=dtype, device="meta").dtype
    placements = checked_placements(placements, mesh, len(shape))
    check_fit(placements, None, shape, dtype)
    target, coordinate = Layout.of(mesh, placements, shape, dtype), mesh.get_coordinate()
    local = torch.empty(
        (0,) if coordinate is None else target.local_shape(coordinate),
        dtype=dtype,
        device="meta" if torch.get_default_device().type == "meta" else mesh.device_type,
    )
    if fill:
        local = move(local.fill_(*fill), target.reduced(), target)
    return born(DTensor._wrap(local, target), *fill)


def _shape_of(size: Sequence[Any]) -> tuple[int, ...]:
    given = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = tuple(
        operator.index(n) if hasattr(n, "__index__") and not isinstance(n, torch.SymInt) else n
        for n in given
    )
    check_shape(shape)
    return shape


def _finished(tensor: DTensor, requires_grad: bool) -> DTensor:
    if requires_grad:
        tensor.requires_grad_()
    return tensor
