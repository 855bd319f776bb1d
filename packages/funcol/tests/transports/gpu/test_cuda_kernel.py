"""The CUDA kernel against plain arithmetic, with every rank a stream of this process.

Processes take turns on a GPU. Streams run at once, so these tests can meet a race on one GPU.
"""

import subprocess
import sys

import pytest
import torch
from plain_arithmetic import DTYPES, assert_same, reduced, reductions_of, sample
from resident_ranks import TIME_LIMIT

from funcol import _calls
from funcol._transports.plan import encode


class Streams:
    def __init__(self, machine, size):
        self.machine, self.size = machine, size
        self.links = [machine.kernel.Link(0, rank, size) for rank in range(size)]
        for link in self.links:
            link.connect(self.links)
        self.streams = range(1, size + 1)
        if machine.device == "cuda":
            self._owners = [torch.cuda.Stream(0) for _ in range(size)]
            self.streams = [stream.cuda_stream for stream in self._owners]
        self._queued = []

    def add(self, describe, inputs, arguments, shift=0):
        """Queue a collective, and return its results. `shift` moves tensors off their alignment."""
        arguments = arguments if isinstance(arguments, list) else [arguments] * self.size
        results = []
        for rank, tensor in enumerate(inputs):
            operand = _calls.Operand(tensor.dtype, tuple(tensor.shape), rank, self.size)
            call = describe(operand, *arguments[rank])
            source = self._placed(tensor, shift * rank)
            results.append(self._placed(tensor.new_zeros(call.result_shape), shift * (rank + 1)))
            self._queued.append((rank, encode(call), source, results[-1]))
        return results

    def run(self):
        """Launch all that is queued with no pause. A copy in between could wait for a kernel."""
        self.machine.synchronize()
        for rank, plan, source, target in self._queued:
            addresses = source.data_ptr(), target.data_ptr(), self.streams[rank]
            self.links[rank].launch(plan, *addresses, 30, 0, "")
        for link in self.links:
            link.synchronize()
        self._queued.clear()
        assert [link.fault() for link in self.links] == [None] * self.size

    def close(self):
        for link in self.links:
            link.disconnect()
        for link in self.links:
            link.free()

    def _placed(self, tensor, shift):
        padded = torch.cat([tensor.new_zeros(shift), tensor.flatten()])
        return padded.to(self.machine.device)[shift:].view(tensor.shape)


@pytest.fixture(scope="module", params=[2, 3, 4, 8])
def ranks(request, machine):
    streams = Streams(machine, request.param)
    yield streams
    streams.close()


def check(ranks, cases):
    ranks.run()
    for results, expected in cases:
        for result, wanted in zip(results, expected, strict=True):
            assert_same(result.cpu(), wanted)


def test_every_reduction_of_every_dtype(ranks):
    cases = []
    for dtype in DTYPES:
        inputs = [sample((37,), dtype, seed) for seed in range(ranks.size)]
        for shift, reduction in enumerate(reductions_of(dtype)):
            parts = inputs
            if reduction == "product" and dtype.is_complex:  # Small, so that no order rounds.
                parts = [torch.complex(part.real % 3, part.imag % 2) for part in inputs]
            results = ranks.add(_calls.all_reduce, parts, (reduction,), shift % 2)
            cases.append((results, [reduced(parts, reduction)] * ranks.size))
    check(ranks, cases)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_is_summed_in_float32_and_in_rank_order(ranks, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    inputs = [values.roll(rank * 1237) for rank in range(ranks.size)]
    total = sum((part.float() for part in inputs[1:]), inputs[0].float()).to(dtype)
    check(ranks, [(ranks.add(_calls.all_reduce, inputs, ("sum",)), [total] * ranks.size)])


def add_every_collective(ranks, length, dtype, seed, shift):
    size = ranks.size
    sizes = [length * ((rank + seed) % 3) // 2 for rank in range(size)]

    def inputs(shapes):
        return [sample(shape, dtype, 100 * seed + rank) for rank, shape in enumerate(shapes)]

    def case(describe, tensors, arguments, expected):
        return ranks.add(describe, tensors, arguments, shift), expected

    whole = inputs([(length,)] * size)
    yield case(_calls.all_reduce, whole, ("sum",), [sum(whole)] * size)
    yield case(_calls.broadcast, whole, (seed % size,), [whole[seed % size]] * size)
    for rows in (1, 3):
        parts = inputs([(rows, n // rows) for n in sizes])
        lengths = tuple(part.shape[1] for part in parts)
        yield case(_calls.all_gather, parts, (1, lengths), [torch.cat(parts, 1)] * size)
        terms = inputs([(rows, sum(lengths))] * size)
        yield case(_calls.reduce_scatter, terms, ("sum", 1, lengths), sum(terms).split(lengths, 1))
    sent = [sizes[rank:] + sizes[:rank] for rank in range(size)]
    sent[0] = [0] * size
    tensors = inputs([(sum(row),) for row in sent])
    blocks = [tensor.split(row) for tensor, row in zip(tensors, sent, strict=True)]
    arguments = list(zip(zip(*sent, strict=True), sent, strict=True))
    expected = [torch.cat(arriving) for arriving in zip(*blocks, strict=True)]
    yield case(_calls.all_to_all, tensors, arguments, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32], ids=str)
def test_awkward_sizes_back_to_back(ranks, dtype):
    lengths = [0, 1, 15, 17, 96, 2049, 8193] + [65_537, 300_000] * (ranks.machine.device == "cuda")
    cases = [
        case
        for seed, length in enumerate(lengths)
        for case in add_every_collective(ranks, length, dtype, seed, shift=seed % 2)
    ]
    check(ranks, cases)


def test_messages_of_several_rounds(ranks):
    # A round carries 16 MiB from all ranks together, or 64 KiB from each in the emulation.
    a_round = 2**24 // ranks.size if ranks.machine.device == "cuda" else 2**16
    length = int(2.1 * a_round) // 4 + 1
    cases = list(add_every_collective(ranks, length, torch.int32, 0, shift=0))
    whole = [sample((length * ranks.size,), torch.int32, rank) for rank in range(ranks.size)]
    cases.append((ranks.add(_calls.all_reduce, whole, ("sum",)), [sum(whole)] * ranks.size))
    check(ranks, cases)


@pytest.mark.real_gpu("NVIDIA's driver")
def test_importing_does_not_initialise_cuda(machine):
    """The driver answers 3, "not initialised", until its first use in a process."""
    script = "import ctypes, funcol, torch\nassert not torch.cuda.is_initialized()\n"
    if machine.device == "cuda":
        script += (
            "import funcol._cuda\n"
            "count = ctypes.byref(ctypes.c_int())\n"
            "assert ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(count) == 3\n"
        )
    else:
        script += "import sys\nassert 'funcol._cuda' not in sys.modules\n"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=TIME_LIMIT)
