"""Counter-based numbers: an element's value is a function of a key and its global index."""

import math

import torch
from torch import Generator, Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.positions import indices
from dtensor._layout.split import compose
from dtensor._layout.strides import contiguous_strides, expanded_dims
from dtensor._moves.runs import run_of
from dtensor._rng.blocks import PIECE, blocks
from dtensor._rng.distributions import Distribution
from dtensor._torch import unrecorded

_WORD = 2**32 - 1
_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10

# An accelerator needs larger pieces than the CPU to hide the cost of launching kernels.
_DEVICE_PIECE = 2**22


def philox(counter: Tensor, key: Tensor) -> Tensor:
    """Philox-2x32-10 of 64-bit counters under a 32-bit key. Both words travel in one int64."""
    left, right = counter & _WORD, counter >> 32
    for step in range(_ROUNDS):
        product = left.mul_(_MULTIPLIER)
        mixed = (product >> 32).bitwise_xor_(right).bitwise_xor_(key + step * _KEY_STEP)
        left, right = mixed.bitwise_and_(_WORD), product
    return left.bitwise_or_(right << 32)


def fill(local: Tensor, layout: Layout, distribution: Distribution) -> None:
    if run_of(local).has_values:
        _check(layout, distribution)
    # With the offset, two calls share numbers far more rarely than 32-bit keys collide.
    secret = local.new_empty(2, dtype=torch.int64).random_(2**62, generator=distribution.generator)
    key, offset = secret.unbind()
    if (coordinate := layout.mesh.get_coordinate()) is None:
        return
    shape = layout.shape
    positions = [layout.positions(dim, coordinate) for dim in range(layout.ndim)]
    if layout.dtype.is_complex:
        local, shape, positions = torch.view_as_real(local), (*shape, 2), [*positions, ((0, 2),)]
        if distribution.op is torch.ops.aten.normal_.default:
            mean, std = distribution.parameters
            distribution = distribution._replace(args=(mean, std / math.sqrt(2)))
    strides = contiguous_strides(shape)
    limit = PIECE if local.is_cpu else _DEVICE_PIECE
    whole = tuple((0, size) for size in local.shape)
    for block in blocks(local.shape, limit) if run_of(local).has_values else [whole]:
        counter, part = offset, local
        for dim, (span, runs) in enumerate(zip(block, positions, strict=True)):
            held = indices(compose(runs, (span,)), local.device)
            counter = counter.unsqueeze(-1) + held * strides[dim]
            part = part.narrow(dim, span[0], span[1] - span[0])
        part.copy_(distribution.from_bits(philox(counter, key), local.dtype))


def _check(layout: Layout, distribution: Distribution) -> None:
    """Let PyTorch's kernel refuse the arguments, the dtype or an expanded tensor."""
    with unrecorded():
        trial = torch.empty(min(math.prod(layout.shape), 1), dtype=layout.dtype, device="cpu")
        if len(trial) and expanded_dims(layout.shape, layout.stride):
            trial = trial.expand(2)
        distribution.using(Generator()).fill(trial)
