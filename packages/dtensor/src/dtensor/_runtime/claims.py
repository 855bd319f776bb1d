"""Claiming that what counts as replicated is equal on all ranks, and having that confirmed.

A plain operand is claimed at each use, and a replica that the program has supplied at its first.
The replicas of any other DTensor are then equal by induction.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

import funcol
from dtensor._layout.launch import get_rank, has_no_peers
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import dims_in
from dtensor._moves.runs import Run, present_capture, run_of
from dtensor._planning.call import flattened
from dtensor._runtime.labels import active_ledger, carrying, label_of, relabel
from dtensor._runtime.sharded import Sharded
from dtensor._torch import (
    FakeTensor,
    FunctionalTensor,
    count_dispatch_modes,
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


def claim(
    ledger: Ledger,
    run: Run,
    value: Any,
    ranks: Any,
    what: str,
    beside: Label,
    is_whole: bool = True,
) -> Label:
    """`Ledger.expect_equal`; or where the call is recorded, an operator that does that later."""
    if type(value) is float:
        return ledger.claim(value, ranks, what, beside) if run.has_values else beside
    if isinstance(value, funcol.AsyncCollectiveTensor):
        value = funcol.wait_tensor(value)
    if type(value) not in (*_REAL, FakeTensor, FunctionalTensor) or value.is_meta:
        return beside
    if run is Run.REAL and type(value) in _REAL and is_ordinary(value):
        if is_whole:
            return ledger.claim(value, ranks, what, beside)
        return ledger.expect_equal(value, ranks, what, beside, is_whole)
    if not run.is_recorded or value.is_sparse:
        return beside
    wrap_compiled_graph(labelling_graph)
    # Queries, keys and values have one input. A stand-in of the compiler's serves one graph.
    if vars(value).get("_claimed") != (state := (ranks, version_of(value))):
        expect_equal_in_graph(value.detach(), list(ranks), what)
    if type(value) is FunctionalTensor:
        vars(value)["_claimed"] = state
    return derive(0, beside, OPAQUE, ledger.now())


def claim_replicas(tensor: Sharded, what: str = "DTensor.from_local") -> None:
    """Claim that the replicas of a tensor whose parts the program has supplied are equal."""
    tensor._is_doubted, layout = False, tensor._layout
    copies = [m for m, placement in enumerate(layout.placements) if placement.is_replicate()]
    if (ledger := active_ledger()) is not None:
        _claim_part(ledger, tensor, layout.mesh, copies, what)


def claim_lifted(ledger: Ledger, tensor: Sharded, mesh: DeviceMesh, what: str) -> None:
    """A tensor on a sub-mesh counts as replicated along the other dimensions."""
    own = dims_in(tensor._layout.mesh, mesh) or range(mesh.ndim)
    if not any(placement.is_partial() for placement in tensor._layout.placements):
        others = [m for m in range(mesh.ndim) if m not in own]
        _claim_part(ledger, tensor, mesh, others, what)


def _claim_part(
    ledger: Ledger, tensor: Sharded, mesh: DeviceMesh, mesh_dims: list[int], what: str
) -> None:
    coordinate, local = mesh.coordinate_of(ledger.rank), tensor._current()
    if coordinate is not None and math.prod(mesh.shape[m] for m in mesh_dims) > 1:
        ranks, run = mesh.ranks_along(coordinate, mesh_dims), run_of(local)
        own = tensor._label if tensor._memory is None else tensor._memory.label
        relabel(tensor, claim(ledger, run, local, ranks, what, own, is_whole=False))


def sending(tensor: Sharded, send: Callable[..., _T], /, *args: Any) -> _T:
    """`send(*args)`, whose collectives carry `tensor`."""
    if (ledger := here.ledger) is None or not ledger.is_on:
        return send(*args)
    if tensor._is_doubted:
        claim_replicas(tensor)
    if count_dispatch_modes() and (notes := present_capture()) and notes.meet:
        notes.meet(tensor)
    label = tensor._label if tensor._memory is None else label_of(tensor)
    outer, here.subject = here.subject, (label, tensor._layout.mesh.ranks)
    try:  # `carrying`, written out.
        return send(*args)
    finally:
        here.subject = outer


def confirm_read(tensor: Sharded) -> None:
    """Before the program gets the values of `tensor`: compare the claims that they rest on."""
    if active_ledger() is not None and type(tensor._local_tensor) in _REAL:
        if tensor._is_doubted:
            claim_replicas(tensor)
        if not has_no_peers():
            confirm(tensor._layout.mesh.ranks, label_of(tensor))
            if (notes := present_capture()) is not None:
                notes.confirmed.add(tensor._layout.mesh.ranks)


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
    found: dict[tuple[Any, ...], None] = {}
    for node, value in nodes_and_values(module):
        if isinstance(value, Sharded) and (mesh := value._layout.mesh).size() > 1:
            what = f"{getattr(node.target, '__name__', node.target)} in a compiled function"
            numbers = flattened((node.args, node.kwargs)) if get_rank() in mesh.ranks else []
            found |= {(mesh.ranks, what, n): None for n in numbers if type(n) in (int, float)}
    with unrecorded():
        return [(_as_tensor(number), ranks, what) for ranks, what, number in found]


def _as_tensor(number: float) -> Tensor:
    if type(number) is int:
        return torch.tensor(number % 2**63, device="cpu")
    return torch.tensor(number, dtype=torch.float64, device="cpu")
