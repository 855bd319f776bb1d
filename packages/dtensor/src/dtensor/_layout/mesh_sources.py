"""Where a program's mesh comes from: the job's ranks, a `with mesh:` block, or PyTorch's mesh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed import device_mesh as torch_mesh

import funcol
from dtensor._errors import ShardingError
from dtensor._layout import grids
from dtensor._layout.launch import join_job
from dtensor._layout.mesh import DeviceMesh, entered_mesh
from dtensor._torch import is_faking, root_of_torch_mesh, without_modes
from dtensor._torch.dynamo import real_object


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: Any = None,
) -> DeviceMesh:
    """A mesh of the first ranks, in row-major order.

    Under `torchrun`, it starts the default process group if the program has not. A process that
    has not used CUDA yet takes the GPU of its local rank; ranks share GPUs if there are too few.

    Args:
        device_type: Where local tensors live, such as "cpu" or "cuda".
        mesh_shape: The number of ranks along each dimension.
        mesh_dim_names: One distinct name for each dimension.
        backend_override: No effect, as for `DeviceMesh`.

    Raises:
        ShardingError: An argument is malformed, the shape needs more ranks than the job has, or it
            has more than 1,048,576 ranks or 32 dimensions.
        funcol.NotInitializedError: There is no process group, and new tensors are not fake or meta.

    Example:
        >>> import funcol
        >>> from dtensor import init_device_mesh
        >>> def main():
        ...     return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        >>> funcol.simulate(main, 4)[0]
        DeviceMesh('cpu', [[0, 1], [2, 3]], mesh_dim_names=('dp', 'tp'))
    """
    ranks = range(grids.count_ranks(mesh_shape))
    if is_dynamo_compiling():
        return DeviceMesh(device_type, grids.nest(ranks, mesh_shape), mesh_dim_names=mesh_dim_names)
    _require_job(device_type)
    grid = grids.Flat(tuple(ranks), tuple(mesh_shape))
    return DeviceMesh(device_type, grid, mesh_dim_names=mesh_dim_names)


def _require_job(device_type: str) -> None:
    grids.check_device_type(device_type)
    join_job(device_type)
    if funcol.is_initialized() or is_faking() or torch.get_default_device().type == "meta":
        return
    try:
        funcol.get_world_size()
    except funcol.NotInitializedError as error:
        raise funcol.NotInitializedError(
            f"{error} To plan for ranks that you do not have, make the mesh with DeviceMesh(), "
            "which needs none, and call dtensor.debug.explain."
        ) from None


def as_mesh(mesh: Any) -> DeviceMesh:
    """Our mesh for one of ours, one of PyTorch's, or None inside a `with mesh:` block."""
    if isinstance(mesh, DeviceMesh):
        return mesh
    if isinstance(mesh, torch_mesh.DeviceMesh):
        # Dynamo cannot read its ranks, so the call that gets it in the graph converts it.
        return mesh if is_dynamo_compiling() else _converted(mesh)  # type: ignore[return-value]
    if mesh is None and (entered := entered_mesh()) is not None:
        return entered
    raise ShardingError(
        f"Expected a device mesh, but got {mesh!r}. Pass one from init_device_mesh(), or make "
        "this call inside `with mesh:`."
    )


def default_mesh() -> DeviceMesh:
    """The mesh of a `with mesh:` block, or else all ranks, on the accelerator if there is one."""
    if (entered := entered_mesh()) is not None:
        return entered
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = "cpu" if accelerator is None else accelerator.type
    join_job(device_type)
    return init_device_mesh(device_type, (funcol.get_world_size(),))


def _converted(mesh: Any) -> DeviceMesh:
    mesh = real_object(mesh)
    root, names = root_of_torch_mesh(mesh), mesh.mesh_dim_names
    if root is not mesh and names and set(names) <= set(root.mesh_dim_names or ()):
        return _converted(root)[names]
    with without_modes():
        own = DeviceMesh(mesh.device_type, mesh.mesh, mesh_dim_names=names)
    if root is mesh or not names:
        return own
    # It has been flattened or split. Every rank's has the same steps through the root's ranks.
    whole = _converted(root)
    places = {rank: place for place, rank in enumerate(whole.ranks)}
    lines = [
        (name, tuple(whole.ranks[places[rank] - places[line[0]]] for rank in line))
        for name, line in own._lines_from().items()
    ]
    return whole._regridded(lines)
