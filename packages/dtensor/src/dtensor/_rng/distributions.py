"""The distributions that fill a tensor in place, and how each follows from random bits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from dtensor._planning.record import record_of
from dtensor._planning.schema import describe
from dtensor._torch import Operator


class Distribution(NamedTuple):
    """A call such as `normal_(0, 2)`, without the tensor."""

    op: Operator
    args: tuple[Any, ...] = ()
    generator: Generator | None = None

    def using(self, generator: Generator) -> "Distribution":
        return self._replace(generator=generator)

    def fill(self, plain: Tensor) -> Tensor:
        self.op(plain, *self.args, generator=self.generator)
        return plain

    @property
    def parameters(self) -> tuple[Any, ...]:
        """`args`, and the defaults of those left out."""
        schema = describe(self.op)
        omitted = schema.names[1 + len(self.args) : -1]
        return (*self.args, *(schema.defaults[name] for name in omitted))

    def from_bits(self, bits: Tensor, dtype: torch.dtype) -> Tensor:
        """A value of the real `dtype` for each random 64-bit word."""
        transform = record_of(self.op).from_bits
        assert transform is not None, "each distribution is declared with one"
        return transform(bits, dtype, *self.parameters).to(dtype)


def _unit(bits: Tensor) -> Tensor:
    """Doubles strictly between 0 and 1, so that logarithms and quantiles are finite."""
    return (bits & (2**52 - 1)).double().add_(0.5).mul_(2.0**-52)


def uniform(bits: Tensor, dtype: torch.dtype, low: float, high: float) -> Tensor:
    values = _unit(bits).mul_(high - low).add_(low).to(dtype)
    # Rounding may reach the upper bound, which is excluded.
    return torch.minimum(values, values.new_full((), high).nextafter(values.new_full((), low)))


def normal(bits: Tensor, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return _unit(bits).mul_(2).sub_(1).erfinv_().mul_(std * math.sqrt(2)).add_(mean)


def cauchy(bits: Tensor, dtype: torch.dtype, median: float, sigma: float) -> Tensor:
    return _unit(bits).sub_(0.5).mul_(math.pi).tan_().mul_(sigma).add_(median)


def geometric(bits: Tensor, dtype: torch.dtype, p: float) -> Tensor:
    return _unit(bits).log_().div_(math.log1p(-p)).ceil_()


def integers(bits: Tensor, dtype: torch.dtype, low: int = 0, high: int | None = None) -> Tensor:
    if high is None and dtype.is_floating_point:
        high = int(2 / torch.finfo(dtype).eps) + 1
    elif high is None:
        high = 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1
    count, positive = high - low, bits & (2**63 - 1)
    if count < 2**63:
        return positive % count + low
    # The count does not fit in an int64, so the sign bit chooses between its halves.
    half = min(count // 2, 2**63 - 1)
    return positive % half + low + (bits < 0) * half


def exponential(bits: Tensor, dtype: torch.dtype, rate: float) -> Tensor:
    return _unit(bits).log_().div_(-rate)


def bernoulli(bits: Tensor, dtype: torch.dtype, p: float) -> Tensor:
    return _unit(bits) < p


def integers_below(bits: Tensor, dtype: torch.dtype, high: int) -> Tensor:
    return integers(bits, dtype, 0, high)
