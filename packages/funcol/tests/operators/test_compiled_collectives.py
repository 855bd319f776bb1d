"""Collectives and the switch under `torch.compile(fullgraph=True)`."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpus import on_device
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

import funcol
from funcol._backend import switch

GROUP = (0, 1)


class Graphs(list):
    """A compiler back end that notes the funcol operators of each graph."""

    def __call__(self, module, inputs):
        targets = [str(node.target) for node in module.graph.nodes]
        self.append([target for target in targets if target.startswith("funcol")])
        return module


def switch_back_and_forth():
    def step(x):
        total = funcol.wait_tensor(funcol.all_reduce(x, "sum", GROUP))
        return total + (10 if funcol.native_funcol_enabled() else 20)

    graphs, values = Graphs(), []
    compiled = torch.compile(step, backend=graphs, fullgraph=True)
    for backend in ("native", "legacy", "native", "legacy"):
        with funcol.use_backend(backend):
            values.append(compiled(torch.ones(())).item())
    return list(graphs), values


def test_switching_recompiles_once(run_native):
    graphs = [
        [f"funcol_{backend}.all_reduce.default", f"funcol_{backend}.wait_tensor.default"]
        for backend in ("native", "legacy")
    ]
    assert run_native(2, switch_back_and_forth) == [(graphs, [12, 22, 12, 22])] * 2


def test_the_environment_may_first_be_read_while_compiling(monkeypatch):
    monkeypatch.setattr(switch, "default", None)
    monkeypatch.setenv("TORCH_DISABLE_NATIVE_FUNCOL", "1")
    graphs = Graphs()
    compiled = torch.compile(
        lambda x: x + int(funcol.native_funcol_enabled()), backend=graphs, fullgraph=True
    )
    assert [compiled(torch.zeros(())).item() for _ in range(2)] == [0, 0]
    assert len(graphs) == 1


def every_collective(x):
    # Temporaries of one size follow each other, so that Inductor reuses their memory.
    results = [
        funcol.all_reduce(x * 2, "avg", GROUP),
        funcol.all_reduce(x + 1, "product", GROUP),
        funcol.broadcast(x * 3, 1, GROUP),
        funcol.all_to_all_single(x * 4, None, None, GROUP),
        funcol.permute_tensor(x * 5, [1, 0], GROUP),
        *funcol.all_gather_into_tensor_coalesced([x * 6], GROUP),
        *funcol.reduce_scatter_tensor_coalesced([x * 7], "sum", [0], GROUP),
    ]
    return torch.cat(results)


def value_and_gradient(function, device="cpu"):
    x = (torch.arange(12.0, device=device).view(4, 3) + 20 * funcol.get_rank()).requires_grad_()
    result = function(x)
    weights = torch.arange(result.numel(), device=device).view_as(result)
    result.backward(weights + 1.0 + funcol.get_rank())
    return result.detach(), x.grad


def compiled_and_eager(compiler, cache, device):
    with warnings.catch_warnings(), mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        warnings.simplefilter("ignore", DeprecationWarning)  # Inductor's own imports raise some.
        torch.compiler.reset()
        # Inductor's trials of vector instructions take longer than all the rest.
        options = {"cpp.vec_isa_ok": False} if compiler == "inductor" else None
        compiled = torch.compile(
            every_collective, backend=compiler, fullgraph=True, options=options
        )
        return value_and_gradient(compiled, device), value_and_gradient(every_collective, device)


INDUCTOR = pytest.param("inductor", marks=pytest.mark.real_gpu("Triton, which Inductor needs"))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", INDUCTOR])
def test_values_and_gradients(run_processes, device, compiler, tmp_path_factory):
    cache = str(tmp_path_factory.getbasetemp() / "compiler_cache")
    results = run_processes(2, on_device, device, compiled_and_eager, compiler, cache, device)
    for compiled, eager in results:
        torch.testing.assert_close(compiled, eager, rtol=0, atol=0)


def backward_graphs():
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    codes = []

    def note(module, inputs):
        codes.append(module.code)
        return make_boxed_func(module)

    def step(x):
        return funcol.broadcast(funcol.all_reduce(x, "product", GROUP), 0, GROUP)

    value_and_gradient(torch.compile(step, backend=aot_autograd(fw_compiler=note), fullgraph=True))
    return codes


def test_ranks_with_one_forward_graph_have_one_backward_graph(run_native):
    # The disk cache is keyed by the forward graph alone.
    first, second = run_native(2, backward_graphs)
    assert len(first) == 2
    assert first == second


class OwnMesh:
    def get_group(self, dim=0):
        return funcol.process_group((1, 0))


def gather_over_each_kind_of_group():
    def gather(x, group):
        return funcol.all_gather_tensor(x, 0, group)

    world, mesh = dist.group.WORLD, DeviceMesh("cpu", [0, 1])
    groups = [[0, 1], [1, 0], range(2), world, funcol.process_group((1, 0)), world.group_name]
    groups += [mesh, (mesh, 0), OwnMesh()]
    compiled = torch.compile(gather, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=len(groups)):
        return [compiled(torch.tensor([funcol.get_rank()]), group).tolist() for group in groups]


def test_the_group_is_guarded(run_native):
    up, down = [0, 1], [1, 0]
    expected = [up, down, up, up, down, up, up, up, down]
    assert run_native(2, gather_over_each_kind_of_group) == [expected] * 2


def scatter_growing_tensors():
    def step(x):
        return funcol.reduce_scatter_tensor(funcol.all_gather_tensor(x, 0, GROUP), "sum", 0, GROUP)

    graphs = Graphs()
    compiled = torch.compile(step, backend=graphs, fullgraph=True, dynamic=True)
    return [compiled(torch.ones(rows)).tolist() for rows in (3, 4, 7)], len(graphs)


def test_sizes_stay_symbolic(run_native):
    assert run_native(2, scatter_growing_tensors) == [([[2] * 3, [2] * 4, [2] * 7], 1)] * 2


def train_on_growing_tensors(compiler, cache):
    def block(x):
        whole = funcol.all_gather_single(x, 0, GROUP)
        (piece,) = funcol.reduce_scatter_single_coalesced([whole[1:] * 2], "avg", [0], GROUP)
        (top,) = funcol.all_reduce_coalesced([x], "max", GROUP)
        swapped = funcol.all_to_all_single_autograd(whole, None, None, GROUP)
        return torch.cat([piece, top, swapped, funcol.broadcast(x, 1, GROUP)]).square()

    def step(x):
        return checkpoint(block, x, use_reentrant=False)

    def outcome(function, rows):
        x = (torch.arange(rows * 3.0).view(rows, 3) - funcol.get_rank()).requires_grad_()
        result = function(x)
        return result.detach(), torch.autograd.grad(result.sum(), x)

    with warnings.catch_warnings(), mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.compiler.reset()
        options = {"cpp.vec_isa_ok": False} if compiler == "inductor" else None
        compiled = torch.compile(
            step, backend=compiler, fullgraph=True, dynamic=True, options=options
        )
        with torch._dynamo.config.patch(error_on_recompile=True):
            return [(outcome(compiled, rows), outcome(block, rows)) for rows in (4, 5, 8)]


@pytest.mark.parametrize(
    "compiler", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_symbolic_sizes_under_checkpointing(run_processes, compiler, tmp_path_factory):
    cache = str(tmp_path_factory.getbasetemp() / "compiler_cache")
    for outcomes in run_processes(2, train_on_growing_tensors, compiler, cache):
        for compiled, eager in outcomes:
            torch.testing.assert_close(compiled, eager)


def pass_results_in_flight(compiler):
    def step(x):
        return funcol.all_reduce(funcol.wait_tensor(x) + x, "sum", GROUP)

    compiled = torch.compile(step, backend=compiler, fullgraph=True)
    inputs = (funcol.all_reduce(torch.full((2,), n), "sum", GROUP) for n in (1.0, 2.0, 3.0))
    return [compiled(x).tolist() for x in inputs]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_result_in_flight_is_an_input(run_legacy, compiler):
    assert run_legacy(2, pass_results_in_flight, compiler) == [[[8, 8], [16, 16], [24, 24]]] * 2


def test_simulated_ranks_do_not_share_a_graph():
    def step(x):
        return funcol.reduce_scatter_tensor(x, "sum", 0, GROUP) + funcol.get_rank()

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    assert funcol.simulate(lambda: compiled(torch.ones(3)).tolist(), 2) == [[2, 2], [3]]
