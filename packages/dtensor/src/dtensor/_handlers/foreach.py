"""Operators over lists of tensors: the `_foreach` family, and fused optimizer steps.

Where the tensors at each index lie alike or are all plain, one local call serves the whole lists.
Otherwise each index is handled in turn, with its tensors moved to where its first one lies.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor

import funcol
from dtensor._caches import cached
from dtensor._handlers.list_labels import Layouts, distinct, label_lists, layouts_of
from dtensor._handlers.list_norms import list_norms
from dtensor._layout.launch import get_rank
from dtensor._layout.layout import Layout
from dtensor._layout.meshes import common_mesh
from dtensor._moves.events import CommEvent, announce
from dtensor._moves.moves import move
from dtensor._moves.pieces import copy_into
from dtensor._planning.call import flattened
from dtensor._planning.declaring import declare
from dtensor._planning.record import record_of
from dtensor._planning.schema import describe, overloads
from dtensor._runtime.claims import sending
from dtensor._runtime.plain import keep_gradient_plain
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._runtime.terms import may_be_infinite
from dtensor._torch import Operator


def takes_lists(op: Operator) -> bool:
    return op.name().startswith("aten::_foreach_") and not describe(op).outs


def run_over_lists(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], is_linear: bool = False
) -> Any:
    call = _ListCall(op, args, kwargs, is_linear=is_linear)
    results = call.run()
    for place in call.written:  # PyTorch counts these in the kernels, which saw local tensors.
        torch.autograd.graph.increment_version(args[place])
    return results if call.schema.returned else None


def _fused_step(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    _ListCall(op, args, kwargs, is_fused=True).run()


def _unscale(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """An infinity in one rank's part must stop the step on all."""
    (call := _ListCall(op, args, kwargs)).run()
    found = call.args[1]
    if meshes := [tensor._layout.mesh for tensor in args[0] if isinstance(tensor, Sharded)]:
        mesh = common_mesh(meshes)
        if mesh.get_coordinate() is not None and mesh.size() > 1:
            announce(CommEvent(op.overloadpacket.__name__, []))
            found = funcol.wait_tensor(funcol.all_reduce(found, "max", mesh.ranks))
    args[1].copy_(found)


def _one_by_one(name: str, single: Callable[..., Tensor]) -> None:
    """For an operator that is not pointwise, and so needs the rule of `single` at each index."""

    def run(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        return [single(*_at(args, i, bare=True), **kwargs) for i in range(_length(op, args))]

    declare(overloads(name), handler=run)


_FUSED = "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
declare(overloads(_FUSED), handler=_fused_step, labels_within=True)
declare(
    overloads("_amp_foreach_non_finite_check_and_unscale_"), handler=_unscale, labels_within=True
)
declare(overloads("_foreach_norm"), handler=lambda op, args, kwargs: list_norms(*args, **kwargs))
# With one list, and a finite factor that is the same for all terms, these keep a sum pending.
# `_foreach_mul` could too, but its rounded terms no longer cancel, and Adagrad divides what is left
# of a zero gradient by its epsilon.
declare(
    overloads("_foreach_mul_ _foreach_neg _foreach_neg_ _foreach_zero_ _foreach_clone"),
    handler=functools.partial(run_over_lists, is_linear=True),
)
_one_by_one("_foreach_max", torch.max)
_one_by_one("_foreach_mm", torch.mm)
_one_by_one(
    "_foreach_powsum", lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum()
)


def _length(op: Operator, args: Sequence[Any]) -> int:
    counts = {len(arg) for arg in args if isinstance(arg, list) and arg}
    if len(counts) != 1:
        raise RuntimeError(f"{op} needs lists of one length, but got {sorted(counts)}.")
    return counts.pop()


def _at(args: Sequence[Any], index: int, *, bare: bool = False) -> list[Any]:
    return [
        (arg[index] if bare else [arg[index]]) if isinstance(arg, list) and arg else arg
        for arg in args
    ]


@final
class _ListCall:
    def __init__(
        self, op: Operator, args: Any, kwargs: Any, is_fused: bool = False, is_linear: bool = False
    ) -> None:
        self.op, self.schema, self.length = op, describe(op), _length(op, args)
        self.fused = is_fused
        self.args = [self._whole(arg) for arg in args]
        self.kwargs = {key: self._whole(arg) for key, arg in kwargs.items()}
        if self.schema.names[len(args) - 1] == "scalars" and isinstance(self.args[-1], Tensor):
            self.op, self.args[-1] = op.overloadpacket.ScalarList, self.args[-1].tolist()
        self.columns = [
            place
            for place, arg in enumerate(self.args)
            if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)
        ]
        # A fused step writes to the gradients only to unscale them.
        kept = "grads" if kwargs.get("grad_scale") is None else None
        written = [name for name in self.schema.written if name != kept]
        self.written = [place for place in self.columns if self.schema.names[place] in written]
        self.linear = len(self.columns) == 1 and is_linear

    def run(self) -> Any:
        layouts = {place: layouts_of(self.args[place]) for place in self.columns}
        parts = label_lists(record_of(self.op), self.args, self.kwargs, layouts)
        if (results := self._run_together(layouts)) is NotImplemented:
            results = [self._run_index(index) for index in range(self.length)]
        for part in parts:
            part.give([self.args[place] for place in self.written] or [results])
        return results

    def _whole(self, arg: Any) -> Any:
        """A tensor that all indices share, such as a factor or a learning rate."""
        if not isinstance(arg, Sharded):
            if isinstance(arg, Tensor) and arg.requires_grad:
                keep_gradient_plain(arg)
            return arg
        gather = functools.partial(move, cause=self.op)
        return sending(arg, gather, arg._current(), arg._layout, arg._layout.replicated())

    def _run(self, args: list[Any]) -> Any:
        # CUDA's kernels compare the strides even of empty parts, which can have any.
        if self.fused and not all(counts := list(map(Tensor.numel, args[0]))):
            if not any(counts):
                return None
            for place in self.columns:
                args[place] = list(itertools.compress(args[place], counts))
        return self.op(*args, **self.kwargs)

    def _run_together(self, layouts: dict[int, Layouts]) -> Any:
        """The results of one local call; NotImplemented if the tensors do not allow it."""
        cls, rank, args = Sharded._public, get_rank(), list(self.args)
        leads = layouts[self.columns[0]]
        unready = [x for x in distinct(leads).values() if x and not _is_ready(x, rank, False)]
        if not all(_is_ready(layout, rank, self.linear) for layout in unready) or (
            unready and any(map(may_be_infinite, flattened(args[1:])))
        ):
            return NotImplemented
        for place in self.columns:
            args[place] = _local_column(args[place], layouts[place], leads)
            if args[place] is None or (self.fused and not _in_step(args[place])):
                return NotImplemented
        results = self._run(args)
        for place in self.written:
            for tensor in self.args[place]:
                if type(tensor) is cls and tensor._memory is not None:
                    tensor._note_write()
        if results is None:
            return None
        return [
            result if lead is None else Sharded._wrap(result, _dense(lead, result.dtype))
            for result, lead in zip(results, leads, strict=True)
        ]

    def _run_index(self, index: int) -> Any:
        args = _at(self.args, index)
        tensors = {place: args[place][0] for place in self.columns}
        meshes = [t._layout.mesh for t in tensors.values() if isinstance(t, Sharded)]
        if not meshes:
            return flattened(self.op(*args, **self.kwargs))[0]
        mesh = common_mesh(meshes)
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors.values()))
        if self.written:
            shape = tensors[self.written[0]].shape
        held: dict[int, tuple[Tensor, Layout]] = {}
        for place, tensor in tensors.items():
            if tensor.ndim and tensor.shape != shape:
                tensor = tensor.expand(shape)
            if isinstance(tensor, Sharded):
                held[place] = tensor._current(), tensor._layout
                continue
            held[place] = tensor, replicated_layout(tensor, mesh)
            if tensor.requires_grad:
                keep_gradient_plain(tensor)
        full = [layout for _, layout in held.values() if layout.shape == shape]
        lead = (full[0] if self.written else next((x for x in full if x.splits), full[0])).reduced()
        targets = {
            place: layout.placed(lead.placements, lead.order, lead.mesh)
            if layout.shape == shape
            else layout.replicated(lead.mesh)
            for place, (_, layout) in held.items()
        }
        moved = {place: move(*held[place], targets[place], cause=self.op) for place in held}
        if self.fused and not _in_step(list(moved.values())):
            moved = {place: local.contiguous() for place, local in moved.items()}
        for place, local in moved.items():
            args[place] = [local]
        inside = lead.mesh.get_coordinate() is not None
        if not inside:  # Only the results' dtypes are of use.
            args = [[a[0].new_empty(0)] if p in moved else a for p, a in enumerate(args)]
        results = self._run(args) if inside or not self.written else None
        for place in self.written:
            home, layout = held[place]
            if (value := move(moved[place], targets[place], layout, cause=self.op)) is not home:
                copy_into(home, value)
            if isinstance(tensors[place], Sharded):
                tensors[place]._note_write()
        return results and Sharded._wrap(results[0], lead.dense(results[0].dtype))


def _local_column(tensors: list[Any], layouts: Layouts, leads: Layouts) -> list[Tensor] | None:
    """The local tensors of one list; None unless each lies as the first list's at its index."""
    column = [
        tensor._local_tensor if layout else tensor
        for tensor, layout, lead in zip(tensors, layouts, leads, strict=True)
        if layout is lead
        if layout is None
        or (memory := tensor._memory) is None
        or (tensor._mirror is None and not memory.exposed_mirrors)
    ]
    if len(column) == len(tensors):
        return column
    column = []
    for tensor, layout, lead in zip(tensors, layouts, leads, strict=True):
        if layout is not None:
            alike = layout is lead or (lead and _lie_alike(layout, lead))
            if not alike or tensor._mirror is not None:
                return None
            tensor = tensor._current()
        elif lead is not None and (tensor.ndim or tensor.requires_grad):
            return None
        column.append(tensor)
    return column


@cached
def _is_ready(layout: Layout, rank: int, linear: bool) -> bool:
    exact = linear and layout.dtype.is_floating_point and layout.dtype != torch.float16
    pending = [p for p in layout.placements if p.is_partial()]
    return rank in layout.mesh.ranks and all(exact and p.is_partial("sum") for p in pending)


@cached
def _lie_alike(layout: Layout, lead: Layout) -> bool:
    if (
        layout.ndim == 0
        and layout.is_replicated
        and not any(p.is_partial() for p in lead.placements)
    ):
        return layout.mesh == lead.mesh
    fields = ("mesh", "placements", "order", "shape")
    return all(getattr(layout, name) == getattr(lead, name) for name in fields)


@cached
def _dense(layout: Layout, dtype: torch.dtype) -> Layout:
    return layout.dense(dtype)


def _in_step(tensors: Sequence[Tensor]) -> bool:
    """Fused kernels walk through memory, so they need the same order in each tensor."""
    return all(map(Tensor.is_contiguous, tensors))
