"""The names of collectives in `torch.profiler`. Callers first test whether one is running."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from funcol._calls import Call, Kind
from funcol._torch import profiler_range
from funcol._transports.interface import Finish

T = TypeVar("T")

_NAMES = {kind: f"funcol::{kind.value}" for kind in Kind}
_NAMES[Kind.ALL_GATHER] = "funcol::all_gather_into_tensor"


def profiled(step: Callable[[Call, Tensor], T], call: Call, tensor: Tensor, group: str) -> T:
    """Run a transport's `step`. A profile with shapes also gets the input, its bytes and group."""
    details: dict[str, Any] = {"group": group, "bytes": tensor.nbytes}
    with profiler_range(_NAMES[call.kind], [tensor], details):
        return step(call, tensor.contiguous())


def profiled_wait(finish: Finish) -> Tensor:
    with profiler_range("funcol::wait_tensor"):
        return finish()
