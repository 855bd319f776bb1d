"""What each dimension of a mesh does to a model and to its batch, by the dimension's name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from dtensor._api.distribute import distribute_tensor
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.placement import REPLICATE, Placement, Shard
from dtensor._planning.call import flattened
from dtensor._tensor import DTensor
from dtensor.parallel import causal_shard

MESH = "_shardwise_mesh"
"""The attribute of a model that has the mesh which it was sharded on."""

_REPLICAS, _SHARDS = "dp_replicate", ("dp", "dp_shard", "fsdp")
DATA_DIMS = (_REPLICAS, *_SHARDS)
_ROWS = (*DATA_DIMS, "ep")
TOKENS = ("input_ids", "inputs_embeds")


class Parts(NamedTuple):
    """The meshes of the kinds of parallelism that have several ranks."""

    tensor: DeviceMesh | None = None
    experts: DeviceMesh | None = None
    data: DeviceMesh | None = None
    """That of `fully_shard`."""
    stages: DeviceMesh | None = None


def parts_of(mesh: DeviceMesh) -> Parts:
    if mesh.get_coordinate() is None:
        raise ShardingError(f"This rank is not in {mesh}. Load the model on its ranks only.")
    if mesh.ndim == 1 and mesh.mesh_dim_names is None:
        return Parts(mesh if mesh.size() > 1 else None)
    names = _in_use(mesh)
    shards = [name for name in (*_SHARDS, "ep", "cp") if name in names]
    is_known = mesh.mesh_dim_names and set(names) <= {*_ROWS, "tp", "cp", "pp"}
    if not is_known or len(set(shards) & set(_SHARDS)) > 1 or (_REPLICAS in names and not shards):
        raise ShardingError(
            f"{mesh} does not say how to shard a model. Name its dimensions 'dp' and 'tp', with "
            "any of 'cp', 'ep' and 'pp'; or 'dp_replicate' and 'dp_shard' in the place of 'dp'."
        )
    data = None
    if len(shards) == 1:
        data = mesh[[name for name in (_REPLICAS, *shards) if name in names]]
    elif shards:
        data = mesh[shards]._flatten()
        data = DeviceMesh._concatenate([mesh[_REPLICAS], data]) if _REPLICAS in names else data
    tensor, experts, stages = (mesh[name] if name in names else None for name in ("tp", "ep", "pp"))
    return Parts(tensor, experts, data, stages)


def _in_use(mesh: DeviceMesh) -> list[str]:
    return [name for name in mesh.mesh_dim_names or () if mesh.size(name) > 1]


def rows_of(mesh: DeviceMesh) -> DeviceMesh | None:
    """The mesh whose ranks have different rows of a batch."""
    names = [name for name in _ROWS if name in _in_use(mesh)]
    return mesh[names] if names else None


def sequence_of(mesh: DeviceMesh) -> DeviceMesh | None:
    return mesh["cp"] if "cp" in _in_use(mesh) else None


def distribute_batch(batch: Any, mesh: Any) -> Any:
    """Split a batch, of which every rank has all, as a model on `mesh` wants it. Nothing is sent.

    Rows are split along "dp" and "ep". The tokens of each row are split along "cp", so that causal
    attention gives its ranks equal work. The model's loss is then that of the whole batch.

    Args:
        batch: A tensor of tokens; or a model's keyword arguments, in which what has no row for each
            of the batch's stays as it is.
        mesh: That of `from_pretrained`.

    Example:
        >>> import torch, dtensor, funcol
        >>> from dtensor.huggingface import distribute_batch
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
        ...     batch = distribute_batch({"input_ids": torch.zeros(6, 64, dtype=int)}, mesh)
        ...     return batch["input_ids"].to_local().shape
        >>> funcol.simulate(rank, 4)[0]
        torch.Size([3, 32])
    """
    mesh = as_mesh(mesh)
    return dealt(batch, rows_of(mesh), sequence_of(mesh))


def dealt(batch: Any, rows: DeviceMesh | None, sequence: DeviceMesh | None = None) -> Any:
    """The batch, with its rows split along one mesh and its tokens along the other."""
    meshes = [mesh for mesh in (rows, sequence) if mesh is not None and mesh.size() > 1]
    values = flattened(dict(batch) if isinstance(batch, Mapping) else batch)
    count = next((len(x) for x in values if isinstance(x, Tensor) and x.ndim), None)
    if not meshes or count is None:
        return batch
    mesh = meshes[0] if len(meshes) == 1 else DeviceMesh._concatenate(meshes)

    def deal(value: Any, is_tokens: bool) -> Any:
        if isinstance(value, Mapping):
            items = {name: deal(item, name in TOKENS) for name, item in value.items()}
            return type(value)(items)  # type: ignore[call-arg]
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))([deal(item, False) for item in value])
        if not isinstance(value, Tensor) or isinstance(value, DTensor):
            return value
        is_cut = is_tokens and sequence is not None and value.ndim > 1
        if value.shape[:1] != (count,) or not (is_cut or rows in meshes):
            return value
        placements: list[Placement] = [Shard(0)] * mesh.ndim
        if sequence in meshes:
            placements[-1] = (
                causal_shard(1, value.shape[1], mesh.shape[-1]) if is_cut else REPLICATE
            )
        return distribute_tensor(value, mesh, placements, src_data_rank=None)

    return deal(batch, True)


def whole_tensor(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
