"""A unit: the parameters of one call of `fully_shard`, which are gathered together."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._api.parameters import Slot
from dtensor._conversion.transforms import innermost, refuse_if_transformed
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._moves.buffers import buffers
from dtensor._moves.runs import refuse_capture
from dtensor._torch import (
    in_backward_pass,
    is_checkpointing,
    is_wrapper,
    next_node_number,
    outside_transforms,
    transforms_active,
)
from dtensor.parallel._fsdp.arguments import tensors_held, tensors_in
from dtensor.parallel._fsdp.gathering import Gathered
from dtensor.parallel._fsdp.layers import LayerHooks, equip
from dtensor.parallel._fsdp.members import is_prepared, members_of, prepare
from dtensor.parallel._fsdp.passes import Pass
from dtensor.parallel._fsdp.policies import MixedPrecisionPolicy
from dtensor.parallel._fsdp.prefetching import Schedules
from dtensor.parallel._fsdp.reducing import Reducer
from dtensor.parallel._fsdp.saving import Saving
from dtensor.parallel._fsdp.showing import Display

__all__ = ["LayerHooks", "Unit"]  # Pickled modules name both here.

_IS_STATEFUL = "It runs a module under fully_shard, which decides at each call what to gather."


@final
class Unit:
    """Its modules are searched at each use, so parameters may come and go between uses."""

    _saving: Saving | None = None
    _request: object = None  # Stands for the `unshard(async_op=True)` that is under way.
    _is_searched = False  # Whether a unit around it does that at the start of its own call.
    lent_ways = 1  # For a unit of experts: the ranks that split those, and are averaged over too.
    borrowers: tuple["Unit", ...] = ()  # Such units that were made with this one.
    forward_prefetch: tuple["Unit", ...] = ()
    backward_prefetch: tuple["Unit", ...] = ()
    early: Gathered | None = None  # A gather that has begun ahead of its use.

    def __init__(
        self, modules: Sequence[nn.Module], data: DeviceMesh, precision: MixedPrecisionPolicy
    ) -> None:
        self.modules, self.data, self.precision = list(modules), data, precision
        self.reducer = Reducer(data, precision.reduce_dtype)
        self.dtypes: dict[Slot, torch.dtype | None] = {}  # Each parameter's `param_dtype`.
        self._schedules = Schedules()
        self.slots: list[Slot] = []
        self.nested: list[Unit] = []
        self.parent: Unit | None = None
        self.reshards_after_forward: bool | None = None
        self.reshards_after_backward = True
        self.running = 0
        self.display = Display()
        self._kept: Gathered | None = None
        # For several modules: the pass that they share, and those that have yet to run.
        self._shared: tuple[Pass, list[Tensor], set[nn.Module], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A block is copied without the model around it, which finds its units again."""
        left_out = ["_schedules", "_request", "early", "forward_prefetch", "backward_prefetch"]
        left_out += [] if self.display.passes else ["display"]  # So files need not name its class.
        kept = {name: x for name, x in vars(self).items() if name not in left_out}
        return kept | {"parent": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"dtypes": {}, "_schedules": Schedules(), "display": Display()} | state)

    def __del__(self) -> None:
        buffers.clear()

    def lend(self, ways: int) -> None:
        """Count in the `ways` ranks that split its experts, unless a divisor has been set."""
        if self.reducer.divisor == self.data.size():
            self.reducer.divisor *= ways
        self.lent_ways = ways
        self.update()

    def update(self, *, search: bool = True) -> None:
        """Shard parameters that are new. Without `search`, only those that have replaced others."""
        if search and not self.display.passes:
            slots, self.nested = members_of(self)
            if slots != self.slots:
                self.slots = slots
                self.dtypes = {slot: self.dtypes[slot] for slot in slots if slot in self.dtypes}
                equip(self)
        prepare(self, self.slots)

    @contextlib.contextmanager
    def forward(self, module: nn.Module, inputs: Any) -> Iterator[Callable[[Any], Any]]:
        """Run `module` with gathered parameters. Its output must go through the given function."""
        refuse_capture(_IS_STATEFUL)
        if transforms_active():
            with self._transformed(inputs):
                yield lambda output: output
            return
        if self.running or in_backward_pass():
            self.update(search=False)
        else:
            self._settle()
        top = self._outermost_running()
        is_top = top is None and not in_backward_pass()
        with (
            self._schedules.calling() if is_top else contextlib.nullcontext(),
            self._call(module, inputs, top or self) as finish,
        ):
            yield finish

    @contextlib.contextmanager
    def _call(self, module: nn.Module, inputs: Any, top: "Unit") -> Iterator[Callable[[Any], Any]]:
        given, first_node = list(tensors_in(inputs)), next_node_number()
        use, tensors, is_first = self._pass_for(module, given, top)
        self._kept = self._request = None
        frees = self.frees_after_forward()
        # A checkpoint keeps nothing, and must be shown the same tensors when it runs again.
        saves = frees and tensors and torch.is_grad_enabled() and not is_checkpointing()
        saving = self._saving = Saving(use.gathered, tensors, first_node) if saves else None

        def finish(output: Any) -> Any:
            if saving is not None:
                saving.release(tensors_held(output, inputs))
            if torch.is_grad_enabled():
                output = use.follow(output, inputs, tensors, first_node)
                use.end_at(given if is_first else ())
                if use.schedule.freed is not self:
                    use.following = use.schedule.freed
                if frees and tensors and any(x.requires_grad for x in (*tensors, *given)):
                    use.schedule.freed = self
            return output

        self.running += 1
        try:
            with (
                self.display.showing(use, tensors),
                saving.hooks() if saving else contextlib.nullcontext(),
            ):
                yield finish
        finally:
            self.running, self._saving = self.running - 1, None
            if self._shared is not None and not self._shared[2]:
                self._shared = None
            for unit in self.nested:
                unit._end_sharing()
        if frees and self._shared is None and not in_backward_pass():
            use.gathered.drop()

    @contextlib.contextmanager
    def _transformed(self, inputs: Any) -> Iterator[None]:
        """To a transform of its inputs, the gathered parameters are tensors from outside.

        No hook sees its outputs' gradients, so the graph keeps the values that it needs.
        """
        if any(is_wrapper(x) for owner, _ in self.slots for x in owner.parameters(recurse=False)):
            refuse_if_transformed()
        with outside_transforms():
            if not self.running:
                self._settle()
            use = Pass(self, self.slots, list(map(innermost, tensors_in(inputs))))
            self.display.show(use, use.tensors(ends_backward=False))
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            with outside_transforms():
                self.display.hide(use)
            use.gathered.drop()

    def _settle(self) -> None:
        """Before a use: put back what `unshard()`, or a backward pass that raised, has left."""
        # What an enclosing forward pass adds is found after its backward pass, like the unit's own.
        is_searched = self._is_searched and self.enclosing_pass() is not None
        if (unsharded := self.display.unsharded) is not None:
            self._keep(unsharded)
        self.display.hide_all()
        self.update(search=not is_searched)
        if is_searched:
            return
        for unit in self.nested:  # It may read their parameters before it calls them.
            unit.update()
            unit._is_searched = not unit.display.passes
        # The model's `forward` may have been called directly, or may never be.
        unit = self
        while (parent := unit.parent) is not None and not parent.running:
            (unit := parent).update()

    def enclosing_pass(self) -> Pass | None:
        """That of the nearest unit around this one whose module is running."""
        unit = self.parent
        while unit is not None and not unit.running:
            unit = unit.parent
        return None if unit is None else next(reversed(unit.display.passes), None)

    def _outermost_running(self) -> "Unit | None":
        found: Unit | None = None
        unit: Unit | None = self
        while unit is not None:
            found, unit = unit if unit.running else found, unit.parent
        return found

    def note_layer_call(self) -> None:
        for use in self.display.passes:
            use.grad_modes.add(torch.is_grad_enabled())

    def note_layer_output(self, output: Any) -> None:
        """Autocast's copy of a layer's weight need not wait for the end of the unit's call."""
        is_casting = torch.is_autocast_enabled(self.data.device_type)
        if is_casting and self._saving is not None and not transforms_active():
            self._saving.release(tensors_in(output))

    def frees_after_forward(self) -> bool:
        if self.reshards_after_forward is None:  # The root's backward pass starts at once.
            return self.parent is not None or not self.nested
        return self.reshards_after_forward

    def _pass_for(
        self, module: nn.Module, inputs: list[Tensor], top: "Unit"
    ) -> tuple[Pass, list[Tensor], bool]:
        use = Pass(self, self.slots, inputs)
        if not in_backward_pass():  # A recomputation follows the backward pass's schedule.
            use.schedule, use.outer = top._schedules.of(top, self.data), self.enclosing_pass()
            use.schedule.forward(self, use.gathered)
        if self._shared is not None:
            earlier, tensors, to_run, recorded = self._shared
            use.gathered.borrow(earlier.gathered)
            alike = (earlier.is_global, recorded) == (use.is_global, torch.is_grad_enabled())
            if alike and module in to_run and use.gathered.values is not None:
                to_run.remove(module)
                return earlier, tensors, False
            self._end_sharing()
        tensors = use.tensors(ends_backward=True)
        if len(self.modules) > 1 and not in_backward_pass():
            self._shared = (use, tensors, set(self.modules) - {module}, torch.is_grad_enabled())
        return use, tensors, True

    def _end_sharing(self) -> None:
        if self._shared is not None and self.frees_after_forward():
            self._shared[0].gathered.drop()
        self._shared = None

    def has_at_hand(self, gathered: Gathered) -> bool:
        """Whether `gathered` needs no further collective, after borrowing what it can."""
        shared = () if self._shared is None else self._shared[:1]
        for other in (self._kept, *(use.gathered for use in (*self.display.passes, *shared))):
            if other is not None:
                gathered.borrow(other)
        return gathered.is_started

    def start(self, gathered: Gathered) -> None:
        """Begin to fill `gathered`."""
        if not self.has_at_hand(gathered) and (early := self.early) is not None:
            self.early = None
            gathered.take_over(early)
        gathered.start()

    def prefetch(self, in_use: Gathered | None = None) -> bool:
        """Begin a gather for its next use, unless none is needed or it would be out of date."""
        if self.early is not None or self.display.passes or not is_prepared(self):
            return False
        early = Pass(self, self.slots, ()).gathered
        if self.has_at_hand(early) or (in_use is not None and early.overlaps(in_use)):
            return False
        early.start_early()
        self.early = early
        return True

    def forget_early(self) -> None:
        if (early := self.early) is not None:
            self.early = None
            early.drop()

    def _keep(self, use: Pass) -> None:
        used = use.gathered
        self._kept = Gathered(used.parameters, used.owners, used.dtypes, self.data, self.precision)
        self._kept.borrow(used)

    def after_backward(self, use: Pass) -> None:
        self.display.hide(use)
        self._end_sharing()
        if not self.reshards_after_backward and use.gathered.values is not None:
            self._keep(use)
        use.gathered.drop()

    def finish_backward(self) -> None:
        """Once a backward pass is over, the modules hold the parameters that have its gradients."""
        self.display.end_unsharding()
        # A parameter that the forward pass has made must get the mean gradient before a step.
        with contextlib.suppress(ShardingError):  # The next call raises it.
            self.update()
        if self.parent is None:
            for unit in (self, *self.nested):
                unit.reducer.flush()

    def unshard(self) -> None:
        if not self.display.passes:
            self.update()
            use = Pass(self, self.slots, ())
            with torch.enable_grad():
                self.display.unshard(use, use.tensors(ends_backward=False))

    def begin_unsharding(self) -> Callable[[], None]:
        """Return what does the rest of `unshard`, unless a call or `reshard` comes first."""
        if not self.display.passes:
            self.update()
            self.prefetch()
        self._request = request = object()
        return lambda: self.unshard() if self._request is request else None

    def reshard(self, *hook_arguments: object) -> None:
        if not self.running:
            self.display.hide_all()
            self._end_sharing()
            self._kept = self._request = None
            self._schedules.abandon()
            self.forget_early()

    @contextlib.contextmanager
    def alone(self, hooks: LayerHooks, inputs: Any) -> Iterator[None]:
        """Gather the parameters of a layer that is called from outside the unit's modules."""
        refuse_capture(_IS_STATEFUL)
        if transforms_active():
            with self._transformed(inputs):
                yield
            return
        if (earlier := self.display.unsharded) is not None:  # It may have been written to.
            tensors, _ = self.display.passes[earlier]
            self.display.hide(earlier)
            self.display.show(earlier, tensors)
        self.update()
        prepare(self, hooks.slots)  # The layer may have left the model.
        use = Pass(self, hooks.slots, list(tensors_in(inputs)))
        with self.display.showing(use, use.tensors(ends_backward=False)):
            yield
        use.gathered.drop()  # The graph keeps what it needs.
