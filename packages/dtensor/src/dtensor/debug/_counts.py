"""Counting the collectives that a piece of code runs."""

import contextlib
import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, final

from torch import Tensor

import funcol
from dtensor._layout.placement import Placement
from dtensor._moves.events import CommEvent, Event, listening
from dtensor._planning.call import flattened
from dtensor._tensor import DTensor
from dtensor._torch import DispatchMode, Operator, is_traced, without_modes
from dtensor.debug._counting.reports import as_data, as_table
from dtensor.debug._counting.scopes import Scope, Scopes
from dtensor.debug._origins import Origin, Origins
from subclass_core import skip_dynamo

_NAMESPACES = (
    *("funcol_native", "funcol_legacy", "c10d"),
    *("c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
)
_SILENT = ("wait_tensor", "_wrap_tensor_autograd", "check_for_nan")
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
_SYNONYMS = {
    "all_gather_tensor": "all_gather_into_tensor",
    "shard_dim_alltoall": "all_to_all_single",
}


def _name_of(key: Any) -> Any:
    name = getattr(getattr(key, "overloadpacket", key), "__name__", key)
    return _SYNONYMS.get(name, name)


def _detached(tensor: Tensor) -> Tensor:
    """A mode may outlive its job, and then no operator runs on a DTensor."""
    return tensor.detach() if funcol.is_initialized() or not isinstance(tensor, DTensor) else tensor


@final
class Counts(Counter[str]):
    """Counts by a collective's name. An operator, ours or PyTorch's, also serves as a key."""

    def __getitem__(self, key: Any) -> int:
        return super().__getitem__(_name_of(key))

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(_name_of(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(_name_of(key), default)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        named = {_name_of(key): count for key, count in other.items() if count}
        return named == {name: count for name, count in self.items() if count}

    def __ne__(self, other: object) -> bool:
        return not self == other


@final
class CommDebugMode(DispatchMode):
    """A context that counts this rank's collectives, in all and by module, forward and backward.

    Entering it again starts from zero. It counts those of `funcol` and of `torch.distributed`.

    Attributes:
        comm_counts: What `get_comm_counts` returns.

    Example:
        >>> import torch, dtensor, funcol
        >>> from dtensor.debug import CommDebugMode
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     x = dtensor.ones(4, 4, device_mesh=mesh, placements=[dtensor.Shard(0)])
        ...     with CommDebugMode() as mode:
        ...         (x * 2).sum(0).full_tensor()
        ...     return mode.get_comm_counts()
        >>> funcol.simulate(rank, 2)
        [Counts({'all_reduce': 1}), Counts({'all_reduce': 1})]
    """

    only_counts = True
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._contexts = contextlib.ExitStack()
        self._reset()

    def _reset(self) -> None:
        self.comm_counts = Counts()
        self._last_resorts: Counter[str] = Counter()
        self._origins, self._scopes = Origins(), Scopes()
        self._is_open = False

    def get_comm_counts(self) -> Counts:
        """How often each collective ran, by its operator's name, such as "all_reduce".

        Returns:
            A `Counter`. An operator, ours or PyTorch's, also serves as a key.
        """
        return self.comm_counts

    def get_total_counts(self) -> int:
        """How many collectives ran."""
        return self.comm_counts.total()

    def get_last_resort_counts(self) -> Counter[str]:
        """How often each operator gathered its operands for want of a sharding rule."""
        return self._last_resorts

    @property
    def comm_module_counts(self) -> dict[str, dict[str, Counts]]:
        """By module, the "forward" and "backward" counts, those of what it called included."""
        found: dict[str, dict[str, Counts]] = {}
        for scope in self._scopes.root.with_children():
            passes = found.setdefault(scope.name, {"forward": Counts(), "backward": Counts()})
            for name, counts in passes.items():
                counts.update(scope.collectives[name])
        return found

    def get_parameter_info(self) -> dict[str, dict[str, Tensor]]:
        """By module that ran, its own parameters, detached."""
        with without_modes():
            return {
                scope.name: {name: _detached(p) for name, p in scope.parameters.items()}
                for scope in self._current().with_children()
                if scope.parameters
            }

    def get_sharding_info(self) -> dict[str, tuple[Placement, ...]]:
        """The placements of those parameters that are DTensors, as by "MLP.up.weight"."""
        return {
            f"{scope.name}.{name}": placements
            for scope in self._current().with_children()
            for name, placements in scope.placements.items()
        }

    def generate_comm_debug_tracing_table(self, noise_level: int = 3) -> str:
        """The modules as an indented tree, each with its collectives and operators by pass.

        Args:
            noise_level: 0 gives the collectives; 1 adds parameters and the operators on DTensors;
                2 those on plain tensors; 3 views and casts.

        Raises:
            TypeError: `noise_level` is not an integer.
        """
        return as_table(as_data(self._current(), noise_level))

    def log_comm_debug_tracing_table_to_file(
        self, file_name: str | os.PathLike[str] = "comm_mode_log.txt", noise_level: int = 3
    ) -> None:
        """Write the text of `generate_comm_debug_tracing_table` to a file.

        Args:
            file_name: The file to write. Each rank that calls needs one of its own.
            noise_level: As for `generate_comm_debug_tracing_table`.

        Raises:
            TypeError: `noise_level` is not an integer.
        """
        table = self.generate_comm_debug_tracing_table(noise_level)
        Path(file_name).write_text(table, encoding="utf-8")

    def generate_json_dump(
        self, file_name: str | os.PathLike[str] = "comm_mode_log.json", noise_level: int = 3
    ) -> None:
        """Write the tree of modules as JSON, with the keys that PyTorch's viewer reads.

        Args:
            file_name: The file to write. Each rank that calls needs one of its own.
            noise_level: As for `generate_comm_debug_tracing_table`.

        Raises:
            TypeError: `noise_level` is not an integer.
        """
        tree = as_data(self._current(), noise_level)
        Path(file_name).write_text(json.dumps(tree, indent=4), encoding="utf-8")

    def _current(self) -> Scope:
        if self._is_open:
            for scope in self._scopes.root.with_children():
                scope.read_parameters()
        return self._scopes.root

    def __enter__(self) -> Self:
        self._reset()
        self._is_open = True
        self._contexts.enter_context(listening(self._note))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._contexts.close()
        # Read now: while a module runs, `fully_shard` shows it gathered copies.
        self._current()
        self._is_open = False

    def __repr__(self) -> str:
        return f"CommDebugMode(get_total_counts()={self.get_total_counts()})"

    def _note(self, event: Event) -> None:
        if isinstance(event, CommEvent) and event.is_last_resort:
            self._last_resorts[event.cause] += 1

    def _count(self, name: str, origin: Origin) -> None:
        self.comm_counts[name] += 1
        which = "forward" if origin.phase == "forward" else "backward"
        for scope in self._scopes.of(origin).with_parents():
            scope.collectives[which][name] += 1

    @skip_dynamo
    def on_undispatched_collective(self, name: str) -> None:
        """Count a collective that is not an operator. A "funcol" process group calls this.

        Args:
            name: The collective's name, such as "all_reduce".
        """
        self._count(name, self._origins.locate(name))

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        operands = flattened((args, kwargs))
        origin = self._origins.note_operator(func, operands)
        self._scopes.of(origin).add_operator(func, operands, origin.phase)
        if isinstance(func, Operator):
            if any(hasattr(kind, "__tensor_flatten__") for kind in types):
                return NotImplemented  # A DTensor, or what may wrap one, runs with this mode on.
            if func.namespace in _NAMESPACES and (name := _name_of(func)) not in _SILENT:
                self._count(name, origin)
        elif str(func) in _CONTROL_FLOW and not is_traced():
            args = tuple(functools.partial(self._watch, a) if callable(a) else a for a in args)
        return func(*args, **kwargs)

    def _watch(self, branch: Callable[..., Any], *args: Any) -> Any:
        """Control flow runs its branches with no mode on."""
        super().__enter__()  # type: ignore[no-untyped-call]
        try:
            return branch(*args)
        finally:
            super().__exit__(None, None, None)  # type: ignore[no-untyped-call]
