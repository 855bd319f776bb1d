"""Meshes that are flattened, split or made apart, and fit together by their ranks."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch
from oracle import collectives, on_mesh, sample, whole
from torch import nn
from torch.distributed import device_mesh as theirs
from torch.distributed import tensor as their_tensors
from torch.distributed.tensor import _utils as their_utils
from torch.testing import assert_close

import dtensor
import funcol
from dtensor import (
    DeviceMesh,
    Replicate,
    Shard,
    ShardingError,
    distribute_tensor,
    init_device_mesh,
)
from dtensor._layout.mesh_sources import as_mesh
from dtensor._utils import compute_local_shape_and_global_offset
from dtensor.parallel import (
    ColwiseParallel,
    DataParallelMeshDims,
    RowwiseParallel,
    fully_shard,
    parallelize_module,
)

NAMES = ("dp", "cp", "tp")


def regrouped(init, sizes):
    """Each way that torchtitan and Accelerate have to a mesh, in calls that both libraries have."""
    mesh = init("cpu", sizes, mesh_dim_names=NAMES)
    world = init("cpu", (mesh.size(),), mesh_dim_names=("world",))
    dense = world._unflatten(0, sizes, NAMES, backend_override={})
    flat = mesh["dp", "cp"]._flatten()
    return {
        "flattened": flat,
        "by its name": mesh["dp_cp"],
        "beside another": mesh["dp_cp", "tp"],
        "with a gap": mesh["dp", "tp"]._flatten("gap"),
        "whole": mesh._flatten("all"),
        "split": dense,
        "split, and cut": dense["tp"],
        "split, and flattened": dense["dp", "cp"]._flatten("data"),
        "flattened, and split": flat._unflatten(0, (sizes[1], sizes[0]), ("a", "b"))["a"],
        "joined": type(mesh)._concatenate([flat, mesh["tp"]]),
    }


def same_as_pytorchs(sizes):
    ours = regrouped(init_device_mesh, sizes)
    with warnings.catch_warnings(action="ignore"):  # It would rather not be indexed by such names.
        pytorchs = regrouped(theirs.init_device_mesh, sizes)
    for name, mesh in pytorchs.items():
        expected = mesh.mesh.tolist(), mesh.mesh_dim_names, list(mesh.get_coordinate())
        for own in (ours[name], as_mesh(mesh), pickle.loads(pickle.dumps(ours[name]))):
            assert (own.mesh.tolist(), own.mesh_dim_names, list(own.get_coordinate())) == expected
            assert own._get_root_mesh().size() == funcol.get_world_size(), name


@pytest.mark.parametrize("sizes", [(2, 1, 2), (2, 2, 1), (1, 2, 2)], ids=str)
def test_they_have_the_ranks_of_pytorchs(on_ranks, sizes):
    on_ranks(same_as_pytorchs, sizes, size=4)


def trained(tensor_mesh, data_mesh, is_global, **options):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.LayerNorm(4)).double()
    batch, model = sample(8, 4) / 9, copy.deepcopy(alone)
    alone(batch).sin().mean().backward()
    parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, **{"mesh": data_mesh} | options)
    assert model[0].weight.to_local().numel() <= 4 * -(-3 // data_mesh.size())
    rows = distribute_tensor(batch, data_mesh, [Shard(0)], src_data_rank=None)
    sent = collectives(
        lambda: model(rows if is_global else rows.to_local()).sin().mean().backward()
    )
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (model, alone)]
    assert_close(whole(norms[0]), norms[1])
    assert_close([whole(x.grad) for x in model.parameters()], [x.grad for x in alone.parameters()])
    return sent[1]


WAYS = {
    "flattened": lambda mesh: (mesh["tp"], mesh["dp", "cp"]._flatten()),
    "made apart": lambda mesh: (
        mesh["tp"],
        init_device_mesh("cpu", (4, 2), mesh_dim_names=("rows", "columns"))["rows"],
    ),
    "split twice": lambda mesh: (
        mesh._flatten("a")._unflatten(0, (2, 2, 2), ("x", "y", "z"))["z"],
        mesh._flatten("b")._unflatten(0, (4, 2), ("data", "z"))["data"],
    ),
}


@pytest.mark.parametrize("is_global", [True, False], ids=["one batch", "own batches"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled
def test_training_on_them_sends_what_it_does_on_one_mesh(way, is_global):
    usual = on_mesh(lambda m: trained(m["tp"], m["dp"], is_global), (4, 2), ("dp", "tp"))
    assert on_mesh(lambda m: trained(*WAYS[way](m), is_global), (2, 2, 2), NAMES) == usual


def trained_on_pytorchs():
    world = theirs.init_device_mesh("cpu", (4,), mesh_dim_names=("world",))
    mesh = world._unflatten(0, (2, 1, 2), NAMES)
    for is_global in (True, False):
        trained(mesh["tp"], mesh["dp", "cp"]._flatten(), is_global)


def test_training_on_pytorchs(on_ranks):
    on_ranks(trained_on_pytorchs, size=4)


@pytest.mark.parametrize("is_global", [True, False], ids=["one batch", "own batches"])
def test_fully_shard_picks_its_dimensions_of_a_larger_mesh(is_global):
    def rank(mesh):
        dims = DataParallelMeshDims(shard=("dp", "cp"))
        trained(*WAYS["flattened"](mesh), is_global, mesh=mesh, dp_mesh_dims=dims)

    on_mesh(rank, (2, 2, 2), NAMES)


@pytest.mark.parametrize(
    ("dims", "rows"),
    [(DataParallelMeshDims(("dp", "cp")), 1), (DataParallelMeshDims("cp", replicate="dp"), 2)],
)
def test_parameters_may_lie_on_the_whole_of_that_mesh(dims, rows):
    def rank(mesh):
        weight, batch = sample(8, 3), sample(4, 3)
        layer = nn.Linear(3, 8, bias=False)
        layer.weight = nn.Parameter(distribute_tensor(weight, mesh, [*[Replicate()] * 2, Shard(0)]))
        fully_shard(layer, mesh=mesh, dp_mesh_dims=dims)
        assert layer.weight.to_local().shape == (rows, 3)
        layer(distribute_tensor(batch, mesh, [Shard(0), Shard(0), Replicate()])).sum().backward()
        assert_close(whole(layer.weight.grad), batch.sum(0).expand(8, 3))

    on_mesh(rank, (2, 2, 2), NAMES)


def test_operands_on_any_two_of_them_give_one_devices_values():
    def rank():
        meshes, values = regrouped(init_device_mesh, (2, 2, 2)), sample(5, 4)
        for one, other in itertools.combinations(meshes.values(), 2):
            left = distribute_tensor(values, one, [Shard(0)] * one.ndim, src_data_rank=None)
            right = distribute_tensor(values, other, [Shard(1)] * other.ndim, src_data_rank=None)
            assert_close(whole(left * right), values * values)
        rows = distribute_tensor(values, meshes["split, and flattened"], [Shard(0)])
        again = distribute_tensor(values, meshes["flattened"], [Shard(0)])
        weight = distribute_tensor(values.T, meshes["split, and cut"], [Shard(1)])
        return collectives(lambda: (rows + again) @ weight)[1]

    assert not any(funcol.simulate(rank, 8))


def test_what_makes_no_grid_is_refused():
    mesh = DeviceMesh("cpu", torch.arange(8).view(2, 2, 2), mesh_dim_names=NAMES)
    mesh["dp", "cp"]._flatten("data")
    for message, call in {
        "has a dimension 'tp' already": lambda: mesh["dp", "cp"]._flatten("tp"),
        "has a dimension 'data' already": lambda: mesh["cp", "tp"]._flatten("data"),
        "Give sizes with that product": lambda: mesh._unflatten("dp", (2, 2), ("a", "b")),
        "distinct dimension names": lambda: mesh._unflatten("dp", (2, 1), ("a", "tp")),
        "overlap": lambda: mesh["data", "cp"],
        "has no dimension 'pp'": lambda: mesh["data", "pp"],
    }.items():
        with pytest.raises(ShardingError, match=message):
            call()


def parts_as_pytorch_has_them():
    meshes = [init("cpu", (2, 2)) for init in (init_device_mesh, theirs.init_device_mesh)]
    for shape, dims in itertools.product([(5, 3), (1, 2), (8, 0)], [(0, 0), (0, 1), (1, 0)]):
        found = compute_local_shape_and_global_offset(shape, meshes[0], list(map(Shard, dims)))
        placements = list(map(their_tensors.Shard, dims))
        size, start = their_utils.compute_local_shape_and_global_offset(
            shape, meshes[1], placements
        )
        assert found == (tuple(size), tuple(start))


def test_shapes_and_offsets_are_pytorchs(on_ranks):
    on_ranks(parts_as_pytorch_has_them, size=4)
    for case in itertools.product(range(9), [4], range(4)):
        expected = their_tensors.Shard.local_shard_size_and_offset(*case)
        assert Shard.local_shard_size_and_offset(*case) == expected


def test_pytorchs_way_to_seed():
    def rank(mesh):
        dtensor._random.manual_seed(7, mesh)
        return dtensor.rand(5, device_mesh=mesh, placements=[Shard(0)]).tolist()

    assert on_mesh(rank) == [torch.rand(5, generator=torch.manual_seed(7)).tolist()] * 2
