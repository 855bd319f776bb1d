"""A `make_fx` whose traces are right or refused."""

# `_make_fx` runs the function in `_recording`, which builds a `_graph`. The result is a `_module`,
# whose `_convention` checks each call. Pickled graphs name the modules of that last part, so those
# cannot move.

import importlib
from typing import TYPE_CHECKING

from proxy_trace._errors import TraceError
from proxy_trace._state.snapshot import PythonState

if TYPE_CHECKING:
    from proxy_trace._interpreter import DecompositionInterpreter
    from proxy_trace._isolated import get_isolated_graphmodule
    from proxy_trace._make_fx import make_fx

__version__ = "0.3.0"

__all__ = [
    "DecompositionInterpreter",
    "PythonState",
    "TraceError",
    "get_isolated_graphmodule",
    "make_fx",
]

# The tracer is most of the package, and a program that only infers a plan does not need it.
_LATER = {
    "DecompositionInterpreter": "_interpreter",
    "get_isolated_graphmodule": "_isolated",
    "make_fx": "_make_fx",
}


def __getattr__(name: str) -> object:
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_LATER]
