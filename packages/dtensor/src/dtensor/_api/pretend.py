"""One rank of a mesh that does not exist: DTensors plan and trace there with no other process."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import funcol
from dtensor._errors import ShardingError
from dtensor._layout import grids
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import init_device_mesh


@contextlib.contextmanager
def pretended_mesh(
    device_type: str,
    shape: Sequence[int],
    rank: int = 0,
    mesh_dim_names: Sequence[str] | None = None,
) -> Iterator[DeviceMesh]:
    """Make this thread `rank` of a mesh of `shape`, whether or not it has a process group.

    Operators work on fake tensors, and on real ones where they need no communication.

    Args:
        device_type: Where local tensors live, such as "cpu" or "cuda".
        shape: The number of ranks along each dimension.
        rank: The rank that this thread stands for.
        mesh_dim_names: One distinct name for each dimension.

    Yields:
        The mesh.

    Raises:
        ShardingError: The shape or the names are malformed, the shape has more than 1,048,576
            ranks or 32 dimensions, or `rank` is not in such a mesh.
    """
    shape = tuple(itertools.islice(shape, grids.MOST_DIMENSIONS + 1))
    if not shape or not all(type(size) is int and size > 0 for size in shape):
        raise ShardingError(f"{list(shape)} ranks make no mesh. Give sizes of 1 or more.")
    count = grids.count_ranks(shape)
    if type(rank) is not int or not 0 <= rank < count:
        raise ShardingError(
            f"rank {rank!r} is out of range for a world_size of {count}. Give a rank from 0 to "
            f"{count - 1}."
        )
    with funcol.pretend(rank, count):
        yield init_device_mesh(device_type, shape, mesh_dim_names=mesh_dim_names)
