"""The ways into, out of and between DTensors as operators, which `torch.export` can record.

An export sees only operators, and these ways are Python functions. A saved graph cannot hold a
mesh or a placement either, so each operator takes them as text. The kernels are in
`_api/exported.py`, and `run_decompositions()` replaces each by what it does locally.
"""

import ast
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.traceback import get_current_meta, preserve_node_meta

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout, read_placement, spell
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._layout.placement import Placement, Shard
from dtensor._torch import is_fake

LIBRARY = torch.library.Library("dtensor", "FRAGMENT")
LIBRARY.define(
    "from_local(Tensor(a) local, str where, SymInt[] shape, SymInt[] stride, str? grad=None)"
    " -> Tensor(a)"
)
LIBRARY.define("to_local(Tensor(a) input, str where, str? grad, bool copy) -> Tensor(a)")
LIBRARY.define(
    "redistribute(Tensor(a) input, str where, ScalarType dtype, ScalarType? backward_dtype)"
    " -> Tensor(a)"
)


class _Thread(threading.local):
    in_kernel = False


_thread = _Thread()


def is_wanted() -> bool:
    """Asked during an export: whether the caller is a model, and not one of these operators."""
    return not (torch.compiler.is_dynamo_compiling() or _thread.in_kernel)


@contextlib.contextmanager
def in_kernel() -> Iterator[None]:
    before, _thread.in_kernel = _thread.in_kernel, True
    try:
        yield
    finally:
        _thread.in_kernel = before


def from_local(local: Tensor, layout: Layout, grad: Sequence[Placement] | None) -> Any:
    geometry = layout.shape, layout.stride
    return torch.ops.dtensor.from_local.default(local, _where(layout), *geometry, _text(grad))


def to_local(tensor: Tensor, target: Layout, grad: Sequence[Placement] | None, copy: bool) -> Any:
    return torch.ops.dtensor.to_local.default(tensor, _where(target), _text(grad), copy)


def redistribute(tensor: Tensor, target: Layout, backward_dtype: torch.dtype | None) -> Any:
    where = _where(target)
    return torch.ops.dtensor.redistribute.default(tensor, where, target.dtype, backward_dtype)


def forward_only(local: Tensor) -> Tensor:
    """`local`, or while a program is being made local, a copy that refuses its gradient.

    Autograd would take the ranks' losses to be different ones, which are to be added up.
    """
    is_inexact = local.is_floating_point() or local.is_complex()
    if not (torch.compiler.is_exporting() and is_inexact and is_fake(local)):
        return local
    with preserve_node_meta():  # An export refuses a node that says nothing of its module.
        get_current_meta().setdefault("nn_module_stack", {})
        copy: Tensor = torch.ops.shardwise.forward_only.default(local, False)
    return copy


def _where(layout: Layout) -> str:
    return repr((_fields(layout.mesh), [_spelled(p) for p in layout.placements], layout.order))


def _text(placements: Sequence[Placement] | None) -> str | None:
    return None if placements is None else repr([_spelled(p) for p in placements])


def _fields(mesh: DeviceMesh) -> tuple[Any, ...]:
    origin = mesh.origin and (_fields(mesh.origin[0]), mesh.origin[1])
    return mesh.device_type, mesh.ranks, mesh.shape, mesh.mesh_dim_names, origin


def _spelled(placement: Placement) -> Any:
    sections = placement.sections(0) if isinstance(placement, Shard) else ()
    if any(isinstance(size, torch.SymInt) for section in sections for size in section):
        raise ShardingError(
            f"{placement} depends on a dynamic size, so an exported program cannot name it. "
            "Redistribute the tensor to a plain Shard or to Replicate first."
        )
    return spell(placement)


def read_where(text: str) -> tuple[DeviceMesh, list[Placement], tuple[int, ...]]:
    mesh, placements, order = ast.literal_eval(text)
    return _mesh(*mesh), [read_placement(each) for each in placements], order


def read_placements(text: str | None) -> list[Placement] | None:
    return None if text is None else [read_placement(each) for each in ast.literal_eval(text)]


def _mesh(device_type: str, ranks: Any, shape: Any, names: Any, origin: Any) -> DeviceMesh:
    return rebuild_mesh(device_type, ranks, shape, names, origin and (_mesh(*origin[0]), origin[1]))
