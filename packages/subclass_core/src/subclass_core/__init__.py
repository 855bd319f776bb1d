"""Tensor wrapper subclasses in a few lines."""

from subclass_core._cache_keys import add_to_cache_key, release_of
from subclass_core._compiled_calls import wrap_compiled_graph
from subclass_core._dynamo import skip_dynamo
from subclass_core._errors import SubclassError
from subclass_core._fields import Transient
from subclass_core._fingerprints import Fingerprint
from subclass_core._torch import make_shell, set_geometry
from subclass_core._wrapper import WrapperTensor
from subclass_core._written_inputs import count_written_inputs

__version__ = "0.3.0"

__all__ = [
    "Fingerprint",
    "SubclassError",
    "Transient",
    "WrapperTensor",
    "add_to_cache_key",
    "count_written_inputs",
    "make_shell",
    "release_of",
    "set_geometry",
    "skip_dynamo",
    "wrap_compiled_graph",
]
