"""Bounded caches of what planning has worked out."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

LIMIT = 4096

_tables: list[dict[Any, Any]] = []
_functions: list[Any] = []
# While the tables are off: an item for each `turned_off` that is open, and what each table held.
_holders: list[None] = []
_set_aside: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
_switching = threading.Lock()


def new_table() -> dict[Any, Any]:
    """A cache of what follows from the rules. It is keyed by metadata, and holds no tensor."""
    _tables.append({})
    return _tables[-1]


def remember(table: dict[Any, _T], key: object, value: _T) -> _T:
    if _holders:
        return value
    # Starting afresh needs no lock and no bookkeeping on a hit, and what is in use soon returns.
    if len(table) >= LIMIT:
        table.clear()
    try:
        table[key] = value
    except TypeError:  # A symbolic size cannot be hashed.
        return value
    return value


def recall(table: dict[Any, _T], key: object) -> _T | None:
    try:
        return table.get(key)
    except TypeError:
        return None


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """Plan every call afresh, in the whole process: the tables are empty, and learn nothing.

    Tests compare repeated calls with such a call. Afterwards the tables are as warm as before.
    """
    with _switching:
        _holders.append(None)
        if len(_holders) == 1:
            for table in _tables:
                _set_aside.append((table, table.copy()))
                table.clear()
    try:
        yield
    finally:
        with _switching:
            _holders.pop()
            while _set_aside and not _holders:
                table, held = _set_aside.pop()
                table.update(held)


def forget_all() -> None:
    _set_aside.clear()
    for table in _tables:
        table.clear()
    for function in _functions:
        function.cache_clear()


def cached(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """`functools.lru_cache`, except that calls with a symbolic size go past it."""
    stored: Any = functools.lru_cache(maxsize=LIMIT)(fn)
    _functions.append(stored)

    @functools.wraps(fn)
    def lookup(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return stored(*args, **kwargs)  # type: ignore[no-any-return]
        except TypeError:  # If it came from `fn`, it comes again.
            pass
        return fn(*args, **kwargs)

    return lookup
