"""Reads a class's annotations as fields, and an instance's fields as tensors and metadata."""

import inspect
import sys
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar, get_origin

import torch

from subclass_core._errors import SubclassError

_T = TypeVar("_T")
_TRANSIENT = "subclass_core.Transient"

Transient: TypeAlias = Annotated[_T, _TRANSIENT]
"""Annotates a per-instance attribute that is not flattened, saved or copied.

It needs a default, and is no argument of the constructor: `cache: Transient[dict | None] = None`.
"""


@dataclass(frozen=True)
class Fields:
    """The fields of one class, in order of declaration, its bases' first.

    Whether a field is an inner tensor or metadata is read from its value. So an annotation is
    never evaluated, and may name a class that is local, or imported only for type checking.
    """

    names: tuple[str, ...] = ()
    transient: frozenset[str] = frozenset()

    def extended_by(self, cls: type) -> "Fields":
        """These fields and those that the body of `cls` declares."""
        names, transient = dict.fromkeys(self.names), set(self.transient)
        for name, annotation in inspect.get_annotations(cls).items():
            qualifier = _qualifier(annotation, cls)
            if qualifier == "ClassVar":
                continue
            if hasattr(torch.Tensor, name):
                raise SubclassError(
                    f"{cls.__name__}.{name} would hide torch.Tensor.{name}. Rename the field."
                )
            if qualifier != "Transient":
                names[name] = None
            elif hasattr(cls, name):
                transient.add(name)
            else:
                raise SubclassError(
                    f"{cls.__name__}.{name} is transient, so copies start without it, but it has "
                    f"no default. Give it one in the class body: `{name}: Transient[...] = None`."
                )
        return Fields(tuple(name for name in names if name not in transient), frozenset(transient))

    def bind(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Match a constructor's arguments with the fields, as a dataclass does."""
        values = dict(zip(self.names, args, strict=False))
        if len(args) > len(self.names):
            raise self._bad_call(cls, f"got {len(args)} positional arguments")
        for name in kwargs:
            if name in values:
                raise self._bad_call(cls, f"got two values for {name!r}")
            if name not in self.names:
                raise self._bad_call(cls, f"has no field {name!r}")
        for name in self.names[len(args) :]:
            if name not in kwargs and not hasattr(cls, name):
                raise self._bad_call(cls, f"got no value for {name!r}")
            values[name] = kwargs[name] if name in kwargs else getattr(cls, name)
        for name, value in values.items():
            if _holds_tensor(value):
                raise SubclassError(
                    f"{cls.__name__}.{name} is a {type(value).__name__} that holds tensors, which "
                    "tracing and `.to()` would not see. Give each tensor a field of its own."
                )
        return values

    def split(self, wrapper: torch.Tensor) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """The inner tensors of `wrapper`, and its metadata (an absent tensor counts as such)."""
        tensors, metadata = {}, {}
        for name in self.names:
            value = getattr(wrapper, name)
            if isinstance(value, torch.Tensor):
                tensors[name] = value
            else:
                metadata[name] = value
        return tensors, metadata

    def _bad_call(self, cls: type, problem: str) -> SubclassError:
        name = cls.__name__
        return SubclassError(f"{name} {problem}. Call it as {name}({', '.join(self.names)}).")


def _qualifier(annotation: object, cls: type) -> str | None:
    """Which of `ClassVar` and `Transient` wraps the annotation, if either."""
    if isinstance(annotation, str):
        path = annotation.strip("'\" ").partition("[")[0].split(".")
        if path[-1] in ("ClassVar", "Transient"):
            return path[-1]
        # It may have been imported under another name.
        annotation = getattr(sys.modules.get(cls.__module__), path[0], None)
    if annotation is ClassVar or get_origin(annotation) is ClassVar:
        return "ClassVar"
    if get_origin(annotation) is Annotated and _TRANSIENT in getattr(
        annotation, "__metadata__", ()
    ):
        return "Transient"
    return None


def _holds_tensor(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(
        isinstance(item, torch.Tensor) or _holds_tensor(item) for item in value
    )
