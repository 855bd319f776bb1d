"""The graph under construction, and the node that stands for each live tensor."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from proxy_trace._errors import refusal, user_stack
from proxy_trace._formulas import SYMBOLIC
from proxy_trace._graph.fakes import Fakes
from proxy_trace._graph.module_stack import ModuleStack
from proxy_trace._graph.sizes import Sizes
from proxy_trace._torch import fake_alias, storage_of
from subclass_core._internals import FakeTensor, FakeTensorMode, unobserved, version_of

aten = torch.ops.aten

_LITERALS = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


@dataclass
class Memory:
    """What is known about one storage, and so about all the tensors that view it."""

    varies: bool
    """Its content can differ in a replay."""
    external: bool = False
    """It existed before the trace, and the graph refers to it."""
    nodes: list[Node] = field(default_factory=list)


class GraphBuilder:
    """Adds nodes, and maps tensors to them without keeping the tensors alive."""

    def __init__(
        self, fakes: Fakes | None, modules: ModuleStack | None, *, record_stack_traces: bool
    ) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self._record_stack_traces = record_stack_traces
        self._modules = modules
        self.fakes = fakes
        self.sizes = Sizes(self.graph, self.call)
        self._fake_mode = fakes.mode if fakes else FakeTensorMode(allow_fallback_kernels=True)
        self._nodes: dict[int, tuple[weakref.ref[torch.Tensor], Node]] = {}
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = (
            weakref.WeakKeyDictionary()
        )

    def placeholder(self, name: str, value: Any) -> Node:
        node = self.graph.create_node("placeholder", name)
        node.target = node.name  # FX has made the name a unique identifier.
        if isinstance(value, torch.Tensor):
            self.bind(value, node, varies=True)
        elif isinstance(value, _LITERALS + SYMBOLIC):
            node.meta["val"] = value
        return node

    def call(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
    ) -> Node:
        """Add a call whose arguments are nodes and literals."""
        name = getattr(target, "overloadpacket", target).__name__
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        if self._record_stack_traces:
            node.meta["stack_trace"] = "".join(user_stack().format())
        if self._modules is not None:
            node.meta["nn_module_stack"] = self._modules.current()
        return node

    def attribute(self, prefix: str, value: Any) -> Node:
        name = f"_{prefix}_constant{len(self.attributes)}"
        self.attributes[name] = value
        node = self.graph.create_node("get_attr", name)
        if isinstance(value, torch.Tensor):
            node.meta["val"] = self.describe(value)
        return node

    def argument(self, value: Any) -> Any:
        """What stands for an operator's argument in the graph."""
        if isinstance(value, torch.Tensor):
            return self.node_of(value)
        if isinstance(value, _LITERALS):
            return value
        if isinstance(value, list | tuple):
            return [self.argument(item) for item in value]
        if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            raise refusal(
                "A storage was passed to an operator, and a graph cannot follow storages.",
                "Use tensor operators, such as clone() in place of deepcopy.",
            )
        if isinstance(value, SYMBOLIC):
            return self.sizes.node_of(value)
        return self.attribute("object", value)

    def bind(self, tensor: torch.Tensor, node: Node, *, varies: bool) -> None:
        """From now on `node` stands for `tensor`."""
        self._nodes[id(tensor)] = (weakref.ref(tensor), node)
        node.meta["val"] = self.describe(tensor)
        if (storage := storage_of(tensor)) is not None:
            if (memory := self._memories.get(storage)) is None:
                memory = self._memories[storage] = Memory(varies)
            memory.nodes.append(node)

    def node_of(self, tensor: torch.Tensor) -> Node:
        entry = self._nodes.get(id(tensor))
        if entry is not None and entry[0]() is tensor:
            return entry[1]
        memory = self._memory_of(tensor)
        if memory is not None and not memory.external:
            node = self._unseen_alias(tensor, memory)
        else:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            node = self.attribute("param" if is_parameter else "tensor", tensor)
            if (storage := storage_of(tensor)) is not None:
                self._memories.setdefault(storage, Memory(varies=True, external=True))
        self._nodes[id(tensor)] = (weakref.ref(tensor), node)
        return node

    def varies(self, tensor: torch.Tensor) -> bool:
        """Whether the elements of `tensor` can differ in a replay."""
        memory = self._memory_of(tensor)
        return memory is None or memory.varies

    def is_external(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` views a constant of the graph."""
        memory = self._memory_of(tensor)
        return memory is not None and memory.external

    def is_result(self, tensor: torch.Tensor) -> bool:
        """Whether an operator of the graph has given `tensor`."""
        entry = self._nodes.get(id(tensor))
        return entry is not None and entry[0]() is tensor and entry[1].op == "call_function"

    def is_computed(self, tensor: torch.Tensor) -> bool:
        """Whether the function made `tensor`, from its inputs or by writing to it."""
        memory = self._memory_of(tensor)
        if memory is None or memory.external:
            return False
        return memory.varies or version_of(tensor) > 0

    def mark_varying(self, tensor: torch.Tensor) -> None:
        if (memory := self._memory_of(tensor)) is not None:
            memory.varies = True

    def describe(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A fake tensor with the metadata of `tensor`, or None for a kind that has no fake."""
        if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            return None
        if isinstance(tensor, FakeTensor) and tensor.layout == torch.strided:
            return fake_alias(tensor)
        mode = tensor.fake_mode if isinstance(tensor, FakeTensor) else self._fake_mode
        device = tensor.device
        if tensor.layout != torch.strided:
            return mode.from_tensor(tensor, static_shapes=True)
        size, stride, offset = tensor.size(), tensor.stride(), tensor.storage_offset()
        with unobserved():
            meta = torch.empty_strided(size, stride, dtype=tensor.dtype, device="meta")
            if offset:
                meta.set_(meta.untyped_storage(), offset, size, stride)
            return FakeTensor(mode, meta, device)

    def _memory_of(self, tensor: torch.Tensor) -> Memory | None:
        storage = storage_of(tensor)
        return None if storage is None else self._memories.get(storage)

    def _unseen_alias(self, tensor: torch.Tensor, memory: Memory) -> Node:
        """`nn.Parameter(x)` and `x.as_subclass(...)` make an alias without an operator."""
        for source in reversed(memory.nodes):
            known = source.meta["val"]
            if known is not None and _geometry(known) == _geometry(tensor):
                op = aten.detach if tensor.requires_grad and tensor.is_leaf else aten.alias
                node = self.call(op.default, (source,))
                node.meta["val"] = self.describe(tensor)
                return node
        raise refusal(
            "A tensor shares memory with a traced one, but was not made by an operator.",
            "Make it with a view operator, on the thread that is tracing.",
        )


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.size(), tensor.stride(), tensor.storage_offset()
