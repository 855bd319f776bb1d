"""Lets a kernel compute for itself what an earlier map has, so that the map may go unread."""

import math
from collections import Counter
from typing import NamedTuple, final

import torch

from dtensor._capture.formulas import Code, Term, applied, load
from dtensor._capture.kernels import MOST_OPERANDS, MOST_REGISTERS, Map
from dtensor._capture.strides import broadcast, through
from proxy_trace._internals import Buffer, Flat, Step, View


class _Source(NamedTuple):
    map: Map
    versions: list[int]
    """Of the memories that it has read."""


@final
class Fusion:
    """It goes through a program in order, and is told when it has passed a step."""

    def __init__(self, flat: Flat) -> None:
        self._changing = flat.changing()
        self._readers = Counter(b for step in flat.steps for b in {v.buffer for v in step.reads})
        self._sources: dict[Buffer, _Source] = {}
        self._versions: Counter[Buffer | None] = Counter()

    def passed(self, step: Step) -> None:
        self._versions.update(step.written_memories)

    def is_wanted(self, buffer: Buffer) -> bool:
        return buffer in self._readers or buffer in self._changing

    def offer(self, made: Map) -> Map:
        """For a map that fills a new buffer."""
        buffer = made.target.buffer
        if buffer not in self._changing and not buffer.is_shared:
            self._sources[buffer] = _Source(made, self._versions_of(made))
        return made

    def term(self, view: View, target: View) -> Term:
        """What a map that writes `target` takes for `view`. Only a copy is ever done twice."""
        is_once = math.prod(view.size) == math.prod(target.size) and self._readers[view.buffer] == 1
        view = broadcast(view, target.size)
        formula = self._formula_of(view)
        if formula is None or not (is_once or formula.code is Code.LOAD):
            return load(view)
        views = list(formula.views())
        # An operator has at most three operands, and few operations of its own.
        fits = len(views) < MOST_OPERANDS // 3 and len(formula.in_order()) < MOST_REGISTERS // 3
        is_safe = all(each.buffer.memory is not target.buffer.memory for each in views)
        return formula if fits and is_safe else load(view)

    def original(self, view: View) -> View | None:
        """The view of which this one shows a copy."""
        formula = self._formula_of(view)
        if formula is None or formula.code is not Code.LOAD:
            return None
        return formula.leaf if formula.leaf.buffer.dtype == view.buffer.dtype else None

    def _versions_of(self, made: Map) -> list[int]:
        return [self._versions[view.buffer.memory] for view in made.formula.views()]

    def _formula_of(self, view: View) -> Term | None:
        """That of the elements which `view` shows, if its operands are still as they were."""
        source = self._sources.get(view.buffer)
        if source is None or source.versions != self._versions_of(source.map):
            return None
        own = list(source.map.formula.views())
        if (views := through(view, source.map.target, own)) is None:
            return None
        formula = source.map.formula.reading(dict(zip(own, views, strict=True)))
        is_narrow = formula.code is Code.LOAD and formula.leaf.buffer.dtype != torch.float32
        is_exact = is_narrow or view.buffer.dtype == torch.float32
        return formula if is_exact else applied(Code.ROUND, formula)
