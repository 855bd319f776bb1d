"""Recipes for calls that only unwrap, run one local function and wrap.

A small compiled module carries them out, in a fraction of the time that Python takes. Its two
`run` functions take a call as (tag, any_float, args, kwargs). They return its result; or None if
it has no recipe yet; or False if it is to go the ordinary way. Without the module, all calls do.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dtensor._caches import new_table, remember
from dtensor._layout.launch import get_rank
from dtensor._planning.call import flattened
from dtensor._torch import (
    LISTENERS,
    forward_ad,
    increment_versions,
    is_ordinary,
    kernel_of,
    share_storage,
)
from subclass_core import make_shell, skip_dynamo

aten = torch.ops.aten


class Recipe(NamedTuple):
    function: Callable[..., Any]
    layouts: Any
    """A layout, a tuple of them, or None for a result that stays plain."""
    is_view: bool = False
    rest: tuple[Any, ...] | None = None
    """If given, `function` gets the first local tensor and these, not the call's arguments."""


def view_as_shape(layout: Any, shape: Sequence[int]) -> Recipe:
    """The recipe for a view whose local tensor has `shape`."""
    return Recipe(torch.Tensor.view, layout, True, tuple(shape) or ((),))


# These functions take their operators' arguments, and read them in half the time.
_BINDINGS = {
    id(kernel_of(op)): getattr(torch, op.overloadpacket.__name__)
    for op in (
        *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
        *(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.cat.default),
        *(aten.sum.dim_IntList, aten.mean.dim),
        *(aten.t.default, aten.transpose.int, aten.permute.default),
    )
}


def _declined(*call: Any) -> Any:
    return False


run: Callable[..., Any] = _declined
run_if_unobserved: Callable[..., Any] = _declined
"""`run`, unless autograd or a mode would listen: for calls that have not met the dispatcher."""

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
        state = (torch.get_default_dtype, torch.is_grad_enabled, torch.is_inference_mode_enabled)
        _replay.configure(_recipes, *shells, is_ordinary, *state, LISTENERS, forward_ad)


def add_shortcut(
    name: str,
    find: Callable[..., Recipe | None],
    *,
    any_float: bool = False,
    is_view: bool = False,
    writes: bool = False,
    veto: Callable[[], bool] | None = None,
) -> None:
    """Have a method of the configured class try a recipe first, unless `veto()` is true.

    `find` gets the arguments and the result of a call that went the ordinary way. A method that
    `writes` to its tensor may also have keywords, which `find` then gets in place of the result.
    """

    @skip_dynamo
    def teach(args: tuple[Any, ...], kwargs: dict[str, Any] | None, result: Any) -> None:
        second = (kwargs or {}) if writes else result
        learn((name, any_float, args, kwargs), lambda: find(args, second), writes=writes)

    if is_compiled:
        method = getattr(torch.Tensor, name)
        options = (any_float, veto, increment_versions if writes else None, is_view)
        _replay.add_shortcut(name, method.__doc__, method, teach, *options)


def learn(
    call: tuple[Any, ...], find: Callable[[], Recipe | None], *, writes: bool = False
) -> None:
    """Keep for `call`, on this thread, the recipe that `find` gives."""
    if is_compiled and (key := _replay.key_of(*call)) is not None:
        recipe = None if _needs_data_mesh(call[2:], writes) else find()
        if recipe and (binding := _BINDINGS.get(id(recipe.function))):
            recipe = Recipe(binding, *recipe[1:])
        remember(_recipes, key, recipe or False)


def _needs_data_mesh(arguments: Any, writes: bool) -> bool:
    """A recipe neither hands a data mesh on to a result, nor compares the ranks' own operands."""
    tensors = [arg for arg in flattened(arguments) if isinstance(arg, torch.Tensor)]
    if all(getattr(tensor, "_data_mesh", None) is None for tensor in tensors):
        return False
    return not writes or len({getattr(tensor, "device_mesh", None) for tensor in tensors}) > 1


def check_rank() -> int:
    """The caller's rank. Recipes are kept by thread, so they go if a new job has changed it."""
    if getattr(_thread, "rank", rank := get_rank()) != rank:
        _recipes.clear()
    _thread.rank = rank
    return rank


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """For a while in which this thread is another rank: no recipe passes in or out."""
    _recipes.clear()
    try:
        yield
    finally:
        _recipes.clear()
