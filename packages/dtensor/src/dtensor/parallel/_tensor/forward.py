"""The `forward` of a sharded layer: place the input, run the layer, place the output."""

from collections.abc import Callable
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dtensor._conversion import boundary
from dtensor._handlers.nested import is_ragged
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor._runtime import compiled
from dtensor._tensor import DTensor
from dtensor._torch import parameters_of
from dtensor.parallel._tensor.inputs import first_argument, output_layout, placed_along
from dtensor.parallel._tensor.style import StyledForward

_LINEAR, _LINEAR_FORWARD = torch.ops.aten.linear.default, nn.Linear.forward


@final
class LayerForward(StyledForward):
    group: tuple[Any, ...] = ()
    """As for `placed_along`."""

    # Of the latest shortcut: the layout, or the plain type, of an input that needed no preparing;
    # and how the result lay, and its target.
    _ready: Layout | type | None = None
    _latest: tuple[Any, Any] = (None, None)

    def __init__(
        self,
        layer: nn.Module,
        mesh: DeviceMesh,
        prepare: Callable[[Tensor], Tensor],
        output: Placement,
        local_output: bool,
        *group: Any,
    ) -> None:
        super().__init__(layer)
        self.layer, self.mesh, self.prepare = layer, mesh, prepare
        self.output, self.local_output, self.group = output, local_output, group
        self.keyword = first_argument(layer)

    @property
    def style(self) -> Any:
        """The style that made this. `prepare` is a method of it."""
        return self.prepare.func.__self__  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.layer).forward
        is_linear = forward is _LINEAR_FORWARD and self.inner is None and not is_dynamo_compiling()
        if is_linear and args:
            given = args[0]
            kind = given._layout if type(given) is DTensor else type(given)
            if kind is self._ready and (output := self._shortcut(args, kwargs)) is not None:
                return output
        if args and is_ragged(args[0]):  # Its result is whole too.
            return self.unstyled(self.layer, *args, **kwargs)
        if args:
            args = (self.prepare(args[0]), *args[1:])
        elif self.keyword in kwargs:
            kwargs[self.keyword] = self.prepare(kwargs[self.keyword])
        if is_linear and args and (output := self._shortcut(args, kwargs)) is not None:
            if args[0] is given:
                self._ready = kind
            return output
        return self.placed(self.unstyled(self.layer, *args, **kwargs))

    def placed(self, output: Tensor) -> Any:
        return placed_along(output, self.mesh, self.output, self.local_output, *self.group)

    def _shortcut(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Like a method of DTensor, that of `nn.Linear` may run a program before the dispatcher."""
        # One that is computed, as by pruning, is not among them. No program has such a key.
        parameters = parameters_of(self.layer)
        weight, bias = parameters.get("weight", ...), parameters.get("bias", ...)
        operands = (*args, weight) if bias is None else (*args, weight, bias)
        if (output := compiled.shortcut(_LINEAR, operands, kwargs)) is NotImplemented:
            return None
        layout, target = self._latest
        if output._layout is not layout:
            layout = output._layout
            target = output_layout(layout, self.mesh, self.output, *self.group)
            self._latest = layout, target
        if not self.local_output:
            return output if target is layout else boundary.redistribute(output, target)
        if target is not layout and target.is_replicated:
            return boundary.copy_to_local(output, target)
        return self.placed(output)
