"""From a graph that was recorded on real tensors to a flat program.

Which results are views is read off their storages, so it needs no rule for any view operator.
"""

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, final

import torch
from torch import Tensor
from torch.fx import Graph, Node

from proxy_trace._checks import check_shape, check_value
from proxy_trace._errors import TraceError
from proxy_trace._flat.program import Buffer, Check, Effect, Flat, Sizes, Step, View, views_in
from proxy_trace._graph.operators import draws_numbers, traits_of
from subclass_core._internals import Operator, schema_of

aten = torch.ops.aten

_INDICES = ("index", "indices", "target")
_RESTRIDING = (aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_, aten.detach_)


class Form(NamedTuple):
    """What is kept of a tensor in a node."""

    size: Sizes
    stride: Sizes
    offset: int
    dtype: torch.dtype
    device: torch.device
    storage: int
    """It tells apart storages that are alive at one time."""


class _Placed(NamedTuple):
    view: View
    form: Form


def flatten(
    graph: Graph,
    attributes: dict[str, Any],
    arguments: Sequence[Tensor],
    outputs: Sequence[Node],
    trusted: Collection[str],
) -> Flat:
    """Operators of the `trusted` namespaces keep no operand, and return memory of their own."""
    flattening = _Flattening(attributes, arguments, trusted)
    for node in graph.nodes:
        flattening.add(node)
    return Flat(flattening.steps, [flattening.operand(node) for node in outputs])


@final
class _Flattening:
    def __init__(
        self, attributes: dict[str, Any], arguments: Sequence[Tensor], trusted: Collection[str]
    ) -> None:
        self.steps: list[Step] = []
        self._attributes, self._trusted = attributes, trusted
        self._positions = {id(tensor): index for index, tensor in enumerate(arguments)}
        self._values: dict[Node, Any] = {}

    def operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.operand(item) for item in value]
        if not isinstance(value, Node):
            return value
        found = self._values[value]
        if type(found) is not _Placed:
            return found
        view = found.view
        return View(view.buffer, view.offset, view.size, view.stride)

    def add(self, node: Node) -> None:
        values, args, target = self._values, node.args, node.target
        first: Any = args and args[0]
        if node.op == "get_attr":
            values[node] = self._attribute(node)
        elif target is operator.getitem:
            values[node] = values[first][args[1]]
        elif target is check_value:
            self.steps[-1].check = Check(args[1], str(args[2]))
        elif target is check_shape:
            check = Check(torch.Size(self.operand(args[1])), str(args[2]))
            self.steps.append(Step(Tensor.size, (self.operand(first),), check=check))
        elif target == "tolist":
            self.steps.append(Step(Tensor.tolist, (self.operand(first),)))
        else:
            assert isinstance(target, Operator), target
            values[node] = self._call(node, target)

    def _attribute(self, node: Node) -> Any:
        value = self._attributes[str(node.target)]
        if not isinstance(value, Tensor):
            return value
        placed = _new(node.meta["val"])
        buffer = placed.view.buffer
        buffer.is_shared = all(u.target is not aten.lift_fresh_copy.default for u in node.users)
        if (position := self._positions.get(id(value))) is None:
            buffer.value, buffer.original = value.detach(), value
        buffer.argument = position
        return placed

    def _call(self, node: Node, op: Operator) -> Any:
        traits, value = traits_of(op), node.meta["val"]
        sources = [x for x in map(self._values.get, node.all_input_nodes) if type(x) is _Placed]
        if traits.reshapes:
            return self._restrided(node, op, sources[0])
        if traits.addresses_storage and any(each.view.buffer.is_shared for each in sources):
            raise TraceError(f"{op} looks at where a tensor lies in its storage, which may change.")
        if traits.is_view and type(value) is Form and value.dtype == sources[0].form.dtype:
            return _alias(op, sources[0], value)

        kwargs = {name: self.operand(given) for name, given in node.kwargs.items()}
        step = Step(op, tuple(self.operand(node.args)), kwargs)
        step.writes = _written(op, step)
        written = [each for each in sources if each.view in step.writes]
        is_single = not isinstance(value, list) and type(value) is not tuple
        pairs = [_result(op, form, written, sources) for form in ([value] if is_single else value)]
        results, made = [result for result, _ in pairs], [buffer for _, buffer in pairs]
        step.results = made[0] if is_single else made
        self._find_effects(step, returns_nothing=value is None)
        only_views = not step.made and all(type(each) is _Placed for each in results)
        if not only_views or step.writes or step.effect is Effect.ANY:
            self.steps.append(step)
        return results[0] if is_single else results

    def _find_effects(self, step: Step, returns_nothing: bool) -> None:
        op = step.op
        is_assertion = "assert" in op.__name__ or "check_errors" in op.__name__
        step.may_raise = is_assertion or any(x.name in _INDICES for x in schema_of(op).arguments)
        is_for_effect = returns_nothing and not (step.writes or is_assertion)
        if op.namespace != "aten" or is_for_effect or draws_numbers(op, step.args, step.kwargs):
            step.effect = Effect.ANY
        if op.namespace not in ("aten", *self._trusted):
            step.is_opaque = True
            for buffer in (*step.made, *(view.buffer for view in step.reads)):
                buffer.is_shared = True

    def _restrided(self, node: Node, op: Operator, source: _Placed) -> _Placed:
        if op.overloadpacket not in _RESTRIDING or node.all_input_nodes[0].op == "get_attr":
            raise TraceError(f"{op} changes a tensor's shape or memory in place.")
        result = self._values[node.all_input_nodes[0]] = _alias(op, source, node.meta["val"])
        return result


def _new(form: Form) -> _Placed:
    return _Placed(Buffer(form.size, form.stride, form.dtype, form.device).whole, form)


def _alias(op: Operator, source: _Placed, form: Form) -> _Placed:
    offset = source.view.offset + form.offset - source.form.offset
    view = replace(source.view, offset=offset, size=form.size, stride=form.stride)
    if 0 in form.size:
        view.offset = 0
    elif offset < 0 or view.end > view.buffer.extent:
        raise TraceError(f"{op} gives a view that reaches past its operand.")
    return _Placed(view, form)


def _result(
    op: Operator, form: Any, written: list[_Placed], sources: list[_Placed]
) -> tuple[Any, Buffer | None]:
    """One of a call's results, and its buffer if that is new."""
    if type(form) is not Form:
        if isinstance(form, list | tuple):
            raise TraceError(f"{op} returns nested lists.")
        return form, None
    if targets := [each for each in written if each.form.storage == form.storage]:
        if (same := next((each for each in targets if each.form == form), None)) is None:
            raise TraceError(f"{op} resizes its `out` tensor.")
        return same, None
    source = next((each for each in sources if each.form.storage == form.storage), None)
    if source is not None and source.form.dtype == form.dtype:
        return _alias(op, source, form), None
    placed = _new(form)
    if source is not None:  # The same bytes as another dtype.
        source.view.buffer.is_shared = placed.view.buffer.is_shared = True
    return placed, placed.view.buffer


def _written(op: Operator, step: Step) -> list[View]:
    """Batch norm's schemas leave out that it writes to its running statistics."""
    if not traits_of(op).written and "batch_norm" not in op.__name__:
        return []
    parameters = schema_of(op).arguments
    given = dict(zip((each.name for each in parameters), step.args, strict=False)) | step.kwargs
    names = [name for _, name in traits_of(op).written]
    if given.get("training", "no_training" not in op.__name__):
        names += ["running_mean", "running_var"]
    return list(views_in([given.get(name) for name in dict.fromkeys(names)]))
