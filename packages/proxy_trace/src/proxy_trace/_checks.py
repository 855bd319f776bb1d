"""Graph nodes that check, during a replay, an assumption that depends on data."""

from typing import Any

import torch
from torch.fx.node import has_side_effect

from proxy_trace._errors import TraceError
from proxy_trace._torch import expect


def same_value(first: Any, second: Any) -> bool:
    """Equality under which 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if first is second:
        return True
    if isinstance(first, list) and isinstance(second, list):  # FX has a list type of its own.
        first, second = tuple(first), tuple(second)
    if type(first) is not type(second):
        return False
    if isinstance(first, float | complex):
        return repr(first) == repr(second)
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(same_value, first, second))
    return bool(first == second)


@has_side_effect
def check_value(value: Any, expected: Any, where: str) -> None:
    """Raise unless a number that the function read is the one that it read when traced."""
    if isinstance(value, torch.fx.Proxy):  # Unpickling a graph traces its code.
        value.tracer.create_proxy("call_function", check_value, (value, expected, where), {})
    elif not same_value(value, expected):
        raise TraceError(
            f"The trace assumed that a tensor holds {expected!r}, but it holds {value!r}.\n"
            f"  at {where}\nTrace again with these inputs, or keep the value in a tensor."
        )


@has_side_effect
def check_shape(tensor: Any, expected: list[int], where: str) -> None:
    """Raise unless a result whose shape depends on data has the shape that it had when traced."""
    if isinstance(tensor, torch.fx.Proxy):
        tensor.tracer.create_proxy("call_function", check_shape, (tensor, expected, where), {})
    elif list(tensor.shape) != list(expected):
        raise TraceError(
            f"A shape that depends on data was {list(expected)} when traced, but is "
            f"{list(tensor.shape)}.\n  at {where}\n"
            "Trace again with these inputs, or mask with torch.where, which keeps the shape."
        )


@has_side_effect
def check_condition(holds: Any, condition: str, where: str) -> None:
    """Raise unless what an operator required of a number that depends on data is true."""
    if isinstance(holds, torch.fx.Proxy):
        holds.tracer.create_proxy("call_function", check_condition, (holds, condition, where), {})
    elif isinstance(holds, torch.SymBool):  # Another trace is running this graph.
        expect(holds)
    elif not holds:
        raise TraceError(
            f"The trace assumed {condition} of a length or a value that depends on data, and "
            f"these inputs break that.\n  near {where}\n"
            "Mask with torch.where, which keeps the shape."
        )
