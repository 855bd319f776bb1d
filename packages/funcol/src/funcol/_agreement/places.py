"""Where in a user's program a call is made: the line, and the module of its model."""

import sys
import traceback
import weakref
from typing import NamedTuple

from torch import nn

from funcol._check import origin, user_line
from subclass_core._internals import MODULE_CALL


class Place(NamedTuple):
    line: str
    modules: list[weakref.ref[nn.Module]]
    """Those that are running, innermost first."""

    def __str__(self) -> str:
        alive = [module for each in self.modules if (module := each()) is not None]
        if not alive:
            return self.line
        paths = (path for path, module in alive[-1].named_modules() if module is alive[0])
        path, kind = next(paths, ""), type(alive[0]).__name__
        return f"{self.line}, in the module " + (f"{path!r} ({kind})" if path else kind)


def present_place() -> Place:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = [weakref.ref(f.f_locals["self"]) for f in frames if f.f_code is MODULE_CALL]
    return Place(origin.line or user_line(), modules)
