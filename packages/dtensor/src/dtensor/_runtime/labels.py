"""Telling funcol what the ranks must agree on: which tensor is which, and what counts as equal.

A result's label follows from its operator and its operands' labels, and a write gives a new one to
all aliases. A plain operand is claimed to be equal on the mesh. So is, at its first use, a replica
that the program has supplied. Any other DTensor is then equal on its replicas by induction.

`packages/dtensor/interpreter/labels.h` does the same for a usual `Step`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import torch
from torch import Tensor
from torch.nn import Parameter

import funcol
from dtensor._caches import cached
from dtensor._layout.launch import get_rank, has_no_peers
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import common_mesh, root_of
from dtensor._moves.runs import Run, run_of
from dtensor._planning.call import flattened
from dtensor._planning.record import Record
from dtensor._runtime.sharded import Sharded
from dtensor._torch import (
    FakeTensor,
    FunctionalTensor,
    Operator,
    is_ordinary,
    unrecorded,
    version_of,
)
from dtensor._torch.dynamo import nodes_and_values
from funcol._internals import (
    ANONYMOUS,
    OPAQUE,
    Label,
    Ledger,
    confirm,
    derive,
    expect_equal_in_graph,
    here,
)
from subclass_core import skip_dynamo, wrap_compiled_graph

_T = TypeVar("_T")
_REAL = (Tensor, Parameter)


class Step(NamedTuple):
    """What the calls of one program do to labels."""

    salt: int
    """A hash of the operator and its integers; 0 if the result stands for the operand."""
    ranks: tuple[int, ...]
    what: str
    is_usual: bool
    """Whether all DTensors are on the mesh, each plain tensor and float is claimed singly, and
    nothing but the result is written to."""
    may_send: bool
    """Whether the kernel may make a collective."""
    mesh: DeviceMesh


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
    is_real = isinstance(tensor, Sharded) and type(vars(tensor).get("_local_tensor")) in _REAL
    if isinstance(tensor, Sharded) and is_real and (ledger := active_ledger()) is not None:
        label, ranks = ledger.new_label(*_kind_and_salt(tensor._layout)), tensor._layout.mesh.ranks
        for number in numbers if len(ranks) > 1 and ledger.rank in ranks else ():
            if isinstance(number, int | float):
                label = ledger.expect_equal(float(number), ranks, "dtensor.full", label)
        relabel(tensor, label)
    return tensor


@cached
def _kind_and_salt(layout: Layout) -> tuple[int, int]:
    kind = (layout.mesh.ranks, [type(placement) for placement in layout.placements], layout.ndim)
    return crc32(repr(kind).encode()), crc32(repr(layout).encode())


# Operators


@functools.cache
def _name_of(op: Operator) -> tuple[str, int]:
    return str(op), crc32(str(op).encode())


def step_of(record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> Step | None:
    """None if no other rank makes the call with this one."""
    items, cls = flattened((args, kwargs)), Sharded._public
    meshes = [item._layout.mesh for item in items if type(item) is cls]
    mesh = common_mesh(meshes) if meshes else None
    if mesh is None or len(mesh.ranks) == 1 or mesh.coordinate_of(get_rank()) is None:
        return None
    what, salt = _name_of(record.op)
    integers = [item for item in items if isinstance(item, int)]
    salt = 0 if record.keeps_label else hash((salt, *integers)) % 2**32 or 1
    is_usual = meshes.count(mesh) == len(meshes)
    if len(record.schema.written) > record.schema.is_inplace:
        is_usual = False
    if is_usual and (values := [item for item in items if _is_value(item)]):
        is_usual = list(map(id, values)) == list(map(id, _claimed(record, args, kwargs)))
    return Step(salt, mesh.ranks, what, is_usual, False, mesh)


def _is_value(item: Any) -> bool:
    return type(item) is float or (isinstance(item, Tensor) and not isinstance(item, Sharded))


def _claimed(record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The plain tensors and floats that the call reads. One that it writes stays the rank's own."""
    if record.schema.is_view:
        return []
    unread, found = (*record.schema.written, *_unread(record, kwargs)), []
    for name, given in (*zip(record.schema.names, args, strict=False), *kwargs.items()):
        if isinstance(given, list | tuple) and given and type(given[0]) is float:
            found.append(sum(given, 0.0))  # An optimizer has a step size for each parameter.
        elif name not in unread:
            found += filter(_is_value, given if isinstance(given, list | tuple) else (given,))
    return found


def _unread(record: Record, kwargs: dict[str, Any]) -> tuple[str, ...]:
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
        elif root_of(tensor._layout.mesh) == step.mesh and _is_read(tensor, record, args, kwargs):
            _claim_lifted(ledger, tensor, step)
            labels.append(ledger.now())
    is_kept = not step.salt and labels and labels.count(labels[0]) == len(labels)
    label = labels[0] if is_kept else derive(step.salt, *labels)
    if values := _claimed(record, args, kwargs):
        run = run_of(operands[0]._local_tensor)
        for value in values:
            label = _claim(ledger, run, value, step.ranks, step.what, label)
    return label


def _is_read(tensor: Sharded, record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """What is written to may be filled piece by piece, and is looked at when it is next read."""
    given, unread = record.schema.named(args, kwargs), _unread(record, kwargs)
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
            tensor._path = (
                (first._path * 31 + step.salt + index) % 2**32 if step.salt else first._path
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


def make_opaque(result: _T) -> _T:
    """For a result that a rank under no dispatch mode would have computed by other operators."""
    if isinstance(result, Sharded):
        relabel(result, derive(0, label_of(result), OPAQUE))
    return result


# Claims


def _claim(
    ledger: Ledger,
    run: Run,
    value: Any,
    ranks: Any,
    what: str,
    beside: Label,
    is_whole: bool = True,
) -> Label:
    if type(value) is float:
        return ledger.expect_equal(value, ranks, what, beside) if run.has_values else beside
    if isinstance(value, funcol.AsyncCollectiveTensor):
        value = funcol.wait_tensor(value)
    if type(value) not in (*_REAL, FakeTensor, FunctionalTensor) or value.is_meta:
        return beside
    if run is Run.REAL and type(value) in _REAL and is_ordinary(value):
        return ledger.expect_equal(value, ranks, what, beside, is_whole)
    if not run.is_recorded or value.is_sparse:
        return beside
    wrap_compiled_graph(labelling_graph)
    # Queries, keys and values have one input. A stand-in of the compiler's serves one graph.
    if vars(value).get("_claimed") != (claim := (ranks, version_of(value))):
        expect_equal_in_graph(value.detach(), list(ranks), what)
    if type(value) is FunctionalTensor:
        vars(value)["_claimed"] = claim
    return derive(0, beside, OPAQUE, ledger.now())


def claim_replicas(tensor: Sharded) -> None:
    """Claim that the replicas of a tensor whose parts the program has supplied are equal."""
    tensor._is_doubted, layout = False, tensor._layout
    copies = [m for m, placement in enumerate(layout.placements) if placement.is_replicate()]
    if (ledger := active_ledger()) is not None:
        _claim_part(ledger, tensor, layout.mesh, copies, "DTensor.from_local, or as a gradient,")


def _claim_lifted(ledger: Ledger, tensor: Sharded, step: Step) -> None:
    """A tensor on a sub-mesh counts as replicated along the other dimensions."""
    _, own = tensor._layout.mesh.origin or (None, ())
    if not any(placement.is_partial() for placement in tensor._layout.placements):
        others = [m for m in range(step.mesh.ndim) if m not in own]
        _claim_part(ledger, tensor, step.mesh, others, step.what)


def _claim_part(
    ledger: Ledger, tensor: Sharded, mesh: DeviceMesh, mesh_dims: list[int], what: str
) -> None:
    coordinate, local = mesh.coordinate_of(ledger.rank), tensor._current()
    if coordinate is not None and math.prod(mesh.shape[m] for m in mesh_dims) > 1:
        ranks, run = mesh.ranks_along(coordinate, mesh_dims), run_of(local)
        own = tensor._label if tensor._memory is None else tensor._memory.label
        relabel(tensor, _claim(ledger, run, local, ranks, what, own, is_whole=False))


# Collectives and reads


def carrying(label: Label, ranks: tuple[int, ...], send: Callable[..., _T], /, *args: Any) -> _T:
    """`send(*args)`, whose collectives among `ranks` carry what has this label."""
    outer, here.subject = here.subject, (label, ranks)
    try:
        return send(*args)
    finally:
        here.subject = outer


def sending(tensor: Sharded, send: Callable[..., _T], /, *args: Any) -> _T:
    """`send(*args)`, whose collectives carry `tensor`."""
    if (ledger := here.ledger) is None or not ledger.is_on:
        return send(*args)
    if tensor._is_doubted:
        claim_replicas(tensor)
    outer, here.subject = here.subject, (label_of(tensor), tensor._layout.mesh.ranks)
    try:  # `carrying`, written out.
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


def confirm_read(tensor: Sharded) -> None:
    """Before the program gets the values of `tensor`: compare the claims that they rest on."""
    if active_ledger() is not None and type(tensor._local_tensor) in _REAL:
        if tensor._is_doubted:
            claim_replicas(tensor)
        if not has_no_peers():
            confirm(tensor._layout.mesh.ranks, label_of(tensor))


def confirm_save(state: Mapping[str, Any]) -> None:
    """Before the ranks' parts go into one checkpoint: compare all claims, and the labels."""
    if (ledger := active_ledger()) is None or has_no_peers():
        return
    meshes = set()
    for name, tensor in state.items():
        if isinstance(tensor, Sharded) and ledger.rank in (ranks := tensor._layout.mesh.ranks):
            if tensor._is_doubted:
                claim_replicas(tensor)
            ledger.expect_same(label_of(tensor), ranks, f"the entry {name!r} of a checkpoint")
            meshes.add(ranks)
    for ranks in sorted(meshes):
        confirm(ranks)


def labelling_graph(module: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled graph is one operation, whose operands are its inputs on the first one's mesh."""
    constants = _constants_of(module)

    def run(*inputs: Any) -> Any:
        if (ledger := active_ledger()) is None:
            return compiled(*inputs)
        cls = Sharded._public
        operands = [item for item in inputs if type(item) is cls]
        for tensor in operands:
            if tensor._is_doubted:
                claim_replicas(tensor)
        for constant, ranks, what in constants:
            ledger.claim(constant, ranks, what, ANONYMOUS)
        ranks = operands[0]._layout.mesh.ranks if operands else ()
        labels = [label_of(each) for each in operands if each._layout.mesh.ranks == ranks]
        outputs = carrying(label := derive(0, OPAQUE, *labels), ranks, compiled, *inputs)
        for index, tensor in enumerate(outputs or ()):
            if type(tensor) is cls and label_of(tensor) == ANONYMOUS:
                source = label if tensor._layout.mesh.ranks == ranks else OPAQUE
                relabel(tensor, derive(index, source, ledger.now()))
        return outputs

    return skip_dynamo(run)


def _constants_of(module: torch.fx.GraphModule) -> list[tuple[Tensor, tuple[int, ...], str]]:
    """The numbers that a graph of Dynamo's gives to calls whose results are DTensors."""
    found: dict[tuple[Any, ...], Tensor] = {}
    for node, value in nodes_and_values(module):
        if isinstance(value, Sharded) and (mesh := value._layout.mesh).size() > 1:
            what = f"{getattr(node.target, '__name__', node.target)} in a compiled function"
            for number in flattened((node.args, node.kwargs)):
                if type(number) in (int, float) and mesh.coordinate_of(get_rank()) is not None:
                    with unrecorded():
                        dtype = torch.int64 if type(number) is int else torch.float64
                        found[mesh.ranks, what, number] = torch.tensor(
                            number, dtype=dtype, device="cpu"
                        )
    return [(constant, ranks, what) for (ranks, what, _), constant in found.items()]
