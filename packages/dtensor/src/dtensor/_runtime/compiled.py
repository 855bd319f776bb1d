"""The interpreter in C++, and the methods that reach it before PyTorch's dispatcher.

Its functions take an operator and its arguments. They give NotImplemented for a call that has no
program yet, or that needs the interpreter in Python. Without the module, every call does.

One rule gives a method a shortcut: it has the name of an operator, and the dispatcher has been seen
to turn it into one call with the same arguments, and one tensor as its result. The method's key
then gets that call's program. It is taken only while autograd has no work and nothing listens.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor import _torch
from dtensor._caches import remember
from dtensor._layout.layout import Layout
from dtensor._planning.call import flattened
from dtensor._planning.record import Record, records
from dtensor._runtime.plain import keep_gradient_plain
from dtensor._runtime.program import Effect, Program, programs
from dtensor._runtime.sharded import Sharded
from dtensor._torch.frames import apparent_class
from funcol._internals import here
from subclass_core import make_shell

_Entry = Callable[[Any, tuple[Any, ...], Any], Any]


def _declined(op: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
    return NotImplemented


run: _Entry = _declined
enter: _Entry = _declined
"""For a call from the dispatcher: `run`, unless it is for a handler or has a data mesh."""
shortcut: _Entry = _declined
"""For a call ahead of autograd: `enter`, unless autograd has work or something listens."""
class_of: Callable[[Any], Any] = apparent_class
"""The dispatcher asks for `__class__` in every call, so the usual answer runs no Python."""
holds_items: Callable[[tuple[Any, ...], tuple[Any, ...]], bool] | None = None
"""The quick form of a captured step's guard."""

try:
    from dtensor import _interpreter
except ImportError:
    is_available = False
else:
    is_available, class_of, holds_items = True, _interpreter.class_of, _interpreter.holds_items
    run, enter, shortcut = _interpreter.run, _interpreter.enter, _interpreter.shortcut


def configure() -> None:
    if is_available:
        _interpreter.configure(
            {
                "programs": programs,
                "records": records,
                "sharded_class": Sharded._public,
                "tensor_class": Tensor,
                "parameter_class": torch.nn.Parameter,
                "layout_class": Layout,
                "record_class": Record,
                "generator_class": torch.Generator,
                "strided": torch.strided,
                "make_shell": make_shell,
                "share_storage": _torch.share_storage,
                "as_subclass": Tensor.as_subclass,
                "as_strided": Tensor.as_strided,
                "subscript": Tensor.__getitem__,
                "only_views": _torch.only_views,
                "increment_versions": _torch.increment_versions,
                "is_ordinary": _torch.is_ordinary,
                "here": here,
                "count_modes": _torch.count_dispatch_modes,
                "default_dtype": torch.get_default_dtype,
                "grad_enabled": torch.is_grad_enabled,
                "inference_enabled": torch.is_inference_mode_enabled,
                "skips_versions": _torch.skips_versions,
                "function_mode": _torch.function_mode_enabled,
                "listeners": _torch.LISTENERS,
                "forward_ad": _torch.forward_ad,
                "keep_gradient_plain": keep_gradient_plain,
                "learn": _learn,
                "apparent_class": apparent_class,
            }
        )
        Sharded._wrap = _interpreter.wrap  # type: ignore[method-assign, assignment]


def add_shortcuts(record: Record) -> None:
    """Wrap the methods that are named after an operator, once it has a program."""
    schema, name = record.schema, record.op.overloadpacket.__name__
    if not is_available or record.handler or schema.names[:1] != ("self",):
        return
    symbol = f"__i{name[:-1]}__" if schema.is_inplace else f"__{name}__"
    for each in (name, symbol, *record.methods):
        if isinstance(method := getattr(Sharded, each, None), types.MethodDescriptorType):
            setattr(Sharded, each, _interpreter.wrap_method(method, record.is_pointwise))


def _learn(key: Any, given: tuple[Any, Any], seen: tuple[Any, Any], program: Program) -> None:
    """Keep, for a method's arguments, what the dispatcher ran for the operator's."""
    args, kwargs = seen
    tensors = [arg for arg in flattened(given) if isinstance(arg, Tensor)]
    found: Program | None = program
    is_exact = program.effect is not Effect.VIEWS or _only_restrides(key[1], program, *given)
    if not (is_exact and _ignores_data_mesh(program, tensors)):
        found = None
    elif not _are_same(given, seen):
        # The binding has respelt them, as it makes a list of one dimension. Floats may vary.
        varies = any(isinstance(arg, Tensor | float) for arg in flattened((given[0][1:], given[1])))
        is_fixed = not (varies or kwargs) and type(program.results) is Layout
        found = program._replace(constants=program.constants or args[1:]) if is_fixed else None
    remember(programs, key, found)


def _ignores_data_mesh(program: Program, tensors: list[Any]) -> bool:
    """A program neither hands a data mesh on to a result, nor compares the ranks' own operands."""
    if all(getattr(tensor, "_data_mesh", None) is None for tensor in tensors):
        return True
    meshes = {tensor._layout.mesh if isinstance(tensor, Sharded) else None for tensor in tensors}
    return program.effect is Effect.UPDATES and len(meshes) == 1


def _only_restrides(method: Any, program: Program, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether `as_strided` gives the same view: one that autograd tracks, unlike `detach`'s."""
    base, view = args[0]._layout, program.results
    if type(view) is not Layout or view.dtype != base.dtype or base.dtype.is_complex:
        return False
    with torch.inference_mode(False), _torch.unobserved():
        blank = torch.empty_strided(base.shape, base.stride, dtype=base.dtype, device="meta")
        return _torch.view_base(method(blank, *args[1:], **kwargs)) is blank


def _are_same(given: Any, seen: Any) -> bool:
    if isinstance(given, dict) and isinstance(seen, dict):
        return list(given) == list(seen) and all(_are_same(given[n], seen[n]) for n in given)
    if isinstance(given, list | tuple) and isinstance(seen, list | tuple):
        return len(given) == len(seen) and all(map(_are_same, given, seen))
    is_number = type(given) in (int, float) and type(given) is type(seen)
    return given is seen or (is_number and given == seen)
