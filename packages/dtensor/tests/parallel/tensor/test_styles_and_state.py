"""The styles that only place tensors, and what sharding leaves of a module's state."""

import collections
import copy
import io
import pickle

import pytest
import torch
from compiling import compilers
from oracle import S0, S1, P, R, assert_same, collectives, on_mesh, part, place, sample
from torch import nn

from dtensor import DTensor, ShardingError, distribute_module, init_device_mesh
from dtensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

Pair = collections.namedtuple("Pair", "first second")


class Echo(nn.Module):
    def forward(self, *args, **kwargs):
        return (*args, *kwargs.values())


def test_inputs_are_placed_by_position_and_by_keyword():
    x = sample(3, 4)
    style = PrepareModuleInput(
        input_layouts=(S0, None, R, S0),
        desired_input_layouts=(R, None, S1, None),
        input_kwarg_layouts={"y": P, "mask": R, "absent": R},
        desired_input_kwarg_layouts={"y": S0, "mask": R, "absent": R},
    )

    def rank(mesh):
        echo, own = parallelize_module(Echo(), mesh, style), part(x, mesh, S0)
        found = echo(own, "text", place(x, mesh, S0), own, y=part(x, mesh, P), mask=None, z=x)
        placements = [getattr(item, "placements", None) for item in found]
        assert placements == [(R,), None, (S1,), (S0,), (S0,), None, None]
        assert_same(found, [x, "text", x, x, x, None, x])

    on_mesh(rank)


@pytest.mark.parametrize("local", [None, True, False])
@pytest.mark.parametrize("container", [tuple, list, Pair._make])
def test_outputs_keep_their_container_and_only_whole_ones_are_plain_by_default(container, local):
    x = sample(3, 4)

    class Twice(nn.Module):
        def forward(self, x):
            return container([x, x])

    layouts = {"output_layouts": (S0, S0), "desired_output_layouts": (R, S1)}
    style = PrepareModuleOutput(**layouts, use_local_output=local)

    def rank(mesh):
        found = parallelize_module(Twice(), mesh, style)(part(x, mesh, S0))
        assert type(found) is type(container([x, x]))
        assert [isinstance(y, DTensor) for y in found] == [local is False, not local]
        assert_same(found, [x, part(x, mesh, S1) if local else x])

    on_mesh(rank)


def both_ways(compiler):
    mesh, x = init_device_mesh("cpu", (2,)), sample(4, 2).requires_grad_()
    style = PrepareModuleInputOutput(
        input_layouts=S0,
        desired_input_layouts=R,
        use_local_input=True,
        output_layouts=R,
        desired_output_layouts=S1,
        use_local_output=True,
    )
    model = pickle.loads(pickle.dumps(parallelize_module(nn.Softmax(0), mesh, style)))
    model = model if compiler is None else torch.compile(model, backend=compiler, fullgraph=True)
    own = part(x.detach(), mesh, S0).requires_grad_()
    y, expected = model(own), x.softmax(0)
    for output in (y, expected):
        output.square().sum().backward()
    assert_same([y, own.grad], [part(expected, mesh, S1), part(x.grad, mesh, S0)])


def test_inputs_and_outputs_with_gradients(on_ranks):
    on_ranks(both_ways, None)


@compilers("aot_eager")
def test_inputs_and_outputs_compiled(on_ranks, compiler, backend):
    on_ranks(both_ways, compiler, backend=backend)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_layouts": S0}, "desired_input_layouts is None"),
        ({"input_layouts": (S0, R), "desired_input_layouts": R}, "same length"),
        ({"input_layouts": 1, "desired_input_layouts": R}, "Give a placement"),
        ({"input_kwarg_layouts": {"x": R}, "desired_input_kwarg_layouts": {"y": R}}, "same keyw"),
        ({"input_kwarg_layouts": R}, "Give a dict"),
    ],
)
def test_layouts_that_do_not_pair_up(options, message):
    with pytest.raises(ShardingError, match=message):
        PrepareModuleInput(**options)


@pytest.mark.parametrize(
    ("style", "args", "message"),
    [
        (PrepareModuleInput(input_layouts=R, desired_input_layouts=R), (), "0 positional"),
        (PrepareModuleInput(input_layouts=R, desired_input_layouts=R), (1,), "Only a tensor"),
        (PrepareModuleOutput(output_layouts=R, desired_output_layouts=R), (1, 2), "2 output"),
        (SequenceParallel(), ("text",), "first input of Echo"),
        (SequenceParallel(), (torch.ones(3),), "out of range"),
    ],
)
def test_calls_that_do_not_fit_the_style(style, args, message):
    def rank(mesh):
        with pytest.raises(ShardingError, match=message):
            parallelize_module(Echo(), mesh, style)(*args)

    on_mesh(rank)


@pytest.mark.parametrize(
    ("style", "layout"),
    [
        (SequenceParallel(sequence_dim=0), S0),
        (ColwiseParallel(input_layouts=S0), S0),
        (RowwiseParallel(input_layouts=S0), S0),
        (RowwiseParallel(input_layouts=S1), S1),
    ],
    ids=repr,
)
def test_uneven_plain_parts_also_by_keyword(style, layout):
    layer = nn.Linear(5, 3).double()

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(layer), mesh, style)
        for x in inputs:  # The first rank's part keeps its shape.
            with torch.no_grad():
                assert_same(sharded(part(x, mesh, layout)), layer(x))
            assert_same(sharded(input=part(x, mesh, layout)), layer(x))

    inputs = [sample(4, 5), sample(3, 5), sample(1, 5)]
    on_mesh(rank)


def language_model():
    layers = [nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 12), nn.Linear(12, 4)]
    model = nn.Sequential(*layers, nn.Linear(4, 5, bias=False)).double()
    model[4].weight = model[0].weight
    return model


PLAN = {
    "0": RowwiseParallel(output_layouts=S1),
    "1": SequenceParallel(),
    "2": ColwiseParallel(unit=2, period=6),
    "3": RowwiseParallel(unit=2, period=6),
}
TOKENS = torch.tensor([[4, 0, 2], [1, 1, 3]])


def assert_trains_like(sharded, plain):
    seen, norm = [], sharded[1].weight
    norm.register_hook(lambda grad: seen.append(grad.placements))
    for model in (sharded, plain, sharded, plain):
        model(TOKENS).sin().sum().backward()
    assert seen == [(R,), (R,)]
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert (ours.grad.device_mesh, ours.grad.placements) == (ours.device_mesh, ours.placements)
        assert_same(ours.grad, theirs.grad)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        copy.deepcopy,
        saved_and_loaded,
        lambda model: model.float().double(),
        lambda model: model.requires_grad_(),
    ],
    ids=["as it is", "copied", "saved", "converted", "thawed"],
)
def test_gradients_lie_as_their_parameters(change):
    model = language_model().requires_grad_(False)

    def rank(mesh):
        sharded = change(parallelize_module(copy.deepcopy(model), mesh, PLAN)).requires_grad_()
        assert_trains_like(sharded, change(copy.deepcopy(model)).requires_grad_())

    on_mesh(rank)


@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_model_takes_a_plain_state_dict_and_gives_it_back(assign):
    model = language_model()
    state = model.state_dict()

    def rank(mesh):
        with torch.device("meta"):
            sharded = language_model()
        parallelize_module(sharded, mesh, PLAN)
        assert all(p.is_meta and p.to_local().is_meta for p in sharded.parameters())
        before = [p.placements for p in sharded.state_dict().values()]
        if not assign:
            sharded.to_empty(device="cpu")
        sharded.load_state_dict(state, assign=assign)
        if assign:  # It unties plain modules too.
            sharded[4].weight = sharded[0].weight
        found = sharded.state_dict()
        assert list(found) == list(state)
        assert [p.placements for p in found.values()] == before
        assert_same(list(found.values()), list(state.values()))
        assert_trains_like(sharded, copy.deepcopy(model))

    on_mesh(rank)


def test_a_distributed_module_has_replicated_gradients_for_a_sharded_batch():
    layer, x = nn.Linear(4, 3).double(), sample(5, 4)
    plain = copy.deepcopy(layer)
    plain(x).square().sum().backward()

    def rank(mesh):
        sharded = distribute_module(nn.Linear(4, 3, device="meta").double(), mesh)
        sharded.load_state_dict(layer.state_dict(), assign=True)
        sharded(place(x, mesh, S0)).square().sum().backward()
        assert sharded.weight.grad.placements == (R,)
        assert_same(sharded.weight.grad, plain.weight.grad)

    on_mesh(rank)


def test_a_pending_gradient_in_other_strides_accumulates_with_no_reduction():
    x, grad = sample(3, 4).requires_grad_(), sample(4, 3)

    def rank(mesh):
        leaf, terms = place(x, mesh, R), place(grad, mesh, P)
        assert collectives(lambda: [leaf.t().backward(terms) for _ in range(2)])[1] == {}
        assert_same(leaf.grad, 2 * grad.t())

    on_mesh(rank)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("layout", [None, R, S0, P], ids=str)
def test_a_copy_does_not_reduce_what_it_overwrites(layout, dtype):
    old, new = sample(3, 4, dtype=torch.float32), sample(3, 4, dtype=dtype)

    def rank(mesh):
        target, source = place(old, mesh, P), place(new, mesh, layout)
        counts = collectives(lambda: target.copy_(source))[1]
        assert sum(counts.values()) == (layout in (S0, P))  # For the source alone.
        assert_same(target, new.float())
        assert collectives(lambda: target.fill_(2))[1] == {}
        assert_same(target, torch.full((3, 4), 2.0))

    on_mesh(rank)
