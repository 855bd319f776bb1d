"""The claims that a call makes, and the labels that it gives.

`packages/dtensor/interpreter/labels.h` does the same for a usual `Step`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import torch
from torch import Tensor

from dtensor._layout.launch import get_rank
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import common_mesh, fits
from dtensor._moves.runs import run_of
from dtensor._planning.call import flattened
from dtensor._planning.record import Record
from dtensor._runtime.claims import claim, claim_lifted, claim_replicas
from dtensor._runtime.labels import active_ledger, carrying, label_of, relabel
from dtensor._runtime.sharded import Sharded
from dtensor._torch import Operator
from funcol._internals import Label, derive

_T = TypeVar("_T")
_OPTIONS = frozenset([int, bool, complex, str, type(None), torch.dtype])


class Step(NamedTuple):
    """What the calls of one program do to labels."""

    salt: int
    """A hash of the operator and its options; 0 if the result stands for the operand."""
    ranks: tuple[int, ...]
    what: str
    is_usual: bool
    """Whether all DTensors are on the mesh, each plain tensor and float is claimed singly, and
    nothing but the result is written to."""
    may_send: bool
    """Whether the kernel may make a collective."""
    mesh: DeviceMesh


@functools.cache
def _name_of(op: Operator) -> tuple[str, int]:
    return str(op), crc32(str(op).encode())


def salt_of(op: Operator, items: Sequence[Any]) -> int:
    """A hash of an operator and of the options among its flattened arguments. It is not 0."""
    options = [item if type(item) in _OPTIONS else ... for item in items]
    return crc32(repr(options).encode(), _name_of(op)[1]) or 1


def step_of(record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> Step | None:
    """None if no other rank makes the call with this one."""
    items, cls = flattened((args, kwargs)), Sharded._public
    meshes = [item._layout.mesh for item in items if type(item) is cls]
    mesh = common_mesh(meshes) if meshes else None
    if mesh is None or len(mesh.ranks) == 1 or mesh.coordinate_of(get_rank()) is None:
        return None
    what, salt = _name_of(record.op)[0], 0 if record.keeps_label else salt_of(record.op, items)
    is_usual = meshes.count(mesh) == len(meshes)
    if len(record.schema.written) > record.schema.is_inplace:
        is_usual = False
    if is_usual and (values := [x for x in items if type(x) is not cls and _is_value(x)]):
        is_usual = list(map(id, values)) == list(map(id, _claimed(record, args, kwargs)))
    return Step(salt, mesh.ranks, what, is_usual, False, mesh)


def _is_value(item: Any) -> bool:
    return type(item) is float or (isinstance(item, Tensor) and not isinstance(item, Sharded))


def _claimed(record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The plain tensors and floats that the call reads. One that it writes stays the rank's own."""
    if record.schema.is_view:
        return []
    cls, found = Sharded._public, []
    unread = (*record.schema.written, *unread_in(record, kwargs))
    for name, given in (*zip(record.schema.names, args, strict=False), *kwargs.items()):
        if isinstance(given, (list, tuple)) and given and type(given[0]) is float:
            found.append(sum(given, 0.0))  # An optimizer has a step size for each parameter.
        elif name not in unread:
            items = given if isinstance(given, (list, tuple)) else (given,)
            found += [item for item in items if type(item) is not cls and _is_value(item)]
    return found


def unread_in(record: Record, kwargs: dict[str, Any]) -> tuple[str, ...]:
    """The arguments that may hold anything, as those from `torch.empty` do."""
    is_ignored = record.overwrites or record.is_blank or kwargs.get("beta") == 0
    return (*record.ignores, *record.schema.outs, *record.schema.names[:is_ignored])


def label_call(
    step: Step, record: Record, args: Sequence[Any], kwargs: dict[str, Any]
) -> Label | None:
    """Make the claims of a call that is about to run, and return its label."""
    if (ledger := active_ledger()) is None:
        return None
    cls, labels = Sharded._public, []
    operands = [item for item in flattened((args, kwargs)) if type(item) is cls]
    for tensor in operands:
        if tensor._is_doubted and _is_read(tensor, record, args, kwargs):
            claim_replicas(tensor)
        if tensor._layout.mesh is step.mesh or tensor._layout.mesh == step.mesh:
            labels.append(label_of(tensor))
        elif fits(tensor._layout.mesh, step.mesh) and _is_read(tensor, record, args, kwargs):
            claim_lifted(ledger, tensor, step.mesh, step.what)
            labels.append(ledger.now())
    is_kept = not step.salt and labels and labels.count(labels[0]) == len(labels)
    label = labels[0] if is_kept else derive(step.salt, *labels)
    if values := _claimed(record, args, kwargs):
        run = run_of(operands[0]._local_tensor)
        for value in values:
            label = claim(ledger, run, value, step.ranks, step.what, label)
    return label


def _is_read(tensor: Sharded, record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """What is written to may be filled piece by piece, and is looked at when it is next read."""
    given, unread = record.schema.named(args, kwargs), unread_in(record, kwargs)
    spared = flattened([given.get(name) for name in (*unread, *record.schema.written)])
    return not record.schema.is_view and not any(tensor is each for each in spared)


def label_results(
    step: Step, label: Label, record: Record, args: Sequence[Any], kwargs: Any, result: Any
) -> None:
    cls, schema, first = Sharded._public, record.schema, args[0] if args else None
    if schema.written:
        given = schema.named(args, kwargs)
        made = flattened([given.get(name) for name in schema.written])
        made += [] if all(schema.returned) else flattened(result)
    else:
        made = flattened(result)
    is_alone = len(made) == 1 and not isinstance(result, list | tuple)
    memory = first._memory if type(first) is cls and not schema.written else None
    for index, tensor in enumerate(made):
        if type(tensor) is not cls:
            continue
        if memory is not None and tensor._memory is memory:
            assert first is not None, "it has the memory"
            is_same = not step.salt or tensor._layout is first._layout  # As after `view_as`.
            tensor._path = (
                first._path if is_same else (first._path * 31 + step.salt + index) % 2**32
            )
            if first._is_doubted:
                tensor._is_doubted = True
        elif tensor._layout.mesh is step.mesh or tensor._layout.mesh == step.mesh:
            relabel(tensor, label if is_alone else derive(index, label))


def labelled(
    step: Step | None, record: Record, way: Callable[..., _T], args: Sequence[Any], kwargs: Any
) -> _T:
    """`way(op, args, kwargs)`, with its claims before it and its results labelled."""
    if step is None or (label := label_call(step, record, args, kwargs)) is None:
        return way(record.op, args, kwargs)
    result = carrying(label, step.ranks, way, record.op, args, kwargs)
    label_results(step, label, record, args, kwargs, result)
    return result
