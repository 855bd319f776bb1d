"""A `make_fx` whose traces are right or refused."""

from proxy_trace._errors import TraceError
from proxy_trace._make_fx import make_fx

__version__ = "0.1.0"

__all__ = ["TraceError", "make_fx"]
