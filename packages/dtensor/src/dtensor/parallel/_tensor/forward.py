"""The `forward` of a sharded layer: place the input, run the layer, place the output."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor._runtime import compiled
from dtensor._torch import parameters_of
from dtensor.parallel._tensor.inputs import first_argument, output_layout, placed_along

_LINEAR, _LINEAR_FORWARD = torch.ops.aten.linear.default, nn.Linear.forward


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
    ) -> None:
        self.layer, self.mesh, self.prepare = layer, mesh, prepare
        self.output, self.local_output = output, local_output
        self.inner, self.keyword = vars(layer).get("forward"), first_argument(layer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self.prepare(args[0]), *args[1:])
        elif self.keyword in kwargs:
            kwargs[self.keyword] = self.prepare(kwargs[self.keyword])
        forward = type(self.layer).forward
        if self.inner is not None:
            output = self.inner(*args, **kwargs)
        elif forward is _LINEAR_FORWARD and (output := self._shortcut(args, kwargs)) is not None:
            layout = output._layout
            if not self.local_output and output_layout(layout, self.mesh, self.output) is layout:
                return output
        else:
            output = forward(self.layer, *args, **kwargs)
        return placed_along(output, self.mesh, self.output, self.local_output)

    def _shortcut(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Like a method of DTensor, that of `nn.Linear` may run a program before the dispatcher."""
        if is_dynamo_compiling():
            return None
        # One that is computed, as by pruning, is not among them. No program has such a key.
        weight, bias = map(parameters_of(self.layer).get, ("weight", "bias"), (..., ...))
        operands = (*args, weight) if bias is None else (*args, weight, bias)
        output = compiled.shortcut(_LINEAR, operands, kwargs)
        return None if output is NotImplemented else output
