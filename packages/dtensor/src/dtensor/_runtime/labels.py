"""Labels, by which ranks know that they mean the same tensor. `funcol._agreement` compares them.

A new tensor gets one of its own. A result's follows from its operator and its operands' labels,
and a write gives a new one to all aliases.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from zlib import crc32

from torch import Tensor
from torch.nn import Parameter

from dtensor._caches import cached
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._runtime.sharded import Sharded
from funcol._internals import OPAQUE, Label, Ledger, derive, here

_T = TypeVar("_T")
_REAL = (Tensor, Parameter)


def active_ledger() -> Ledger | None:
    ledger = here.ledger
    return ledger if ledger is not None and ledger.is_on else None


def label_of(tensor: Sharded) -> Label:
    label = tensor._label if tensor._memory is None else tensor._memory.label
    return derive(tensor._path, label) if tensor._path else label


def relabel(tensor: Sharded, label: Label) -> None:
    if tensor._memory is None:
        tensor._label = label
    else:
        tensor._memory.label = label


def born(tensor: _T, *numbers: Any) -> _T:
    """Give a DTensor that comes from no other, or only from `numbers`, a label of its own."""
    if not isinstance(tensor, Sharded) or (ledger := active_ledger()) is None:
        return tensor
    if type(tensor.__dict__.get("_local_tensor")) in _REAL:
        label, ranks = ledger.new_label(*_kind_and_salt(tensor._layout)), tensor._layout.mesh.ranks
        for number in numbers:
            if isinstance(number, int | float) and len(ranks) > 1 and ledger.rank in ranks:
                label = ledger.expect_equal(float(number), ranks, "dtensor.full", label)
        relabel(tensor, label)
    return tensor


@cached
def _kind_and_salt(layout: Layout) -> tuple[int, int]:
    kind = (layout.mesh.ranks, [type(placement) for placement in layout.placements], layout.ndim)
    return crc32(repr(kind).encode()), crc32(repr(layout).encode())


def make_opaque(result: _T) -> _T:
    """For a result that a rank under no dispatch mode would have computed by other operators."""
    if isinstance(result, Sharded):
        relabel(result, derive(0, label_of(result), OPAQUE))
    return result


def carrying(label: Label, ranks: tuple[int, ...], send: Callable[..., _T], /, *args: Any) -> _T:
    """`send(*args)`, whose collectives among `ranks` carry what has this label."""
    outer, here.subject = here.subject, (label, ranks)
    try:
        return send(*args)
    finally:
        here.subject = outer


def sending_all(
    tensors: Sequence[Sharded], mesh: DeviceMesh, send: Callable[..., _T], /, *args: Any
) -> _T:
    """The same for several, on meshes that hold the ranks of `mesh`."""
    if active_ledger() is None:
        return send(*args)
    return carrying(derive(0, *map(label_of, tensors)), mesh.ranks, send, *args)
