"""The result of a legacy collective, which waits for its values when they are first needed."""

import copy
from collections.abc import Callable
from typing import Any, cast, final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from funcol._in_flight import complete, deliveries, is_complete
from funcol._transports.gpu.watch import raise_faults, watches
from subclass_core import WrapperTensor

aten = torch.ops.aten


@final
class AsyncCollectiveTensor(WrapperTensor, fallback="unwrap"):
    """The result of a collective on the legacy back end, which may still be on its way.

    Views of it do not wait. Every other use does, and operators return plain tensors. A wait raises
    `CollectiveError` if the collective has failed.

    Collectives make it. Its constructor takes the arguments of `WrapperTensor`, with one field.

    Attributes:
        elem: The plain tensor that the values arrive in. Read it through `wait`.

    Example:
        >>> import torch, funcol
        >>> def main():
        ...     with funcol.use_backend("legacy"):
        ...         y = funcol.all_reduce(torch.ones(2), "sum", [0, 1])
        ...     return y.completed, y + 1, y.completed
        >>> funcol.simulate(main, 2)[0]
        (False, tensor([3., 3.]), True)
    """

    elem: Tensor

    @property
    def completed(self) -> bool:
        """Whether the result has been waited for."""
        return is_complete(self.elem)

    def wait(self) -> Tensor:
        """Wait, and return a plain tensor that shares this one's memory and autograd history."""
        if self.requires_grad:
            return cast(Tensor, _Unwrap.apply(self))  # type: ignore[no-untyped-call]
        return self.unwrap()

    def trigger_wait(self) -> Tensor:
        """Another name of `wait`."""
        return self.wait()

    def unwrap(self) -> Tensor:
        """Wait, and return the plain tensor that holds the values, with no autograd history."""
        return complete(self.elem)

    def assign_data(self, source: Tensor) -> None:
        """Carry out `self.data = source`.

        Args:
            source: Another result, or a plain tensor such as the cast that `Module.to` assigns.
        """
        is_wrapped = isinstance(source, AsyncCollectiveTensor)
        super().assign_data(source if is_wrapped else AsyncCollectiveTensor(source.detach()))

    # PyTorch does all of the following without an operator, so the fallback never sees them.

    def tolist(self) -> Any:
        """Wait, and return the values as nested lists."""
        return self.unwrap().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Wait, and return the values as a NumPy array.

        Args:
            force: Detach the tensor and bring it to the CPU first, in place of raising.
        """
        return self.wait().numpy(force=force)

    def data_ptr(self) -> int:
        """Wait, and return the address of the first element."""
        return self.unwrap().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self.wait().__dlpack__(**options)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self.unwrap()
        return super().__tensor_flatten__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unwrap().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            return copy.deepcopy(self.wait(), memo)  # PyTorch refuses, as for any such tensor.
        result = copy.deepcopy(self.unwrap().detach(), memo).requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            result = torch.nn.Parameter(result, self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo)
        return result

    def __format__(self, spec: str) -> str:
        return format(self.unwrap(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AsyncCollectiveTensor({self.wait()!r})"


@AsyncCollectiveTensor.implements(
    *(aten.alias.default, aten.detach.default, aten.as_strided.default, aten.expand.default),
    *(aten.view.default, aten._unsafe_view.default, aten.squeeze, aten.unsqueeze.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.diagonal.default),
    *(aten.select.int, aten.slice.Tensor, aten.unfold.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
)
def _view(op: Callable[..., Any], tensor: AsyncCollectiveTensor, *args: Any, **kwargs: Any) -> Any:
    views = op(tensor.elem, *args, **kwargs)
    if isinstance(views, Tensor):
        return AsyncCollectiveTensor(views)
    return [AsyncCollectiveTensor(view) for view in views]


# The base class would run these on `elem` itself, with no call of `unwrap`, and so with no wait.
@AsyncCollectiveTensor.implements(aten.clone.default, aten._to_copy.default, aten.copy_.default)
def _copy(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arrived = [arg.unwrap() if isinstance(arg, AsyncCollectiveTensor) else arg for arg in args]
    return op(*arrived, **kwargs)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return AsyncCollectiveTensor(tensor.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: AsyncCollectiveTensor) -> Tensor:
        return tensor.unwrap().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def wrap(result: Tensor) -> Tensor:
    """Guard a result in flight against being read early."""
    if result.requires_grad:
        return cast(Tensor, _Wrap.apply(result))  # type: ignore[no-untyped-call]
    return AsyncCollectiveTensor(result)


def wait_tensor(tensor: Tensor) -> Tensor:
    """Return a collective's result, complete, as a plain tensor; or any other tensor as it is.

    On a GPU, complete means ready for the current stream: the host does not wait for the device.

    Args:
        tensor: The result of a collective on either back end, a view of one, or any other tensor.

    Raises:
        CollectiveError: The collective failed after its call had returned, or an earlier one failed
            on a GPU.
    """
    if type(tensor) is AsyncCollectiveTensor:
        # The compiler takes its inputs apart, which waits. A copy is its way to a plain tensor.
        return tensor.clone() if is_dynamo_compiling() else tensor.wait()
    if is_dynamo_compiling():
        return tensor
    if watches:
        raise_faults()
    return complete(tensor) if deliveries else tensor


def _already_complete(self: Tensor) -> Tensor:
    """Return this tensor. Code for PyTorch's collectives calls `wait()` on their results."""
    return self


# A native result is a plain tensor. A subclass or an attribute would slow every use, and be saved.
if not hasattr(Tensor, "wait"):
    Tensor.wait = _already_complete  # type: ignore[attr-defined]
