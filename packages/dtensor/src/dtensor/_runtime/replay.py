"""Recipes for calls that only unwrap, run one local function and wrap.

A small compiled module carries them out, in a fraction of the time that Python takes. Its two
`run` functions take a call as (tag, any_float, args, kwargs). They return its result; or None if
it has no recipe yet; or False if it is to go the ordinary way. Without the module, all calls do.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dtensor._layout.launch import get_rank
from dtensor._planning.cache import new_table, remember
from dtensor._torch import LISTENERS, forward_ad, is_ordinary, share_storage
from subclass_core import make_shell


class Recipe(NamedTuple):
    function: Callable[..., Any]
    layouts: Any
    """A layout, a tuple of them, or None for a result that stays plain."""
    is_view: bool = False
    shape: tuple[int, ...] | None = None
    """If given, `function` gets the first local tensor and this, not the call's arguments."""


def _declined(*call: Any) -> Any:
    return False


run: Callable[..., Any] = _declined
run_if_unobserved: Callable[..., Any] = _declined
"""`run`, unless gradients are on or a mode is: for calls that have not met the dispatcher."""

try:
    from dtensor import _replay
except ImportError:
    is_compiled = False
else:
    is_compiled, run, run_if_unobserved = True, _replay.run, _replay.run_if_unobserved

_recipes = new_table()
_thread = threading.local()


def configure(cls: type) -> None:
    if is_compiled:
        shells = (cls, torch.Tensor, make_shell, share_storage, torch.strided)
        queries = (is_ordinary, torch.get_default_dtype, LISTENERS, forward_ad)
        _replay.configure(_recipes, *shells, *queries)


def learn(call: tuple[Any, ...], find: Callable[[], Recipe | None]) -> None:
    """Keep for `call`, on this thread, the recipe that `find` gives."""
    if is_compiled and (key := _replay.key_of(*call)) is not None:
        remember(_recipes, key, find() or False)


def check_rank() -> None:
    """Recipes are kept by thread, so they go when a new process group changes a thread's rank."""
    if getattr(_thread, "rank", rank := get_rank()) != rank:
        _recipes.clear()
    _thread.rank = rank


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """For a while in which this thread is another rank: no recipe passes in or out."""
    _recipes.clear()
    try:
        yield
    finally:
        _recipes.clear()
