"""Matches a call with a function's parameters, however its arguments are spelled."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import torch

from proxy_trace._checks import same_value
from proxy_trace._errors import TraceError
from proxy_trace._specs import mismatch
from subclass_core._internals import pytree

_ANY_CALL = inspect.Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


@dataclass(frozen=True)
class CallForm:
    """The parameters that the example call gave, and the containers that each held."""

    signature: inspect.Signature
    structures: dict[str, pytree.TreeSpec]
    paths: tuple[str, ...]
    """For each leaf, how the function would refer to it, such as `batch['ids']`."""

    @staticmethod
    def of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "CallForm":
        try:
            signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
            signature.bind(*args, **kwargs)
        except (TypeError, ValueError):
            # A built-in has no signature, and a decorator may accept other arguments.
            signature = _ANY_CALL
        bare = [p.replace(annotation=Parameter.empty) for p in signature.parameters.values()]
        signature = inspect.Signature(bare)
        structures, paths = {}, []
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            leaves, structures[name] = pytree.tree_flatten(value)
            paths += _paths(name, value, len(leaves))
        return CallForm(signature, structures, tuple(paths))

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any], check: bool) -> list[Any]:
        """The leaves of a call, in the example's order."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TraceError(f"The traced function takes {self.signature}: {error}.") from None
        if check:
            for name in bound.arguments.keys() - self.structures.keys():
                default = self.signature.parameters[name].default
                value = bound.arguments[name]
                if value is not default and not _same_default(value, default):
                    raise TraceError(
                        f"`{name}` was left out when the function was traced, so the graph holds "
                        "only for its default. Trace again with this argument."
                    )
        bound.apply_defaults()
        result = []
        for name, expected in self.structures.items():
            leaves, structure = pytree.tree_flatten(bound.arguments[name])
            if structure != expected:
                raise mismatch(name, "the structure", _outline(expected), _outline(structure))
            result += leaves
        return result

    def with_leaves(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example call, spelled as it was, with other leaves."""
        bound, start = self.signature.bind(*args, **kwargs), 0
        for name, structure in self.structures.items():
            end = start + structure.num_leaves
            bound.arguments[name] = pytree.tree_unflatten(leaves[start:end], structure)
            start = end
        by_name = {**bound.arguments, **bound.kwargs}
        return bound.args[: len(args)], {name: by_name[name] for name in kwargs}


def _same_default(value: Any, default: Any) -> bool:
    has_tensor = any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(value))
    return not has_tensor and same_value(value, default)


def _paths(name: str, value: Any, count: int) -> list[str]:
    try:
        return [name + pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(value)]
    except ValueError:  # A container type that was registered without keys.
        return [f"{name}[{index}]" for index in range(count)]


def _outline(structure: pytree.TreeSpec) -> str:
    return str(pytree.treespec_pprint(structure))
