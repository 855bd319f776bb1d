"""Tensor wrapper subclasses in a few lines."""

from subclass_core._dynamo import skip_dynamo
from subclass_core._errors import SubclassError
from subclass_core._fields import Transient
from subclass_core._torch import make_shell, set_geometry
from subclass_core._wrapper import WrapperTensor

__version__ = "0.1.0"

__all__ = [
    "SubclassError",
    "Transient",
    "WrapperTensor",
    "make_shell",
    "set_geometry",
    "skip_dynamo",
]
