"""Counting the collectives that a piece of code runs."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self, final

from dtensor._runtime.oversight import Notice, listening
from dtensor._tensor import DTensor
from dtensor._torch import Operator, TorchDispatchMode

_NAMESPACES = ("funcol_native", "funcol_legacy", "c10d", "_c10d_functional")


@final
class Counts(Counter[str]):
    """Counts by a collective's name. An operator of either back end also serves as a key."""

    def __missing__(self, key: Any) -> int:
        name = getattr(getattr(key, "overloadpacket", key), "__name__", None)
        return 0 if name is None else self[name]


@final
class CommDebugMode(TorchDispatchMode):
    """A context that counts this rank's collectives, those of backward passes included.

    Example:
        >>> with CommDebugMode() as mode:
        ...     model(tokens)
        >>> mode.get_comm_counts()
        Counts({'all_reduce': 4})
    """

    only_counts = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = Counts()
        self._last_resorts: Counter[str] = Counter()
        self._contexts = contextlib.ExitStack()

    def get_comm_counts(self) -> Counts:
        """How often each collective ran, by its operator's name, such as "all_reduce"."""
        return self._counts

    def get_total_counts(self) -> int:
        """How many collectives ran."""
        return self._counts.total()

    def get_last_resort_counts(self) -> Counter[str]:
        """How often each operator gathered its operands for want of a sharding rule."""
        return self._last_resorts

    def __enter__(self) -> Self:
        self._counts, self._last_resorts = Counts(), Counter()
        self._contexts.enter_context(listening(self._note))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._contexts.close()

    def _note(self, notice: Notice) -> None:
        if notice.is_last_resort:
            self._last_resorts[notice.cause] += 1

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator under the mode imports Dynamo.

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # The DTensor then runs with this mode still on.
        name = func.overloadpacket.__name__
        if func.namespace in _NAMESPACES and name != "wait_tensor":
            self._counts[name] += 1
        return func(*args, **(kwargs or {}))
