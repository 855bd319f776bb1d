"""What differs on an accelerator: CPU operands, copies between devices, and autograd's thread."""

import copy
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    P,
    R,
    assert_same,
    check,
    check_all,
    check_on,
    collectives,
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
    using,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtensor
from dtensor import DTensor, ShardingError, distribute_module, distribute_tensor, init_device_mesh

pytestmark = on_every_device

SCALAR, ROWS = torch.tensor(1.5, dtype=torch.float64), torch.tensor([2, 0, -1])
WITH_CPU_TENSORS = {
    "a term": lambda x: (x + SCALAR, SCALAR - x),
    "a factor": lambda x: (x * SCALAR, SCALAR * x, x / SCALAR),
    "in place": lambda x: x.clone().add_(SCALAR).mul_(SCALAR),
    "a comparison": lambda x: SCALAR < x,  # noqa: SIM300
    "a filling": lambda x: (x.masked_fill(x > 0, SCALAR), x.clone().fill_(SCALAR)),
    "a choice": lambda x: torch.where(x > 0, x, SCALAR),
    "an index": lambda x: (x[ROWS], x[:, ROWS], x[ROWS, here(ROWS)]),
    "a mask": lambda x: x[ROWS > 0],
    "an indexed write": lambda x: x.index_put((ROWS[:2],), x[1] * 2),
    "a copy": lambda x: x.clone().copy_(torch.arange(4.0)),
}


@pytest.mark.parametrize("fn", WITH_CPU_TENSORS.values(), ids=WITH_CPU_TENSORS)
def test_cpu_tensors_go_where_pytorch_allows_them(fn):
    check_all(fn, sample(3, 4), mesh_shape=(4,), reductions=("sum", "max"))


@pytest.mark.parametrize("placement", [R, S0, P], ids=str)
def test_a_cpu_scalar_gets_its_gradient_there(placement):
    x = sample(3, 4)

    def rank(mesh):
        factor = SCALAR.clone().requires_grad_()
        (place(x, mesh, placement) * factor).square().sum().backward()
        assert (type(factor.grad), factor.grad.device.type) == (torch.Tensor, "cpu")
        assert_same(factor.grad, 3 * x.square().sum().cpu())

    on_mesh(rank)


@pytest.mark.parametrize("placement", [R, S0, S1, P], ids=str)
def test_a_tensor_visits_the_cpu_and_keeps_its_mesh(placement, device):
    x = sample(3, 4)

    def rank(mesh):
        y = place(x, mesh, placement).cpu()
        assert (y.is_cpu, y.to_local().is_cpu, y.device_mesh) == (True, True, mesh)
        torch.testing.assert_close(y.full_tensor(), x.cpu())
        torch.testing.assert_close(y.softmax(0).full_tensor(), x.softmax(0).cpu())
        torch.testing.assert_close(torch.empty(3, 4).double().copy_(y.to(device)), x.cpu())
        assert_same(y.to(device), x)

    on_mesh(rank, (4,))
    check(lambda x: (x.cpu() * 2).to(device), x, placements=[placement])


def test_cpu_tensors_and_modules_are_brought_to_the_mesh(device):
    x, layer = torch.randn(3, 4), nn.Linear(4, 2)

    def rank(mesh):
        for y in (distribute_tensor(x, mesh, [S0]), DTensor.from_local(x, mesh)):
            assert y.device.type == y.to_local().device.type == device
            assert_same(distribute_module(copy.deepcopy(layer), mesh)(y), layer(x))

    on_mesh(rank)


def test_questions_about_memory_send_nothing(device):
    def rank(mesh):
        x = place(sample(4, 2), mesh, S0)
        with dtensor.strict():
            assert not x.is_pinned()
            if device == "cuda":
                x.record_stream(torch.cuda.Stream())
                pinned = x.cpu().pin_memory()
                assert (pinned.is_pinned(), pinned.placements) == (True, (S0,))
                assert torch.equal(pinned.to(device, non_blocking=True), x)

    on_mesh(rank)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_chooses_the_plain_dtypes(dtype, device):
    def program(x, w, labels):
        with torch.autocast(device, dtype):
            y = F.linear(x, w)
            return y, y.softmax(1), y.sum(1), F.layer_norm(y, [3]), F.cross_entropy(y, labels)

    tensors = sample(4, 2).float(), sample(3, 2).float(), torch.tensor([0, 2, 1, 1])
    check(program, *tensors, placements=[S0, R, R], grad=False)


@pytest.mark.parametrize("backward", [torch.autograd.backward, torch.autograd.grad])
def test_a_simulated_rank_keeps_its_backward_pass_outside_inference_mode(backward):
    x = sample(4, 3)

    def rank(mesh):
        for _ in range(3):  # Later calls are cached, and ask for no rank.
            w, seen = here(torch.ones(3, dtype=x.dtype, requires_grad=True)), []
            w.register_hook(seen.append)
            loss = (place(x, mesh, S0) * w).sum()
            with torch.inference_mode(False):
                backward(loss, inputs=[w])
            assert_same(seen, [x.sum(0)])

    on_mesh(rank)


def on_real_ranks(fn, device):
    with using(device):
        fn(init_device_mesh(device, (2,)))


def strict_mode(mesh):
    y, grad = place(sample(4, 4).requires_grad_(), mesh, S0).exp(), place(sample(4, 4), mesh, S1)
    with pytest.raises(ShardingError, match=r"aten\.mul"), dtensor.strict():
        y.backward(grad, retain_graph=True)
    y.backward(grad)


def counting(mesh):
    w = sample(4).requires_grad_()
    loss = (place(sample(3, 4), mesh, S0) * w).sum()
    assert collectives(loss.backward)[1] == {"all_reduce": 1}


def the_entered_mesh(mesh):
    x = sample(3).requires_grad_()
    with mesh:
        y = checkpoint(lambda x: DTensor.from_local(x).sin(), x, use_reentrant=False)
        y.sum().backward()
    assert_same(x.grad, x.detach().cos())


def counter_based_numbers(mesh):
    x = place(torch.ones(6, 8, requires_grad=True), mesh, S0)
    with dtensor.counter_based_rng(0):
        y = checkpoint(lambda x: x * torch.rand_like(x), x, use_reentrant=False)
        y.sum().backward()
    assert_same(x.grad, y.detach().full_tensor(), exact=True)


def operands_on_the_cpu(mesh):
    for fn in WITH_CPU_TENSORS.values():
        check_on(mesh, fn, sample(3, 4), placements=[S0])
    x, factors = sample(3, 4), [SCALAR.clone().requires_grad_() for _ in range(3)]
    y = place(x, mesh, S0)
    for factor in factors:
        y = (y * factor).redistribute(mesh, [S1 if y.placements == (S0,) else S0])
    y.square().sum().backward()
    assert_same([factor.grad for factor in factors], [2 * 1.5**5 * x.square().sum().cpu()] * 3)


@pytest.mark.parametrize(
    "fn", [strict_mode, counting, the_entered_mesh, counter_based_numbers, operands_on_the_cpu]
)
def test_the_backward_pass_of_real_ranks(fn, on_ranks, device):
    """On an accelerator it runs in another thread, which a simulated rank's does not."""
    on_ranks(on_real_ranks, fn, device)


UNDER_TORCHRUN = """
import os, sys, torch, torch.distributed as dist, dtensor

rank, size, gpus = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.cuda.device_count()
chosen = rank % gpus
if sys.argv[1] == "own":
    torch.cuda.set_device(chosen := (rank + 2) % gpus)
mesh = dtensor.init_device_mesh("cuda", (size,))
x = dtensor.distribute_tensor(torch.arange(5.0), mesh, [dtensor.Shard(0)])
assert x.device == torch.device("cuda", chosen), x.device
assert ("nccl" in dist.get_backend()) == (size <= gpus), dist.get_backend()
assert x.sum().item() == 10 and x.cpu().tolist() == [0, 1, 2, 3, 4]
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("ranks", "choice"), [(1, "ours"), (2, "ours"), (2, "own")])
def test_torchrun_gives_ranks_their_gpus_and_a_back_end_that_fits(ranks, choice, device, tmp_path):
    if device != "cuda":
        pytest.skip("There is nothing to choose.")
    (script := tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    with subprocess.Popen(
        [*command, script, choice], stderr=subprocess.PIPE, text=True
    ) as launcher:
        try:
            _, errors = launcher.communicate(timeout=120)
        finally:
            launcher.terminate()  # It stops its ranks, which killing it would not.
    assert launcher.returncode == 0, errors
