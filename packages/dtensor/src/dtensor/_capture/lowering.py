"""Puts our kernels in the place of the operators on small CPU tensors, and fuses them.

A map takes in the formula of the map before it, and any kernel reads past a mere copy. The step
that is then left with no reader goes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import torch

from dtensor._capture.formulas import FORMULAS, Code, Term, applied, exp, load, rsqrt
from dtensor._capture.kernels import (
    MOST_DIMS,
    MOST_OPERANDS,
    MOST_REGISTERS,
    MOST_ROWS,
    TYPES,
    Attention,
    Ending,
    Index,
    Kernel,
    Map,
    Product,
)
from dtensor._capture.strides import broadcast, rearranged, split, through
from dtensor._planning.schema import describe
from dtensor._rules.products import KINDS
from dtensor._torch import Operator
from proxy_trace._internals import Buffer, Effect, Flat, Sizes, Step, View, drop_unused

# The kernels have one thread. With more, PyTorch shares out an operator of more elements than this.
_ALONE = 2**15
# Past this, a call costs nothing beside the work, and the program need not keep the memory.
_LARGEST_MAP = 2**18
# Where each row of a product passes over the sums again, few rows are the limit.
_MOST_WEIGHTED = 8


class _Source(NamedTuple):
    map: Map
    versions: list[int]
    """Of the memories that it has read."""


def lower(flat: Flat) -> None:
    lowering, steps = _Lowering(flat), []
    for step in flat.steps:
        steps += lowering.steps_for(step)
    flat.steps = steps
    drop_unused(flat)
    flat.steps = _joined(flat.steps)


@final
class _Lowering:
    def __init__(self, flat: Flat) -> None:
        self._changing = flat.changing()
        self._readers = Counter(b for step in flat.steps for b in {v.buffer for v in step.reads})
        self._sources: dict[Buffer, _Source] = {}
        self._versions: Counter[Buffer | None] = Counter()
        self._has_threads = torch.get_num_threads() > 1

    def steps_for(self, step: Step) -> list[Step]:
        kernels = self._kernels(step) if _suits(step) else None
        self._versions.update(view.buffer.memory for view in step.writes)
        self._versions[None] += step.is_custom and any(v.buffer.is_shared for v in step.reads)
        if kernels is None:
            return [step]
        sizes = [math.prod(each.target.size) for each in kernels if type(each) is Map]
        if max(sizes, default=0) > (_ALONE if self._has_threads else _LARGEST_MAP):
            return [step]
        return [kernel.step() for kernel in kernels]

    def _kernels(self, step: Step) -> Sequence[Kernel] | None:
        packet, overload = step.op.__name__.split(".")
        if (formula := FORMULAS.get(f"{packet.removesuffix('_')}.{overload}")) is not None:
            return self._elementwise(step, formula)
        if (way := _WAYS.get(step.op.__name__)) is None:
            return None
        kernels: Sequence[Kernel] | None = way(
            self, step, **describe(step.op).named(step.args, step.kwargs)
        )
        return kernels

    # Maps

    def _elementwise(self, step: Step, formula: Any) -> list[Map] | None:
        target = step.writes[0] if step.writes else step.made[0].whole
        dtype, dtypes = target.buffer.dtype, {view.buffer.dtype for view in step.reads}
        is_copy = "copy" in step.op.__name__
        # PyTorch rounds a wider operand first.
        if (
            dtype not in KINDS
            or torch.int64 in dtypes
            or (torch.float32 in dtypes - {dtype} and not is_copy)
        ):
            return None
        if any(isinstance(arg, complex) for arg in (*step.args, *step.kwargs.values())):
            return None
        args = [self._term(arg, target) if type(arg) is View else arg for arg in step.args]
        if dtype == torch.bfloat16 and not step.op.__name__.startswith(("mul", "div")):
            args[1:] = [_rounded(arg) if type(arg) in (int, float) else arg for arg in args[1:]]
        if (found := formula(*args, **step.kwargs)) is None:
            return None
        made = Map(target, found)
        if not step.writes:
            self._offer(made)
        return [made]

    def _offer(self, made: Map) -> None:
        """Let later kernels compute it for themselves."""
        buffer = made.target.buffer
        if buffer not in self._changing and not buffer.is_shared:
            self._sources[buffer] = _Source(made, self._versions_of(made))

    def _versions_of(self, made: Map) -> list[int]:
        return [self._versions[view.buffer.memory] for view in made.formula.views()]

    def _source_of(self, view: View) -> Term | None:
        """The formula of the elements that `view` shows, if its operands are still as they were."""
        source = self._sources.get(view.buffer)
        if source is None or source.versions != self._versions_of(source.map):
            return None
        formula, own = source.map.formula, list(source.map.formula.views())
        if (views := through(view, source.map.target, own)) is None:
            return None
        formula = formula.reading(dict(zip(own, views, strict=True)))
        is_exact = view.buffer.dtype == torch.float32 or (
            formula.code is Code.LOAD and formula.leaf.buffer.dtype != torch.float32
        )
        return formula if is_exact else applied(Code.ROUND, formula)

    def _term(self, view: View, target: View) -> Term:
        """What a map that writes `target` takes for `view`."""
        is_once = math.prod(view.size) == math.prod(target.size) and self._readers[view.buffer] == 1
        view = broadcast(view, target.size)
        if (formula := self._source_of(view)) is None:
            return load(view)
        views = list(formula.views())
        # No operator has more than three operands, or adds more than a third of the registers.
        fits = len(views) < MOST_OPERANDS // 3 and len(formula.in_order()) < MOST_REGISTERS // 3
        is_safe = all(each.buffer.memory is not target.buffer.memory for each in views)
        return (
            formula if fits and is_safe and (is_once or formula.code is Code.LOAD) else load(view)
        )

    def _cat(this, step: Step, tensors: list[View], dim: int = 0) -> list[Map] | None:
        whole, start, maps = step.made[0].whole, 0, []
        if {view.buffer.dtype for view in tensors} != {whole.buffer.dtype} & KINDS.keys():
            return None
        for view in tensors:
            part = View(whole.buffer, start * whole.stride[dim], view.size, whole.stride)
            maps.append(Map(part, this._term(view, part)))
            start += view.size[dim]
        return maps

    def _index_copy(
        this, step: Step, self: View, dim: int, index: View, source: View
    ) -> list[Map] | None:
        rank = len(self.size)
        if self.buffer.dtype not in KINDS or len(source.size) != rank or len(index.size) != 1:
            return None
        dim %= rank
        others = [None if d == dim else d for d in range(rank)]
        only = [0 if d == dim else None for d in range(rank)]
        extra = [None] * (dim == rank - 1)  # A row is never split between positions.
        size = source.size + (1,) * len(extra)
        target = rearranged(self, size, [*others, *extra])
        positions = Index(
            rearranged(index, size, [*only, *extra]), self.size[dim], self.stride[dim]
        )
        formula = this._term(rearranged(source, size, [*range(rank), *extra]), target)
        return [Map(target, formula, Ending.INDEXED, positions)]

    def _mean(
        this, step: Step, self: View, dim: Any, keepdim: bool = False, dtype: Any = None
    ) -> list[Map] | None:
        result = step.made[0]
        if not _is_along_rows(self, dim) or result.dtype != self.buffer.dtype:
            return None
        sums = _row_totals(self.size)
        summing = Map(broadcast(sums, self.size), this._term(self, self), Ending.SUMMED)
        total = load(sums if keepdim else View(sums.buffer, 0, result.size, sums.stride[:-1]))
        ending = Map(result.whole, total / self.size[-1] if "mean" in step.op.__name__ else total)
        this._offer(ending)
        return [summing, ending]

    def _softmax(this, step: Step, self: View, dim: int, half_to_float: bool) -> list[Map] | None:
        if not _is_along_rows(self, [dim]):
            return None
        size = self.size
        largest, sums = (broadcast(_row_totals(size), size) for _ in range(2))
        powers = _temporary(size).whole
        return [
            Map(largest, load(self), Ending.LARGEST),
            Map(powers, exp(load(self) - load(largest))),
            Map(sums, load(powers), Ending.SUMMED),
            Map(step.made[0].whole, load(powers) / load(sums)),
        ]

    def _layer_norm(
        this, step: Step, input: View, normalized_shape: Any, weight: Any, bias: Any, eps: float
    ) -> list[Map] | None:
        (result, *statistics), size = step.made, input.size
        is_wanted = any(this._readers[each] or each in this._changing for each in statistics)
        if is_wanted or len(normalized_shape) != 1 or not _is_along_rows(input, [-1]):
            return None
        sums, squares, scales = (_row_totals(size) for _ in range(3))
        centred = load(input) - load(broadcast(sums, size)) / size[-1]
        formula = centred * load(broadcast(scales, size))
        formula = formula if weight is None else formula * load(broadcast(weight, size))
        formula = formula if bias is None else formula + load(broadcast(bias, size))
        return [
            Map(broadcast(sums, size), load(input), Ending.SUMMED),
            Map(broadcast(squares, size), centred * centred, Ending.SUMMED),
            Map(scales, rsqrt(load(squares) / size[-1] + eps)),
            Map(result.whole, formula),
        ]

    # Products

    def _uncopied(self, view: View) -> View | None:
        """The view of which this one shows a copy."""
        formula = self._source_of(view)
        is_copy = formula is not None and formula.code is Code.LOAD
        return (
            formula.leaf
            if formula and is_copy and formula.leaf.buffer.dtype == view.buffer.dtype
            else None
        )

    def _grouped(self, views: Sequence[View], dim: int) -> list[View]:
        """With `dim` split, so that they can be read past copies that repeat along it."""
        length = views[0].size[dim]
        for inner in (n for n in range(min(length, MOST_ROWS), 0, -1) if length % n == 0):
            sources = [self._uncopied(split(view, dim, inner)) for view in views]
            found = [
                s
                for s in sources
                if s and 1 in s.stride[-2:] and (inner == 1 or not s.stride[dim + 1])
            ]
            if len(found) == len(views):
                return found
        return [split(view, dim, 1) for view in views]

    def _product(
        this, step: Step, self: View, mat2: View, mat1: View | None = None, **scales: Any
    ) -> list[Product] | None:
        left, bias = (self, None) if mat1 is None else (mat1, self)
        result = step.made[0].whole
        if len(left.size) == 3:
            (mat2,) = this._grouped([mat2], 0)
            left, result = (split(view, 0, mat2.size[1]) for view in (left, result))
        *batch, rows, depth = left.size
        size, outer = (*batch, rows, result.size[-1], depth), range(len(batch))
        down, across = (
            s if n > 1 else 1 for n, s in zip(mat2.size[-2:], mat2.stride[-2:], strict=True)
        )
        most = MOST_ROWS if down == 1 else _MOST_WEIGHTED if across == 1 else 0
        is_row = left.stride[-1] == 1 or depth == 1
        if (
            rows > most
            or not is_row
            or set(scales.values()) - {1}
            or not this._is_alone(step, size)
        ):
            return None
        matrix = rearranged(mat2, size, [*outer, None, -1, -2])
        matrix.stride = (*matrix.stride[:-2], across, down)
        sums = [result] if bias is None else [result, broadcast(bias, result.size)]
        into, *added = (rearranged(view, size, [*outer, -2, -1, None]) for view in sums)
        return [Product(rearranged(left, size, [*outer, -2, None, -1]), [[into, matrix, *added]])]

    def _attention(
        this,
        step: Step,
        query: View,
        key: View,
        value: View,
        is_causal: bool = False,
        attn_mask: View | None = None,
        scale: float | None = None,
        **_: Any,
    ) -> list[Attention] | None:
        result, statistics = step.made
        batch, heads, length, depth = query.size
        if is_causal or this._readers[statistics] or statistics in this._changing:
            return None
        if key.size != value.size or key.size[0] != batch or heads % key.size[1]:
            return None
        if key.size[1] == heads:
            key, value = this._grouped([key, value], 1)
        else:
            key, value = split(key, 1, 1), split(value, 1, 1)
        group, keys = heads // key.size[1], key.size[3]
        # The heads of a group share their keys, so a lone query's rows are those heads.
        rows, order = (group, (0, 1, 3, 2)) if length == 1 else (length, (0, 1, 2, 3))
        size = (*((batch, heads // group, group, length)[d] for d in order), keys, depth)
        operands = [
            rearranged(split(v, 1, group), size, [*order, None, 4]) for v in (result.whole, query)
        ]
        operands += [rearranged(view, size, [0, 1, None, None, 3, 4]) for view in (key, value)]
        is_dense = all(view.stride[-1] == 1 or depth == 1 for view in operands[1:])
        if rows > MOST_ROWS or not is_dense or not this._is_alone(step, size):
            return None
        operands.append(rearranged(_temporary((rows * keys,)).whole, size, [None] * 6))
        if attn_mask is not None:
            mask = split(broadcast(attn_mask, (batch, heads, length, keys)), 1, group)
            operands.append(rearranged(mask, size, [*order, 4, None]))
        return [Attention(operands, 1 / math.sqrt(depth) if scale is None else scale)]

    def _is_alone(self, step: Step, size: Sizes) -> bool:
        """Whether a kernel may do this much work on floats, with no other thread."""
        is_float = all(view.buffer.dtype in KINDS for view in step.reads)
        return is_float and not (self._has_threads and math.prod(size) > 8 * _ALONE)


_WAYS: dict[str, Any] = {
    "cat.default": _Lowering._cat,
    "index_copy_.default": _Lowering._index_copy,
    "mean.dim": _Lowering._mean,
    "sum.dim_IntList": _Lowering._mean,
    "_softmax.default": _Lowering._softmax,
    "native_layer_norm.default": _Lowering._layer_norm,
    "mm.default": _Lowering._product,
    "bmm.default": _Lowering._product,
    "addmm.default": _Lowering._product,
    "_scaled_dot_product_flash_attention_for_cpu.default": _Lowering._attention,
}


def _suits(step: Step) -> bool:
    if type(step.op) is not Operator or step.is_custom or step.effect is not Effect.NONE:
        return False
    views = [*step.reads, *(buffer.whole for buffer in step.made)]
    return step.check is None and all(
        v.buffer.dtype in TYPES
        and v.buffer.device.type == "cpu"
        and 0 not in v.size
        and len(v.size) < MOST_DIMS - 2
        for v in views
    )


def _is_along_rows(view: View, dims: Any) -> bool:
    rank = len(view.size)
    return view.buffer.dtype in KINDS and rank > 0 and dims in ([-1], [rank - 1])


def _rounded(number: float) -> float:
    return float(torch.tensor(number, dtype=torch.bfloat16, device="cpu"))


def _temporary(size: Sizes) -> Buffer:
    stride = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
    return Buffer(size, stride, torch.float32, torch.device("cpu"))


def _row_totals(size: Sizes) -> View:
    return _temporary((*size[:-1], 1)).whole


def _joined(steps: list[Step]) -> list[Step]:
    """One kernel for products in a row that share their input. Their weights stay apart."""
    joined: list[Step] = []
    for step in steps:
        this, last = step.op, joined[-1].op if joined else None
        if type(this) is type(last) is Product and _rows_of(this) == _rows_of(last):
            both, made = Product(last.rows, last.parts + this.parts), joined[-1].writes
            is_free = all(view.buffer is not each.buffer for view in step.reads for each in made)
            if is_free and len(both.words().operands) <= MOST_OPERANDS:
                joined[-1] = both.step()
                continue
        joined.append(step)
    return joined


def _rows_of(product: Product) -> tuple[Any, ...]:
    rows = product.rows
    return rows.buffer, rows.offset, rows.stride, rows.size[:-2], rows.size[-1]
