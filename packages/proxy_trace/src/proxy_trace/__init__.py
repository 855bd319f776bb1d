"""A `make_fx` whose traces are right or refused."""

# `_make_fx` runs the function in `_recording`, which builds a `_graph`. The result is a `_module`,
# whose `_convention` checks each call. Pickled graphs name the modules of that last part, so those
# cannot move.

from proxy_trace._errors import TraceError
from proxy_trace._interpreter import DecompositionInterpreter
from proxy_trace._isolated import get_isolated_graphmodule
from proxy_trace._make_fx import make_fx
from proxy_trace._state.snapshot import PythonState

__version__ = "0.3.0"

__all__ = [
    "DecompositionInterpreter",
    "PythonState",
    "TraceError",
    "get_isolated_graphmodule",
    "make_fx",
]
