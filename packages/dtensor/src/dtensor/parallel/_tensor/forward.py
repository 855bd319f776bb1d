"""The `forward` of a sharded layer: place the input, run the layer, place the output."""

from collections.abc import Callable
from typing import Any, final

from torch import Tensor, nn

from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor.parallel._tensor.inputs import first_argument, placed_along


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
        if self.inner is None:
            output = type(self.layer).forward(self.layer, *args, **kwargs)
        else:
            output = self.inner(*args, **kwargs)
        return placed_along(output, self.mesh, self.output, self.local_output)
