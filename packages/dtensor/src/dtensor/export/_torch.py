"""The private PyTorch names that only exporting needs, each with its reason.

Written against torch 2.13. They come with Dynamo and SymPy, which an export has loaded already.
"""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram

from dtensor._layout.sizes import SYMBOLS
from subclass_core._internals import FakeTensorMode, Operator, pytree, schema_of
from subclass_core._internals import expression_of as expression_of

# Some higher-order operators take the structure of their arguments as an attribute (2.7+).
TreeSpec = pytree.TreeSpec


def forked_fake_mode(values: list[Any]) -> Any:
    """A fake mode that knows all that the mode of `values` does about its symbols (2.4+).

    What is assumed about them later stays out of the original, which has no public way to copy.
    """
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = torch._guards.detect_fake_mode(values)
    env: Any = ShapeEnv() if mode is None or mode.shape_env is None else copy.copy(mode.shape_env)
    for name, value in list(vars(env).items()):
        if isinstance(value, dict | list | set):
            vars(env)[name] = copy.copy(value)
    # These refer to the original, or are asserted in its graph already.
    env.fake_tensor_cache, env.deferred_runtime_asserts, env.frozen = {}, {}, False
    # Loading adds the ranges of derived dimensions, which follow from those of their symbols.
    env.var_to_range = {key: limits for key, limits in env.var_to_range.items() if key.is_Symbol}
    return FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)


def number_for(mode: Any, expression: Any, like: Any = None) -> Any:
    """The symbolic number of `mode` for `expression`: an integer, or one of the type of `like`."""
    from torch.fx.experimental.sym_node import SymNode

    kind, python = (torch.SymInt, int) if like is None else (type(like), like.node.pytype)
    if expression.is_Boolean or expression.is_Relational:
        kind, python = torch.SymBool, bool
    if not expression.free_symbols:
        return python(expression)
    # A node works out its example value from those of its symbols (2.3+).
    return kind(SymNode(expression, mode.shape_env, python, None))


def assumptions_of(mode: Any) -> list[Any]:
    """Every condition on symbols that code under `mode` has relied on, oldest first (2.1+)."""
    return [guard.expr for guard in mode.shape_env.guards]


def depends_on_data(value: Any) -> bool:
    """Whether a number, or a tensor's shape, has a symbol that only the values decide (2.3+)."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return isinstance(value, (torch.Tensor, *SYMBOLS)) and bool(free_unbacked_symbols(value))


def is_mutating(target: Any) -> bool:
    """Whether a node's target is an operator that declares a write (2.0+)."""
    return isinstance(target, Operator) and schema_of(target).is_mutable


def keep_input_checks(source: ExportedProgram, target: ExportedProgram) -> None:
    """A loaded program has the conditions on its inputs only as text (2.9+)."""
    target._guards_code = list(source._guards_code)
