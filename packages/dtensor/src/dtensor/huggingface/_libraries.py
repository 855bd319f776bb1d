"""The optional libraries, and the oldest release of each that has been tried."""

import importlib
import re
from typing import Any

_OLDEST = {"transformers": (5, 17), "accelerate": (1, 15), "peft": (0, 22)}


def require(name: str) -> Any:
    """Import one, or raise `ImportError` with the command that installs it."""
    oldest = ".".join(map(str, _OLDEST[name]))
    fix = f"Run `pip install '{name}>={oldest}'`."
    try:
        library = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ImportError(f"dtensor.huggingface needs {name}, which is missing. {fix}") from None
    if tuple(map(int, re.findall(r"\d+", library.__version__)[:2])) < _OLDEST[name]:
        raise ImportError(
            f"dtensor.huggingface needs {name} {oldest}, but this is {library.__version__}. {fix}"
        )
    return library
