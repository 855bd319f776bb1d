"""A unit: the parameters of one call of `fully_shard`, which are gathered together."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._tensor import DTensor
from dtensor._torch import in_backward_pass, parameters_of, version_of
from dtensor.parallel._data.arguments import tensors_in
from dtensor.parallel._data.batches import check_same_batch, is_global
from dtensor.parallel._data.gathering import Gathered
from dtensor.parallel._data.passes import Pass, Slot
from dtensor.parallel._data.placing import is_at_rest
from dtensor.parallel._data.policies import MixedPrecisionPolicy
from dtensor.parallel._data.reducing import Reducer
from dtensor.parallel._data.saving import Saving
from subclass_core import skip_dynamo


@final
class Unit:
    """Parameters are read from their slots at each use, so they may be replaced between uses."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        slots: list[Slot],
        data: DeviceMesh,
        precision: MixedPrecisionPolicy,
        nested: list["Unit"],
    ) -> None:
        self.modules, self.slots, self.data, self.precision = list(modules), slots, data, precision
        self.reducer = Reducer(data, precision.reduce_dtype or precision.param_dtype)
        self.nested = nested
        self.parent: Unit | None = None
        self.reshards_after_forward: bool | None = None
        self.reshards_after_backward = True
        self.running = 0
        # The tensors that stand in the slots for a while, the latest on top, and those at rest.
        self._shown: dict[Pass, list[Tensor]] = {}
        self._hidden: dict[Slot, Any] = {}
        self._kept: Gathered | None = None
        # For several modules: the pass that they share, and those that have yet to run.
        self._shared: tuple[Pass, list[Tensor], set[nn.Module], bool] | None = None

    @contextlib.contextmanager
    def forward(self, module: nn.Module, inputs: Any) -> Iterator[list[Any]]:
        """Run `module` with gathered parameters. The caller adds its output to the list."""
        given = list(tensors_in(inputs))
        outputs: list[Any] = []
        use, tensors, is_first = self._pass_for(module, given)
        if not (self.running or in_backward_pass()):
            self._hide_all()  # What `unshard()`, or a backward pass that raised, has left.
        self._kept = None
        frees = self._frees_after_forward()
        saves = frees and tensors and torch.is_grad_enabled()
        self.running += 1
        try:
            with (
                self._showing(use, tensors),
                Saving(use.gathered, tensors) if saves else contextlib.nullcontext(),
            ):
                yield outputs
        finally:
            self.running -= 1
            if self._shared is not None and not self._shared[2]:
                self._shared = None
            for unit in self.nested:
                unit._end_sharing()
        passed = set(map(id, given))
        made = [tensor for tensor in tensors_in(outputs) if id(tensor) not in passed]
        if self.parent is None and not use.is_global and is_global(made, self.data):
            check_same_batch(given, self.data)
        if torch.is_grad_enabled():
            use.follow(given if is_first else (), made)
        if frees and self._shared is None and not in_backward_pass():
            use.gathered.values = None

    def _frees_after_forward(self) -> bool:
        if self.reshards_after_forward is None:  # The root's backward pass starts at once.
            return self.parent is not None or not self.nested
        return self.reshards_after_forward

    def _pass_for(self, module: nn.Module, inputs: list[Tensor]) -> tuple[Pass, list[Tensor], bool]:
        use = self._new_pass(self.slots, inputs)
        if self._shared is not None:
            earlier, tensors, waiting, recorded = self._shared
            use.gathered.borrow(earlier.gathered)
            alike = (earlier.is_global, recorded) == (use.is_global, torch.is_grad_enabled())
            if alike and module in waiting and use.gathered.values is not None:
                waiting.remove(module)
                return earlier, tensors, False
            self._end_sharing()
        tensors = use.tensors(ends_backward=True)
        if len(self.modules) > 1 and not in_backward_pass():
            self._shared = (use, tensors, set(self.modules) - {module}, torch.is_grad_enabled())
        return use, tensors, True

    def _end_sharing(self) -> None:
        if self._shared is not None and self._frees_after_forward():
            self._shared[0].gathered.values = None
        self._shared = None

    def _new_pass(self, slots: Sequence[Slot], inputs: Sequence[Tensor]) -> Pass:
        places: dict[int, int] = {}
        found: dict[Slot, int] = {}
        parameters: list[DTensor] = []
        for slot in slots:
            parameter = self._hidden.get(slot, parameters_of(slot[0]).get(slot[1]))
            if parameter is None:
                continue
            if not (isinstance(parameter, DTensor) and is_at_rest(parameter._layout, self.data)):
                raise ShardingError(
                    f"{type(slot[0]).__name__}.{slot[1]} has been replaced by a tensor that is not "
                    f"sharded over {self.data}. Copy into the parameter instead, as "
                    "load_state_dict() does without assign=True."
                )
            if id(parameter) not in places:
                places[id(parameter)] = len(parameters)
                parameters.append(parameter)
            found[slot] = places[id(parameter)]
        gathered = Gathered(parameters, self.data, self.precision.param_dtype)
        return Pass(self, found, gathered, is_global(inputs, self.data))

    def fetch(self, gathered: Gathered) -> None:
        """Fill `gathered`, with no collective if the values are at hand."""
        for other in (self._kept, *(use.gathered for use in self._shown)):
            if other is not None:
                gathered.borrow(other)
        gathered.fetch()

    @contextlib.contextmanager
    def _showing(self, use: Pass, tensors: list[Tensor]) -> Iterator[None]:
        versions = list(map(version_of, tensors))
        self.show(use, tensors)
        try:
            yield
        finally:
            self._hide(use)
        for index, tensor in enumerate(tensors):
            if version_of(tensor) != versions[index]:
                use.gathered.write_back(index)

    def show(self, use: Pass, tensors: list[Tensor]) -> None:
        """Put `tensors` in place of the sharded parameters."""
        self._shown[use] = tensors
        for (owner, name), index in use.slots.items():
            self._hidden.setdefault((owner, name), parameters_of(owner)[name])
            parameters_of(owner)[name] = tensors[index]

    def _hide(self, use: Pass) -> None:
        if self._shown.pop(use, None) is not None:
            while self._hidden:
                (owner, name), parameter = self._hidden.popitem()
                parameters_of(owner)[name] = parameter
            for other, tensors in list(self._shown.items()):
                self.show(other, tensors)

    def _hide_all(self) -> None:
        for use in list(self._shown):
            self._hide(use)

    def after_backward(self, use: Pass) -> None:
        self._hide(use)
        self._end_sharing()
        if not self.reshards_after_backward and use.gathered.values is not None:
            self._kept = Gathered(use.gathered.parameters, self.data, self.precision.param_dtype)
            self._kept.borrow(use.gathered)
        use.gathered.values = None

    def flush(self) -> None:
        if self.parent is None:
            for unit in (self, *self.nested):
                unit.reducer.flush()

    def unshard(self) -> None:
        if not self._shown:
            use = self._new_pass(self.slots, ())
            self.fetch(use.gathered)
            pairs = zip(use.aliases(), use.gathered.parameters, strict=True)
            self.show(use, [nn.Parameter(alias, p.requires_grad) for alias, p in pairs])

    def reshard(self, *hook_arguments: object) -> None:
        if not self.running:
            self._hide_all()
            self._end_sharing()
            self._kept = None

    @contextlib.contextmanager
    def alone(self, slots: Sequence[Slot], inputs: Any) -> Iterator[None]:
        """Gather `slots` for a layer that is called from outside the unit's modules."""
        use = self._new_pass(slots, list(tensors_in(inputs)))
        with self._showing(use, use.tensors(ends_backward=False)):
            yield
        use.gathered.values = None  # The graph keeps what it needs.

    def is_gathered(self, slot: Slot) -> bool:
        """Whether a pass stands in `slot`. What `unshard()` shows leads no gradient back."""
        shown = parameters_of(slot[0]).get(slot[1])
        return slot in self._hidden and not isinstance(shown, nn.Parameter)


@final
class LayerHooks:
    """Without these, a layer that is called directly would take each rank's batch for the same."""

    def __init__(self, unit: Unit, slots: list[Slot]) -> None:
        self.unit, self.slots = unit, slots
        self.open: list[contextlib.ExitStack] = []

    @skip_dynamo
    def before(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and not self.unit.running:
            self.open.append(stack := contextlib.ExitStack())
            if not self.unit.is_gathered(self.slots[0]):
                stack.enter_context(self.unit.alone(self.slots, (args, kwargs)))

    @skip_dynamo
    def after(self, layer: nn.Module, args: Any, output: Any) -> None:
        if not is_dynamo_compiling() and self.open:
            self.open.pop().close()
