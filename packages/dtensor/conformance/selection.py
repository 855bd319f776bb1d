"""Which cases a run tries. They depend on the seed and the operator, and on nothing else."""

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance import placing
from conformance.cases import Case, Operand, run
from conformance.operators import NO_OPERATOR, OPERATORS, dtype_for, samples_of, seed_of


@dataclass(frozen=True)
class Options:
    meshes: tuple
    samples: int | None
    """How many of an operator's samples to take for each mesh. None takes all."""
    seed: int
    dtype: torch.dtype | None
    device: str
    uncached_every: int
    """One case in this many is also run with the caches off."""


class Selection:
    def __init__(self, name, options):
        self.name, self.options, self.op = name, options, OPERATORS[name]
        self.samples, self.errors = [], []
        if name not in NO_OPERATOR and (dtype := dtype_for(self.op, options)):
            self.samples, self.errors = samples_of(self.op, dtype, options.device, options.seed)

    def counted(self):
        """Sharded calls on 2 ranks that PyTorch's DTensor can express too."""
        rng = self._rng("counted")
        for case in self._subset(self.samples, "sample", rng, 2):
            tensors = [x.values for x in case.operands]
            if any(tensor.ndim for tensor in tensors):
                pairs = zip(case.operands, placing.common_arrangements(tensors, rng), strict=True)
                yield case.with_operands([x._replace(arrangement=where) for x, where in pairs])

    def checked(self):
        """Each way to call the operator, on each mesh, with any placements."""
        rng = self._rng("uncached")
        for case in self._placed():
            yield replace(case, uncached=rng.randrange(self.options.uncached_every) == 0)

    def _placed(self):
        for mesh_shape in self.options.meshes:
            rng = self._rng(mesh_shape)
            for case in self._subset(self.samples, "sample", rng):
                yield from self._variants(replace(case, mesh_shape=mesh_shape), rng)
            for case in self._subset(self.errors, "error sample", rng):
                if case.operands:
                    yield _scattered(replace(case, mesh_shape=mesh_shape), rng)

    def _variants(self, case, rng):
        if case.operands:
            placed = _scattered(case, rng)
            if differentiable := any(operand.requires_grad for operand in case.operands):
                yield replace(placed, variant="gradient")
            yield placed  # After the gradient, this one finds its plan in the cache.
            if self.op.inplace_variant is not None and isinstance(case.leaves[0], Operand):
                placed = _scattered(case, rng)
                if differentiable and self.op.supports_inplace_autograd:
                    yield replace(placed, variant="in-place-gradient")
                yield replace(placed, variant="in-place")
        if self.op.supports_out and (outs := _outs(case, rng)):
            yield _scattered(case.with_outs(outs), rng)

    def _rng(self, purpose):
        return random.Random(seed_of(self.name, self.options.seed, purpose))

    def _subset(self, samples, kind, rng, multiple=1):
        count = len(samples) if self.options.samples is None else self.options.samples * multiple
        indices = sorted(rng.sample(range(len(samples)), min(count, len(samples))))
        return [Case.of(self.name, f"{kind} {i}", samples[i], self.options.device) for i in indices]


def _scattered(case, rng):
    """One operand is sure to be a DTensor. Some others stay plain, and some change strides."""
    certain, operands = rng.randrange(len(case.operands)), []
    for index, operand in enumerate(case.operands):
        # Some plain kernels ignore the strides of an output, so those stay as they are.
        if case.variant != "out" and operand.values.is_contiguous() and rng.random() < 0.15:
            operand = operand._replace(values=placing.shuffled(operand.values, rng))
        if index == certain or rng.random() < 0.9:
            arrangement = placing.any_arrangement(operand.values, case.mesh_shape, rng)
            operand = operand._replace(arrangement=arrangement)
        operands.append(operand)
    return case.with_operands(operands)


def _outs(case, rng):
    """Outputs for `case`: of the right shapes, or now and then empty, to be resized."""
    returned = []

    def watch(function, args, kwargs):
        returned.append(result := function(*args, **kwargs))
        return result

    results = run(case, watch=watch).results
    if not results or not all(type(y) is Tensor and y.layout == torch.strided for y in results):
        return None
    blanks = [
        y.new_ones(0 if rng.random() < 0.15 else y.shape, device=case.device) for y in results
    ]
    outs = tuple(Operand(blank, blank.shape, False) for blank in blanks)
    return outs[0] if isinstance(returned[0], Tensor) else outs
