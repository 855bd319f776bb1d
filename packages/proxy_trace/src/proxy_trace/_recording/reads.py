"""Watches the tensor methods that reach data or autograd without going through an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from proxy_trace._checks import check_value
from proxy_trace._errors import TraceError, is_called_from, refusal, user_line
from proxy_trace._graph.builder import GraphBuilder
from proxy_trace._graph.operators import tensors_in
from proxy_trace._recording.composites import Composites
from proxy_trace._recording.gradients import GradientLog
from proxy_trace._recording.surroundings import Surroundings
from proxy_trace._torch import (
    call_past_function_mode,
    pad_packed_sequence,
    redispatches,
    without_python_kernels,
)
from subclass_core import skip_dynamo
from subclass_core._internals import (
    FakeTensor,
    dispatch_modes,
    in_backward_pass,
    transforms_active,
    unrecorded,
    without_torch_function,
)

_Tensor: Any = torch.Tensor

_GET_CUDA_ARRAY = _Tensor.__cuda_array_interface__.__get__
_EXPORTS = {
    _Tensor.numpy: "numpy()",
    _Tensor.__array__: "Conversion to an array",
    _Tensor.__dlpack__: "DLPack export",
    _GET_CUDA_ARRAY: "`__cuda_array_interface__`",
    _Tensor.apply_: "apply_()",
    _Tensor.map_: "map_()",
    _Tensor.map2_: "map2_()",
}
_CONVERSIONS = {_Tensor.__float__, _Tensor.__int__, _Tensor.__index__, _Tensor.__complex__}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor, _Tensor.new}
_INDEXING = {_Tensor.__getitem__, _Tensor.__setitem__}
# Their C++ reads a tensor of sizes, one of the later arguments, straight from memory.
_SIZED_BY_DATA = {torch.tensor_split, _Tensor.tensor_split, torch.ops.aten.tensor_split}
_SIZED_BY_DATA |= {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, pad_packed_sequence}
PRINTING = {_Tensor.__repr__, _Tensor.__format__}
_BACKWARD = {_Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# The Python kernel that symbolic mode would use copies where eager code returns its input, and
# draws numbers where eager code draws none.
_DROPOUT = {torch.nn.functional.dropout, torch.dropout, torch.ops.aten.dropout}
_DROPOUT.add(torch.ops.aten.dropout.default)
_GET_GRAD, _SET_GRAD, _SET_DATA = _Tensor.grad.__get__, _Tensor.grad.__set__, _Tensor.data.__set__
GRAD_FIELD = {_GET_GRAD, _SET_GRAD}
_WATCHED = {_Tensor.tolist, _Tensor.register_hook, _GET_GRAD, _SET_GRAD, _SET_DATA}.union(
    _EXPORTS, _CONVERSIONS, _FROM_LISTS, _INDEXING, PRINTING, _BACKWARD, {_Tensor.__deepcopy__}
)
_WATCHED.add(_Tensor.data_ptr)


def data_read(what: str) -> TraceError:
    return refusal(
        f"{what} turns a tensor's data into a Python value, which the graph would keep.",
        "Keep it in a tensor (torch.where in place of a branch), or pass "
        "_error_on_data_dependent_ops=False to have each replay check the value.",
    )


class ReadWatcher(TorchFunctionMode):
    """Refuses or guards each way for data to leave the tensors that the recorder cannot see."""

    def __init__(
        self,
        builder: GraphBuilder,
        log: GradientLog,
        composites: Composites | None,
        surroundings: Surroundings,
        *,
        guard_reads: bool,
    ) -> None:
        super().__init__()
        self._builder = builder
        self._log = log
        self.composites = composites
        self.surroundings = surroundings
        self.guard_reads = guard_reads
        self.printing = False

    @skip_dynamo
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self.surroundings.note(func, args)
        if func in _SIZED_BY_DATA and not self.printing:
            with without_torch_function():
                self._read_sizes([*args, *kwargs.values()][1:])
        if func is pad_packed_sequence and not self.printing:
            # It writes the lengths straight to memory. They follow from the sizes that it has read.
            padded, lengths = func(*args, **kwargs)
            with unrecorded():
                values = lengths.tolist()
            return padded, torch.tensor(values, device="cpu")
        if self.composites is not None and func not in _WATCHED and self._may_intercept():
            return self.composites.intercept(func, args, kwargs)
        if func in _DROPOUT:
            with without_python_kernels():
                return func(*args, **kwargs)
        if func not in _WATCHED or self.printing:
            return func(*args, **kwargs)
        if func in _BACKWARD and call_past_function_mode is not None:
            # Hooks and custom backward functions are the user's code too.
            with self:
                return call_past_function_mode(func, types, args, kwargs)
        if func in PRINTING:
            self.printing = True
            try:
                return func(*args, **kwargs)
            finally:
                self.printing = False
        with without_torch_function():
            self._inspect(func, args, kwargs)
        return func(*args, **kwargs)

    def _read_sizes(self, arguments: Sequence[Any]) -> None:
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.dtype == torch.int64:
                self._read_list(argument, "A tensor of sizes")

    def _may_intercept(self) -> bool:
        """Transforms, other modes and subclasses must get operators where they usually do."""
        modes: list[Any] = dispatch_modes()
        on_top = bool(modes) and getattr(modes[-1], "watcher", None) is self
        return on_top and not (
            self.printing or transforms_active() or in_backward_pass() or modes[-1].nested
        )

    def _inspect(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if func in _INDEXING:
            # A list at the top may be read as a tuple of indices, which operators handle.
            if isinstance(index := args[1], tuple):
                self._refuse_lists(index)
            elif isinstance(index, list):
                self._refuse_lists([[t for t in tensors_in(index) if t.dim() == 0]])
        elif func in _FROM_LISTS:
            self._refuse_lists([*args, *kwargs.values()])
        elif func is _Tensor.tolist:
            self._read_list(args[0])
        elif func in _CONVERSIONS:
            # PyTorch's constructors call these with dispatch turned off.
            if not self.guard_reads and self._varies(args[0]):
                raise data_read(f"{func.__name__.strip('_')}()")
            self._read_list(args[0])
        elif func is _Tensor.data_ptr and is_called_from("triton"):
            raise refusal(
                "A Triton kernel is launched without an operator, so a replay would skip it.",
                "Register it as an operator with torch.library.custom_op.",
            )
        # Libraries ask any tensor for the CUDA interface, and expect an AttributeError from most.
        elif func in _EXPORTS and (func != _GET_CUDA_ARRAY or args[0].is_cuda):
            raise refusal(
                f"{_EXPORTS[func]} hands a tensor's memory to code that the graph cannot follow.",
                "Use tensor operators, or register that code as an operator with torch.library.",
            )
        elif func is _Tensor.__deepcopy__ and isinstance(args[0], FakeTensor):
            raise refusal(
                "deepcopy copies a tensor's storage, and a graph cannot follow storages.",
                "Use clone().",
            )
        elif func is _Tensor.register_hook:
            self._log.lose("a tensor with a backward hook")
        elif func == _GET_GRAD:
            self._log.grads_read.add(id(args[0]))
        elif func == _SET_GRAD:
            self._log.meet(args[:1])
        elif func == _SET_DATA:
            raise refusal(
                "Assigning to `.data` is not an operator, so a replay would skip it.",
                "Write the values with `.data.copy_(...)`.",
            )

    def _varies(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor) and tensor.constant is None:
            return True  # Even where no input affects it, there is nothing to read.
        # A wrapper has no data of its own: the read of its inner tensor is what counts.
        return not redispatches(type(tensor)) and self._builder.varies(tensor)

    def _read_list(self, tensor: torch.Tensor, what: str = "tolist()") -> None:
        if not self._varies(tensor):
            return
        if not self.guard_reads:
            raise data_read(what)
        values = self._builder.graph.call_method("tolist", (self._builder.node_of(tensor),))
        self._builder.call(check_value, (values, tensor.tolist(), user_line()))

    def _refuse_lists(self, values: Sequence[Any]) -> None:
        lists = [value for value in values if isinstance(value, list | tuple)]
        if any(redispatches(type(t)) or self._varies(t) for t in tensors_in(lists)):
            raise refusal(
                "A list of tensors is read as Python numbers here, which the graph would keep.",
                "Combine the tensors with torch.stack.",
            )
