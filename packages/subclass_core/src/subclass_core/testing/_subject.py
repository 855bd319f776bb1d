"""The subclass under test: how to make one, read its value and compare it with a plain tensor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


@contextmanager
def trying(action: str) -> Iterator[None]:
    """Note on any error what was being tried."""
    try:
        yield
    except Exception as error:
        error.add_note(f"while trying {action}")
        raise


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def program(x: Tensor) -> Tensor:
    """A view, a matrix product, pointwise operators and a reduction."""
    return ((x @ x.t()) * 0.25).sin().sum(0)


class Layer(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight: Tensor = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight)


@dataclass(frozen=True)
class Subject:
    cls: type[Any]
    wrap: Callable[[Tensor], Tensor]
    unwrap: Callable[[Any], Tensor] | None
    example: Tensor
    rtol: float | None
    atol: float | None

    def pair(self, *, other: bool = False) -> tuple[Tensor, Tensor]:
        """A new wrapper, and a plain tensor of its value, which `wrap` may have rounded."""
        values = self.example.flip(0, 1) * 0.5 if other else self.example.clone()
        wrapper = self.wrap(values)
        return wrapper, self.read(wrapper)

    def read(self, tensor: Tensor) -> Tensor:
        """A plain copy of the value of `tensor`."""
        with torch.no_grad():
            while not is_plain(tensor):
                inner = self._unwrapped(tensor)
                require(inner is not tensor, "unwrap returned the wrapper itself")
                tensor = inner
            return tensor.detach().clone()

    def _unwrapped(self, tensor: Any) -> Tensor:
        if self.unwrap is not None and isinstance(tensor, self.cls):
            return self.unwrap(tensor)
        if hasattr(tensor, "unwrap"):
            value: Tensor = tensor.unwrap()
            return value
        with trying("to read a value by copying it to a plain tensor; pass unwrap= instead"):
            value = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            value.copy_(tensor)
        return value

    def same(self, actual: Tensor | None, expected: Tensor | None, what: str) -> None:
        """Require the shape, the dtype and the value of a plain tensor."""
        if actual is None or expected is None:
            raise AssertionError(f"{what} is None")
        require(
            (actual.shape, actual.dtype) == (expected.shape, expected.dtype),
            f"{what} is {actual.dtype}{list(actual.shape)}, "
            f"but a plain tensor gives {expected.dtype}{list(expected.shape)}",
        )
        torch.testing.assert_close(
            self.read(actual),
            expected.detach(),
            rtol=self.rtol,
            atol=self.atol,
            msg=lambda detail: f"{what} differs from a plain tensor's. {detail}",
        )

    def keeps_class(self, tensor: Tensor, what: str) -> None:
        """Require the class, unless even `clone` sheds it, as that of a pending result may."""
        require(
            type(tensor) is self.cls or type(self.pair()[0].clone()) is not self.cls,
            f"{what} is a {type(tensor).__name__}, not a {self.cls.__name__}",
        )
