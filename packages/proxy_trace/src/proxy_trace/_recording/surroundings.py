"""Follows what a function uses beside its arguments, for `Conditions` to check at a replay."""

import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, final

import torch
from torch import Tensor, nn

from proxy_trace._conditions import Conditions, Flag, autocast_dtype
from proxy_trace._errors import user_line
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._graph.module_stack import running_modules
from proxy_trace._module import TracedModule
from proxy_trace._recording.draws import Draws
from proxy_trace._state.assignments import Assignments
from proxy_trace._state.guard import StateGuard
from proxy_trace._state.names import Author, author_of
from proxy_trace._state.reach import python_generator_kinds, python_generators
from proxy_trace._state.selection import Usage
from proxy_trace._state.snapshot import PythonState
from subclass_core._internals import FakeTensor, unrecorded

_Tensor: Any = Tensor

_ACCUMULATING = (_Tensor.backward, torch.autograd.backward)
_AUTOGRAD_QUERIES = (_Tensor.requires_grad.__get__, _Tensor.grad_fn.__get__)
_NOTED = {*_ACCUMULATING, torch.autograd.grad, *_AUTOGRAD_QUERIES, _Tensor.data_ptr}
_GRAD_MODE_QUERIES = {"is_grad_enabled", "is_inference_mode_enabled"}
_THREADS = {"Thread", "ThreadPool", "ThreadPoolExecutor"}
_FOREIGN_CODE = {"ctypes", "_ctypes", "cffi", "_cffi_backend"}


class Surroundings:
    """Made just before the function runs."""

    def __init__(
        self, builder: GraphBuilder, fn: Callable[..., Any], leaves: dict[str, Any]
    ) -> None:
        self._builder = builder
        objects = {path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Tensor)}
        state = PythonState(fn, *objects.values())
        self._reach = state._reach
        name = type(getattr(fn, "__self__", fn)).__name__
        self._states = [(state, [(name, fn), *objects.items()])]
        self._ran: dict[int, nn.Module] = {}
        self._grad_enabled, self._default_dtype = torch.is_grad_enabled(), torch.get_default_dtype()
        # A library, like PyTorch, asks only to choose among equal ways.
        self._reads_grad_mode = bool(self._reach.read_by[Author.USER].among(_GRAD_MODE_QUERIES))
        self._reads_requires_grad = self._differentiates = False
        self._pointer_line: str | None = None
        self.assignments = Assignments(builder.is_computed)
        self.draws = Draws(
            (generator for _, generator in state.find(torch.Generator)),
            fake=builder.fakes is not None,
            seeds=self._reach.is_read_outside_torch("manual_seed"),
        )

    def note(self, func: Any, args: Sequence[Any]) -> None:
        """Call it for each function of PyTorch, from the mode that intercepts it."""
        for module in reversed(running_modules()):
            if id(module) not in self._ran:
                self._ran[id(module)] = module
                if not any(id(module) in state._reach.objects for state, _ in self._states):
                    self._states.append((PythonState(module), [(type(module).__name__, module)]))
        if func not in _NOTED:
            return
        if func in _ACCUMULATING or func is torch.autograd.grad:
            self._differentiates = True
            self._reads_requires_grad |= func in _ACCUMULATING
        elif (author := _caller()) in (Author.USER, Author.LIBRARY):
            if func is _Tensor.data_ptr:
                self._pointer_line = self._pointer_line or user_line()
            else:
                self._reads_requires_grad = True
                self._reads_grad_mode |= author is Author.USER and self._builder.is_result(args[0])

    def collect_assignments(self) -> list[Any]:
        """The leaves of what the function has stored. Call it when the function has returned."""
        with unrecorded():
            for state, roots in self._states:
                self.assignments.collect(state._reach, [root for _, root in roots])
        return self.assignments.leaves

    def restore(self) -> None:
        """Undo a run that had no data."""
        for state, _ in reversed(self._states):
            state.__exit__()

    def conditions(self, requires_grad: tuple[bool, ...]) -> Conditions:
        """Call it once the graph is complete."""
        builder = self._builder
        with unrecorded():
            tensors = (x for x in builder.attributes.values() if isinstance(x, Tensor))
            constants = {id(tensor): tensor for tensor in tensors if builder.is_external(tensor)}
            follows_autograd = self._differentiates or self._reads_requires_grad
            usage = Usage(constants, self._ran.keys(), self._is_computed, follows_autograd)
            guards = self._guards(usage)
            refusal = self._lost_write(guards) or self._python_draws() or self._unseen_work(usage)
            devices = self._device_types()
        flags = [
            Flag(f"{path}.training", training, weakref.ref(module))
            for guard in guards
            for path, module, training in guard.modules
        ]
        matters = any("training" in state._reach.read for state, _ in self._states)
        training = any(flag.training for flag in flags) if flags and matters else None
        for module in self._ran.values():
            if isinstance(module, TracedModule) and (inner := module._convention.conditions):
                flags += inner.flags
                guards += inner.guards
        return Conditions(
            refusal=refusal or self.draws.refusal(),
            autocast={device: autocast_dtype(device) for device in devices},
            default_dtype=self._default_dtype,
            grad_enabled=self._grad_enabled if self._reads_grad_mode else None,
            requires_grad=requires_grad if self._reads_requires_grad else None,
            training=training,
            flags=tuple(flags),
            guards=tuple(guards),
        )

    def _guards(self, usage: Usage) -> list[StateGuard]:
        # A module may have been called by way of a library's registry, which is not followed.
        ran = [(type(module).__name__, module) for module in self._ran.values()]
        return [StateGuard(state._reach, roots + ran, usage) for state, roots in self._states]

    def _is_computed(self, tensor: Tensor) -> bool:
        """A new parameter counts, since an optimizer may go on to change it."""
        return isinstance(tensor, nn.Parameter) or self._builder.is_computed(tensor)

    def _device_types(self) -> list[str]:
        values = (node.meta.get("val") for node in self._builder.graph.nodes)
        devices = {value.fake_device.type for value in values if isinstance(value, FakeTensor)}
        return sorted(filter(torch.amp.is_autocast_available, devices))

    def _lost_write(self, guards: Sequence[StateGuard]) -> str | None:
        if label := next((guard.carried for guard in guards if guard.carried), None):
            return (
                f"The function reads `{label}` and also changes it, so its next call would differ "
                "from the graph.\nIf only its first call does so, run it once before tracing. "
                "Otherwise keep that state in a tensor, and write to it in place."
            )
        return (label := self.assignments.unrepeatable) and (
            f"The function stores a result in `{label}` in a way that a replay cannot repeat.\n"
            "Return it, or assign a tensor or a plain container of tensors to an attribute."
        )

    def _python_draws(self) -> str | None:
        """Other threads draw from the global generators too, so the code must name them."""
        reach = self._reach
        is_named = reach.is_read_outside_torch("random")
        unused = set() if is_named else set(map(id, python_generators()))
        unused -= {id(f.__self__) for _, f in reach.instances(MethodType | BuiltinMethodType)}
        for _, generator in reach.instances(python_generator_kinds()):
            holders = () if id(generator) in unused else reach.holders[id(generator)]
            if any(holder.changes() for holder in holders):
                return (
                    "The function draws from a generator of Python or NumPy, and the graph would "
                    "keep those numbers. Draw with PyTorch, or pass them as a tensor."
                )
        return None

    def _unseen_work(self, usage: Usage) -> str | None:
        reached = (value for _, value in self._reach.objects.values())
        if self._pointer_line and packages_in(reached) & _FOREIGN_CODE:
            return (
                f"The function hands data_ptr() to compiled code, which a replay would skip.\n"
                f"  at {self._pointer_line}\nRegister that code as an operator with torch.library."
            )
        known = [state._reach.objects for state, _ in self._states]
        is_unexplained = any(all(key not in each for each in known) for key in usage.constants)
        names = self._reach.read_by[Author.USER]
        if is_unexplained and (names.among(_THREADS) or any(self._reach.instances(Executor))):
            return (
                "The function uses a tensor that another thread seems to have made, and the graph "
                "would keep it. Compute it on the tracing thread, or pass it as an argument."
            )
        return None


@final
class Unwatched(Surroundings):
    """For a graph that is only read."""

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__(builder, object, {})

    def note(self, func: Any, args: Sequence[Any]) -> None:
        pass

    def conditions(self, requires_grad: tuple[bool, ...]) -> Conditions:
        refusal = "The graph was traced with follow_state=False, so it cannot be checked or called."
        return replace(super().conditions(requires_grad), refusal=refusal)


def _caller() -> Author:
    """Whose code has called the function that the modes are passing on."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return author_of(str(frame.f_globals.get("__name__")))


def packages_in(values: Iterable[Any]) -> set[str]:
    """Those of which these are modules, classes, instances or compiled functions."""
    names = set()
    for value in values:
        kind = value if issubclass(type(value), type | BuiltinMethodType) else type(value)
        names.add(str(vars(value).get("__name__") if kind is ModuleType else kind.__module__))
    return {name.partition(".")[0] for name in names}
