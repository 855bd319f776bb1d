"""Telling one global batch from a batch on each rank, and keeping the two apart."""

import ctypes
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

import funcol
from dtensor._communication.oversight import is_predicting
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._tensor import DTensor
from dtensor.parallel._data.placing import spanned


def is_global(tensors: Iterable[Tensor], data: DeviceMesh) -> bool:
    """Whether one of `tensors` lies across the whole data mesh."""
    split = tuple(size > 1 for size in data.shape)
    meshes = {tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)}
    return any(split) and any(spanned(mesh, data, funcol.get_rank()) == split for mesh in meshes)


def check_same_batch(inputs: Iterable[Tensor], data: DeviceMesh) -> None:
    """For plain inputs that have met a DTensor on `data`, and so have counted as replicated."""
    digest = 0
    for tensor in inputs:
        local = tensor._current() if isinstance(tensor, DTensor) else tensor
        if type(local) is Tensor and local.layout == torch.strided and not local.is_meta:
            values = local.detach().cpu().contiguous()
            digest = zlib.crc32(ctypes.string_at(values.data_ptr(), values.nbytes), digest)
    own = torch.tensor([digest], device=data.device_type)
    digests = funcol.wait_tensor(funcol.all_gather_tensor(own, 0, data.ranks))
    if not is_predicting() and not (digests == own).all():
        raise ShardingError(
            "The ranks passed different plain batches, but the model combined them with a DTensor "
            f"on {data}, for which a plain tensor is the same on every rank. That happens where it "
            "reads a parameter of another unit without calling its module. Leave that module in "
            "the unit that reads it, or pass DTensor.from_local(batch, mesh, [Shard(0)])."
        )
