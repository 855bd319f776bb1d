"""Making an error that one rank's values cause an error on all ranks.

After such an operator, the ranks that may have seen different values exchange one number. That
is no part of the program's communication: modes do not see it, and strict mode leaves it out.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import torch
from torch import Tensor

import funcol
from dtensor._layout.layout import lengths_left
from dtensor._moves.events import ControlCollective, declare, is_predicting, is_strict
from dtensor._moves.runs import Run, run_of
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.plan import Plan
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Factor
from dtensor._torch import is_faking, unrecorded
from dtensor._torch.symbols import size_hint

# A class comes before those that it derives from.
_CLASSES = (
    *(torch.linalg.LinAlgError, torch.OutOfMemoryError, NotImplementedError),  # type: ignore[attr-defined]
    *(IndexError, ValueError, TypeError, ZeroDivisionError, RuntimeError),
)


def value_check_of(call: Call) -> ValueCheck | None:
    check = call.record.value_check
    return check if check is not None and check.when(call) else None


def is_real_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is a real one, and not a stand-in of a tracer or a compiler."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta and not is_faking()


def is_readable(tensor: Tensor) -> bool:
    """Whether a call may branch on the values of `tensor`: no graph would keep the branch."""
    return is_real_tensor(tensor) and run_of(tensor) is Run.REAL


def doubtful_dims(plan: Plan) -> list[int]:
    """The mesh dimensions along which one rank may raise while another does not."""
    call = plan.call
    if plan.signature is None or (check := value_check_of(call)) is None:
        return []
    if call.mesh.device_type != "cpu" and not check.on_any_device:
        return []
    dims = {
        mesh_dim
        for slot, target in zip(call.slots, plan.targets, strict=True)
        if slot.name in check.arguments.split()
        for mesh_dim, placement in enumerate(target.placements)
        if not placement.is_replicate()
    }
    # A rank with no work checks nothing, unless the rule's local function runs there too.
    dims.update(dims_with_empty_parts(plan, apart_from=plan.signature.when or ()))
    return sorted(mesh_dim for mesh_dim in dims if call.mesh.shape[mesh_dim] > 1)


def dims_with_empty_parts(plan: Plan, apart_from: Collection[Factor] = ()) -> list[int]:
    """The mesh dimensions that divide a factor of which some rank gets nothing."""
    dims: list[int] = []
    for factor, chain in plan.splits.items():
        lengths = lengths_left(chain, 0, size_hint(plan.sizes[factor]), plan.call.mesh.shape)
        if factor not in apart_from and 0 in map(size_hint, lengths):
            dims += [mesh_dim for mesh_dim, _ in chain]
    return dims


@final
class Agreeing:
    """Runs `kernel`. If it raises on any rank of `group`, all raise the first one's error."""

    def __init__(
        self, kernel: Callable[..., Any], plan: Plan, share: Share, group: Sequence[int]
    ) -> None:
        self.kernel, self.share, self.group = kernel, share, list(group)
        self.slot, self.device = plan.call.slots[0], plan.call.mesh.device_type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = run_of(self.slot.get(args, kwargs))
        if is_strict() or run in (Run.TRACED, Run.META):
            return self.kernel(*args, **kwargs)
        # A rank that has raised will not come to the kernel's own collectives.
        self.share.before_collective = self._agree
        try:
            result = self.kernel(*args, **kwargs)
        except Exception as error:
            if self.share.before_collective is not None:
                self._agree(error)
            raise
        if self.share.before_collective is not None:
            self._agree()
        return result

    def _agree(self, error: Exception | None = None) -> None:
        self.share.before_collective = None
        own, count = self.group.index(funcol.get_rank()), len(self.group)
        if is_predicting():
            self._declare("all_reduce", 1)
            return
        with unrecorded():
            first = self._least([count if error is None else own])[0]
            if first == count:
                return
            kind, text = self._told(first, error if first == own else None)
        if first != own:
            told = kind(text)
            told.add_note(f"Raised for the values on rank {self.group[first]}.")
            raise told from error

    def _told(self, source: int, error: Exception | None) -> tuple[type[Exception], str]:
        kinds = (place for place, kind in enumerate(_CLASSES) if isinstance(error, kind))
        data = list(str(error).encode())
        place, length = self._from(source, [next(kinds, -1), len(data)])
        data = self._from(source, [*(data if error is not None else [0] * length), 0])
        return _CLASSES[place], bytes(data[:length]).decode()

    def _declare(self, kind: str, count: int) -> None:
        declare(ControlCollective("agreeing on errors", kind, (count,), torch.int64, self.group))

    def _least(self, numbers: list[int]) -> list[int]:
        self._declare("all_reduce", len(numbers))
        own = torch.tensor(numbers, device=self.device)
        return funcol.wait_tensor(funcol.all_reduce(own, "min", self.group)).tolist()

    def _from(self, source: int, numbers: list[int]) -> list[int]:
        self._declare("broadcast", len(numbers))
        own = torch.tensor(numbers, device=self.device)
        return funcol.wait_tensor(funcol.broadcast(own, source, self.group)).tolist()
