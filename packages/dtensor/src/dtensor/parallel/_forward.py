"""The `forward` of a sharded layer: place the input, run the layer, place the output."""

import sys
from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor._planning.cache import new_table, remember
from dtensor._planning.route import route
from dtensor._runtime.kernel import bind_kernel
from dtensor._runtime.moves import mover
from dtensor._runtime.planned import plan_of
from dtensor._tensor import DTensor
from dtensor._torch import autocast_enabled, can_skip_dispatcher, is_ordinary, kernel_of
from dtensor.parallel._style import output_layout, placed_output
from funcol import get_rank

_LINEAR = torch.ops.aten.linear.default

# False marks the calls that have no shortcut.
_shortcuts: dict[Any, Any] = new_table()


@final
class LayerForward:
    """It is an object, not a closure, so that the layer can be copied and pickled."""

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
        self.inner = vars(layer).get("forward")
        # Layers with equal names share shortcuts. One with a `forward` of its own has none.
        plain = self.inner is None and type(layer).forward is nn.Linear.forward
        self.name = sys.intern(f"{style} on {mesh}") if plain else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.name is None or kwargs or not can_skip_dispatcher() or autocast_enabled():
            return self._run(*args, **kwargs)
        parameters: Any = self.layer._parameters
        (tensor,), weight, bias = args, parameters.get("weight"), parameters.get("bias")
        key: list[Any] = [self.name, get_rank()]
        operands = []
        for operand in (tensor, weight) if bias is None else (tensor, weight, bias):
            if type(operand) is DTensor and operand._mirror is None:
                key.append(operand._layout)
                operands.append(operand._local_tensor)
            elif operand is tensor and type(tensor) is Tensor and is_ordinary(tensor):
                key += (tensor.shape, tensor.stride(), tensor.dtype)
                operands.append(tensor)
            else:
                return self._run(tensor)
        if shortcut := _shortcuts.get(tuple(key)):
            return shortcut(*operands)
        prepared = self.prepare(tensor)
        result = self._place(nn.Linear.forward(self.layer, prepared))  # type: ignore[arg-type]
        if shortcut is None:
            found = prepared is tensor and self._shortcut(tensor, weight, bias, result)
            remember(_shortcuts, tuple(key), found)
        return result

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self.prepare(args[0]), *args[1:])
        if self.inner is not None:
            return self._place(self.inner(*args, **kwargs))
        return self._place(type(self.layer).forward(self.layer, *args, **kwargs))

    def _place(self, output: Any) -> Any:
        return placed_output(output, self.mesh, self.output, self.local_output)

    def _shortcut(
        self, tensor: Tensor, weight: DTensor, bias: DTensor | None, result: Tensor
    ) -> Any:
        """The layer as one function of local tensors, where its operands need no collective."""
        plan, rank = plan_of(DTensor, _LINEAR, (tensor, weight, bias)), get_rank()
        pairs = list(zip(plan.call.operands, plan.targets, strict=True))
        if plan.signature is None or any(hop.communicates for p in pairs for hop in route(*p)):
            return False
        kernel = bind_kernel(plan, plan.call.mesh.coordinate_of(rank))
        linear = torch.nn.functional.linear if kernel is kernel_of(_LINEAR) else kernel
        target = output_layout(plan.results, self.mesh, self.output)
        place = mover(plan.results, target, rank) if route(plan.results, target) else None
        moves = [mover(*pair, rank) for pair in pairs] if any(route(*p) for p in pairs) else None
        wrap = DTensor._wrap if isinstance(result, DTensor) else None

        def shortcut(*operands: Any) -> Tensor:
            if moves is not None:
                operands = tuple(move(x) for move, x in zip(moves, operands, strict=False))
            local: Tensor = linear(*operands)
            if place is not None:
                local = place(local)
            return local if wrap is None else wrap(local, target)

        return shortcut
