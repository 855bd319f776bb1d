"""Ranks that differ get one device's answer or an error, on every way in."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import diverging
import pytest
import torch
from compiling import compilers
from diverging.setting import (
    PLAN,
    Model,
    assert_same_state,
    batch,
    loss_of,
    rows,
    seeded,
    split,
    train,
)

import dtensor
import funcol
from dtensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from dtensor.export import tensor_parallel_transformation
from dtensor.parallel import fully_shard, parallelize_module
from funcol import CollectiveMismatchError, ReplicaMismatchError, get_rank
from proxy_trace import make_fx


def line(size=2):
    return init_device_mesh("cpu", (size,))


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


@pytest.mark.parametrize("program", diverging.PROGRAMS, ids=lambda program: program.__name__)
def test_on_simulated_ranks(program):
    funcol.simulate(lambda: program(line()), 2)


@pytest.mark.parametrize("hosts", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_under_torchrun(hosts, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    command += ["--module", "diverging", tmp_path, str(hosts)]
    tests = Path(diverging.__file__).parents[1]
    with subprocess.Popen(command, cwd=tests, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            _, errors = launcher.communicate(timeout=240)
        finally:
            launcher.terminate()  # It stops its ranks, which killing it would not.
    assert launcher.returncode == 0, errors
    names = [program.__name__ for program in (*diverging.PROGRAMS, *diverging.ON_PROCESSES)]
    assert [(tmp_path / rank).read_text().split() for rank in "01"] == [names, names]


@pytest.mark.parametrize("odd", range(3))
def test_all_of_three_ranks_raise_and_name_the_odd_one(odd):
    def rank():
        with pytest.raises(ReplicaMismatchError, match=f"Ranks 0 and {odd or 1} have given"):
            split(line(3))(batch(get_rank() == odd))

    funcol.simulate(rank, 3)


def test_unseeded_ranks_train_one_model_under_both_kinds_of_parallelism():
    def rank():
        mesh = grid()
        torch.manual_seed(get_rank())
        model = fully_shard(parallelize_module(Model(), mesh["tp"], PLAN), mesh=mesh["dp"])
        drawn = torch.rand(1).item()
        assert_same_state(train(model, range(3)), train(seeded(0, Model), range(3)))
        train(model, [get_rank() // 2])  # Each replica of the model has its own batch.
        with pytest.raises(ReplicaMismatchError):
            model(batch(get_rank()))
        return drawn

    first, second, third, fourth = funcol.simulate(rank, 4)
    assert first == second != third == fourth


def test_a_parameter_that_comes_later_gets_the_first_ranks_values():
    def rank():
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(3, 3)), mesh=line())
        model.append(seeded(get_rank(), lambda: torch.nn.Linear(3, 4)))
        model(torch.ones(3))
        wanted = seeded(0, lambda: torch.nn.Linear(3, 4))
        assert torch.equal(model[1].weight.full_tensor(), wanted.weight)

    funcol.simulate(rank, 2)


def test_ranks_on_the_meta_device_may_stand_beside_one_with_values():
    def rank():
        with torch.device("meta" if get_rank() else "cpu"):
            return fully_shard(Model(), mesh=line()).up.weight.is_meta

    assert funcol.simulate(rank, 2) == [False, True]


@pytest.mark.parametrize("along", ["dp", "tp"])
def test_replicas_are_compared_only_along_their_own_mesh_dimension(along):
    def rank():
        mesh = grid()
        own = torch.full((2,), float(mesh.get_local_rank(along)))
        x = DTensor.from_local(own, mesh, [Shard(0), Replicate()])
        with pytest.raises(ReplicaMismatchError) if along == "tp" else contextlib.nullcontext():
            assert x.sum().item() == 2

    funcol.simulate(rank, 4)


def test_a_sub_meshs_tensor_counts_as_replicated_on_the_whole_mesh():
    def rank():
        mesh = grid()
        x = distribute_tensor(torch.ones(4), mesh, [Shard(0), Shard(0)])
        own = torch.full((2,), float(mesh.get_local_rank("dp")))
        part = DTensor.from_local(own, mesh["tp"], [Shard(0)])
        assert part.sum().item() == 4 * mesh.get_local_rank("dp")
        with pytest.raises(ReplicaMismatchError):
            (x * part).sum().item()

    funcol.simulate(rank, 4)


def test_more_claims_than_are_kept_still_count():
    def rank(differs):
        x = rows(line()) * torch.full((2,), float(get_rank() * differs))
        for _ in range(5000):
            x = x * 1.0
        with pytest.raises(CollectiveMismatchError) if differs else contextlib.nullcontext():
            x.full_tensor()

    for differs in (False, True):
        funcol.simulate(rank, 2, args=[differs])


def test_long_local_work_of_one_rank_blames_no_shared_operand():
    def rank():
        x = rows(line())
        shared = x * torch.ones(2)
        for step in range(5000 * (get_rank() == 0)):
            x * torch.full((2,), float(step))
        assert shared.sum().item() == 28

    funcol.simulate(rank, 2)


def test_a_gradient_may_differ_by_an_element_only_once_last_bits_have():
    def rank(noise):
        x = distribute_tensor(torch.ones(64, 64), line(), [Shard(0)]).requires_grad_()
        (x * torch.full((64,), 1 + noise * get_rank())).sum().item()
        grad = torch.ones(64, 64)
        grad[3, 5] = get_rank()
        x.full_tensor().backward(grad)
        with contextlib.nullcontext() if noise else pytest.raises(ReplicaMismatchError):
            x.grad.full_tensor()
        x.full_tensor().backward(grad.index_fill(0, torch.tensor([7, 9, 11]), get_rank()))
        with pytest.raises(ReplicaMismatchError):
            x.sum().item()

    for noise in (0, 2e-7):
        funcol.simulate(rank, 2, args=[noise])


def test_a_large_parameter_is_looked_at_again_after_any_write():
    def rank():
        x, weight = rows(line()), torch.nn.Parameter(torch.ones(2, 2**16))
        for write in (lambda: weight.detach()[0, 77].add_(99), lambda: weight.data.mul_(2)):
            weight.detach().fill_(1)
            (x @ weight).sum().item()
            if get_rank():
                write()
            with pytest.raises(ReplicaMismatchError):
                (x @ weight).sum().item()

    funcol.simulate(rank, 2)


def test_a_loaded_checkpoint_makes_up_for_a_divergence(tmp_path):
    def rank():
        x = rows(line())
        dtensor.checkpoint.save({"x": x}, tmp_path)
        with pytest.raises(CollectiveMismatchError):
            x.add_(get_rank()).sum().item()
        dtensor.checkpoint.load({"x": x}, tmp_path)
        assert x.sum().item() == 28

    funcol.simulate(rank, 2)


def compiled(compiler):
    mesh, plain = line(), seeded(0, Model)
    model = torch.compile(split(mesh), backend=compiler, fullgraph=True)
    for seed in range(2):
        torch.testing.assert_close(model(batch(seed)), plain(batch(seed)))
    with pytest.raises(ReplicaMismatchError):
        model(batch(get_rank()))
    with pytest.raises(ReplicaMismatchError):
        loss_of(model, batch(0), batch(get_rank())).backward()
    pair = rows(mesh), rows(mesh)
    total = torch.compile(lambda x: x.sum().full_tensor(), backend=compiler, fullgraph=True)
    assert total(pair[0]) == 28
    with pytest.raises(CollectiveMismatchError, match="different tensors"):
        total(pair[get_rank()])
    own = 0.5 + get_rank()
    with pytest.raises(ReplicaMismatchError, match="mul in a compiled function"):
        torch.compile(lambda x: x * own, backend=compiler, fullgraph=True)(pair[0]).full_tensor()
    shifted = torch.compile(lambda x, y: x + y, backend=compiler, fullgraph=True)
    with pytest.raises(ReplicaMismatchError):
        shifted(dtensor.ones(2, device_mesh=mesh), torch.full((2,), get_rank())).tolist()


@compilers("aot_eager")
def test_compiled_programs(on_ranks, compiler, backend):
    on_ranks(compiled, compiler, backend=backend)


def test_one_rank_may_run_eagerly_what_another_has_traced():
    def rank():
        model, plain = split(line()), seeded(0, Model)
        traced = make_fx(model)(batch(0))
        for seed in range(2):
            torch.testing.assert_close((model, traced)[get_rank()](batch(seed)), plain(batch(seed)))

    funcol.simulate(rank, 2)


def test_traced_programs():
    def rank():
        traced = make_fx(split(line()))(batch(0))
        torch.testing.assert_close(traced(batch(1)), seeded(0, Model)(batch(1)))
        with pytest.raises(ReplicaMismatchError):
            traced(batch(get_rank()))

    funcol.simulate(rank, 2)


def test_exported_programs(tmp_path):
    plain = seeded(0, Model)
    whole = torch.export.export(plain, (batch(0),))
    for rank in range(2):
        part = tensor_parallel_transformation(whole, rank, 2, "cpu", PLAN)
        torch.export.save(part, tmp_path / f"{rank}.pt2")
    parts = [torch.export.load(tmp_path / f"{rank}.pt2").module() for rank in range(2)]

    def rank():
        torch.testing.assert_close(parts[get_rank()](batch(1)), plain(batch(1)))
        with pytest.raises(ReplicaMismatchError):
            parts[get_rank()](batch(get_rank()))

    funcol.simulate(rank, 2)
