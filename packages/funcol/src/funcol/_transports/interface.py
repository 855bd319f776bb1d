"""What every transport offers."""

import abc
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from funcol._calls import Call

# Waits for a collective that has been started, and returns its result.
Finish = Callable[[], Tensor]

# From a request and a tensor to the collective's result; or to None, with nothing done.
Repeater = Callable[[Any, Tensor], Tensor | None]


def can_share(one: Tensor, other: Tensor, rank: int) -> bool:
    """Whether two contiguous tensors are apart, or the same, or one is part `rank` of the other."""
    part, whole = (one, other) if one.nbytes <= other.nbytes else (other, one)
    offset = part.data_ptr() - whole.data_ptr()
    own = 0 if part.nbytes == whole.nbytes else rank * part.nbytes
    return offset == own or not -part.nbytes < offset < whole.nbytes


class Transport(abc.ABC):
    """One rank's connection to one group.

    Inputs are plain contiguous tensors, and have been read when a method returns. Results are
    fresh and contiguous.
    """

    # Whether another thread may run its calls, which rules out a process group of the user's.
    can_overlap = False

    @abc.abstractmethod
    def run(self, call: Call, tensor: Tensor) -> Tensor:
        """Carry out a collective."""

    def run_into(self, call: Call, tensor: Tensor, out: Tensor) -> None:
        """Carry out a collective whose result goes to `out`, a contiguous tensor of its shape.

        The two may overlap as `can_share` allows.
        """
        out.data.copy_(self.run(call, tensor))

    def start(self, call: Call, tensor: Tensor) -> Finish:
        """Begin a collective. A transport that cannot work in the background does it all now."""
        result = self.run(call, tensor)
        return lambda: result

    def repeater(
        self, group: object, calls: dict[Hashable, Call], conditions: tuple[object, ...]
    ) -> Repeater | None:
        """Return a quicker way to run the group's known calls while `conditions` hold, if any."""
        return None

    def close(self) -> None:  # noqa: B027 (most transports own nothing)
        """Leave the group, so that no peer waits for this rank."""
