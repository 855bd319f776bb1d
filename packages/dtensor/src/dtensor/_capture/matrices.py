"""Products and attention of few rows as kernels. Each function may decline with None."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dtensor._capture.fusion import Fusion
from dtensor._capture.kernels import MOST_OPERANDS, MOST_ROWS, Attention, Product, temporary
from dtensor._capture.strides import broadcast, rearranged, split
from dtensor._rules.products import KINDS, has_threads
from proxy_trace._internals import Step, View

# Where a matrix lies by rows, each row of the product passes over its sums again.
_MOST_WEIGHTED = 8
_FEWEST_SHARED_OUT = 2**16  # Multiplications. Fewer take no longer than waking a thread.


def product(
    fusion: Fusion, step: Step, /, self: View, mat2: View, mat1: View | None = None, **scales: Any
) -> list[Product] | None:
    """`mm`, `bmm` and `addmm`."""
    (left, bias), result = (self, None) if mat1 is None else (mat1, self), step.made[0].whole
    if len(left.size) == 3:
        (mat2,) = _grouped(fusion, [mat2], 0)
        left, result = (split(view, 0, mat2.size[1]) for view in (left, result))
    *batch, rows, depth = left.size
    size, outer = (*batch, rows, result.size[-1], depth), range(len(batch))
    down, across = (mat2.stride[dim] if mat2.size[dim] > 1 else 1 for dim in (-2, -1))
    most = MOST_ROWS if down == 1 else _MOST_WEIGHTED if across == 1 else 0
    if (
        rows > most
        or not _has_dense_rows(left)
        or set(scales.values()) - {1}
        or not _is_float(step)
    ):
        return None
    matrix = rearranged(mat2, size, [*outer, None, -1, -2])
    matrix.stride = (*matrix.stride[:-2], across, down)
    sums = [result] if bias is None else [result, broadcast(bias, result.size)]
    into, *added = (rearranged(view, size, [*outer, -2, -1, None]) for view in sums)
    is_shared_out = has_threads and math.prod(size[-3:]) >= _FEWEST_SHARED_OUT
    threads = torch.get_num_threads() if is_shared_out else 1
    given = rearranged(left, size, [*outer, -2, None, -1])
    return [Product(given, [[into, matrix, *added]], threads)]


def attention(
    fusion: Fusion,
    step: Step,
    /,
    query: View,
    key: View,
    value: View,
    dropout_p: float,
    is_causal: bool,
    attn_mask: View | None,
    scale: float | None,
) -> list[Attention] | None:
    (result, statistics), (batch, heads, length, depth) = step.made, query.size
    if dropout_p or is_causal or fusion.is_wanted(statistics) or not _is_float(step):
        return None
    if key.size != value.size or key.size[0] != batch or heads % key.size[1]:
        return None
    if key.size[1] == heads:
        key, value = _grouped(fusion, [key, value], 1)
    else:
        key, value = split(key, 1, 1), split(value, 1, 1)
    group, keys = heads // key.size[1], key.size[3]
    # The heads of a group share their keys, so they are the rows of a lone query.
    rows, order = (group, (0, 1, 3, 2)) if length == 1 else (length, (0, 1, 2, 3))
    if rows > MOST_ROWS or not all(map(_has_dense_rows, (query, key, value))):
        return None
    size = (*((batch, heads // group, group, length)[dim] for dim in order), keys, depth)
    by_query = (split(view, 1, group) for view in (result.whole, query))
    operands = [rearranged(view, size, [*order, None, 4]) for view in by_query]
    operands += [rearranged(view, size, [0, 1, None, None, 3, 4]) for view in (key, value)]
    operands.append(rearranged(temporary((rows * keys,)), size, [None] * len(size)))
    if attn_mask is not None:
        mask = split(broadcast(attn_mask, (batch, heads, length, keys)), 1, group)
        operands.append(rearranged(mask, size, [*order, 4, None]))
    return [Attention(operands, 1 / math.sqrt(depth) if scale is None else scale)]


def _is_float(step: Step) -> bool:
    return all(view.buffer.dtype in KINDS for view in step.reads)


def _has_dense_rows(view: View) -> bool:
    return view.stride[-1] == 1 or view.size[-1] == 1


def _grouped(fusion: Fusion, views: Sequence[View], dim: int) -> list[View]:
    """With `dim` split in two, so that they can be read past copies that repeat along it."""
    length = views[0].size[dim]
    for inner in (n for n in range(min(length, MOST_ROWS), 0, -1) if length % n == 0):
        originals = filter(None, (fusion.original(split(view, dim, inner)) for view in views))
        found = [each for each in originals if 1 in each.stride[-2:] and not each.stride[dim + 1]]
        if len(found) == len(views):
            return found
    return [split(view, dim, 1) for view in views]


def joined(steps: list[Step]) -> list[Step]:
    """One kernel for products in a row that share their input.

    Their weights stay apart: a joined copy would take as much memory again, and miss a write.
    """
    result: list[Step] = []
    for step in steps:
        this, last = step.op, result[-1].op if result else None
        if isinstance(this, Product) and isinstance(last, Product) and _share_rows(last, this):
            both = Product(last.rows, last.parts + this.parts, max(last.threads, this.threads))
            made = {view.buffer for view in result[-1].writes}
            is_free = made.isdisjoint(view.buffer for view in step.reads)
            if is_free and len(both.words().operands) <= MOST_OPERANDS:
                result[-1] = both.step()
                continue
        result.append(step)
    return result


def _share_rows(first: Product, second: Product) -> bool:
    one, other = (
        View(x.buffer, x.offset, (*x.size[:-2], x.size[-1]), x.stride)
        for x in (first.rows, second.rows)
    )
    return one == other
