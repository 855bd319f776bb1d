"""What reductions should give, worked out on Python's own numbers."""

import functools
import operator

import torch

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
REALS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEXES = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *REALS, *COMPLEXES]

_OPERATORS = {
    "sum": operator.add,
    "avg": operator.add,
    "product": operator.mul,
    "min": min,
    "max": max,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


def reductions_of(dtype):
    if dtype.is_complex:
        return ["sum", "avg", "product"]
    if dtype.is_floating_point:
        return ["sum", "avg", "product", "min", "max"]
    return ["sum", "product", "min", "max", "band", "bor", "bxor"]


def sample(shape, dtype, seed):
    """Integers use their whole range. Floats are small and whole, so that no order rounds."""
    generator = torch.Generator().manual_seed(seed)
    if dtype in INTEGERS:
        data = torch.randint(256, (*shape, dtype.itemsize), generator=generator, dtype=torch.uint8)
        return data.view(dtype).squeeze(-1)
    real, imaginary = torch.randint(-7, 8, (2, *shape), generator=generator)
    if dtype is torch.bool:
        return real > 0
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


def reduced(parts, reduction):
    dtype = parts[0].dtype
    columns = zip(*(part.flatten().tolist() for part in parts), strict=True)
    totals = [functools.reduce(_OPERATORS[reduction], column) for column in columns]
    if reduction == "avg":
        totals = [total / len(parts) for total in totals]
    if dtype in INTEGERS:
        lowest = torch.iinfo(dtype).min
        totals = [(total - lowest) % 256**dtype.itemsize + lowest for total in totals]
    return torch.tensor(totals, dtype=dtype).reshape(parts[0].shape)


def assert_same(actual, expected):
    """Equal in dtype, shape and every value, where NaN equals NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    assert same.all(), f"differs at {(~same).nonzero()[:5].tolist()}:\n{actual}\n{expected}"
