"""Random ways to place a tensor, and what each rank then holds."""

import oracle
import torch
from oracle import Arrangement

from dtensor import Partial, Replicate, Shard

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def any_arrangement(tensor, mesh_shape, rng):
    """Any placements that dtensor has, with nested splits in any order."""
    reductions = ["sum"]
    if tensor.is_floating_point():
        # An average of three terms could not be exact.
        reductions += ["sum", "max", "min", *(["avg"] if 3 not in mesh_shape else [])]
    pending = Partial(rng.choice(reductions))
    placements = []
    for _ in mesh_shape:
        draw = rng.random()
        if draw < 0.65 and tensor.ndim:
            dim = rng.randrange(tensor.ndim)
            shards = oracle.shards_of(dim, tensor.size(dim))
            placements.append(shards[0] if rng.random() < 0.5 else rng.choice(shards))
        else:
            placements.append(pending if rng.random() < 0.55 and _adds(tensor) else Replicate())
    order = rng.sample(range(len(mesh_shape)), len(mesh_shape))
    return Arrangement(tuple(placements), tuple(order))


def common_arrangements(tensors, rng):
    """Placements on one mesh dimension that PyTorch's DTensor has too, at least one a shard."""
    sharded = rng.choice([i for i, tensor in enumerate(tensors) if tensor.ndim])
    found = []
    for index, tensor in enumerate(tensors):
        options = [Shard(dim) for dim in range(tensor.ndim)]
        if index != sharded:
            pending = tensor.is_floating_point() and _adds(tensor)
            options += [Replicate(), Partial()] if pending else [Replicate()]
        found.append(Arrangement((rng.choice(options),)))
    return found


def _adds(tensor):
    """PyTorch has next to no arithmetic for the rest."""
    tiny = tensor.is_floating_point() and tensor.dtype.itemsize == 1
    return not tiny and tensor.dtype not in (torch.complex32, *_WIDE_UNSIGNED)


def term(tensor, reduction, ways, index, *, nested):
    """One of `ways` different terms that reduce to `tensor` exactly, in any order.

    An element x is x and zeros, or 2x and -x; a zero is 1 and -1. Terms that were merely close
    would move an operator such as `floor` across its steps.
    """
    if reduction not in ("sum", "avg") or tensor.dtype == torch.bool:
        return oracle.term(tensor, reduction, ways, index)
    if reduction == "avg":
        tensor = tensor * ways
    place = torch.arange(tensor.numel()).reshape(tensor.shape)
    first, second = (place + 1) % ways == index, (place + 2) % ways == index
    nothing = -torch.zeros_like(tensor)  # Adding a negative zero keeps the sign of a zero.
    alone = torch.where(first, tensor, nothing)
    if nested:
        return alone
    excess = torch.where(tensor == 0, torch.ones_like(tensor), tensor)
    splits = (place % 5 != 4) & (tensor * 4).isfinite()
    if tensor.is_floating_point():
        splits &= (tensor != 0) | ~tensor.signbit()
    apart = torch.where(first, tensor + excess, torch.where(second, -excess, nothing))
    return torch.where(splits, apart, alone)


def part(tensor, mesh_shape, coordinate, arrangement):
    """What the rank at `coordinate` holds, with the memory order and the gaps of `tensor`."""
    local, nested = tensor.cpu(), False  # One copy costs less than many small kernels on a GPU.
    for m in arrangement.order or range(len(mesh_shape)):
        placement, ways, index = arrangement.placements[m], mesh_shape[m], coordinate[m]
        if placement.is_shard():
            held = oracle.positions(placement, local.size(placement.dim), ways, index)
            local = local[(*[slice(None)] * placement.dim, torch.tensor(held, dtype=torch.long))]
        elif placement.is_partial():
            local, nested = term(local, placement.reduce_op, ways, index, nested=nested), True
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
    gap = 1 if tensor.permute(order).is_contiguous() else 2
    return _laid_out(local, _strides(local.shape, order, gap), tensor.device)


def copy_of(tensor):
    """A copy with the same strides, whose gaps hold zeros."""
    return _laid_out(tensor, tensor.stride())


def shuffled(tensor, rng):
    """The same values, with the dimensions in a random order in memory."""
    return _laid_out(tensor, _strides(tensor.shape, rng.sample(range(tensor.ndim), tensor.ndim)))


def without_repeats(tensor):
    """The tensor of which `tensor` is an expansion; a dense copy if elements overlap otherwise."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    for dim in range(tensor.ndim):
        if tensor.stride(dim) == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return tensor.contiguous()
        reach += max(size - 1, 0) * step
    return tensor


def _strides(shape, order, step=1):
    strides = [0] * len(shape)
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return strides


def _laid_out(tensor, strides, device=None):
    copy = torch.empty_strided(
        tensor.shape, strides, dtype=tensor.dtype, device=device or tensor.device
    )
    copy.untyped_storage().fill_(0)
    return copy.copy_(tensor).data  # With a version of 0.
