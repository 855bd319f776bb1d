"""A grid of ranks. It is a plain value: groups are looked up when they are used."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Self, final

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

import funcol
from dtensor._errors import ShardingError
from dtensor._layout import grids
from dtensor._layout.guards import guard_on_situation
from dtensor._layout.launch import get_rank, has_job, is_present, join_job, stand_in_for_job
from dtensor._torch import (
    get_thread_state,
    in_backward_pass,
    set_thread_state,
)
from dtensor._torch.dynamo import ConstantBase, register_constant
from subclass_core import skip_dynamo

Coordinate = tuple[int, ...]


class _Entered(threading.local):
    def __init__(self) -> None:
        # Dynamo in torch 2.11 would read a default of the class, whatever the thread has set.
        self.meshes: tuple[DeviceMesh, ...] = ()


_entered = _Entered()
# The same stack, for the thread that runs an accelerator's backward pass. Dynamo cannot read it.
_ENTERED = "dtensor.meshes"


@skip_dynamo
def entered_mesh() -> DeviceMesh | None:
    """The mesh of the innermost `with mesh:` block, if there is one."""
    meshes = _entered.meshes
    if not meshes and not is_dynamo_compiling() and in_backward_pass():
        meshes = get_thread_state(_ENTERED)
    return meshes[-1] if meshes else None


@final
class DeviceMesh(ConstantBase):
    """Ranks arranged in a grid, whose dimensions may have names.

    A mesh is a value: it can be compared, hashed and saved. `mesh["tp"]` and `mesh["dp", "tp"]`
    give the caller's sub-mesh along those dimensions. Inside `with mesh:`, functions whose
    `device_mesh` is left out use this mesh. PyTorch's own mesh is accepted wherever this one is.

    With no process group the mesh may name ranks that do not exist, and the caller stands for
    rank 0. It can shard a model and pass it to `debug.explain`; a collective anywhere else raises.
    The CPU then takes the place of a device that the machine lacks.

    Args:
        device_type: Where local tensors live, such as "cpu" or "cuda".
        mesh: Nested lists, or an integer tensor, of distinct global ranks.
        mesh_dim_names: One distinct name for each dimension.
        backend_override: No effect: a group is made at its first use, and chooses its own route.

    Raises:
        ShardingError: The device type, ranks or names are malformed, a rank does not exist, or
            there are more than 1,048,576 ranks or 32 dimensions.

    Example:
        >>> import funcol
        >>> from dtensor import DeviceMesh
        >>> def main():
        ...     mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
        ...     return mesh.get_coordinate(), mesh["dp"].ranks, mesh["tp"].ranks
        >>> funcol.simulate(main, 4)[2]
        ((1, 0), (0, 2), (2, 3))
    """

    __slots__ = (
        "_coordinates",
        "_flattened",
        "_key",
        "device_type",
        "mesh_dim_names",
        "origin",
        "ranks",
        "shape",
    )

    device_type: str
    """Where local tensors live."""
    ranks: tuple[int, ...]
    """The global ranks, in row-major order."""
    shape: tuple[int, ...]
    """The number of ranks along each dimension."""
    mesh_dim_names: tuple[str, ...] | None
    """The dimensions' names, if they have any."""
    origin: tuple[DeviceMesh, tuple[int, ...]] | None
    """For a sub-mesh: the mesh that it was cut from, and its dimensions there."""
    _key: tuple[int, tuple[Any, ...]]
    _coordinates: dict[int, Coordinate]
    _flattened: dict[str, tuple[int, ...]]  # Its own lines that `_flatten` has named.

    def __init__(
        self,
        device_type: str,
        mesh: Any,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend_override: Any = None,
    ) -> None:
        ranks, shape = grids.flatten(mesh)
        names = grids.checked_names(mesh_dim_names, len(shape))
        grids.check_device_type(device_type)
        join_job(device_type)
        world_size = funcol.get_world_size() if has_job() else grids.MOST_RANKS
        if len(set(ranks)) != len(ranks) or not all(0 <= rank < world_size for rank in ranks):
            raise ShardingError(
                f"A mesh of shape {list(shape)} names the ranks {grids.brief(list(ranks))}, but "
                f"{'the job has' if has_job() else 'a job has at most the'} ranks 0 to "
                f"{world_size - 1}. Name each at most once, or start more processes."
            )
        if not has_job():
            stand_in_for_job(max(ranks) + 1)
            device_type = device_type if is_present(device_type) else "cpu"
        self._fill(device_type, ranks, shape, names, None)

    def _fill(self, *fields: Any) -> None:
        self.device_type, self.ranks, self.shape, self.mesh_dim_names, self.origin = fields
        self._key, self._flattened = (hash(fields), fields), {}
        grid = itertools.product(*map(range, self.shape))
        self._coordinates = dict(zip(self.ranks, grid, strict=True))

    @staticmethod
    def from_group(
        group: Any,
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
    ) -> DeviceMesh:
        """The mesh of a process group's ranks.

        Args:
            group: A process group, or a list with one for each dimension.
            device_type: Where local tensors live.
            mesh: The grid of ranks. Several groups need it, and if given it alone counts.
            mesh_dim_names: One distinct name for each dimension.

        Raises:
            ShardingError: There are several groups and no `mesh`, or the mesh is malformed.
        """
        if mesh is None:
            if isinstance(group, list) and len(group) != 1:
                raise ShardingError("from_group got several groups. Pass their grid as mesh=.")
            mesh = dist.get_process_group_ranks(group[0] if isinstance(group, list) else group)
        return DeviceMesh(device_type, mesh, mesh_dim_names=mesh_dim_names)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def mesh(self) -> torch.Tensor:
        """The grid of ranks."""
        return torch.tensor(self.ranks, dtype=torch.int, device="cpu").view(self.shape)

    def size(self, mesh_dim: int | str | None = None) -> int:
        """The number of ranks along `mesh_dim`, or in the whole mesh.

        Args:
            mesh_dim: A dimension's index or name.

        Raises:
            ShardingError: The mesh has no such dimension.
        """
        return len(self.ranks) if mesh_dim is None else self.shape[self._index(mesh_dim)]

    def get_rank(self) -> int:
        """The caller's global rank."""
        guard_on_situation()
        return get_rank()

    def get_coordinate(self) -> Coordinate | None:
        """The caller's position in the grid, or None if it is not in the mesh."""
        return self.coordinate_of(self.get_rank())

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        """The caller's position along `mesh_dim`.

        Args:
            mesh_dim: A dimension's index or name. A 1-D mesh needs none.

        Raises:
            ShardingError: The mesh has no such dimension, or the caller is not in it.
        """
        return self._own_coordinate()[self._index(mesh_dim)]

    def get_group(self, mesh_dim: int | str | None = None) -> Any:
        """The process group of the caller's ranks along `mesh_dim`.

        Args:
            mesh_dim: A dimension's index or name. A 1-D mesh needs none.

        Raises:
            ShardingError: The mesh has no such dimension, or the caller is not in it.
        """
        ranks = self.ranks_along(self._own_coordinate(), (self._index(mesh_dim),))
        return funcol.process_group(ranks)

    def get_all_groups(self) -> list[Any]:
        """The caller's process group along each dimension.

        Raises:
            ShardingError: The caller is not in the mesh.
        """
        return [self.get_group(mesh_dim) for mesh_dim in range(len(self.shape))]

    def coordinate_of(self, rank: int) -> Coordinate | None:
        """The position of a rank in the grid, or None if it is not in the mesh.

        Args:
            rank: A global rank.
        """
        return self._coordinates.get(rank)

    def ranks_along(self, coordinate: Coordinate, mesh_dims: Iterable[int]) -> tuple[int, ...]:
        """The ranks that differ from `coordinate` only in `mesh_dims`, in row-major order.

        Args:
            coordinate: A position in the grid.
            mesh_dims: The indices of dimensions, the outermost first.
        """
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(self.ndim)]
        places = [sum(index * stride for index, stride in zip(coordinate, strides, strict=True))]
        for dim in mesh_dims:
            steps = [(index - coordinate[dim]) * strides[dim] for index in range(self.shape[dim])]
            places = [place + step for place in places for step in steps]
        return tuple(self.ranks[place] for place in places)

    def __getitem__(self, mesh_dim_names: str | Sequence[str]) -> DeviceMesh:
        """The caller's sub-mesh along the named dimensions."""
        names = (mesh_dim_names,) if isinstance(mesh_dim_names, str) else mesh_dim_names
        if not isinstance(names, tuple | list) or not all(isinstance(n, str) for n in names):
            raise ShardingError(f"Index a mesh by dimension names, not by {mesh_dim_names!r}.")
        grids.checked_names(names, len(names))
        if self._flattened.keys() & set(names):
            known = self._lines_from() | self._flattened
            for name in set(names) - known.keys():
                self._index(name)  # For its error.
            return self._regridded([(name, known[name]) for name in names])
        dims = tuple(self._index(name) for name in names)
        if dims == tuple(range(self.ndim)):
            return self
        root, root_dims = self.origin or (self, range(self.ndim))
        if [root_dims[dim] for dim in dims] == list(range(root.ndim)):
            return root
        return rebuild_mesh(
            self.device_type,
            self.ranks_along(self._own_coordinate(), dims),
            tuple(self.shape[dim] for dim in dims),
            tuple(names),
            (root, tuple(root_dims[dim] for dim in dims)),
        )

    # PyTorch's private ways to regroup a mesh's ranks, which training libraries call.

    def _flatten(
        self, mesh_dim_name: str | None = None, backend_override: Any = None
    ) -> DeviceMesh:
        """These ranks in one dimension. Its name then also indexes the root mesh."""
        name = mesh_dim_name or "_".join(self._lines_from())
        if self.mesh_dim_names == (name,):
            return self
        root, dims = self.origin or (self, range(self.ndim))
        line = root.ranks_along((0,) * root.ndim, dims)
        if name in (root.mesh_dim_names or ()) or root._flattened.setdefault(name, line) != line:
            raise ShardingError(f"{root} has a dimension {name!r} already. Give another name.")
        return self._regridded([(name, line)])

    def _unflatten(
        self,
        dim: int | str,
        mesh_sizes: Sequence[int],
        mesh_dim_names: Sequence[str],
        backend_override: Any = None,
    ) -> DeviceMesh:
        """These ranks, with one dimension split into several."""
        at, lines = self._index(dim), list(self._lines_from().items())
        if grids.count_ranks(mesh_sizes) != self.shape[at]:
            raise ShardingError(
                f"Dimension {dim!r} of {self} has {self.shape[at]} ranks. Give sizes with that "
                f"product, not {tuple(mesh_sizes)}."
            )
        names = grids.checked_names(mesh_dim_names, len(mesh_sizes))
        split = rebuild_mesh(self.device_type, lines[at][1], tuple(mesh_sizes), names)
        lines[at : at + 1] = split._lines_from().items()
        return self._regridded(lines)

    @staticmethod
    def _concatenate(device_mesh_list: Sequence[DeviceMesh]) -> DeviceMesh:
        """The mesh with the dimensions of all these."""
        lines = [named for mesh in device_mesh_list for named in mesh._lines_from().items()]
        return device_mesh_list[0]._regridded(lines)

    def _get_root_mesh(self) -> DeviceMesh:
        return self if self.origin is None else self.origin[0]

    def _lines_from(self, start: Coordinate | None = None) -> dict[str, tuple[int, ...]]:
        """By name, the ranks along each of its dimensions from a corner of its root."""
        root, dims = self.origin or (self, range(self.ndim))
        names = self.mesh_dim_names or [f"dim_{dim}" for dim in dims]
        corner = start or (0,) * root.ndim
        return {name: root.ranks_along(corner, [m]) for name, m in zip(names, dims, strict=True)}

    def _regridded(self, lines: list[tuple[str, tuple[int, ...]]]) -> DeviceMesh:
        grids.checked_names([name for name, _ in lines], len(lines))
        if (mesh := along_lines(self._get_root_mesh(), lines)) is None:
            raise ShardingError(
                f"The dimensions {[name for name, _ in lines]} overlap, or have ranks that "
                f"{self._get_root_mesh()} lacks. Name dimensions that cross each other."
            )
        return mesh[[name for name, _ in lines]]

    def _index(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None and self.ndim == 1:
            return 0
        if isinstance(mesh_dim, int) and -self.ndim <= mesh_dim < self.ndim:
            return mesh_dim % self.ndim
        if isinstance(mesh_dim, str) and mesh_dim in (self.mesh_dim_names or ()):
            return (self.mesh_dim_names or ()).index(mesh_dim)
        names = f"one of {self.mesh_dim_names}" if self.mesh_dim_names else "set mesh_dim_names"
        raise ShardingError(
            f"{self} has no dimension {mesh_dim!r}. Give an index below {self.ndim}, or {names}."
        )

    def _own_coordinate(self) -> Coordinate:
        coordinate = self.get_coordinate()
        if coordinate is None:
            raise ShardingError(
                f"Rank {self.get_rank()} is not in {self}. Check get_coordinate() for None first."
            )
        return coordinate

    @skip_dynamo
    def __enter__(self) -> Self:
        _entered.meshes += (self,)
        if not is_dynamo_compiling():
            set_thread_state(_ENTERED, (*(get_thread_state(_ENTERED) or ()), self))
        return self

    @skip_dynamo
    def __exit__(self, *exception: object) -> None:
        _entered.meshes = _entered.meshes[:-1]
        if not is_dynamo_compiling():
            set_thread_state(_ENTERED, (get_thread_state(_ENTERED) or ())[:-1] or None)

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DeviceMesh) and self._key == other._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild_mesh, self._key[1]

    def __repr__(self) -> str:
        grid = grids.nest(self.ranks, self.shape)
        names = f", mesh_dim_names={self.mesh_dim_names}" if self.mesh_dim_names else ""
        return f"DeviceMesh({self.device_type!r}, {grid}{names})"

    def __fx_repr__(self) -> tuple[str, dict[str, Any]]:
        """How a graph's code spells this mesh, and the names that it needs."""
        origin = self.origin and f"({self.origin[0].__fx_repr__()[0]}, {self.origin[1]})"
        fields = ", ".join(map(repr, self._key[1][:-1]))
        return f"rebuild_mesh({fields}, {origin})", {"rebuild_mesh": rebuild_mesh}


register_constant(
    DeviceMesh,
    (
        *("device_type", "ranks", "shape", "mesh_dim_names", "ndim", "size"),
        *("get_rank", "get_coordinate", "get_local_rank", "coordinate_of", "ranks_along"),
        *("_index", "_own_coordinate", "__getitem__", "__eq__", "__ne__", "__repr__"),
    ),
    traced=("get_group", "get_all_groups"),
)


def along_lines(root: DeviceMesh, lines: Sequence[grids.Line]) -> DeviceMesh | None:
    """A mesh of the ranks of `root` that has these dimensions, if there is one."""
    found = grids.regridded(root.ranks, lines, list(root._lines_from().items()))
    return None if found is None else rebuild_mesh(root.device_type, *found[0], found[1])


def rebuild_mesh(
    device_type: str,
    ranks: tuple[int, ...],
    shape: tuple[int, ...],
    names: tuple[str, ...] | None = None,
    origin: tuple[DeviceMesh, tuple[int, ...]] | None = None,
) -> DeviceMesh:
    """A mesh from its fields, with no process group. Saved tensors name this function."""
    if shape and grids.count_ranks(shape) != len(ranks):
        raise ShardingError(
            f"A saved mesh of shape {list(shape)} names {len(ranks)} ranks. Its file is damaged."
        )
    mesh = object.__new__(DeviceMesh)
    mesh._fill(device_type, ranks, shape, names, origin)
    return mesh
