"""The `forward` of a sharded layer: place the input, run the layer, place the output."""

import functools
import sys
from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dtensor._dispatch.planned import plan_of
from dtensor._dispatch.products import fastest_linear
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor._moves.moves import mover
from dtensor._planning.route import communicates, route
from dtensor._runtime.kernel import bind_kernel
from dtensor._runtime.replay import Recipe, learn, run_if_unobserved
from dtensor._tensor import DTensor
from dtensor._torch import autocast_enabled, kernel_of
from dtensor.parallel._tensor.inputs import first_argument
from dtensor.parallel._tensor.lookup import ShardedLookups
from dtensor.parallel._tensor.style import can_be_local, output_layout, placed_output
from dtensor.parallel._tensor.training import linear_with_gradients
from funcol import get_rank

_LINEAR = torch.ops.aten.linear.default


@final
class LayerForward:
    """Its method `forward` is the layer's. Unlike a closure, it can be copied and pickled."""

    def __init__(
        self,
        layer: nn.Module,
        mesh: DeviceMesh,
        prepare: Callable[[Tensor], Tensor],
        output: Placement,
        local_output: bool,
        style: str,
    ) -> None:
        self.layer, self.mesh, self.prepare = layer, mesh, prepare
        self.output, self.local_output = output, local_output
        self.inner, self.keyword = vars(layer).get("forward"), first_argument(layer)
        # Layers with equal names share shortcuts. One with a `forward` of its own has none.
        plain = self.inner is None and type(layer).forward is nn.Linear.forward
        self.name = sys.intern(f"{style} on {mesh}") if plain else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.name is None or kwargs or is_dynamo_compiling() or autocast_enabled():
            return self._run(*args, **kwargs)
        parameters = self.layer._parameters
        operands = (*args, parameters.get("weight"), parameters.get("bias"))
        if len(args) == 1 and torch.is_grad_enabled():
            operands = (self.prepare(args[0]), *operands[1:])
            found = linear_with_gradients(
                self.name, operands, self.mesh, self.output, self.local_output
            )
            return self._place(self._layer_forward(operands[0])) if found is None else found
        found = run_if_unobserved(self.name, False, operands, None)
        if found is False:
            return self._run(*args)
        if found is not None:
            return found
        (tensor,) = args
        prepared = self.prepare(tensor)
        if isinstance(operands[1], DTensor) and _is_unmoved(prepared, tensor):
            recipe = functools.partial(self._recipe, (prepared, *operands[1:]))
            learn((self.name, False, operands, None), recipe)
            # The first call takes the shortcut too, so that it has the bits of later ones.
            found = run_if_unobserved(self.name, False, operands, None)
            if found is not None and found is not False:
                return found
        return self._place(nn.Linear.forward(self.layer, prepared))  # type: ignore[arg-type]

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self.prepare(args[0]), *args[1:])
        elif self.keyword in kwargs:
            kwargs[self.keyword] = self.prepare(kwargs[self.keyword])
        if isinstance(self.layer, nn.Embedding) and torch.is_grad_enabled():
            with ShardedLookups():
                output = self._layer_forward(*args, **kwargs)
        else:
            output = self._layer_forward(*args, **kwargs)
        return self._place(output)

    def _layer_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def _place(self, output: Any) -> Any:
        return placed_output(output, self.mesh, self.output, self.local_output)

    def _recipe(self, operands: tuple[Any, ...]) -> Recipe | None:
        """The layer as one function of local tensors, where its operands need no collective."""
        try:
            plan, rank = plan_of(DTensor, _LINEAR, operands), get_rank()
        except Exception:
            return None  # The ordinary way raises, in the words that one device has.
        pairs = list(zip(plan.call.operands, plan.targets, strict=True))
        if plan.signature is None or any(communicates(*pair) for pair in pairs):
            return None
        kernel = bind_kernel(plan, plan.call.mesh.coordinate_of(rank))
        linear = fastest_linear(*plan.targets[:2]) if kernel is kernel_of(_LINEAR) else kernel
        target = output_layout(plan.results, self.mesh, self.output)
        place = mover(plan.results, target, rank) if route(plan.results, target) else None
        moves = [mover(*pair, rank) for pair in pairs] if any(route(*p) for p in pairs) else None
        layout = None if self.local_output and can_be_local(target, self.mesh) else target
        if moves is None and place is None:
            return Recipe(linear, layout)

        def layer(*local: Any) -> Tensor:
            if moves is not None:
                local = tuple(move(x) for move, x in zip(moves, local, strict=False))
            output: Tensor = linear(*local)
            return output if place is None else place(output)

        return Recipe(layer, layout)


def _is_unmoved(prepared: Tensor, given: Tensor) -> bool:
    """Whether preparing an input has at most wrapped it."""
    if prepared is given or not isinstance(prepared, DTensor) or isinstance(given, DTensor):
        return prepared is given
    local = prepared._local_tensor
    return local.shape == given.shape and local.data_ptr() == given.data_ptr()
