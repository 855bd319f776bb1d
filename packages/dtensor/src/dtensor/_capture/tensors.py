"""The tensors that a captured call takes and returns: plain ones, and DTensors."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.nn import Parameter

from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import Placement
from dtensor._runtime.aliases import Memory
from dtensor._runtime.labels import active_ledger
from dtensor._runtime.sharded import Sharded
from funcol._internals import OPAQUE, Label, derive, here
from proxy_trace import TraceError
from proxy_trace._internals import Arguments

_OURS = frozenset({*Sharded.__annotations__, "_data_mesh", "_compute_dtype"})
_PLAIN = (Tensor, Parameter)


def describe(tensor: Any, arguments: Arguments) -> None:
    kind, own = type(tensor), tensor.__dict__
    if kind is Sharded._public:
        require_simple(tensor)
        arguments.key += (tensor._layout, tensor.requires_grad, tensor._gathered is None)
        if not _OURS.issuperset(own):
            arguments.add([tuple(attributes_of(tensor).items())])
        tensor = tensor._local_tensor
    elif kind in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested:
        arguments.key += (kind, tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
        if own:
            arguments.add([own])
    else:
        raise TraceError(f"It is given a {kind.__name__} that is no dense, plain tensor.")
    if type(tensor) not in _PLAIN or tensor.is_neg() or tensor.is_conj():
        raise TraceError("It is given a tensor whose memory does not hold its values.")
    # The stride of a single element says nothing, and changes with the length of a sequence.
    arguments.key.append(tensor.is_contiguous() or _strides(tensor))
    arguments.add_plain(tensor)


def is_value(kind: type) -> bool:
    return issubclass(kind, DeviceMesh | Placement)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple([s if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)])


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Those that the program has given it."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def require_simple(tensor: Sharded) -> None:
    memory = tensor._memory
    if tensor._mirror is not None or (memory is not None and memory.exposed_mirrors):
        raise TraceError("It uses a view that took communication. Give it a clone().")
    if tensor._data_mesh is not None:
        raise TraceError("It uses a fully sharded parameter.")


def label_after(subject: tuple[Label, tuple[int, ...]], layout: Layout, index: int) -> Label:
    """For a tensor that the call with this label and these ranks makes, or writes to."""
    ledger = active_ledger()
    assert ledger is not None, "a call has a label only while ranks are checked"
    return derive(index, subject[0] if layout.mesh.ranks == subject[1] else OPAQUE, ledger.now())


@final
class Makers:
    """How a replay makes the DTensors among its results."""

    def __init__(self, earlier: Iterable[Sharded]) -> None:
        self._bases: dict[Memory | None, list[Sharded]] = {}
        for tensor in earlier:
            self._bases.setdefault(tensor._memory, []).append(tensor)
        self._count = 0

    def take_apart(self, value: Any) -> tuple[Any, Sequence[Any]] | None:
        if is_value(type(value)):
            return lambda: value, ()
        if type(value) is not Sharded._public:
            return None
        require_simple(value)
        if value.requires_grad or attributes_of(value):
            raise TraceError("It returns a DTensor that needs gradients or has attributes.")
        names = ("_path", "_is_doubted", "_is_exposed", "_gathered")
        fields = {name: vars(value)[name] for name in names if vars(value).get(name) is not None}
        layout, local, memory = value._layout, value._local_tensor, value._memory
        if memory is None:
            self._count += 1
            return functools.partial(_made, layout, fields, self._count), [local]
        if memory not in self._bases:
            self._bases[memory] = [root := value._wrap(memory.local, memory.layout)]
            root._is_exposed = memory.is_exposed
        if len(bases := self._bases[memory]) > 1:
            raise TraceError("It returns a view of memory that several of its tensors share.")
        return functools.partial(_viewed, layout, fields), [bases[0], local]


def _made(layout: Layout, fields: dict[str, Any], index: int, local: Tensor) -> Sharded:
    tensor = _with_fields(Sharded._wrap(local, layout), fields)
    if active_ledger() is not None and here.subject is not None:
        tensor._label = label_after(here.subject, layout, index)
    return tensor


def _viewed(layout: Layout, fields: dict[str, Any], base: Sharded, local: Tensor) -> Sharded:
    return _with_fields(base._view(local, layout, None), fields)


def _with_fields(tensor: Sharded, fields: dict[str, Any]) -> Sharded:
    vars(tensor).update(fields)
    if "_gathered" in fields:
        tensor._gathered = {}
    return tensor
