"""Pooling, resampling and unfolding, which treat each channel of each image alone."""

import functools
import math
from typing import Any

import torch

from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.metadata import like_second
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Dims, Factor, Signature, Term
from dtensor._rules.contiguous import on_contiguous
from dtensor._rules.dims import leading

aten = torch.ops.aten

_AVERAGING = [
    *("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"),
]
_SELECTING = ["adaptive_max_pool2d", "adaptive_max_pool3d", "max_pool3d_with_indices"]


def _by_plane(call: Call, linear: str = "", **options: Any) -> Signature | None:
    first = call.operands[0]
    count = first.ndim - next(int(letter) for letter in call.op.name() if letter.isdigit())
    inputs: list[Dims] = []
    for slot, operand in zip(call.slots, call.operands, strict=True):
        # The random numbers have a batch dimension even where the images do not.
        extra = 2 - count if slot.name == "random_samples" else 0
        if operand.shape[extra : extra + count] != first.shape[:count]:
            return None
        inputs.append([*[None] * extra, *leading(operand.ndim - extra, count)])
    if first.dtype.is_floating_point:  # An average of integers is rounded.
        options["linear"] = linear
    if call.get("input_size") is not None:
        options["arguments"] = lambda share: {"input_size": share.shape}
    return Signature(inputs, [leading(first.ndim, count)], **options)


def _both_passes(names: list[str], linear: str = "", meta: Any = None, **options: Any) -> None:
    """The rules of those operators that this PyTorch has. `meta` is for the backward pass."""
    for name in filter(functools.partial(hasattr, aten), names):
        rule(getattr(aten, name), linear=linear, **options)(_by_plane)
        backward = getattr(aten, f"{name}_backward")
        rule(backward, linear="grad_output", unread="self", meta=meta, **options)(_by_plane)


_both_passes(_AVERAGING, linear="self")
_both_passes(["max_pool2d_with_indices"])
_both_passes([*_SELECTING, "fractional_max_pool2d"], local=on_contiguous)
_both_passes(["fractional_max_pool3d"], local=on_contiguous, meta=like_second)
rule([aten.max_unpool2d, aten.max_unpool3d], value_check=ValueCheck("indices"))(_by_plane)


@rule([aten.im2col, aten.col2im])
def _patches(call: Call) -> Signature:
    unfolds = call.op.overloadpacket is aten.im2col
    batch = ["b"] * (call["self"].ndim - (3 if unfolds else 2))
    images: list[Term] = [*batch, "c", None, None]
    columns: list[Term] = [*batch, ("c", "k"), None]
    source, result = (images, columns) if unfolds else (columns, images)
    sizes: dict[Factor, int] = {"k": math.prod(call["kernel_size"])}
    return Signature([source], [result], linear="self", whole="k", sizes=sizes)


@rule(aten.cudnn_grid_sampler, meta=lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True))
@rule(aten.cudnn_grid_sampler_backward, meta=lambda *x: tuple(like_second(None, y) for y in x[:2]))
@rule([aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback])
@rule([aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward])
def _sample(call: Call) -> Signature | None:
    source = call.get("input") or call["self"]
    if source.shape[0] != call["grid"].shape[0]:
        return None
    points = range(source.ndim - 2)
    images: list[Term] = ["b", "c", *(None for _ in points)]
    grid: list[Term] = ["b", *points, None]
    samples: list[Term] = ["b", "c", *points]
    inputs = {"input": images, "self": images, "grid": grid, "grad_output": samples}
    if call.get("grad_output") is None:
        return Signature(inputs, [samples], linear="input self")
    return Signature(inputs, [images, grid], linear="grad_output")


@rule(aten.affine_grid_generator)
def _affine_grid(call: Call) -> Signature:
    size = call["size"]
    return Signature(
        [leading(3, 1)],
        [leading(len(size), 1)],
        linear="theta",
        arguments=lambda share: {"size": [share.length(0), *size[1:]]},
    )
