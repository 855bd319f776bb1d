"""Turns the example arguments into placeholders, and into the values that the function gets."""

import operator
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from proxy_trace._checks import same_value
from proxy_trace._errors import TraceError
from proxy_trace._formulas import SYMBOLIC
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._graph.fakes import Fakes, Symbols
from proxy_trace._objects import Snapshot
from proxy_trace._specs import Spec, flat_values, spec_of
from proxy_trace._torch import redispatches
from proxy_trace._wrappers import take_apart


@dataclass
class Input:
    """One leaf of the example arguments."""

    path: str
    example: Any
    stand_in: Any
    nodes: list[Node]
    spec: Spec
    """What a call must pass, taken before the function could change the stand-in."""
    symbols: Symbols
    _state: list[Any]
    _snapshot: Snapshot | None

    @staticmethod
    def of(builder: GraphBuilder, path: str, example: Any, owner: "Input | None" = None) -> "Input":
        """`owner` is the argument whose gradient this is."""
        stand_in: Any
        symbols = {} if owner is None else owner.symbols
        if isinstance(example, torch.Tensor):
            if (fakes := builder.fakes) is None:
                bare = _stand_in(example)
            else:
                varies = fakes.symbolic and _may_vary(example if owner is None else owner.example)
                bare = _fake_stand_in(fakes, example, symbols if varies else None)
            stand_in = _with_autograd_state(bare, example)
        elif isinstance(example, SYMBOLIC):
            stand_in = example if builder.fakes is None else builder.fakes.number_like(example)
        elif type(example).__hash__ is None and not isinstance(example, slice):
            raise TraceError(
                f"`{path}` is a {type(example).__name__}, which can change without the graph "
                "noticing. Pass its contents, or register the type as a pytree node."
            )
        else:
            stand_in = example
        name = re.sub(r"\W+", "_", path).strip("_")
        nodes = [builder.placeholder(f"{name}_1", value) for value in flat_values(stand_in)]
        snapshot = None if isinstance(example, (torch.Tensor, *SYMBOLIC)) else Snapshot.of(example)
        spec = spec_of(example if builder.fakes is None else stand_in)
        state = _wrapper_state(stand_in)
        return Input(path, example, stand_in, nodes, spec, symbols, state, snapshot)

    def check_unchanged(self) -> None:
        """Writes to a wrapper's inner tensors are operators; replacing its fields is not."""
        if self._snapshot is not None and not self._snapshot.describes(self.example):
            raise TraceError(
                f"The function changed the attributes of `{self.path}`, a "
                f"{type(self.example).__name__}, which a replay would not do. Write to its tensors "
                "in place, or return the new values."
            )
        if not self._state:
            return
        (shell, *inner), (old_shell, *old_inner) = _wrapper_state(self.stand_in), self._state
        if not (same_value(shell, old_shell) and all(map(operator.is_, inner, old_inner))):
            raise TraceError(
                f"The function changed the fields or the shape of `{self.path}`, a "
                f"{type(self.example).__name__}, which a replay would not do. Use the out-of-place "
                "operator, and return the result."
            )


def _wrapper_state(value: Any) -> list[Any]:
    return [take_apart(value)[0], *flat_values(value)] if redispatches(type(value)) else []


def _may_vary(example: torch.Tensor) -> bool:
    """Weights keep their sizes, and so does a wrapper whose size no inner tensor tells."""
    if isinstance(example, torch.nn.Parameter):
        return False
    return any(inner.shape == example.shape for inner in flat_values(example))


def _fake_stand_in(
    fakes: Fakes, example: torch.Tensor, symbols: Symbols | None, inside: bool = False
) -> torch.Tensor:
    if not redispatches(type(example)):
        return fakes.like(example, symbols, by_value=inside)
    shell, inner = take_apart(example)
    stand_ins = [_fake_stand_in(fakes, tensor, symbols, inside=True) for tensor in inner]
    for tensor, stand_in in zip(inner, stand_ins, strict=True):
        if symbols is not None and tensor.shape == example.shape:
            size, stride = tuple(stand_in.shape), stand_in.stride()
            if tensor.stride() != shell.stride:
                stride = tuple(fakes.symbolic_geometry(shell.size, shell.stride, symbols, True)[1])
            shell = replace(shell, size=size, stride=stride)
            break
    return shell.fill(stand_ins)


def _stand_in(example: torch.Tensor) -> torch.Tensor:
    """A new tensor on the example's memory.

    The example itself may be passed twice, or also be a global of the function, and each of
    those needs a node of its own. With a storage object of its own too, any alias of the
    stand-in is known to have been made inside the function.
    """
    if redispatches(type(example)):
        shell, inner = take_apart(example)
        return shell.fill([_stand_in(tensor) for tensor in inner])
    alias = example.detach()
    ordinary = type(alias) is torch.Tensor and alias.layout == torch.strided
    if ordinary and not (alias.is_meta or alias.is_quantized or alias.is_nested):
        storage = alias.untyped_storage()
        own = storage[:] if storage.nbytes() else torch.UntypedStorage(0, device=alias.device)
        with torch.inference_mode(alias.is_inference()):
            alias.set_(own, alias.storage_offset(), alias.size(), alias.stride())
    return alias


def _with_autograd_state(stand_in: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    if not example.requires_grad:
        return stand_in
    if example.is_leaf:
        if isinstance(example, torch.nn.Parameter) and not redispatches(type(stand_in)):
            return torch.nn.Parameter(stand_in)
        return stand_in.requires_grad_()
    return as_interior(stand_in)


def as_interior(stand_in: torch.Tensor) -> torch.Tensor:
    """`stand_in` as a tensor that requires grad and is not a leaf."""
    with torch.enable_grad():
        anchor = torch.empty(0, requires_grad=True)
        result: torch.Tensor = _Interior.apply([stand_in], anchor)  # type: ignore[no-untyped-call]
    return result


class _Interior(torch.autograd.Function):
    """Makes a tensor a non-leaf, which may be written to, whose history ends here."""

    @staticmethod
    def forward(ctx: Any, boxed: list[torch.Tensor], anchor: torch.Tensor) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None
