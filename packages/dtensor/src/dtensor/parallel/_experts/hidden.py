"""Experts that are split along their hidden features. Their forward runs on DTensors."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dtensor._conversion import boundary
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Partial
from dtensor._runtime.sharded import Sharded
from dtensor.parallel._experts.calls import Compute

_PENDING = (Partial(),)
_BLANKS = (torch.empty_like, torch.zeros_like, Tensor.new_zeros, Tensor.new_empty)
_PICKS = (Tensor.__getitem__, Tensor.reshape, Tensor.view, Tensor.unsqueeze)
_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)
_ROUNDING = (torch.sum, Tensor.sum, Tensor.to)


def on_mesh(compute: Compute, mesh: DeviceMesh) -> Compute:
    """`compute` for local tensors. Its result and their gradients are terms of sums over `mesh`."""

    def whole(tensor: Tensor) -> Any:
        layout = Layout.of(mesh, [REPLICATE], tensor.shape, tensor.dtype)
        return boundary.trusted(boundary.from_local(tensor.contiguous(), layout, _PENDING))

    def run(tokens: Tensor, ids: Tensor, weights: Tensor | None) -> Any:
        tokens, weights = whole(tokens), None if weights is None else whole(weights)
        with _KeepingTerms(mesh, weights):
            result = compute(tokens, ids, weights)
        terms = Layout.of(mesh, _PENDING, result.shape, result.dtype)
        return boundary.copy_to_local(boundary.as_sharded(result, terms), terms)

    return run


@final
class _KeepingTerms(TorchFunctionMode):
    """Leaves the experts' results `Partial` while a forward weights and collects them.

    Otherwise a write to a replicated tensor takes an all-reduce, as does rounding to bfloat16, and
    a product with a factor that a graph or an accelerator cannot see to be finite. Routing weights
    are taken to be.
    """

    def __init__(self, mesh: DeviceMesh, weights: Tensor | None) -> None:
        super().__init__()
        self.mesh, self.weights = mesh, {} if weights is None else {id(weights): weights}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (term := self._term(func, args, kwargs)) is not None:
            return self._pending(term)
        result = func(*args, **kwargs)
        if isinstance(result, Sharded) and result._layout.is_replicated:
            if func in _PICKS and id(args[0]) in self.weights:
                self.weights[id(result)] = result
            elif func in _BLANKS and result.is_floating_point() and not result.requires_grad:
                return self._pending(torch.zeros_like(result._local_tensor))
        return result

    def _term(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """This rank's term of the result, if it is one of those that are computed term by term."""
        if func not in _PRODUCTS and func not in _ROUNDING:
            return None
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        terms = [x for x in tensors if isinstance(x, Sharded) and x._layout.placements == _PENDING]
        factors = [x for x in tensors if id(x) in self.weights]
        if len(terms) != 1 or len(tensors) != 1 + len(factors) or "out" in kwargs:
            return None
        if len(factors) != (func in _PRODUCTS):
            return None
        parts = {id(x): boundary.to_local(x, _PENDING) for x in factors}
        parts[id(terms[0])] = own = boundary.to_local(terms[0])
        named = {name: parts.get(id(x), x) for name, x in kwargs.items()}
        term = func(*(parts.get(id(x), x) for x in args), **named)
        # A term of float16 could overflow where the total does not.
        has_range = term.is_floating_point() and torch.finfo(term.dtype).max > 2.0**127
        return term if has_range and term is not own else None

    def _pending(self, term: Tensor) -> Any:
        layout = Layout.of(self.mesh, _PENDING, term.shape, term.dtype)
        return boundary.from_local(term.contiguous(), layout)
