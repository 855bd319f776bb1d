"""Finding the writes that a program makes to a local tensor by itself, with no DTensor."""

from typing import final

import torch
from torch import Tensor

import funcol
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._moves.control import Control
from dtensor._moves.runs import run_of
from dtensor._torch import unrecorded, version_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# No other collective has this shape, so a rank that is elsewhere is told apart.
_ROLL_CALL = (1, 1, 1, 1, 1, 1, 7)


@final
class Watch:
    """The state of a local tensor at one moment. A tracer's stand-in never changes."""

    def __init__(self, local: Tensor) -> None:
        self._local, self._values = local, None
        if type(local) in (Tensor, torch.nn.Parameter) and run_of(local).has_values:
            with unrecorded():
                self._version, self._values = version_of(local), local.clone()

    def has_changed(self, *, by_value: bool) -> bool:
        """Only values show a write through `.data` or NumPy, or one to an inference tensor."""
        if self._values is None:
            return False
        if version_of(self._local) != self._version:
            return True
        if not by_value or (self._local.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        with unrecorded():
            return not torch.equal(_bits(self._local), _bits(self._values))


def _bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def confirm_on_all_ranks(mesh: DeviceMesh) -> None:
    """Check that the other ranks have found a write too, before any of them acts on it."""
    if mesh.get_coordinate() is None or mesh.size() == 1:
        return
    control = Control("agreeing on a local write", mesh.ranks)
    with unrecorded():
        try:
            control.send("all_reduce", torch.zeros(_ROLL_CALL, dtype=torch.int8))
        except funcol.CollectiveError as error:
            raise ShardingError(
                "This rank has written to a DTensor's local tensor, and an alias that took "
                "communication must follow, but not every rank has come to that point. Make the "
                "write on all ranks or on the DTensor itself, or clone() the alias."
            ) from error
