"""Puts our kernels in the place of the operators on small CPU tensors."""

import math
from collections.abc import Callable, Sequence

import torch

from dtensor._capture import maps, matrices
from dtensor._capture.formulas import FORMULAS
from dtensor._capture.fusion import Fusion
from dtensor._capture.kernels import MOST_DIMS, TYPES, Kernel, Map, Product
from dtensor._planning.schema import describe
from dtensor._torch import Operator
from proxy_trace._internals import Effect, Flat, Step, View, drop_unused

# Past this many elements, a call costs nothing beside the work, and its memory need not be kept.
_LARGEST_MAP = 2**18
# A kernel with one thread leaves more than this to PyTorch, where that has several.
_LARGEST_MAP_BESIDE_THREADS, _LARGEST_PRODUCT_BESIDE_THREADS = 2**15, 2**18

_WAYS: dict[str, Callable[..., Sequence[Kernel] | None]] = {
    "cat.default": maps.cat,
    "index_copy_.default": maps.index_copy,
    "mean.dim": maps.sum_or_mean,
    "sum.dim_IntList": maps.sum_or_mean,
    "_softmax.default": maps.softmax,
    "native_layer_norm.default": maps.layer_norm,
    "mm.default": matrices.product,
    "bmm.default": matrices.product,
    "addmm.default": matrices.product,
    "_scaled_dot_product_flash_attention_for_cpu.default": matrices.attention,
}


def lower(flat: Flat) -> None:
    fusion, steps = Fusion(flat), []
    for step in flat.steps:
        kernels = _kernels_for(fusion, step) if _suits(step) else None
        own = [kernel.step() for kernel in kernels or ()]
        for each in own:
            each.may_raise = step.may_raise
        steps += own if own and all(map(_is_small, own)) else [step]
        fusion.passed(step)
    flat.steps = steps
    drop_unused(flat)
    flat.steps = matrices.joined(flat.steps)


def _suits(step: Step) -> bool:
    if type(step.op) is not Operator or step.effect is not Effect.NONE or step.check is not None:
        return False
    if any(isinstance(value, complex) for value in (*step.args, *step.kwargs.values())):
        return False
    return all(map(_can_address, (*step.reads, *(buffer.whole for buffer in step.made))))


def _can_address(view: View) -> bool:
    has_room = len(view.size) < MOST_DIMS - 2  # A kernel may have two dimensions more.
    buffer = view.buffer
    return has_room and buffer.dtype in TYPES and buffer.device.type == "cpu" and 0 not in view.size


def _kernels_for(fusion: Fusion, step: Step) -> Sequence[Kernel] | None:
    packet, overload = step.op.__name__.split(".")
    if (formula := FORMULAS.get(f"{packet.removesuffix('_')}.{overload}")) is not None:
        return maps.elementwise(fusion, step, formula)
    if (way := _WAYS.get(step.op.__name__)) is None:
        return None
    return way(fusion, step, **describe(step.op).named(step.args, step.kwargs))


def _is_small(step: Step) -> bool:
    work, has_threads = math.prod(step.reads[0].size), torch.get_num_threads() > 1
    if type(step.op) is Map:
        return work <= (_LARGEST_MAP_BESIDE_THREADS if has_threads else _LARGEST_MAP)
    is_shared_out = type(step.op) is Product and step.op.threads > 1
    return not has_threads or is_shared_out or work <= _LARGEST_PRODUCT_BESIDE_THREADS
