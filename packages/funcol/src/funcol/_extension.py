"""Loads the compiled engine, which an installation may lack."""

import importlib
import os
from typing import TYPE_CHECKING

from funcol._errors import BackendError

__all__ = ["engine", "instruction_set", "why_missing"]

# Empty when the engine is there.
why_missing = ""

if TYPE_CHECKING:
    from funcol import _engine as engine
else:
    try:
        engine = importlib.import_module("funcol._engine")
    except ImportError as error:
        engine = None
        why_missing = str(error)


def instruction_set() -> str:
    """Return the best instruction set that this CPU runs, or the one that FUNCOL_ISA names."""
    supported = engine.instruction_sets()
    chosen = os.environ.get("FUNCOL_ISA") or supported[0]
    if chosen not in supported:
        raise BackendError(
            f"FUNCOL_ISA={chosen} is not among the instruction sets that the engine can use on "
            f"this CPU. Unset it, or choose from {supported}."
        )
    return chosen
