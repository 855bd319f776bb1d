"""Making an error that one rank's values cause an error on all ranks.

After such an operator, the ranks that may have seen different values exchange one number, in a
control collective. Strict mode leaves it out.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, final

import torch

import funcol
from dtensor._layout.layout import lengths_left
from dtensor._moves.control import Control
from dtensor._moves.events import is_strict
from dtensor._moves.runs import Run, run_of
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.plan import Plan
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Factor
from dtensor._torch.symbols import size_hint

# A class comes before those that it derives from.
_CLASSES = (
    *(torch.linalg.LinAlgError, torch.OutOfMemoryError, NotImplementedError),  # type: ignore[attr-defined]
    *(IndexError, ValueError, TypeError, ZeroDivisionError),
)


def value_check_of(call: Call) -> ValueCheck | None:
    check = call.record.value_check
    return check if check is not None and check.when(call) else None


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
        self.slot = plan.call.slots[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = run_of(self.slot.get(args, kwargs))
        if is_strict() or run in (Run.TRACED, Run.META):
            return self.kernel(*args, **kwargs)
        # A rank that has raised will not come to the kernel's own collectives.
        self.share.before_collective = functools.partial(self._agree, run)
        try:
            result = self.kernel(*args, **kwargs)
        except Exception as error:
            if self.share.before_collective is not None:
                self._agree(run, error)
            raise
        if self.share.before_collective is not None:
            self._agree(run)
        return result

    def _agree(self, run: Run, error: Exception | None = None) -> None:
        self.share.before_collective = None
        kind = next((kind for kind in _CLASSES if isinstance(error, kind)), RuntimeError)
        own = None if error is None else (kind, str(error))
        first = Control("agreeing on errors", self.group, run).failure(own)
        if first is not None and run.has_values and self.group[first.place] != funcol.get_rank():
            told = first.kind(first.text)
            told.add_note(f"Raised for the values on rank {self.group[first.place]}.")
            raise told from error
