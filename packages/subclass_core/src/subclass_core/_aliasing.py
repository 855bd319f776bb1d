"""What an operator's schema says about views and writes, and making results agree with it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from subclass_core._fieldwise import shell_like
from subclass_core._internals import Operator, schema_of, share_storage
from subclass_core._torch import with_version_of


@dataclass(frozen=True)
class Argument:
    """Where to find one argument of a call."""

    position: int
    name: str

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[self.position] if self.position < len(args) else kwargs.get(self.name)


@dataclass(frozen=True)
class Aliasing:
    """The alias annotations of one operator."""

    written: tuple[Argument, ...]
    """The arguments that it writes to."""
    viewed: Argument | None
    """The argument that its results are views of."""
    returned: tuple[Argument | None, ...]
    """For each result, the written argument that it is, if any."""


NO_ALIASING = Aliasing((), None, ())


@functools.cache
def aliasing_of(op: Operator) -> Aliasing:
    schema = schema_of(op)
    written, by_alias_set, viewed = [], {}, None
    returns_alias = any(result.alias_info is not None for result in schema.returns)
    for position, parameter in enumerate(schema.arguments):
        if (alias := parameter.alias_info) is None:
            continue
        argument = Argument(position, parameter.name)
        if alias.is_write:
            written.append(argument)
            by_alias_set[frozenset(alias.before_set)] = argument
        elif returns_alias and viewed is None:
            viewed = argument
    returned = tuple(
        by_alias_set.get(frozenset(result.alias_info.before_set)) if result.alias_info else None
        for result in schema.returns
    )
    return Aliasing(tuple(written), viewed, returned)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in one argument or result. Schemas nest lists only one level deep."""
    items = value if isinstance(value, list | tuple) else (value,)
    return [item for item in items if isinstance(item, torch.Tensor)]


def _as_view_of(base: Any, view: Any) -> Any:
    if type(view) is not type(base):
        return view
    # A view is an inference tensor exactly when its base is; a new shell follows the mode.
    if view.is_inference() != base.is_inference():
        with torch.inference_mode(base.is_inference()):
            view = shell_like(type(view), view, vars(view))
    share_storage(view, base)
    _share_inner_versions(view, base)
    return view


def _share_inner_versions(view: Any, base: Any) -> None:
    """A compiled graph saves inner tensors, and must learn of a write through any alias."""
    fields, originals = vars(view), vars(base)
    for name, inner in fields.items():
        original = originals.get(name)
        if (
            type(inner) is torch.Tensor
            and isinstance(original, torch.Tensor)
            and inner is not original
        ):
            fields[name] = with_version_of(original, inner)


def correct_aliases(
    aliasing: Aliasing, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> Any:
    """Make views share their base's storage, and in-place operators return their argument."""
    if aliasing.viewed is not None:
        base = aliasing.viewed.of(args, kwargs)
        if isinstance(result, list | tuple):
            result = type(result)(_as_view_of(base, view) for view in result)
        else:
            result = _as_view_of(base, result)
    if not aliasing.written:
        return result
    returned = aliasing.returned
    if not returned:
        return None
    if len(returned) == 1:
        return result if returned[0] is None else returned[0].of(args, kwargs)
    return tuple(
        result[index] if argument is None else argument.of(args, kwargs)
        for index, argument in enumerate(returned)
    )
