"""What the compiler's disk cache must know, and cannot see in Dynamo's graph.

The cache maps that graph and its inputs to code which was traced through subclasses, decompositions
and backward formulas. Whatever those depend on has to be in the key.
"""

import functools
import hashlib
import io
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor

from subclass_core._torch import note_on_dynamo_graph


def add_to_cache_key(text: str) -> None:
    """Make `text` part of the disk cache's key for the graph that Dynamo is tracing, if it is.

    Call it from code that Dynamo runs and does not trace, such as `__tensor_unflatten__` or a fake
    kernel. At other times it does nothing.

    Args:
        text: A fact that the compiled code depends on, and that the graph does not show.
    """
    note_on_dynamo_graph(text)


def release_of(package: str) -> str:
    """Return a package's name, its `__version__`, and a digest of its Python source.

    Pass it to `add_to_cache_key`, and compiled code is not used again once the package changes.

    Args:
        package: The name of a package or module that has been imported.

    Raises:
        KeyError: No module of that name has been imported.
    """
    if (module := sys.modules.get(package)) is None:
        raise KeyError(f"{package!r} has not been imported. Pass the name that `import` takes.")
    return f"{package} {getattr(module, '__version__', None)} {_source_digest(module.__file__)}"


@functools.cache
def _source_digest(file: str | None) -> str:
    """A checkout changes between versions, too."""
    digest = hashlib.blake2b(digest_size=8)
    if file is not None and (path := Path(file)).is_file():
        for source in sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]:
            digest.update(source.read_bytes())
    return digest.hexdigest()


def releases_behind(cls: type) -> list[str]:
    """`release_of` each package that defines `cls` or one of its bases below `Tensor`."""
    bases = [base for base in cls.__mro__ if base not in Tensor.__mro__]
    packages = sorted({base.__module__.partition(".")[0] for base in bases})
    return [release_of(package) for package in packages if package in sys.modules]


def stable_hash(wrapper: Tensor) -> str:
    """A digest of all but a wrapper's values, which is the same in every process."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # Else the bytes depend on which equal objects are the same object.
    try:
        pickler.dump(_description(wrapper))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return uuid.uuid4().hex  # No entry is known to fit.
    return hashlib.blake2b(buffer.getvalue(), digest_size=16).hexdigest()


def _description(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    # Sizes may be symbols, which print as their names.
    geometry = repr((tuple(tensor.shape), tensor.stride(), tensor.storage_offset()))
    flags = (tensor.requires_grad, tensor.is_conj(), tensor.is_neg(), tensor.is_inference())
    outer = (geometry, str(tensor.dtype), str(tensor.device), flags)
    if not hasattr(tensor, "__tensor_flatten__"):
        return outer
    cls, (names, metadata) = type(tensor), tensor.__tensor_flatten__()
    inner = [(name, _description(getattr(tensor, name))) for name in names]
    return cls.__module__, cls.__qualname__, releases_behind(cls), outer, inner, metadata
