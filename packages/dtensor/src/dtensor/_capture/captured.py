"""A captured function, whose every call is a replay, a trace or the function's own."""

import contextlib
import functools
import gc
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, final

import torch
from torch.compiler import is_dynamo_compiling

from dtensor._capture import tensors
from dtensor._capture.program import Miss, Program
from dtensor._capture.switches import SWITCHES, is_watched
from dtensor._capture.table import Table
from dtensor._capture.uses import Uses
from dtensor._errors import CaptureWarning
from dtensor._moves.runs import Capturing, capturing, present_capture
from dtensor._runtime.sharded import Sharded
from funcol._internals import Ledger, here
from proxy_trace import TraceError
from proxy_trace._internals import Arguments, Recording, StateChangedError

_MOST_REASONS = 16


class Counts(NamedTuple):
    """What has become of this rank's calls, and how many programs it has now."""

    traces: int
    replays: int
    eager_calls: int
    programs: int


@final
class Captured:
    """What `capture` returns. A copy or a pickle of it has the function, and no program."""

    def __init__(self, function: Callable[..., Any], max_programs: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._max_programs = function, max_programs
        self._tables: dict[int | None, Table] = {}
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, (self._function, self._max_programs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def counts(self) -> Counts:
        """How many of this rank's calls were traced, replayed and run eagerly."""
        table = self._table()
        return Counts(table.traces, table.replays, table.eager_calls, len(table))

    def reset(self) -> None:
        """Drop this rank's programs, and with them the tensors that they keep alive."""
        self._table().clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        table = self._table()
        if is_watched():
            return self._eager(table, args, kwargs)
        try:
            arguments = Arguments(tensors, args, kwargs)
        except TraceError as error:
            self._say(str(error))
            return self._eager(table, args, kwargs)
        key = (*arguments.key, *[switch() for switch in SWITCHES])
        reason, is_stale = "Each of its calls has other shapes or Python arguments.", False
        for program in table.programs.get(key, ()):
            if type(result := program.replay(arguments)) is not Miss:
                table.note_replay(program)
                return result
            reason, is_stale = result.reason, is_stale or result.is_stale
        if is_stale:
            table.drop_stale()
        is_in_graph = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not is_in_graph and table.may_trace(key):
            with _without_collection():
                return self._trace(table, key, arguments, args, kwargs)
        if not is_in_graph and not table.is_refused(key):
            self._say(f"It has been traced too often for the replays that came of it. {reason}", "")
        return self._eager(table, args, kwargs)

    def _table(self) -> Table:
        """Simulated ranks may share a function."""
        ledger = here.ledger
        table = self._tables.get(rank := None if ledger is None else ledger.rank)
        if table is None or table.ledger is not ledger:
            table = self._tables[rank] = Table(ledger, self._max_programs)
        return table

    def _eager(self, table: Table, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        table.eager_calls += 1
        if present_capture() is None:
            _note_detour(table)
        with capturing():
            return self._function(*args, **kwargs)

    def _trace(
        self,
        table: Table,
        key: Hashable,
        arguments: Arguments,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        table.traces += 1
        recording = Recording(self._function, arguments, lambda *call: uses.note(*call))
        uses, before = Uses([*arguments.objects, *recording.found().values()]), _surfaces(arguments)
        with capturing() as notes, _tracing(table.ledger):
            notes.meet = uses.meet
            result = recording.run(args, kwargs)
        table.is_sharded |= bool(uses.met or uses.hashes)
        try:
            _require_replayable(notes, before != _surfaces(arguments))
            table.add(key, Program(recording, arguments, result, uses, notes.confirmed))
        except Exception as error:  # The call is done and right, whatever becomes of its trace.
            _note_detour(table)
            reason = (
                error
                if isinstance(error, TraceError)
                else f"No program came of its trace: {error!r}"
            )
            if table.note_refusal(key, may_pass=isinstance(error, StateChangedError)):
                self._say(str(reason), stacklevel=4)
        return result

    def _say(self, reason: str, kind: str | None = None, stacklevel: int = 3) -> None:
        kind = reason if kind is None else kind
        if kind not in self._said and len(self._said) < _MOST_REASONS:
            self._said.add(kind)
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            warnings.warn(f"{name} runs eagerly. {reason}", CaptureWarning, stacklevel)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A trace makes so many objects that collections of the whole heap would take half its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _tracing(ledger: Ledger | None) -> Iterator[None]:
    if ledger is not None:
        ledger.traces += 1
    try:
        yield
    finally:
        if ledger is not None:
            ledger.traces -= 1


def _note_detour(table: Table) -> None:
    """Its DTensors have labels that a replay would not have given them."""
    if table.is_sharded and table.ledger is not None:
        calls = table.traces + table.replays + table.eager_calls
        table.ledger.detours = hash((table.ledger.detours, calls))


def _surfaces(arguments: Arguments) -> list[Any]:
    """What a function can change with no operator: PyTorch's switches, and a tensor's fields."""
    return [switch() for switch in SWITCHES] + [
        (
            tensor.requires_grad,
            [(name, id(value)) for name, value in tensors.attributes_of(tensor).items()],
            isinstance(tensor, Sharded) and (tensor._layout, id(tensor._local_tensor)),
        )
        for tensor in arguments.objects
        if isinstance(tensor, torch.Tensor)
    ]


def _require_replayable(notes: Capturing, has_changed_surface: bool) -> None:
    if notes.refusal is not None:
        raise TraceError(notes.refusal)
    if has_changed_surface:
        raise TraceError("It changes a global mode, or an argument's attributes or requires_grad.")
