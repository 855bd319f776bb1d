"""What the process group's route asks of NCCL, beside what PyTorch's own collectives ask."""

import math
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as theirs
from gpus import Machine, choose_gpu, route_of, without_waiting
from plain_arithmetic import DTYPES, assert_same, reduced, reductions_of, sample
from resident_ranks import TIME_LIMIT

import funcol

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PRETEND_GPU" not in os.environ, reason="needs the NCCL that records calls"),
]

RANKS = 8
SHAPE = (2048, 2568)  # Just above 10 MiB in bfloat16.
EVEN = [SHAPE[0] // RANKS] * RANKS
UNEVEN = [257] * 7 + [249]

# Ours, PyTorch's, and the shape of a rank's input.
LARGE = {
    **{
        f"all-reduce {op}": (
            lambda x, group, op=op: funcol.all_reduce(x, op, group),
            lambda x, group, op=op: theirs.all_reduce(x, op, group),
            SHAPE,
        )
        for op in ("sum", "avg", "max", "min")
    },
    **{
        f"reduce-scatter {op} along {dim}": (
            lambda x, group, op=op, dim=dim: funcol.reduce_scatter_tensor(x, op, dim, group),
            lambda x, group, op=op, dim=dim: theirs.reduce_scatter_tensor(x, op, dim, group),
            SHAPE,
        )
        for op, dim in (("sum", 0), ("avg", 0), ("max", 0), ("sum", 1))
    },
    **{
        f"all-gather along {dim}": (
            lambda x, group, dim=dim: funcol.all_gather_tensor(x, dim, group),
            lambda x, group, dim=dim: theirs.all_gather_tensor(x, dim, group),
            (EVEN[0], SHAPE[1]),
        )
        for dim in (0, 1)
    },
    "broadcast": (
        lambda x, group: funcol.broadcast(x, 3, group),
        lambda x, group: theirs.broadcast(x, 3, group),
        SHAPE,
    ),
    "all-to-all": (
        lambda x, group: funcol.all_to_all_single(x, None, None, group),
        lambda x, group: theirs.all_to_all_single(x, EVEN, EVEN, group),
        SHAPE,
    ),
}


def observed(collective, *arguments):
    """Its result, its calls of NCCL, and the most memory that it took beside its input."""
    from pretend_gpu.nccl import recording

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with recording() as calls, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch 2.11 has only the older names.
        result = collective(*arguments)
        result = result.wait() if isinstance(result, theirs.AsyncCollectiveTensor) else result
    return result, calls, torch.cuda.max_memory_allocated() - before


def own_values(shape):
    """Eighths of small whole numbers add up exactly in any order."""
    period = (torch.arange(1009) * (dist.get_rank() + 1) % 13).to("cuda", torch.bfloat16)
    count = math.prod(shape)
    return period.repeat(count // len(period) + 1)[:count].view(shape).clone()


def nccl_group(hosts):
    """A group that has been set up, with the ranks on this many hosts."""
    choose_gpu()
    group = dist.new_group(backend="nccl")
    with mock.patch.dict(os.environ, FUNCOL_HOST=str(dist.get_rank() % hosts)):
        funcol.wait_tensor(funcol.all_reduce(torch.ones(1, device="cuda"), "sum", group))
    return group


def beside_pytorch(hosts):
    group, seen = nccl_group(hosts), {}
    for name, (ours, peer, shape) in LARGE.items():
        x = own_values(shape)
        (got, *our_costs), (wanted, *their_costs) = (observed(f, x, group) for f in (ours, peer))
        assert torch.equal(got, wanted), name
        seen[name] = our_costs, their_costs
    return route_of(Machine("cuda"), group), seen


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_large_collective_is_pytorchs_one_call_in_as_much_memory(run_native, hosts):
    for route, seen in run_native(RANKS, beside_pytorch, hosts):
        assert route.startswith("kernel, and NCCL" if hosts == 1 else "process group")
        if hosts == 1:  # The kernel takes it at any size.
            assert seen.pop("all-to-all")[0][0] == []
        for name, ((calls, peak), (their_calls, their_peak)) in seen.items():
            assert len(calls) == 1, name
            assert calls == their_calls, name
            assert peak <= 1.25 * their_peak, name


def uneven_parts():
    group, rank = nccl_group(2), dist.get_rank()
    whole = own_values(SHAPE)

    def scatter():
        return funcol.reduce_scatter_tensor(whole, "sum", 0, group, sizes=UNEVEN)

    part, scattering, scatter_peak = observed(scatter)
    total = funcol.all_reduce(whole, "sum", group)
    assert torch.equal(part, total.split(UNEVEN)[rank])
    gathered, gathering, gather_peak = observed(
        lambda: funcol.all_gather_tensor(part, 0, group, sizes=UNEVEN)
    )
    assert torch.equal(gathered, total)
    return scattering + gathering, scatter_peak, gather_peak


def test_uneven_parts_are_padded_to_the_longest(run_native):
    row = UNEVEN[0] * SHAPE[1] * 2
    for calls, scatter_peak, gather_peak in run_native(RANKS, uneven_parts):
        assert calls == [
            ("ncclReduceScatter", torch.bfloat16, "SUM", RANKS * row, row),
            ("ncclAllGather", torch.bfloat16, None, row, RANKS * row),
        ]
        # A caller of PyTorch's needs the padded copy too, and then the one without the padding.
        assert scatter_peak <= 1.25 * (RANKS + 1) * row
        assert gather_peak <= 2 * RANKS * row


def with_one_nan(hosts):
    group, seen = nccl_group(hosts), []
    for shape in ((8, 3), (512, 1031), SHAPE):
        x = own_values(shape)
        if dist.get_rank() == 5:
            x[0, 1] = math.nan
        for op in ("min", "max"):
            result, calls, peak = observed(funcol.all_reduce, x, op, group)
            part = funcol.reduce_scatter_tensor(x, op, 0, group)
            expected = theirs.all_reduce(x, op, group).wait()
            expected[0, 1] = math.nan
            assert_same(result.cpu(), expected.cpu())
            assert_same(part.cpu(), expected.chunk(RANKS)[dist.get_rank()].cpu())
        seen.append(([call.name for call in calls], peak / x.nbytes))
    return seen[-1]


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_nan_that_nccl_would_drop_takes_two_calls_and_no_more_memory(run_native, hosts):
    for calls, peak in run_native(RANKS, with_one_nan, hosts):
        assert calls == ["ncclAlltoAll", "ncclAllGather"]
        assert peak <= 1.25


def every_dtype_and_shape():
    rank, size, group = dist.get_rank(), dist.get_world_size(), nccl_group(2)
    lengths = [2, 0, 3]

    def check(result, expected):
        result = funcol.wait_tensor(result)
        assert (result.is_cuda, result.is_contiguous(), result._base) == (True, True, None)
        assert result.untyped_storage().nbytes() == result.nbytes
        assert_same(result.cpu(), expected)

    for dtype in DTYPES:
        # Values whose sums and products are exact, and which are 0 or 1 for booleans.
        whole = [(sample((5, 5), torch.int64, seed) % 3 * 3).to(dtype) for seed in range(size)]
        x = whole[rank].cuda()
        for op in reductions_of(dtype):
            if op == "avg" and dtype in (torch.float16, torch.bfloat16, torch.complex32):
                continue  # A third is not exact. `halves_that_would_overflow` has these.
            total = reduced(whole, op)
            check(funcol.all_reduce(x, op, group), total)
            for dim in (0, 1):
                part = funcol.reduce_scatter_tensor(x, op, dim, group, sizes=lengths)
                check(part, total.split(lengths, dim)[rank])
        for dim in (0, 1):
            parts = [each.narrow(dim, 0, n) for each, n in zip(whole, lengths, strict=True)]
            gathered = funcol.all_gather_tensor(parts[rank].cuda(), dim, group, sizes=lengths)
            check(gathered, torch.cat(parts, dim))
            check(funcol.all_gather_tensor(x, dim, group), torch.cat(whole, dim))
        check(funcol.broadcast(x, 2, group), whole[2])
        exchanged = funcol.all_to_all_single(x, [lengths[rank]] * size, lengths, group)
        check(exchanged, torch.cat([each.split(lengths)[rank] for each in whole]))


def test_every_dtype_and_reduction_gives_the_plain_result(run_processes):
    run_processes(3, every_dtype_and_shape)


def halves_that_would_overflow():
    group = nccl_group(2)
    halves = [torch.full((3,), 49152, dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
    for x in halves:
        mean = funcol.wait_tensor(funcol.all_reduce(x.cuda(), "avg", group))
        torch.testing.assert_close(mean.cpu(), x)


def test_an_average_of_halves_does_not_overflow(run_processes):
    run_processes(3, halves_that_would_overflow)


def on_plain_nccl(folder):
    """No gloo, a bound device, and a group that one rank takes no part in."""
    from pretend_gpu.nccl import recording

    rank = dist.get_rank()
    choose_gpu()
    dist.destroy_process_group()
    os.environ["FUNCOL_HOST"] = str(rank)
    device = torch.device("cuda", rank)
    dist.init_process_group("nccl", f"file://{folder}/store", None, 3, rank, device_id=device)
    x, pair = torch.ones(3, device=device), (2, 0)
    if rank in pair:
        funcol.wait_tensor(funcol.all_reduce(x, "sum", pair))
        with recording() as calls, without_waiting():
            results = [funcol.all_reduce(x, op, pair) for op in ("sum", "max")]
            on_cpu = funcol.all_reduce(torch.ones(1), "sum", pair).tolist()
        assert ([result.tolist() for result in results], on_cpu) == ([[2] * 3, [1] * 3], [2])
        assert [call.name for call in calls] == ["ncclAllReduce", "ncclAllGather"]
        with pytest.raises(funcol.CollectiveMismatchError, match=r"float32\[1\](.|\n)*float32\[3"):
            funcol.all_reduce(x[: 3 - rank], "sum", pair)
    assert dist.group.WORLD.bound_device_id == device
    return funcol.all_reduce(x, "sum", range(3)).tolist()


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_plain_nccl_with_a_bound_device_needs_no_other_rank_and_no_wait(backend, tmp_path):
    with funcol.use_backend(backend):
        assert funcol.spawn(on_plain_nccl, 3, args=(tmp_path,), timeout=TIME_LIMIT) == [[3] * 3] * 3
