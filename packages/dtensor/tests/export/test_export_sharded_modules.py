"""`torch.export` of modules that hold DTensors, compared with the unsharded module."""

import copy

import pytest
import torch
from exporting import (
    BLOCK,
    MLP,
    QUIET,
    Block,
    collectives_in,
    expected_collectives,
    mlp,
    reloaded,
)
from oracle import S0, S1, P, R, assert_same, here, on_every_device, on_mesh
from torch import nn
from torch.export import Dim, export

from dtensor import DTensor, distribute_tensor
from dtensor.export import tensor_parallel_transformation
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytestmark = QUIET


def sharded(model, mesh, plan):
    plan = {name: style() if isinstance(style, type) else style for name, style in plan.items()}
    return parallelize_module(copy.deepcopy(model), mesh, plan)


@on_every_device
@pytest.mark.parametrize("strict", [False, True])
def test_export_decompose_save_and_load(strict):
    model, example, x = map(here, (mlp(hidden=7), torch.randn(2, 3, 6), torch.randn(2, 3, 6)))
    model(x).sin().sum().backward()

    def rank(mesh):
        program = export(sharded(model, mesh, MLP), (example,), strict=strict)
        module = reloaded(program).module()
        module(x).sin().sum().backward()
        assert_same(
            [module.get_parameter(name).grad for name, _ in model.named_parameters()],
            [weight.grad for weight in model.parameters()],
        )
        local = program.run_decompositions()
        assert collectives_in(local) == expected_collectives(all_reduce=1)
        assert not any(isinstance(weight, DTensor) for weight in local.state_dict.values())
        with torch.inference_mode():
            return [module(x), reloaded(local).module()(x)]

    torch.testing.assert_close(on_mesh(rank), [[model(x)] * 2] * 2)


@pytest.mark.exhaustive
@on_every_device
def test_a_block_with_dynamic_shapes():
    model, example, x = map(here, (Block(), torch.randn(3, 5, 8), torch.randn(2, 7, 8)))
    shapes = [{0: Dim("batch"), 1: Dim("length")}]

    def rank(mesh):
        program = export(sharded(model, mesh, BLOCK), (example,), dynamic_shapes=shapes)
        local = program.run_decompositions()
        assert collectives_in(local) == expected_collectives(all_reduce=2)
        return [program.module()(x), local.module()(x)]

    torch.testing.assert_close(on_mesh(rank), [[model(x)] * 2] * 2)


def test_local_outputs_and_a_tied_embedding_on_a_sub_mesh():
    model = nn.Sequential(nn.Embedding(7, 6), mlp(), nn.Linear(6, 7, bias=False))
    model[2].weight, tokens = model[0].weight, torch.tensor([[0, 6, 5], [3, 3, 4]])
    plan = {
        "0": RowwiseParallel(),
        "1.0": ColwiseParallel(use_local_output=True, period=4),
        "1.2": RowwiseParallel(period=4),
        "2": ColwiseParallel(output_layouts=R),
    }

    def rank(mesh):
        program = export(sharded(model, mesh["tp"], plan), (tokens.flip(0),))
        return [reloaded(program).module()(tokens), program.run_decompositions().module()(tokens)]

    torch.testing.assert_close(on_mesh(rank, (1, 2), ("dp", "tp")), [[model(tokens)] * 2] * 2)


def test_conversions_inside_forward():
    weight, x = torch.randn(6, 4), torch.randn(4, 6)

    class ByHand(nn.Module):
        def __init__(self, mesh):
            super().__init__()
            self.mesh, self.weight = mesh, nn.Parameter(distribute_tensor(weight, mesh, [S1]))

        def forward(self, rows):
            y = DTensor.from_local(rows, self.mesh, [S0]) @ self.weight
            return y.full_tensor(), y.redistribute(self.mesh, [S1]).to_local()

    def rank(mesh):
        index = mesh.get_local_rank()
        program = export(ByHand(mesh), (torch.zeros(2, 6),))
        for each in (reloaded(program), program.run_decompositions()):
            expected = (x @ weight, (x @ weight).chunk(2, 1)[index])
            torch.testing.assert_close(each.module()(x.chunk(2)[index]), expected)

    on_mesh(rank)


def test_a_saved_program_leaves_a_gradient_pending():
    x = torch.randn(4, 3)

    class Scaled(nn.Module):
        def __init__(self, mesh):
            super().__init__()
            self.mesh, self.scale = mesh, nn.Parameter(torch.ones(3))

        def forward(self, rows):
            scale = DTensor.from_local(self.scale, self.mesh, [R], grad_placements=[P])
            return (DTensor.from_local(rows, self.mesh, [S0]) * scale).sum().full_tensor()

    def rank(mesh):
        rows = x.chunk(2)[mesh.get_local_rank()]
        module = reloaded(export(Scaled(mesh), (rows,))).module()
        module(rows).backward()
        torch.testing.assert_close(module.scale.grad, rows.sum(0))

    on_mesh(rank)


class Summed(nn.Module):
    """It leaves the DTensors by hand."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).square().sum(1).redistribute(placements=[R]).to_local()


@pytest.mark.parametrize("way_out", ["whole", "a part", "a DTensor", "by hand"])
def test_a_decomposed_program_refuses_gradients(way_out):
    model, x = mlp(hidden=8), torch.randn(2, 6)
    plan = (
        MLP if way_out == "whole" else {"0": ColwiseParallel(use_local_output=way_out == "a part")}
    )
    model = model if way_out == "whole" else model[:1]

    def rank(mesh):
        module = sharded(model, mesh, plan)
        module = Summed(module) if way_out == "by hand" else module
        local = reloaded(export(module, (x,)).run_decompositions()).module()
        expected = module(x)
        output = local(x)
        torch.testing.assert_close(output, getattr(expected, "to_local", expected.clone)())
        with pytest.raises(RuntimeError, match="would give wrong gradients"):
            output.sum().backward()

    on_mesh(rank)


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y.T, lambda y: y[:, 1:3]])
def test_a_decomposed_program_refuses_gradients_of_a_bare_local_tensor(view):
    class Leaving(nn.Sequential):
        def forward(self, x):
            return view(self[0](x)).to_local() + self[0].bias.to_local().sum()

    model, x = Leaving(nn.Linear(6, 4)), torch.randn(2, 6)

    def rank(mesh):
        module = sharded(model, mesh, {"0": ColwiseParallel()})
        program = export(module, (x,)).run_decompositions()
        assert not program.graph_signature.parameters_to_mutate
        output = program.module()(x)
        torch.testing.assert_close(output, module(x))
        with pytest.raises(RuntimeError, match="would give wrong gradients"):
            output.sum().backward()

    on_mesh(rank)


@pytest.mark.parametrize("token", [6, -1])
@pytest.mark.sampled(1)
def test_a_token_that_no_rank_has_raises_in_graphs(token):
    model, example = nn.Sequential(nn.Embedding(6, 4)), torch.tensor([1, 5])
    plan = {"0": RowwiseParallel}

    def rank(mesh):
        module, whole = sharded(model, mesh, plan), export(model, (example,))
        for graph in (
            export(module, (example,)).run_decompositions().module(),
            tensor_parallel_transformation(whole, mesh.get_rank(), 2, "cpu", plan).module(),
            torch.compile(module, backend="aot_eager", fullgraph=True),
        ):
            torch.testing.assert_close(graph(example), model(example))
            with pytest.raises(IndexError, match="out of range"):
                graph(torch.tensor([1, token]))

    on_mesh(rank)
