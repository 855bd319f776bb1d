"""Verifying that what counts as replicated really is equal on all ranks."""

from collections.abc import Sequence
from typing import Any, final

from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._layout.meshes import common_mesh
from dtensor._moves.control import Control, digest
from dtensor._planning.call import flattened
from dtensor._planning.record import record_of
from dtensor._runtime.steps import unread_in
from dtensor._tensor import DTensor
from dtensor._torch import DispatchMode, Operator, unrecorded


def check_replicas() -> DispatchMode:
    """A context in which each plain tensor that meets a DTensor is compared across the ranks.

    So are the copies of a DTensor along the mesh dimensions where it is replicated. The values must
    have the same bits. It costs collectives for every operand of every operator, which
    `CommDebugMode` does not count and `strict` allows.

    Raises:
        ShardingError: Inside the context, where values differ. Each rank of the mesh raises, and
            names the operator, the argument and the ranks.

    Example:
        >>> import torch, dtensor, funcol
        >>> from dtensor.debug import check_replicas
        >>> def rank():
        ...     x = dtensor.ones(4, device_mesh=dtensor.init_device_mesh("cpu", (2,)))
        ...     try:
        ...         with check_replicas():
        ...             x + torch.full((4,), funcol.get_rank())
        ...     except dtensor.ShardingError as error:
        ...         return str(error)
        >>> print(funcol.simulate(rank, 2)[0])
        The plain tensor that is argument 'other' of aten.add.Tensor differs between ranks 0...
    """
    return _ReplicaCheck()  # type: ignore[no-untyped-call]


@final
class _ReplicaCheck(DispatchMode):
    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            record = record_of(func)
            given, unread = record.schema.named(args, kwargs), unread_in(record, kwargs)
            meshes = [t.device_mesh for t in flattened(given) if isinstance(t, DTensor)]
            mesh = common_mesh(meshes)
            if mesh.get_coordinate() is not None and not record.schema.is_view:
                for name, value in given.items():
                    for tensor in flattened(value) if name not in unread else ():
                        if isinstance(tensor, Tensor):
                            _compare(tensor, mesh, f"argument {name!r} of {func}")
        return func(*args, **kwargs)


def _compare(tensor: Tensor, mesh: Any, what: str) -> None:
    kind, copies = "plain tensor", list(range(mesh.ndim))
    if isinstance(tensor, DTensor):
        kind, mesh = "replicated DTensor", tensor.device_mesh
        copies = [m for m, placement in enumerate(tensor.placements) if placement.is_replicate()]
        tensor = tensor._current()
    if not copies or tensor.is_meta or mesh.get_coordinate() is None:
        return
    with unrecorded():
        own = digest((tensor.shape, tensor.dtype), [tensor.clone()])
    rows = Control("comparing replicas", mesh.ranks).rows(own)
    digests = dict(zip(mesh.ranks, rows, strict=True))
    for rank in mesh.ranks:
        first = mesh.ranks_along(mesh.coordinate_of(rank), copies)[0]
        if digests[rank] != digests[first]:
            raise ShardingError(
                f"The {kind} that is {what} differs between ranks {first} and {rank}. Give all "
                "ranks the same seed and data, or say how it lies with DTensor.from_local."
            )
