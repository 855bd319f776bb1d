"""Kernels that carry out a sum at once, where leaving it pending would change the answer.

The program would have made that reduction later, so strict mode allows it.
"""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE
from dtensor._moves.moves import move
from dtensor._moves.runs import Run, run_of
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.plan import Plan
from dtensor._planning.terms import HALVES, in_float32, is_additive
from dtensor._torch import unrecorded

Kernel = Callable[..., Any]

_FLOAT32 = torch.finfo(torch.float32)


def rounding_once(kernel: Kernel, plan: Plan, wide: Plan) -> Kernel:
    """The kernel of `plan`, from that of `wide`, whose float32 terms are reduced and rounded."""
    layouts = list(zip(flattened(wide.results), flattened(plan.results), strict=True))
    asked = plan.call.get("dtype")

    def widened(arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return in_float32(arg)
        arg = arg.to(asked) if asked in HALVES else arg
        return arg.to(in_float32(arg.dtype))

    def rounded(local: Any, terms: Any, result: Any) -> Any:
        if local is None or not isinstance(terms, Layout):
            return local
        total = move(local, terms, terms.reduced()).to(result.dtype)
        return move(total, result.reduced(), result)  # A tensor that is written to takes terms.

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_nested(widened, (args, kwargs))
        pairs = iter(layouts)
        return map_nested(lambda local: rounded(local, *next(pairs)), kernel(*args, **kwargs))

    return run


def minding_infinities(kernel: Kernel, plan: Plan) -> Kernel:
    """`kernel`, with the care that a plan needs if it multiplies the terms of a sum."""
    call, signature = plan.call, plan.signature
    if signature is None or not signature.linear or call.schema.is_view:
        return kernel
    read = [i for i, slot in enumerate(call.slots) if slot.name not in signature.unread]
    inexact = [i for i in read if _has_infinities(plan.targets[i].dtype)]
    divided = {mesh_dim for chain in plan.splits.values() for mesh_dim, _ in chain}
    carriers = {
        mesh_dim: terms
        for mesh_dim, ways in enumerate(call.mesh.shape)
        if ways > 1 and mesh_dim not in divided
        if (terms := [i for i in inexact if is_additive(plan.targets[i].placements[mesh_dim])])
    }
    factors = {i for terms in carriers.values() for i in inexact if i not in terms}
    numbers = any(isinstance(arg, float | complex) for arg in flattened((call.args, call.kwargs)))
    if carriers and (factors or numbers or call.record.divisor):
        return Distributing(kernel, plan, carriers, sorted(factors))
    return kernel


def _has_infinities(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


@final
class Distributing:
    """Runs a kernel on each term of a sum, unless a factor is infinite: then on their total.

    (3 - 1) * inf is inf, but 3 * inf - 1 * inf is NaN. The ranks that hold the terms all have the
    same factors, so they decide alike with no communication.
    """

    def __init__(
        self, kernel: Kernel, plan: Plan, carriers: dict[int, list[int]], factors: list[int]
    ) -> None:
        call = plan.call
        self.kernel, self.plan, self.mesh_dims = kernel, plan, list(carriers)
        self.terms = sorted({index for terms in carriers.values() for index in terms})
        self.factors = [call.slots[index] for index in factors]
        divisor = call.record.divisor
        self.divisor = None if divisor is None else call.schema.names.index(divisor)
        # A factor that is a term of another sum does not tell what its total is.
        self.is_blind = bool(set(factors) & set(self.terms))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._distributes(args, kwargs):
            return self.kernel(*args, **kwargs)
        positional, named = map_nested(lambda arg: arg, (list(args), kwargs))
        for index in self.terms:
            slot, layout = self.plan.call.slots[index], self.plan.targets[index]
            slot.set(positional, named, move(slot.get(args, kwargs), layout, self._total(layout)))
        layouts = iter(flattened(self.plan.results))
        return map_nested(
            lambda local: self._as_terms(local, next(layouts)), self.kernel(*positional, **named)
        )

    def _distributes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.is_blind or (self.divisor is not None and may_be_zero(args[self.divisor])):
            return False
        numbers = [arg for arg in (*args, *kwargs.values()) if not isinstance(arg, Tensor)]
        tensors = [slot.get(args, kwargs) for slot in self.factors]
        return not any(map(may_be_infinite, numbers + tensors))

    def _total(self, layout: Layout) -> Layout:
        placements = [
            REPLICATE if m in self.mesh_dims else p for m, p in enumerate(layout.placements)
        ]
        return layout.placed(placements, layout.order)

    def _as_terms(self, local: Any, layout: Any) -> Any:
        is_placed = local is not None and isinstance(layout, Layout)
        return move(local, self._total(layout), layout) if is_placed else local


def may_be_infinite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return _may_have(torch.isinf, value)
    return isinstance(value, float | complex) and abs(value) > _FLOAT32.max


def may_be_zero(value: Any) -> bool:
    if isinstance(value, Tensor):
        return _may_have(torch.logical_not, value)
    return isinstance(value, int | float | complex) and abs(value) < _FLOAT32.tiny


def _may_have(test: Callable[[Tensor], Tensor], tensor: Tensor) -> bool:
    """A graph must hold for any values. A prediction is for ordinary ones."""
    if not (tensor.is_cpu or tensor.is_meta):  # To look would be to wait for the accelerator.
        return True
    if (run := run_of(tensor)) is not Run.REAL:
        return run.is_recorded
    with unrecorded():
        return bool(test(tensor).any())
