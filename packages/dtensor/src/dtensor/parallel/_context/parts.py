"""`context_parallel`: PyTorch's form, in which a model is given its rank's part of the sequence."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.split import local_length
from dtensor._moves.control import Control
from dtensor._moves.pieces import take
from dtensor._moves.runs import run_of
from dtensor.parallel._context.balance import causal_shard
from dtensor.parallel._context.joining import USE_DTENSORS, Joining, is_global, joined
from dtensor.parallel._tensor.inputs import placed_along


@contextlib.contextmanager
def context_parallel(
    mesh: Any,
    *,
    buffers: Sequence[Tensor] | None = None,
    buffer_seq_dims: Sequence[int] | None = None,
    no_restore_buffers: Collection[Tensor] | None = None,
) -> Iterator[None]:
    """A context in which `buffers` hold this rank's tokens, and attention sees all ranks' tokens.

    It is for code that was written for PyTorch's. Only `scaled_dot_product_attention` looks beyond
    the rank, so positions must be among the buffers, labels must be shifted already, and a loss
    and its gradients are the rank's own. Tokens that are a DTensor need none of this.

    Args:
        mesh: The ranks that share a sequence, in one dimension.
        buffers: Tensors that all ranks have whole. Each is cut in place, by `causal_shard`. The
            first gives the sequence's length, and a longer one is cut to that. A DTensor on these
            ranks stays whole, and only changes its placement.
        buffer_seq_dims: The dimension of each that counts tokens.
        no_restore_buffers: Those that need not be made whole again when the context ends.

    Raises:
        ValueError: The lists differ in length, or `no_restore_buffers` has another tensor.
        ShardingError: The mesh or a buffer does not suit, or attention is called on something
            other than the rank's tokens.

    Example:
        >>> import torch, funcol, dtensor
        >>> from dtensor.parallel import context_parallel, context_parallel_unshard
        >>> from torch.nn.functional import scaled_dot_product_attention as attend
        >>> whole = torch.randn(1, 2, 7, 4)
        >>> def main():
        ...     mesh, x = dtensor.init_device_mesh("cpu", (2,)), whole.clone()
        ...     with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
        ...         part = attend(x, x, x, is_causal=True)
        ...     return context_parallel_unshard(mesh, [part], [2])[0]
        >>> expected = attend(whole, whole, whole, is_causal=True)
        >>> torch.allclose(funcol.simulate(main, 2)[0], expected, atol=1e-6)
        True
    """
    mesh, given = _checked_mesh(mesh), _paired(buffers or (), buffer_seq_dims or ())
    dropped = set(map(id, no_restore_buffers or ()))
    if not dropped <= {id(buffer) for buffer, _ in given}:
        raise ValueError("no_restore_buffers has a tensor that buffers lacks. Name it in both.")
    if not hasattr(torch.overrides, "redispatch_function"):
        raise ShardingError(f"context_parallel needs PyTorch 2.13. Upgrade it. {USE_DTENSORS}")
    length = given[0][0].size(given[0][1]) if given else None
    parts = [_part(buffer, dim, length or 0, mesh) for buffer, dim in given]
    wholes = [(buffer, buffer.data) for buffer, _ in given if id(buffer) not in dropped]
    try:
        for (buffer, _), part in zip(given, parts, strict=True):
            buffer.data = part
        with Joining(mesh, length) if mesh.size() > 1 else contextlib.nullcontext():
            yield
    finally:
        for buffer, whole in wholes:
            buffer.data = whole


def context_parallel_unshard(
    mesh: Any, buffers: Sequence[Tensor], seq_dims: Sequence[int]
) -> list[Tensor]:
    """The whole tensors, in the sequence's order, of parts that `context_parallel` has led to.

    Args:
        mesh: That of the context.
        buffers: This rank's parts. The results have no history.
        seq_dims: The dimension of each that counts tokens.

    Raises:
        ValueError: The lists differ in length.
        ShardingError: The mesh does not suit, or the ranks' parts are not cut in that way.
    """
    mesh, wholes = _checked_mesh(mesh), []
    for part, dim in _paired(buffers, seq_dims):
        if not is_global(part := part.detach(), mesh):
            control = Control("adding up lengths", mesh.ranks, run_of(part))
            lengths = [size for (size,) in control.rows(part.size(dim))]
            length, ways = sum(lengths), mesh.size()
            shard = causal_shard(dim, length, ways)
            if lengths != (cut := [local_length(shard, length, ways, at) for at in range(ways)]):
                raise ShardingError(
                    f"The ranks have {lengths} elements along dimension {dim}, and "
                    f"context_parallel deals out {cut}. Give the dimension that counts tokens."
                )
            part = joined(part, mesh, shard, length)
        wholes.append(part.full_tensor())  # type: ignore[attr-defined]
    return wholes


def _checked_mesh(given: Any) -> DeviceMesh:
    if (mesh := as_mesh(given)).ndim != 1 or mesh.get_coordinate() is None:
        raise ShardingError(
            f"A sequence cannot be shared along {mesh}. Give one dimension of a mesh that this "
            "rank is in, as in mesh['cp']."
        )
    return mesh


def _paired(buffers: Sequence[Tensor], dims: Sequence[int]) -> list[tuple[Tensor, int]]:
    if len(buffers) != len(dims):
        raise ValueError(
            f"There are {len(buffers)} buffers and {len(dims)} dimensions. Give one each."
        )
    for buffer, dim in zip(buffers, dims, strict=True):
        if not isinstance(buffer, Tensor):
            raise ShardingError(f"A buffer is a {type(buffer).__name__}. Give only tensors.")
        if not -buffer.ndim <= dim < buffer.ndim:
            raise ShardingError(
                f"A buffer of shape {list(buffer.shape)} has no dimension {dim}. Give the one that "
                "counts tokens."
            )
    return [(buffer, dim % buffer.ndim) for buffer, dim in zip(buffers, dims, strict=True)]


def _part(buffer: Tensor, dim: int, length: int, mesh: DeviceMesh) -> Tensor:
    if buffer.requires_grad or buffer.size(dim) < length:
        fault = "requires a gradient" if buffer.requires_grad else f"has fewer than {length} tokens"
        raise ShardingError(
            f"A buffer of shape {list(buffer.shape)} {fault}, so it cannot be cut in place as the "
            f"first one is. Leave it out. {USE_DTENSORS}"
        )
    shard = causal_shard(dim, length, mesh.size())
    if is_global(buffer, mesh):
        return placed_along(buffer.narrow(dim, 0, length), mesh, shard)  # type: ignore[no-any-return]
    layout = Layout.of(mesh, [shard.along(0)], (length,), buffer.dtype)
    return take(buffer, {dim: layout.positions(0, mesh.get_coordinate() or ())}).clone()
