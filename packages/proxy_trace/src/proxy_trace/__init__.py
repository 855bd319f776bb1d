"""A `make_fx` whose traces are right or refused."""

from proxy_trace._errors import TraceError
from proxy_trace._interpreter import DecompositionInterpreter
from proxy_trace._isolated import get_isolated_graphmodule
from proxy_trace._make_fx import make_fx

__version__ = "0.1.0"

__all__ = ["DecompositionInterpreter", "TraceError", "get_isolated_graphmodule", "make_fx"]
