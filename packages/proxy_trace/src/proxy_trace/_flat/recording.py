"""Runs a function on its real arguments, and records it on the side.

That run is the call itself, with all its effects. So whatever cannot be recorded is noted, and the
function goes on.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import torch
from torch import Tensor

from proxy_trace._errors import TraceError
from proxy_trace._flat.arguments import Arguments, Same
from proxy_trace._flat.flatten import flatten
from proxy_trace._flat.listeners import (
    NEEDS_GRADIENTS,
    Builder,
    Listener,
    Notes,
    SideRecorder,
    Watcher,
    sparing_nested_tensors,
)
from proxy_trace._flat.program import Flat
from proxy_trace._flat.results import Results, TakeApart
from proxy_trace._flat.state import HoldsItems, WholeGuard, WholeSurroundings
from proxy_trace._recording.gradients import GradientLog
from proxy_trace._torch import storage_key


@final
class Recording:
    """One call of a function. `run` it, and then `finish`.

    Attributes:
        constants: After `finish`, the plain tensors that the program finds around the function.
    """

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, listener: Listener):
        """`listener` hears of a subclass's operators and of custom ones, and may record others."""
        self._notes = notes = Notes()
        self._fn, self._arguments = fn, arguments
        self._builder = builder = Builder(notes)
        others = [each.value for each in arguments.key if type(each) is Same]
        others += {type(each): None for each in arguments.objects if not isinstance(each, Tensor)}
        self._surroundings = WholeSurroundings(builder, fn, others)
        self._watcher = Watcher(notes, builder, log := GradientLog(), self._surroundings)
        self._recorder = SideRecorder(notes, builder, log, self._watcher, listener)
        self.results = Results(arguments.objects)
        self.constants: list[Tensor] = []

    @property
    def depends_on_requires_grad(self) -> bool:
        return self._notes.has_grad_on or self._surroundings.asks_about_gradients

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch.clear_autocast_cache()  # A cached cast would be taken for a constant.
        with (
            sparing_nested_tensors(self.found().values(), self._notes),
            self._watcher,
            self._recorder,
        ):
            return self._fn(*args, **kwargs)

    def found(self) -> dict[int, Any]:
        """By id, the objects that the function can reach without its arguments."""
        known = (reach.objects.items() for reach in self._surroundings.reaches)
        return {key: value for key, (_, value) in itertools.chain.from_iterable(known)}

    def finish(
        self,
        result: Any,
        take_apart: TakeApart,
        trusted: Collection[str],
        holds_items: HoldsItems | None,
        also_used: Sequence[Tensor],
    ) -> tuple[Flat, Callable[..., Any], WholeGuard]:
        """The program, the function that makes the result from its outputs, and its guard.

        The guard also holds on to the tensors in `also_used`, which no operator may have taken.

        Raises:
            TraceError: No program can stand in for the call.
        """
        builder, results, notes = self._builder, self.results, self._notes
        plain, found = self._arguments.plain, self.found()
        self._surroundings.refuse_changes(notes.refusal)
        if notes.refusal is not None:
            raise notes.refusal
        build = results.take(result, found, take_apart)
        # With gradients off, a view of a parameter requires grad to no effect.
        if notes.has_grad_on and any(tensor.requires_grad for tensor in results.new_tensors):
            raise TraceError(NEEDS_GRADIENTS)
        outputs = [builder.node_of(tensor) for tensor in results.outputs]
        given, storages = set(map(id, plain)), set(map(storage_key, plain))
        held = (x for x in builder.attributes.values() if isinstance(x, Tensor))
        self.constants = [x for x in held if builder.is_external(x) and id(x) not in given]
        if any(id(x) not in found and storage_key(x) in storages for x in self.constants):
            raise TraceError("It makes an alias of an argument without an operator.")
        if notes.refusal is not None:
            raise notes.refusal
        kept = (x for x in results.kept if isinstance(x, Tensor))
        watched = {id(x): x for x in (*self.constants, *kept, *also_used)}
        guard = self._surroundings.guard(watched, holds_items)
        return flatten(builder.graph, builder.attributes, plain, outputs, trusted), build, guard
