"""`init_process_group("funcol")`, against gloo in the same job."""

import gc
import os
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from resident_ranks import ResidentRanks
from torch.distributed import ReduceOp

import funcol

SIZE = 3


def _initialize(folder, backend, seconds=60):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    _initialize.count = getattr(_initialize, "count", 0) + 1
    store = dist.FileStore(f"{folder}/store-{_initialize.count}", -1)
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


@pytest.fixture(scope="module")
def on_funcol(tmp_path_factory):
    jobs = []

    def run(fn, *args, backend="native"):
        if not jobs or jobs[-1].closed:
            jobs.append(ResidentRanks(SIZE))
        jobs[-1].run(backend, _initialize, str(tmp_path_factory.mktemp("store")), "funcol")
        return jobs[-1].run(backend, fn, *args)

    yield run
    if jobs and not jobs[-1].closed:
        jobs[-1].close()


def _values(*shape, dtype=torch.float32, seed=0):
    """Small integers, so that every order of summation gives the same bits."""
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    return torch.randint(1, 6, shape, generator=generator).to(dtype)


def _every_collective(group, async_op):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root = dist.get_global_rank(group, size - 1)
    is_root, results, works = rank == size - 1, {}, []

    def call(name, output, function, *args, **kwargs):
        works.append(function(*args, **kwargs, group=group, async_op=async_op))
        results[name] = output

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        x = _values(2, 3, dtype=torch.int64)
        call(op, x, dist.all_reduce, x, getattr(ReduceOp, op))
    for dtype in (torch.bfloat16, torch.float64, torch.complex64, torch.uint8):
        for shape in ((), (0,), (70_000,)):
            x = _values(*shape, dtype=dtype)
            call(f"sum {dtype} {shape}", x, dist.all_reduce, x)
    x = _values(4, 2)
    call("broadcast", x, dist.broadcast, x, root)
    x = _values(4, 2)
    call("reduce", x if is_root else None, dist.reduce, x, root, ReduceOp.MAX)
    out = list(torch.zeros(size, 2, 3))
    call("all_gather", out, dist.all_gather, out, _values(2, 3))
    out = torch.zeros(size * 2, 3)
    call("all_gather_single", out, dist.all_gather_single, out, _values(2, 3))
    out = list(torch.zeros(size, 2)) if is_root else None
    call("gather", out, dist.gather, _values(2), out, root)
    out = torch.zeros(2)
    call("scatter", out, dist.scatter, out, list(_values(size, 2)) if is_root else None, root)
    out = torch.zeros(2)
    call("reduce_scatter", out, dist.reduce_scatter, out, list(_values(size, 2)))
    out = torch.zeros(2, 3)
    call("reduce_scatter_single", out, dist.reduce_scatter_single, out, _values(size * 2, 3))
    out = torch.zeros(size * 2, 3)
    call("even all_to_all", out, dist.all_to_all_single, out, _values(size * 2, 3))
    out, x = torch.zeros(size * rank, 2), _values(sum(range(size)), 2)
    call("all_to_all", out, dist.all_to_all_single, out, x, [rank] * size, list(range(size)))
    call("barrier", None, dist.barrier)
    for work in reversed(works):
        assert work.wait() if async_op else work is None

    xs = results["coalesced all_reduce"] = [_values(2), _values(3, 2)]
    group.allreduce_coalesced(xs).wait()
    out = results["coalesced all_gather"] = [[torch.zeros(2), torch.zeros(3)] for _ in range(size)]
    group.allgather_coalesced(out, [_values(2), _values(3)]).wait()
    out = results["coalesced all_gather_single"] = [torch.zeros(size), torch.zeros(2 * size)]
    with dist._coalescing_manager(group):
        for n, output in enumerate(out, 1):
            dist.all_gather_single(output, _values(n), group)
    out = results["coalesced reduce_scatter_single"] = [torch.zeros(1), torch.zeros(2)]
    with dist._coalescing_manager(group):
        for n, output in enumerate(out, 1):
            dist.reduce_scatter_single(output, _values(n * size), group=group)
    return results


def _compare_with_gloo():
    for ranks in ([0, 1, 2], [0, 2], [1]):
        ours, gloo = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
        if dist.get_rank() in ranks:
            assert dist.get_backend(ours) == ours.name() == "funcol"
            expected = _every_collective(gloo, False)
            for async_op in (False, True):
                actual = _every_collective(ours, async_op)
                torch.testing.assert_close(_present(actual), _present(expected), rtol=0, atol=0)


def _present(results):
    return {name: value for name, value in results.items() if value is not None}


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_collectives_give_what_gloo_gives(on_funcol, backend):
    on_funcol(_compare_with_gloo, backend=backend)


def _beyond_gloo():
    rank, same = dist.get_rank(), torch.testing.assert_close
    x = torch.tensor([float(rank)])
    dist.all_reduce(x, ReduceOp.AVG)
    same(x, torch.tensor([1.0]))
    for factor in (rank + 1.0, torch.tensor([rank + 1.0])):
        x = torch.full((2,), 2.0)
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        same(x, torch.full((2,), 12.0))
    parts = [torch.zeros(n, 2) for n in range(SIZE)]
    dist.all_gather(parts, torch.full((rank, 2), float(rank)))
    same(parts, [torch.full((n, 2), float(n)) for n in range(SIZE)])
    parts = [torch.zeros(peer + rank) for peer in range(SIZE)]
    dist.all_to_all(parts, [torch.full((peer + rank,), 10.0 * rank + peer) for peer in range(SIZE)])
    same(parts, [torch.full((peer + rank,), 10.0 * peer + rank) for peer in range(SIZE)])
    out = torch.zeros(rank)
    dist.reduce_scatter(out, [torch.full((n,), float(n)) for n in range(SIZE)])
    same(out, torch.full((rank,), 3.0 * rank))

    base = torch.arange(12.0).view(3, 4).clone()
    dist.all_reduce(base[:, 1::2].T)
    same(base, torch.arange(12.0).view(3, 4) * torch.tensor([1, 3, 1, 3]))
    out = torch.zeros(2, SIZE).T
    dist.all_gather_single(out, torch.tensor([[rank, 9.0, -rank]])[:, ::2])
    same(out, torch.tensor([[0.0, 0], [1, -1], [2, -2]]))
    parameter = torch.nn.Parameter(torch.full((2,), float(rank)))
    dist.group.WORLD.broadcast(parameter, 1).wait()
    same(parameter.detach(), torch.ones(2))
    with torch.inference_mode():
        x = torch.tensor([rank])
    dist.group.WORLD.allreduce(x, op=ReduceOp.MAX).wait()
    assert x.item() == 2
    x = torch.eye(SIZE)[rank].to_sparse()
    dist.all_reduce(x)
    same(x.to_dense(), torch.ones(SIZE))


def test_reductions_and_layouts_beyond_gloo(on_funcol):
    on_funcol(_beyond_gloo)


def _objects_and_messages():
    rank = dist.get_rank()
    everyone = [None] * SIZE
    dist.all_gather_object(everyone, "x" * rank)
    assert everyone == ["", "x", "xx"]
    box = [{"from": rank}]
    dist.broadcast_object_list(box, 2)
    assert box == [{"from": 2}]
    dist.scatter_object_list(box, ["", "b", "cc"], 1)
    assert box == [["", "b", "cc"][rank]]
    dist.gather_object(rank, everyone if rank == 1 else None, 1)
    assert rank != 1 or everyone == [0, 1, 2]

    own, got = torch.tensor([rank]), torch.tensor([-1])
    ring = [
        dist.P2POp(dist.isend, own, (rank + 1) % SIZE),
        dist.P2POp(dist.irecv, got, (rank - 1) % SIZE),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert got.item() == (rank - 1) % SIZE
    dist.group.WORLD.monitored_barrier(timedelta(seconds=30))

    # Rank 0's all-reduce can end only after its send, so it must not block.
    if rank == 1:
        assert dist.recv(got) == 0
    work = dist.all_reduce(total := own.clone(), async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(funcol.CollectiveTimeoutError, match="wait again"):
            work.wait(timedelta(milliseconds=10))
        dist.send(own, 1)
    assert work.get_future().then(lambda done: done.value()[0] + 1).wait().item() == 4
    assert total.item() == 3


def test_objects_messages_and_work_in_flight(on_funcol):
    on_funcol(_objects_and_messages)


def _own_functions():
    rank, everyone = dist.get_rank(), dist.group.WORLD
    work = dist.all_reduce(total := torch.ones(50_000), async_op=True)
    assert funcol.all_reduce(torch.tensor([rank]), "sum", everyone).item() == 3
    work.wait()
    assert total.eq(3).all()
    if rank != 1:
        assert funcol.all_gather_tensor(torch.tensor([rank]), 0, [2, 0]).tolist() == [2, 0]
        pair = funcol.process_group([2, 0])
        x = funcol.all_reduce(torch.tensor([rank]), "max", pair)
        dist.all_reduce(x, group=pair)
        assert x.item() == 4


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_funcol_works_on_top_of_its_own_backend(on_funcol, backend):
    on_funcol(_own_functions, backend=backend)


def _mistakes():
    rank, x = dist.get_rank(), torch.ones(4)
    with pytest.raises(funcol.CollectiveMismatchError, match=r"(?s)rank 0: all_red.*rank 1: broad"):
        dist.broadcast(x, 0) if rank else dist.all_reduce(x)
    work = dist.all_reduce(torch.ones(rank + 1), async_op=True)
    with pytest.raises(funcol.CollectiveMismatchError, match=r"\[3\] +test_distributed_backend"):
        work.wait(timedelta(seconds=30))
    with pytest.raises(funcol.CollectiveMismatchError):
        dist.reduce(x, rank)
    with pytest.raises(funcol.CollectiveMismatchError):
        dist.barrier() if rank else dist.all_reduce(x)
    with pytest.raises(ValueError, match="output has 5 elements"):
        dist.all_gather_single(torch.ones(5), x)
    with pytest.raises(ValueError, match="rows do not split"):
        dist.all_to_all_single(x.clone(), x)
    dist.all_reduce(x)
    assert x.tolist() == [3] * 4

    hasty = dist.new_group(timeout=timedelta(seconds=1))
    dist.barrier(hasty)
    if rank == 0:
        late = pytest.raises(funcol.CollectiveTimeoutError, match="rank 1 and rank 2")
        with pytest.warns(funcol.CollectiveWarning), late:
            dist.all_reduce(x, group=hasty)


def test_mistakes_raise(on_funcol):
    on_funcol(_mistakes)


def _segments():
    return Path("/proc/self/maps").read_text().count("memfd:funcol")


def _leftovers():
    gc.collect()
    return _segments(), threading.active_count(), len(os.listdir("/proc/self/task"))


def _destroy_and_start_again(folder):
    _initialize(folder, "gloo")
    before = _leftovers()
    for _ in range(2):
        _initialize(folder, "funcol")
        dist.all_reduce(torch.ones(1), async_op=True)
        dist.barrier()
        funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        segments, group = _segments(), dist.new_group()
        dist.barrier(group)
        assert _segments() > segments > 0
        dist.destroy_process_group(group)
        assert _segments() == segments
        with pytest.raises(funcol.CollectiveError, match="destroyed"):
            group.barrier()
        del group
    _initialize(folder, "gloo")
    _assert_nothing_left_since(before)


def _assert_nothing_left_since(before):
    # A joined thread stays in /proc for a moment.
    deadline = time.monotonic() + 5
    while _leftovers() > before and time.monotonic() < deadline:
        time.sleep(0.05)
    after = _leftovers()
    assert all(now <= then for now, then in zip(after, before, strict=True)), (before, after)


def test_destroying_leaves_no_segment_or_thread(on_funcol, tmp_path):
    on_funcol(_destroy_and_start_again, str(tmp_path))


def _on_two_hosts(folder):
    _initialize(folder, "gloo")
    before = _leftovers()
    with mock.patch.dict(os.environ, FUNCOL_HOST="aab"[dist.get_rank()]):
        _initialize(folder, "funcol")
        actual = _every_collective(dist.group.WORLD, True)
        assert (_segments() > 0) == (dist.get_rank() < 2)
        _own_functions()
    _initialize(folder, "gloo")
    _assert_nothing_left_since(before)
    expected = _every_collective(dist.group.WORLD, False)
    torch.testing.assert_close(_present(actual), _present(expected), rtol=0, atol=0)


def test_a_group_that_spans_hosts(on_funcol, tmp_path):
    on_funcol(_on_two_hosts, str(tmp_path))


def _train(wrap):
    torch.manual_seed(dist.get_rank())
    layers = [torch.nn.Linear(7, 32), torch.nn.BatchNorm1d(32), torch.nn.Tanh()]
    model = wrap(torch.nn.Sequential(*layers, torch.nn.Linear(32, 5)).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, y = torch.randn(16, 7).double(), torch.randn(16, 5).double()
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)


def _ddp_with_unused_search(model):
    model[0].register_parameter("unused", torch.nn.Parameter(torch.ones(2).double()))
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def _ddp_with_power_sgd(model):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    model = torch.nn.parallel.DistributedDataParallel(model)
    model.register_comm_hook(hooks.PowerSGDState(None, start_powerSGD_iter=2), hooks.powerSGD_hook)
    return model


def _fsdp(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    return fully_shard(model)


def _train_on_both(folder, wrap):
    ours = _train(wrap)
    assert _segments() > 0
    _initialize(folder, "gloo")
    return ours, _train(wrap)


@pytest.mark.parametrize("wrap", [_ddp, _ddp_with_unused_search, _ddp_with_power_sgd, _fsdp])
def test_training_gives_the_losses_of_gloo(on_funcol, tmp_path, wrap):
    for ours, gloo in on_funcol(_train_on_both, str(tmp_path), wrap):
        assert ours == pytest.approx(gloo, rel=1e-9)
        assert ours[-1] < ours[0]


def _overlap_buckets():
    rank, aside = dist.get_rank(), dist.new_group(backend="gloo")
    model = _ddp(torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3))))
    for _ in range(2):  # DDP forms its buckets after one step.
        model(torch.ones(32)).sum().backward()
    # The others begin their backward pass only when that of rank 0 has reached the input.
    x = torch.full((32,), float(rank), requires_grad=True)
    model.zero_grad()
    loss = model(x).sum()
    x.register_hook(lambda _: dist.barrier(aside)) if rank == 0 else dist.barrier(aside)
    loss.backward()
    gradient = model.module[0].weight.grad.clone()

    loss = model(x.detach()).sum()
    finish = loss.backward
    if rank == 2:
        buckets = model.reducer._get_zeros_like_grad_buckets()
        finish = [dist.barrier(async_op=True) for _ in buckets][-1].wait
    with pytest.raises(funcol.CollectiveMismatchError, match=r"rank 2: all_reduce\(bxor\)"):
        finish()
    return gradient


def test_ddp_goes_on_beside_its_buckets_and_raises_their_errors(on_funcol):
    first, *others = on_funcol(_overlap_buckets)
    assert first.any()
    assert all(torch.equal(first, other) for other in others)


def _pytorch_dtensor(folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh, whole = init_device_mesh("cpu", (SIZE,)), torch.arange(35.0).view(5, 7)
    x = distribute_tensor(whole, mesh, [Shard(0)])
    assert torch.equal(x.redistribute(mesh, [Shard(1)]).full_tensor(), whole)
    assert torch.equal((x.T @ x).redistribute(mesh, [Shard(0)]).full_tensor(), whole.T @ whole)
    assert functional.all_reduce(torch.ones(2), "sum", mesh).tolist() == [3, 3]
    grid = init_device_mesh("cpu", (1, SIZE))
    assert distribute_tensor(whole, grid, [Replicate(), Shard(1)]).sum().full_tensor() == 595
    checkpoint.save({"x": x}, checkpoint_id=folder)
    loaded = {"x": distribute_tensor(torch.zeros(5, 7), mesh, [Shard(1)])}
    checkpoint.load(loaded, checkpoint_id=folder)
    assert torch.equal(loaded["x"].full_tensor(), whole)


def test_pytorch_meshes_dtensors_and_checkpoints(on_funcol, tmp_path):
    on_funcol(_pytorch_dtensor, str(tmp_path))


def _profiled_in_the_background():
    with torch.autograd.profiler.profile() as profile:
        work = dist.all_reduce(torch.ones(2), async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
    return [event.name for event in profile.function_events].count("funcol_group::all_reduce")


def test_the_profiler_names_a_collective_that_another_thread_runs(on_funcol):
    assert on_funcol(_profiled_in_the_background) == [1] * SIZE
