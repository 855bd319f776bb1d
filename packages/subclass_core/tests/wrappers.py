"""The subclasses that the tests share."""

import torch

from subclass_core import Transient, WrapperTensor


class Tagged(WrapperTensor, fallback="rewrap"):
    elem: torch.Tensor
    tag: str = "none"
    note: Transient[str | None] = None


class Box(WrapperTensor, fallback="unwrap"):
    elem: torch.Tensor


class Halved(WrapperTensor, fallback="rewrap"):
    """Its value is computed, and exactly so."""

    halves: torch.Tensor

    def unwrap(self):
        return self.halves * 2

    def rewrap(self, tensor):
        return Halved(tensor / 2)


class Quantized(WrapperTensor, fallback="unwrap"):
    codes: torch.Tensor
    scale: torch.Tensor
    shift: torch.Tensor | None = None

    def unwrap(self):
        value = self.codes * self.scale
        return value if self.shift is None else value + self.shift


def quantized(device="cpu", **fields):
    codes = torch.arange(6, dtype=torch.int8, device=device).view(2, 3)
    return Quantized(codes, torch.tensor(0.5, device=device), dtype=torch.float32, **fields)


def nested(tensor):
    return Tagged(Tagged(tensor, "inner"), "outer")


def example_on(device):
    """An example for `check_subclass`, whose own is on the CPU."""
    return None if device == "cpu" else torch.randn(4, 6, device=device)


def plain(value):
    while isinstance(value, WrapperTensor):
        value = value.unwrap()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def assert_same(actual, expected):
    """Both the outer metadata and the values are those of the plain result."""
    if isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.device == expected.device
    torch.testing.assert_close(plain(actual), expected, rtol=0, atol=0, equal_nan=True)
