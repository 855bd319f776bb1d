"""Every collective against plain arithmetic, on both back ends and on simulated ranks."""

import pytest
import torch
from gpus import on_device
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_arithmetic import DTYPES, assert_same, reduced, reductions_of, sample

import funcol

SIZES = [1, 2, 3, 5]
lengths = st.integers(0, 5)
seeds = st.integers(0, 2**20)
few = settings(max_examples=15)


@pytest.fixture(scope="module")
def run_processes(run_processes, device):
    return lambda size, fn, *args: run_processes(size, on_device, device, fn, *args)


@pytest.fixture(scope="module")
def run(run, device):
    return lambda size, fn, *args: run(size, on_device, device, fn, *args)


def call(name, inputs, arguments, keywords, group):
    """Make one call with this rank's entry of `inputs` and `arguments`, in group order."""
    index = group.index(funcol.get_rank())
    tensor = inputs[index]
    before = tensor.clone()
    result = getattr(funcol, name)(tensor, *arguments[index], group, **keywords)
    result = funcol.wait_tensor(result)
    assert_same(tensor.cpu(), before.cpu())
    assert result.device == tensor.device
    assert type(result) is torch.Tensor
    assert result.is_contiguous()
    assert result.numel() == 0 or result.data_ptr() != tensor.data_ptr()
    return result


def check(run, name, inputs, arguments, expected, group=None, **keywords):
    size = len(inputs)
    group = group or tuple(range(size))
    arguments = arguments if isinstance(arguments, list) else [arguments] * size
    results = run(size, call, name, inputs, arguments, keywords, group)
    for rank, wanted in zip(group, expected, strict=True):
        assert_same(results[rank], wanted)


def draw_group(data, size):
    return data.draw(st.sampled_from([tuple(range(size)), (*range(1, size), 0)]))


def draw_inputs(data, shapes, dtype):
    seed, strided = data.draw(seeds), data.draw(st.booleans())
    if strided:
        return [sample((*shape, 2), dtype, seed + i)[..., 1] for i, shape in enumerate(shapes)]
    return [sample(shape, dtype, seed + i) for i, shape in enumerate(shapes)]


def draw_split(data, size):
    """Return a dimension, every rank's length along it, and the shape for a given length."""
    before, after = (data.draw(st.lists(lengths, max_size=n)) for n in (2, 1))
    dim = data.draw(st.sampled_from([len(before), -1 - len(after)]))
    sizes = data.draw(st.lists(lengths, min_size=size, max_size=size))
    return dim, sizes, lambda length: (*before, length, *after)


@pytest.mark.parametrize("size", SIZES)
@few
@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=st.lists(lengths, max_size=3))
def test_all_reduce(run, size, data, dtype, shape):
    reduction = data.draw(st.sampled_from(reductions_of(dtype)))
    inputs = draw_inputs(data, [shape] * size, dtype)
    expected = [reduced(inputs, reduction)] * size
    check(run, "all_reduce", inputs, (reduction,), expected, draw_group(data, size))


@pytest.mark.parametrize("size", SIZES)
@few
@given(data=st.data(), dtype=st.sampled_from(DTYPES))
def test_all_gather(run, size, data, dtype):
    dim, sizes, shape = draw_split(data, size)
    inputs = draw_inputs(data, [shape(length) for length in sizes], dtype)
    expected = [torch.cat(inputs, dim)] * size
    check(run, "all_gather_tensor", inputs, (dim,), expected, draw_group(data, size), sizes=sizes)


@pytest.mark.parametrize("size", SIZES)
@few
@given(data=st.data(), dtype=st.sampled_from(DTYPES))
def test_reduce_scatter(run, size, data, dtype):
    reduction = data.draw(st.sampled_from(reductions_of(dtype)))
    dim, sizes, shape = draw_split(data, size)
    inputs = draw_inputs(data, [shape(sum(sizes))] * size, dtype)
    expected, group = reduced(inputs, reduction).split(sizes, dim), draw_group(data, size)
    check(run, "reduce_scatter_tensor", inputs, (reduction, dim), expected, group, sizes=sizes)


def check_all_to_all(run, inputs, sent, group=None):
    blocks = [tensor.split(rows) for tensor, rows in zip(inputs, sent, strict=True)]
    expected = [torch.cat(arriving) for arriving in zip(*blocks, strict=True)]
    arguments = list(zip(zip(*sent, strict=True), sent, strict=True))
    check(run, "all_to_all_single", inputs, arguments, expected, group)


@pytest.mark.parametrize("size", SIZES)
@few
@given(data=st.data(), dtype=st.sampled_from(DTYPES), rest=st.lists(lengths, max_size=2))
def test_all_to_all(run, size, data, dtype, rest):
    sent = [[data.draw(lengths) for _ in range(size)] for _ in range(size)]
    inputs = draw_inputs(data, [(sum(rows), *rest) for rows in sent], dtype)
    check_all_to_all(run, inputs, sent, draw_group(data, size))


@pytest.mark.parametrize("size", SIZES)
@few
@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=st.lists(lengths, max_size=3))
def test_broadcast(run, size, data, dtype, shape):
    source = data.draw(st.integers(0, size - 1))
    inputs = draw_inputs(data, [shape] * size, dtype)
    check(run, "broadcast", inputs, (source,), [inputs[source]] * size, draw_group(data, size))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_reduction_of_every_dtype(run, dtype):
    inputs = [sample((37,), dtype, seed) for seed in range(3)]
    for reduction in reductions_of(dtype):
        check(run, "all_reduce", inputs, (reduction,), [reduced(inputs, reduction)] * 3)


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("count", [8_192, 8_193, 65_536, 65_537, 200_003])
def test_all_reduce_around_the_engines_thresholds(run_processes, size, count):
    inputs = [sample((count,), torch.float32, seed) for seed in range(size)]
    check(run_processes, "all_reduce", inputs, ("sum",), [sum(inputs)] * size)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("rows", [1, 7])
def test_uneven_messages_of_several_chunks(run_processes, size, rows):
    sizes = [150_001 // rows, 0, 70_003 // rows][-size:]
    parts = [sample((rows, length), torch.int32, seed) for seed, length in enumerate(sizes)]
    whole = torch.cat(parts, 1)
    check(run_processes, "all_gather_tensor", parts, (1,), [whole] * size, sizes=sizes)

    inputs = [sample(whole.shape, torch.int32, seed) for seed in range(size)]
    pieces = sum(inputs).split(sizes, 1)
    check(run_processes, "reduce_scatter_tensor", inputs, ("sum", 1), pieces, sizes=sizes)
    check(run_processes, "broadcast", inputs, (1,), [inputs[1]] * size)

    # One rank has nothing to send, and must keep step with those that have much.
    sent = [[0] * size, *(sizes[rank:] + sizes[:rank] for rank in range(1, size))]
    blocks = [sample((sum(row), rows), torch.int32, seed) for seed, row in enumerate(sent)]
    check_all_to_all(run_processes, blocks, sent)


def test_default_sizes(run):
    a, b = torch.arange(10).view(5, 2), torch.arange(10, 20).view(5, 2)
    check(run, "all_gather_tensor", [a, b], (1,), [torch.cat([a, b], 1)] * 2)
    check(run, "all_gather_tensor", [a[0, 0], b[0, 0]], (0,), [torch.tensor([0, 10])] * 2)
    check(run, "reduce_scatter_tensor", [a, b], ("sum", 0), [(a + b)[:3], (a + b)[3:]])
    check(run, "reduce_scatter_tensor", [a, b, a], ("MAX", 1), [b[:, :1], b[:, 1:], b[:, 2:]])
    expected = [torch.cat([a[:2], b[:2]]), torch.cat([a[2:4], b[2:4]])]
    check(run, "all_to_all_single", [a[:4], b[:4]], (None, None), expected)


@pytest.mark.parametrize("reduction", reductions_of(torch.float32))
def test_nan_reaches_the_result_from_any_rank(run, reduction):
    inputs = list(torch.ones(3, 4).fill_diagonal_(torch.nan))
    results = run(3, call, "all_reduce", inputs, [(reduction,)] * 3, {}, (0, 1, 2))
    assert [result.isnan().tolist() for result in results] == [[True, True, True, False]] * 3


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 2048), (torch.bfloat16, 256)])
def test_half_types_accumulate_in_float32(run, dtype, large):
    inputs = [torch.tensor([value], dtype=dtype) for value in (large, 1, 1)]
    check(run, "all_reduce", inputs, ("sum",), [torch.tensor([large + 2], dtype=dtype)] * 3)


def sum_twice(count, dtype, device):
    generator = torch.Generator().manual_seed(funcol.get_rank())
    x = torch.randn(count, generator=generator).to(device, dtype)
    return [funcol.wait_tensor(funcol.all_reduce(x, "sum", (0, 1, 2))) for _ in range(2)]


@pytest.mark.parametrize("count", [1001, 100_003])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sums_that_round_have_the_same_bits_on_every_rank_and_run(run, device, count, dtype):
    results = run(3, sum_twice, count, dtype, device)
    first, *others = (total for totals in results for total in totals)
    assert all(torch.equal(first, other) for other in others)


def reduce_lazy_tensors(device):
    z = torch.tensor([1 + 2j], device=device).conj()
    x = torch.ones(2, device=device, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    return [funcol.all_reduce(tensor, "sum", (0, 1)).tolist() for tensor in (z, z.imag, zeros)]


def test_tensors_whose_memory_is_not_their_values(run, device):
    assert run(2, reduce_lazy_tensors, device) == [[[2 - 4j], [-4.0], [0.0, 0.0]]] * 2


def change_arguments_in_place(x):
    x, source, sizes = x + 10 * funcol.get_rank(), torch.tensor(0), torch.arange(1, 3)
    lengths, seen = list(sizes), []
    for _ in range(2):
        seen.append(funcol.broadcast(x, source, (0, 1)).tolist())
        seen.append(funcol.reduce_scatter_tensor(x, "max", 0, (0, 1), sizes=lengths).tolist())
        source += 1
        sizes.copy_(sizes.flip(0))
    return seen


def test_arguments_that_are_tensors_are_read_at_each_call(run):
    seen, _ = run(2, change_arguments_in_place, torch.arange(3))
    assert seen == [[0, 1, 2], [10], [10, 11, 12], [10, 11]]


def back_to_back(rounds):
    rank, group = funcol.get_rank(), (0, 1, 2)
    for step in range(rounds):
        count = 3 * (1 + step * 7919 % 5000)
        x = torch.full((count,), step + rank)
        total = funcol.all_reduce(x, "sum", group)
        piece = funcol.reduce_scatter_tensor(x, "max", 0, group)
        copy = funcol.broadcast(x, step % 3, group)
        assert total.eq(3 * step + 3).all()
        assert piece.eq(step + 2).all()
        assert copy.eq(step + step % 3).all()
    return rounds


def test_buffers_are_not_reused_while_a_peer_reads_them(run_native):
    assert run_native(3, back_to_back, 1000) == [1000] * 3
