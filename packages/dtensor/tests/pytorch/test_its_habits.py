"""What programs for PyTorch's DTensor, collectives and tracer do, besides calling operators."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import on_mesh, sample
from torch import nn
from torch.testing import assert_close

import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from proxy_trace import make_fx

SCORES, LABELS = sample(4, 7) / 9, torch.tensor([6, 0, 3, 3])
LOSSES = {
    "cross_entropy": lambda x: F.cross_entropy(x, LABELS),
    "for each sample": lambda x: nn.CrossEntropyLoss(reduction="none")(x, LABELS),
    "nll_loss": lambda x: F.nll_loss(x.log_softmax(1), LABELS, reduction="sum"),
}


def local_loss(name, compiled):
    def inside(scores):
        with loss_parallel():
            loss = LOSSES[name](scores)
        return loss.to_local()

    plain = SCORES.clone().requires_grad_()
    (expected := LOSSES[name](plain)).sum().backward()
    scores = distribute_tensor(SCORES, init_device_mesh("cpu", (2,)), [Shard(1)]).requires_grad_()
    assert LOSSES[name](scores).placements[0].is_partial()
    run = torch.compile(inside, backend="aot_eager", fullgraph=True) if compiled else inside
    (found := run(scores)).sum().backward()
    assert_close((found, scores.grad.full_tensor()), (expected, plain.grad))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_local_loss_under_loss_parallel_is_the_loss(on_ranks, name, compiled):
    on_ranks(local_loss, name, compiled)


def groups_in_compiled_code():
    mesh, x = init_device_mesh("cpu", (1, 2)), torch.ones(2)

    def kept(x):
        groups, x = mesh.get_all_groups(), x + 1
        torch._dynamo.graph_break()
        return funcol.all_reduce(x, "sum", groups[1]).wait(), groups

    returned = torch.compile(lambda x: (x + 1, mesh.get_group(1)), backend="aot_eager")
    for _ in range(2):
        assert returned(x)[1] is mesh.get_group(1)
        total, groups = torch.compile(kept, backend="aot_eager")(x)
        assert (total.tolist(), groups) == ([4, 4], mesh.get_all_groups())
        assert funcol.all_reduce(x, "sum", groups[1]).wait().tolist() == [2, 2]


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_a_group_outlives_a_graph_and_a_result_can_be_waited_for(on_ranks, backend):
    on_ranks(groups_in_compiled_code, backend=backend)


FAKE_JOB = """
import torch, torch.distributed as dist, dtensor, funcol
from torch.testing._internal.distributed.fake_pg import FakeStore
from dtensor.parallel import ColwiseParallel, fully_shard, parallelize_module

dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
mesh, x = dtensor.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), torch.ones(4, 3)
for backend in ("native", "legacy"):
    with funcol.use_backend(backend):
        for group in (dist.group.WORLD, [3, 2, 1, 0]):
            results = [
                funcol.all_reduce(x, "sum", group),
                funcol.all_gather_tensor(x, 1, group),
                funcol.all_gather_tensor(x[0, 0], 0, group),
                funcol.reduce_scatter_tensor(x, "sum", 0, group),
                funcol.all_to_all_single(x, [2, 1, 1, 1], [1, 1, 1, 1], group),
                funcol.broadcast(x, 0, group),
            ]
            shapes = [tuple(result.wait().shape) for result in results]
            assert shapes == [(4, 3), (4, 12), (4,), (1, 3), (5, 3), (4, 3)], shapes
assert mesh.get_group("dp").size() == 2
layer = parallelize_module(torch.nn.Linear(3, 8), mesh["tp"], ColwiseParallel())
fully_shard(layer, mesh=mesh["dp"])(x).sum().backward()
print(list(layer.weight.grad.to_local().shape))
"""


def test_collectives_and_a_step_run_on_the_fake_process_group():
    command = [sys.executable, "-c", FAKE_JOB]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.stdout == "[2, 3]\n", done.stderr


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_a_traced_backward_pass_adds_to_the_gradients_that_are_there(mode):
    def rank(mesh):
        layer, x = parallelize_module(nn.Linear(3, 4), mesh, ColwiseParallel()), torch.ones(2, 3)
        layer(x).sum().backward()
        traced = make_fx(lambda x: layer(x).sum().backward(), tracing_mode=mode)(x)
        before = layer.weight.grad.full_tensor()
        traced(x)
        assert_close(layer.weight.grad.full_tensor(), before + 2)

    on_mesh(rank)


def test_a_symbolic_trace_has_its_shape_env():
    traced = make_fx(lambda x: x + 1 if len(x) > 4 else x, tracing_mode="symbolic")(torch.ones(6))
    (size,) = next(iter(traced.graph.nodes)).meta["val"].shape
    assert size.node.shape_env is traced.shape_env
    assert traced.shape_env.guards
