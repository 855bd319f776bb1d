"""One use of a unit's parameters: a forward pass, and the backward pass that belongs to it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, final

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

import funcol
from dtensor._api.parameters import Slot
from dtensor._conversion.data_mesh import in_use
from dtensor._conversion.gradients import has_own_hooks
from dtensor._conversion.own import is_own
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import root_of, shared_root, unflattened
from dtensor._moves.packed import has_own_gather
from dtensor._tensor import DTensor
from dtensor._torch import (
    backward_pass_id,
    fate_of_gradient,
    in_backward_pass,
    node_number,
    renumber_node,
    when_backward_ends,
)
from dtensor.parallel._fsdp.gathering import Gathered
from dtensor.parallel._fsdp.layers import LENT
from dtensor.parallel._fsdp.members import is_sharded
from dtensor.parallel._fsdp.outputs import led_through, nodes_since
from dtensor.parallel._fsdp.prefetching import Schedule
from subclass_core import skip_dynamo

if TYPE_CHECKING:
    from dtensor.parallel._fsdp.unit import Unit


@final
class Pass:
    """The graph keeps this object, so it holds no tensor with a history between its passes."""

    def __init__(self, unit: "Unit", slots: Sequence[Slot], inputs: Sequence[Tensor]) -> None:
        self.unit = unit
        self.gathered, self.slots = _to_gather(unit, slots)
        self.batch = _mesh_of_batch(unit, inputs)
        self.is_global = self.batch is not None
        self._begun = self._ended = -1
        self.grad_modes: set[bool] = set()  # Those in which the unit's layers have been called.
        self.markers: list[Tensor] = []  # Of units inside this call, for its outputs to lead to.
        self.schedule = Schedule()
        self.outer: Pass | None = None  # That of the unit in whose call this one's is.
        self.following: Unit | None = None  # The unit that the backward pass should gather next.
        self._is_followed = False

    def tensors(self, *, ends_backward: bool) -> list[Tensor]:
        """The gathered parameters, whose gradients are reduced together."""
        parameters = self.gathered.parameters
        self.unit.start(self.gathered)
        if not (torch.is_grad_enabled() and any(p.requires_grad for p in parameters)):
            return self.aliases()
        link = _Receive.apply(self, *parameters)
        tensors = list(_Gather.apply(self, ends_backward, link))
        if ends_backward and not in_backward_pass():
            # Autograd runs its latest nodes first. With an earlier number, the wait for these
            # gradients comes after the computation of the unit that was called before.
            if self.schedule.turn is not None:
                renumber_node(link.grad_fn, self.schedule.turn)
            self.schedule.turn = node_number(link.view(0).grad_fn)
        return tensors

    def aliases(self) -> list[Tensor]:
        found = []
        for parameter, value in zip(self.gathered.parameters, self.gathered.fetch(), strict=True):
            layout = in_use(parameter._layout, self.unit.data, self.is_global, funcol.get_rank())
            # The unit's mesh may have flattened dimensions along which the batch lies in two ways.
            if layout and self.batch and shared_root((layout.mesh, self.batch)) is None:
                layout = unflattened(layout, root_of(self.batch)) or layout
            alias = value.detach()
            # A packed weight has operators of its own, and beside a DTensor counts as replicated.
            if layout is not None and not has_own_gather(parameter._local_tensor):
                with torch.inference_mode(False):
                    alias = DTensor._wrap(alias, layout.dense(value.dtype))
            found.append(alias)
        return found

    def follow(self, output: Any, inputs: Any, shown: Sequence[Tensor], first_node: int) -> Any:
        """`output`, for whose gradients the parameters will be gathered again.

        `shown` stood for the parameters in its call, whose autograd nodes start at `first_node`.
        """
        output, tensors = led_through(self, output, inputs, shown, first_node)
        for node in nodes_since(tensors, first_node):
            node.register_prehook(self.begin_backward)
            self._is_followed = True
        return output

    def end_at(self, inputs: Sequence[Tensor]) -> None:
        """Free the parameters once `inputs` get gradients."""
        for tensor in inputs:
            if tensor.grad_fn is not None:
                tensor.register_hook(self._after_inputs)

    @skip_dynamo
    def begin_backward(self, grads: object) -> None:
        if backward_pass_id() in (self._begun, self._ended):
            return
        # Where both return one tensor, autograd would call the inner unit's hook first.
        if self.outer is not None and self.outer._is_followed:
            self.outer.begin_backward(grads)
        self._begun = backward_pass_id()
        when_backward_ends(self._finish)
        self.schedule.backward(self.unit, self.gathered, self.following)
        # Activation checkpointing runs parts of the module again.
        with torch.enable_grad():
            self.unit.display.show(self, self.tensors(ends_backward=False))

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    @skip_dynamo
    def _after_inputs(self, grad: object) -> None:
        self.end_backward()

    def end_backward(self) -> None:
        self._ended = backward_pass_id()
        self.unit.after_backward(self)

    @skip_dynamo
    def _finish(self) -> None:
        self.end_backward()
        self.unit.finish_backward()


def _to_gather(unit: "Unit", slots: Sequence[Slot]) -> tuple[Gathered, dict[Slot, int]]:
    """The distinct parameters in `slots`, and which of them each slot has."""
    places: dict[int, int] = {}
    found: dict[Slot, int] = {}
    parameters: list[DTensor] = []
    owners: list[nn.Module] = []
    dtypes: list[torch.dtype] = []
    for slot in slots:
        if (parameter := unit.display.at_rest(slot)) is None or LENT in vars(slot[0]):
            continue
        if id(parameter) not in places:
            places[id(parameter)] = len(parameters)
            parameters.append(parameter)
            owners.append(slot[0])
            dtype = unit.dtypes[slot] if parameter.is_floating_point() else None
            dtypes.append(dtype or parameter.dtype)
        found[slot] = places[id(parameter)]
    return Gathered(parameters, owners, dtypes, unit.data, unit.precision), found


def _mesh_of_batch(unit: "Unit", inputs: Sequence[Tensor]) -> DeviceMesh | None:
    """Where it lies, if it is one DTensor. An input that comes from a parameter does not tell."""
    across: list[Any] = [tensor for tensor in inputs if not is_own(tensor, unit.data)]
    if not across or unit.data.size() == 1:
        return None
    around = unit.enclosing_pass()
    is_global = not all(map(is_sharded, across)) or (around is not None and around.is_global)
    return across[0].device_mesh if is_global else None


class _Receive(torch.autograd.Function):
    """It hands autograd the gradients whose reduction `_Gather` has begun."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, use: Pass, *parameters: Tensor) -> Tensor:
        ctx.use = use
        return _link(use)

    @staticmethod
    @once_differentiable
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        use: Pass = ctx.use
        indices, finish = vars(ctx).pop("reduction")
        results = dict(zip(indices, finish(), strict=True))
        return None, *map(results.get, range(len(use.gathered.parameters)))


def _link(use: Pass) -> Tensor:
    """It is on the parameters' device, so that one of autograd's threads runs both nodes."""
    return torch.empty(0, dtype=torch.float32, device=use.gathered.parameters[0].device)


class _Gather(torch.autograd.Function):
    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    @skip_dynamo
    def forward(ctx: Any, use: Pass, ends_backward: bool, link: Tensor) -> Any:
        ctx.use, ctx.ends_backward = use, ends_backward
        ctx.set_materialize_grads(False)
        tensors = use.aliases()
        pairs = zip(tensors, use.gathered.parameters, strict=True)
        ctx.mark_non_differentiable(*(t for t, parameter in pairs if not parameter.requires_grad))
        return tuple(tensors)

    @staticmethod
    @once_differentiable
    @skip_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        use: Pass = ctx.use
        if ctx.ends_backward:
            use.end_backward()
        if use is use.unit.display.unsharded:
            when_backward_ends(use.unit.finish_backward)
        ((receiver, _),) = ctx.next_functions
        fates = {
            index: fate_of_gradient(node)
            for index, (node, _) in enumerate(receiver.next_functions)
            if node is not None
        }
        parameters = [use.gathered.parameters[index] for index in fates]
        given = [None if fate == "dropped" else grads[index] for index, fate in fates.items()]
        # Whoever waits for this pass's gradients gets them now, though others are put off.
        at_once = "returned" in fates.values() or any(map(has_own_hooks, parameters))
        dtypes = [use.gathered.dtypes[index] for index in fates]
        finish = use.unit.reducer.reduce(parameters, dtypes, given, at_once=at_once)
        receiver.reduction = list(fates), finish
        return None, None, _link(use)
