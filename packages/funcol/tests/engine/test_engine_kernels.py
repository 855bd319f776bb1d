"""The engine's reductions, on each instruction set that this CPU runs."""

import functools
import os
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from plain_arithmetic import DTYPES, assert_same, reduced, reductions_of, sample

import funcol
from funcol import _engine

each_instruction_set = pytest.mark.parametrize("isa", _engine.instruction_sets())


def reduce_with(isa, inputs, reductions):
    # A group reads the variable when it is set up, and a tag makes a new group.
    with mock.patch.dict(os.environ, FUNCOL_ISA=isa):
        own, group = inputs[funcol.get_rank()], range(len(inputs))
        return [funcol.all_reduce(own, reduction, group, isa) for reduction in reductions]


def test_instruction_sets_are_those_that_the_kernel_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
        "avx2": {"avx2"},
        "portable": set(),
    }
    assert _engine.instruction_sets() == [name for name in needs if needs[name] <= flags]


@each_instruction_set
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kernel(run_native, isa, size, dtype):
    # More than one block of running totals, a ragged tail, and an unaligned start.
    count = 4096 // dtype.itemsize + 67
    inputs = [sample((count + 1,), dtype, seed)[1:] for seed in range(size)]
    reductions = reductions_of(dtype)
    results = run_native(size, reduce_with, isa, inputs, reductions)
    for index, reduction in enumerate(reductions):
        expected = reduced(inputs, reduction)
        for result in results:
            assert_same(result[index], expected)


@each_instruction_set
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_bit_pattern_of_the_half_types(run_native, isa, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    # Neighbours give ties, subnormal results and overflow.
    inputs = [every.repeat(2), torch.cat([shuffled, every.roll(1)])]
    a, b = (tensor.float() for tensor in inputs)
    expected = [a + b, (a + b) / 2, a * b, a.minimum(b), a.maximum(b)]
    results = run_native(2, reduce_with, isa, inputs, reductions_of(dtype))[0]
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted.to(dtype))


def reduce_half_complex(isa, inputs):
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls the dtype experimental.
        halves = [tensor.to(torch.complex32) for tensor in inputs]
        results = reduce_with(isa, halves, ["sum", "avg", "product"])
        return [result.to(torch.complex64) for result in results]


@each_instruction_set
def test_half_complex(run_native, isa):
    a, b = (sample((99,), torch.complex64, seed) for seed in range(2))
    results = run_native(2, reduce_half_complex, isa, [a, b])[0]
    assert_same(torch.stack(results), torch.stack([a + b, (a + b) / 2, a * b]))


@each_instruction_set
@pytest.mark.parametrize("count", [1_000, 100_000])
def test_all_ranks_get_the_bits_of_a_sum_in_rank_order(run_native, isa, count):
    inputs = [torch.randn(count, generator=torch.Generator().manual_seed(i)) for i in range(5)]
    for (result,) in run_native(5, reduce_with, isa, inputs, ["sum"]):
        assert_same(result, functools.reduce(torch.add, inputs))


def ask_for_unknown_instructions():
    with pytest.raises(funcol.BackendError) as caught:
        reduce_with("sse9", [torch.ones(1)] * 2, ["sum"])
    return str(caught.value)


def test_an_unknown_instruction_set_is_refused(run_native):
    for message in run_native(2, ask_for_unknown_instructions):
        assert "FUNCOL_ISA=sse9" in message
        assert "portable" in message
