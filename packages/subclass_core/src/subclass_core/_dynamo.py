"""Keeps Dynamo from compiling the frames through which PyTorch enters a subclass."""

from typing import Any, TypeVar

from subclass_core._errors import SubclassError
from subclass_core._internals import skip_code

_Function = TypeVar("_Function")

_ENTRY_POINTS = (
    "__new__",
    "__init__",
    "__torch_dispatch__",
    "__tensor_flatten__",
    "__tensor_unflatten__",
    "__coerce_tangent_metadata__",
    "__coerce_same_metadata_as_tangent__",
    "__repr__",
    "__deepcopy__",
    "__reduce_ex__",
    "assign_data",
)


def skip_dynamo(fn: _Function) -> _Function:
    """Mark `fn` so that Dynamo compiles neither it nor its callees as frames of their own.

    Code that Dynamo is already tracing can still inline `fn`. Marking does not import Dynamo.

    Args:
        fn: A function, or a static or class method.

    Returns:
        `fn` itself, so a call costs nothing more.

    Raises:
        SubclassError: `fn` is not written in Python.
    """
    if not _mark(fn):
        raise SubclassError(
            f"skip_dynamo needs a Python function, but got {fn!r}. "
            "Apply it to the `def` itself, below any other decorator."
        )
    return fn


def skip_entry_points(cls: type) -> None:
    """Mark the entry points of `cls`, also those that it takes from a mixin."""
    for name in _ENTRY_POINTS:
        method = getattr(cls, name, None)
        # A decorator's wrapper shares its code with unrelated functions, so it is left alone.
        while hasattr(method, "__wrapped__"):
            method = method.__wrapped__  # type: ignore[union-attr]
        _mark(method)


def _mark(fn: Any) -> bool:
    code = getattr(getattr(fn, "__func__", fn), "__code__", None)
    if code is not None:
        skip_code(code)
    return code is not None
