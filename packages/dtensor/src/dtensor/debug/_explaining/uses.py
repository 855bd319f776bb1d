"""What each storage of a call is for, read off who makes it and who reads it.

Hooks on saved tensors would tell the activations, but they displace those of checkpointing, and
change what `fully_shard` does.
"""

from collections.abc import Iterable
from types import FrameType
from typing import Any, final

from torch import Tensor, nn
from torch.optim import Optimizer

from dtensor._moves.batch import Batch
from dtensor._torch import (
    BACKWARD_CALL,
    MODULE_CALL,
    gradient_of,
    running_node,
    saved_by,
    tree_flatten,
)
from dtensor.debug._explaining.lifetimes import Allocation, Lifetimes, Use
from dtensor.debug._origins import Phase, locals_of
from dtensor.debug._torch import OPTIMIZER_STEP
from dtensor.parallel._fsdp.gathering import Gathered
from dtensor.parallel._fsdp.reducing import Reducer

# By identity: to hash a code object is to hash its contents.
_GATHER, _REDUCE, _BUFFERS = (
    frozenset(id(function.__code__) for function in functions)
    for functions in (
        (Gathered.start, Gathered.fetch),
        (Reducer.reduce, Reducer.finish),
        (Batch.empty, Batch.all_gather),
    )
)
_LANDMARKS = _GATHER | _REDUCE | set(map(id, (OPTIMIZER_STEP, BACKWARD_CALL, MODULE_CALL)))


@final
class Uses:
    def __init__(self) -> None:
        self.lifetimes = Lifetimes()
        self.phases = ["forward"]
        """Of each operator: a `Phase`, or "optimizer"."""
        self._making = Use.OTHER
        self._makes_buffer = False
        self._stepping: Optimizer | None = None
        self._known_state: set[tuple[int, int, object]] = set()

    def see_held(self, tensors: Iterable[Tensor], optimizers: Iterable[Optimizer] = ()) -> None:
        for tensor in tensors:
            is_parameter = isinstance(tensor, nn.Parameter)
            self.lifetimes.see(tensor, Use.PARAMETERS if is_parameter else Use.OTHER)
            if tensor.requires_grad and (grad := gradient_of(tensor)) is not None:
                self.lifetimes.see(grad, Use.GRADIENTS if is_parameter else Use.OTHER)
        for optimizer in optimizers:
            self._see_state(optimizer)

    def see_operands(self, operands: list[Any], phase: Phase, frames: Iterable[FrameType]) -> None:
        frame, self._makes_buffer = None, False
        for each in frames:
            if id(each.f_code) in _BUFFERS:
                self._makes_buffer = locals_of(each)["self"].mesh.device_type == "cpu"
            elif id(each.f_code) in _LANDMARKS:
                frame = each
                break
        self._making, reading = self._uses_within(frame)
        self.lifetimes.now += 1
        self.phases.append(phase if self._stepping is None else "optimizer")
        for tensor in _tensors(operands):
            use = Use.PARAMETERS if isinstance(tensor, nn.Parameter) else reading
            for allocation in self.lifetimes.see(tensor, use):
                if phase != "forward" and self.phases[allocation.start] not in (phase, "backward"):
                    _mark_saved(allocation)

    def see_results(self, results: list[Any]) -> None:
        for tensor in _tensors(results):
            for allocation in self.lifetimes.see(tensor):
                if allocation.start == self.lifetimes.now:
                    allocation.use = min(allocation.use, self._making)
                    allocation.is_reused |= self._makes_buffer

    def see_end(self, output: Any, parameters: Iterable[Tensor]) -> None:
        """With no backward pass to read them, the activations are found in the output's graph."""
        self._turn_to(None)
        outputs = _tensors(tree_flatten(output)[0])
        self.see_held([*parameters, *outputs])
        waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
        seen = {None}
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += (following for following, _ in node.next_functions)
                for saved in saved_by(node):
                    for allocation in self.lifetimes.see(saved.data):
                        _mark_saved(allocation)

    def _uses_within(self, frame: FrameType | None) -> tuple[Use, Use]:
        """Of what an operator makes and of what it reads, from the landmark nearest to it."""
        code = frame and frame.f_code
        self._turn_to(locals_of(frame)["self"] if frame and code is OPTIMIZER_STEP else None)
        if id(code) in _GATHER:
            return Use.PARAMETERS, Use.OTHER
        if frame and id(code) in _REDUCE:
            # A gradient that is moved first, or has no elements to copy, is no operand here.
            for grad in _tensors(locals_of(frame).get("grads", ())):
                self.lifetimes.see(grad, Use.GRADIENTS)
            return Use.GRADIENTS, Use.OTHER
        leaf = getattr(running_node(), "variable", None) if code is BACKWARD_CALL else None
        return (Use.GRADIENTS,) * 2 if isinstance(leaf, nn.Parameter) else (Use.OTHER,) * 2

    def _turn_to(self, optimizer: Optimizer | None) -> None:
        if self._stepping is not None and self._stepping is not optimizer:
            self._see_state(self._stepping)
        self._stepping = optimizer

    def _see_state(self, optimizer: Optimizer) -> None:
        """Every later step holds from its start what the first one makes, so that counts early."""
        for parameter, state in optimizer.state.items():
            if not isinstance(parameter, Tensor):
                continue
            start = min((each.start for each in self.lifetimes.see(parameter)), default=0)
            for name, value in state.items():
                key = id(optimizer), id(parameter), name
                for tensor in _tensors(tree_flatten(value)[0]):
                    for allocation in self.lifetimes.see(tensor, Use.OPTIMIZER_STATE):
                        if key not in self._known_state:
                            allocation.start = min(allocation.start, start)
                self._known_state.add(key)


def _mark_saved(allocation: Allocation) -> None:
    """Inputs and buffers would be held without a backward pass too."""
    if allocation.start > 0:
        allocation.use = min(allocation.use, Use.ACTIVATIONS)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]
