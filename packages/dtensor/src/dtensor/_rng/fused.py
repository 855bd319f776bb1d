"""Dropout and `bernoulli` of a tensor on an accelerator, where they are not made of a fill.

Which number such a kernel gives an element depends on the dtype, the strides and the alignment of
its operand. So a rank runs that very kernel on a stand-in for the whole, and keeps its part.
"""

from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.positions import indices
from dtensor._layout.strides import span
from dtensor._moves.pieces import copy_into
from dtensor._planning.declaring import declare
from dtensor._rng import counter, exact
from dtensor._rng.distributions import Distribution

aten = torch.ops.aten

DROPOUT, TOSS = aten.native_dropout.default, aten.bernoulli_.Tensor

# Kernels load vectors of at most this many elements at once, if the address allows it.
_ALIGNMENT = 64


def applies_to(local: Tensor) -> bool:
    return not (local.is_cpu or local.is_meta)


def outline(operand: Layout) -> tuple[Any, ...]:
    """What a stand-in must share with `operand`, in a form that a graph can hold."""
    return str(operand.dtype).removeprefix("torch."), operand.shape, operand.stride, operand.offset


def _stand_in(local: Tensor, dtype: str, shape: Any, stride: Any, offset: int) -> Tensor:
    """Zeros, which are valid as probabilities too."""
    stride, offset = exact.narrow_gaps(shape, stride), offset % _ALIGNMENT
    memory = local.new_zeros(offset + span(shape, stride), dtype=getattr(torch, dtype))
    return memory.as_strided(shape, stride, offset)


def _mask(local: Tensor, layout: Layout, distribution: Distribution, counter_based: bool) -> None:
    """Fill `local` with its part of dropout's mask. The arguments are p and the input's outline."""
    p, source = distribution.args
    if counter_based:
        counter.fill(local, layout, Distribution(aten.bernoulli_.float, (1 - p,)))
    else:
        exact.keep_part(local, layout, DROPOUT(_stand_in(local, *source), p, True)[1])


def _toss(local: Tensor, layout: Layout, distribution: Distribution, counter_based: bool) -> None:
    """Turn the probabilities in `local` into 0 or 1. The arguments outline the target and p."""
    target, p = distribution.args
    if counter_based:
        dtype = torch.promote_types(local.dtype, torch.float32)
        noise = local.new_empty(local.shape, dtype=dtype)
        uniform = Distribution(aten.uniform_.default, (), distribution.generator)
        counter.fill(noise, layout.dense(dtype), uniform)
        copy_into(local, noise < local)
        return
    chances = _stand_in(local, *p)
    if (coordinate := layout.mesh.get_coordinate()) is not None:
        # By address, since `chances` may be broadcast or may overlap itself.
        addresses = local.new_zeros((), dtype=torch.int64)
        for dim, step in enumerate(chances.expand(layout.shape).stride()):
            held = indices(layout.positions(dim, coordinate), local.device)
            addresses = addresses.unsqueeze(-1) + held * step
        memory = chances.as_strided((span(chances.shape, chances.stride()),), (1,))
        memory[addresses.flatten()] = local.flatten()
    whole = TOSS(_stand_in(local, *target), chances, generator=distribution.generator)
    exact.keep_part(local, layout, whole)


declare(DROPOUT, draw_part=_mask)
declare(TOSS, draw_part=_toss)
