"""One layer of experts against one process, and what it sends."""

import copy
import itertools
import pickle

import pytest
import torch
from expert_layers import CHOICES, SETUPS, TOKENS, WIDTH, Setup, call_of, layer_of, step, tracked
from oracle import S0, S1, R, assert_same, here, on_every_device, on_mesh, whole
from torch.utils.checkpoint import checkpoint

from dtensor import DTensor, Partial, Shard
from dtensor._caches import forget_all
from dtensor._runtime import calls
from dtensor.debug import explain
from dtensor.parallel import ExpertParallel, parallelize_module

pytestmark = on_every_device

KINDS = (
    *("mixtral grouped_mm", "mixtral batched_mm", "mixtral eager"),
    *("gpt_oss grouped_mm", "gpt_oss eager", "sorted grouped_mm", "sorted eager", "normed"),
)
ROW = WIDTH * 4


def check(layer, setup, given):
    expected = [step(copy.deepcopy(layer), tracked(call)) for call in given]

    def rank(mesh):
        sharded = setup.shard(layer, mesh)
        for call, wanted in zip(given, expected, strict=True):
            placed = setup.place(call, mesh)
            result, grads = step(sharded, placed)
            assert_same((result, grads), wanted)
            assert getattr(result, "placements", None) == getattr(placed[0], "placements", None)
            with torch.inference_mode():
                assert_same(sharded(*placed), wanted[0])

    setup.run(rank)


@pytest.mark.parametrize(
    ("kind", "setup"),
    [
        pytest.param(kind, setup, marks=[pytest.mark.exhaustive] * bool((i + j) % 4))
        for (i, kind), (j, setup) in itertools.product(enumerate(KINDS), enumerate(SETUPS))
    ],
)
@pytest.mark.sampled(8)
def test_results_and_gradients_are_one_devices(kind, setup):
    """Of 3 ranks the last has none of the 4 experts, and some ranks have none of 1 token."""
    layer = layer_of(kind)
    routings = [call_of(layer), call_of(layer, 0), call_of(layer, -1), call_of(layer, tokens=1)]
    check(layer, SETUPS[setup], [*routings, call_of(layer)])


@pytest.mark.parametrize(
    "setup",
    [
        Setup((2,), ExpertParallel(), [S1]),
        Setup((2,), ExpertParallel(), [Shard(0, period=3)]),
        Setup((2,), ExpertParallel(hidden=True, hidden_splits={"gate_up_proj": Shard(-1)})),
        Setup((2, 2), ExpertParallel(experts="tp", hidden="ep"), [S0, S0]),
        Setup((1,), ExpertParallel(), [S0]),
    ],
    ids=str,
)
def test_any_layout_gives_the_same_values(setup):
    layer = layer_of("mixtral grouped_mm", 5)
    check(layer, setup, [call_of(layer, tokens=9)])


def sent(report, phase):
    wanted = (c for c in report.collectives if c.phase == phase and c.upkeep is None)
    return [(c.kind.removesuffix("_single"), c.bytes, len(c.ranks)) for c in wanted]


@pytest.mark.parametrize("routing", ["mixed", 0])
@pytest.mark.parametrize("kind", ["mixtral grouped_mm", "gpt_oss eager", "sorted grouped_mm"])
@pytest.mark.parametrize(
    "setup",
    ["replicated on 2", "replicated on 3", "hidden on 2", "hidden on 3", "both, replicated"],
)
@pytest.mark.sampled
def test_replicated_tokens_take_one_all_reduce(setup, kind, routing):
    layer, setup = layer_of(kind), SETUPS[setup]
    call = call_of(layer, routing)

    def rank(mesh):
        sharded, placed = setup.shard(layer, mesh), setup.place(call, mesh)
        report = explain(step, sharded, placed)
        tokens = ("all_reduce", TOKENS * ROW, mesh.size())
        weights = [("all_reduce", TOKENS * CHOICES * 4, mesh.size())] * (len(call) == 3)
        assert sent(report, "forward") == [tokens]
        assert sent(report, "backward") == [*weights, tokens]
        assert not any(c.upkeep for c in report.collectives)

    setup.run(rank)


@pytest.mark.parametrize("routing", ["mixed", 0])
@pytest.mark.parametrize("kind", ["mixtral grouped_mm", "gpt_oss eager", "sorted grouped_mm"])
@pytest.mark.parametrize("setup", ["sharded on 2", "sharded on 3", "both, sharded"])
@pytest.mark.sampled
def test_sharded_tokens_travel_once_each_way(setup, kind, routing):
    layer, setup = layer_of(kind), SETUPS[setup]
    call = call_of(layer, routing)
    ids = call[1] if len(call) == 3 else torch.repeat_interleave(call[1])[:, None]

    def rank(mesh):
        sharded, placed = setup.shard(layer, mesh), setup.place(call, mesh)
        report, ways, place = (
            explain(step, sharded, placed),
            mesh.shape[0],
            mesh.get_coordinate()[0],
        )
        own = ids.chunk(ways)[place]
        there = ("all_to_all", own.numel() * ROW, ways)
        back = ("all_to_all", int((ids // 2 == place).sum()) * ROW, ways)
        tokens = [("all_reduce", len(own) * ROW, 2)] * (mesh.ndim == 2)
        weights = [("all_reduce", own.numel() * 4, 2)] * (mesh.ndim == 2 and len(call) == 3)
        assert sent(report, "forward") == [there, back, *tokens]
        assert sent(report, "backward") == [there, back, *weights, *tokens]
        assert [c.upkeep for c in report.collectives if c.upkeep] == ["counting tokens for experts"]

    setup.run(rank)


@pytest.mark.parametrize("kind", ["mixtral grouped_mm", "sorted eager", "normed"])
def test_each_rank_may_pass_its_own_tokens(kind):
    layer = layer_of(kind, 5)
    given = [call_of(layer, tokens=count) for count in (4, 0, 6)]
    reference, expected = copy.deepcopy(layer), {}
    for index in (0, 2):
        result = reference(*(call := tracked(given[index])))
        result.square().sum().backward()
        expected[index] = result, [x.grad for x in call if x.requires_grad]

    def rank(mesh):
        style, index = ExpertParallel(input_layouts=Shard(0)), mesh.get_local_rank()
        sharded = parallelize_module(here(copy.deepcopy(layer)), mesh, style)
        result, grads = step(sharded, tracked(map(here, given[index])))
        count = len(list(sharded.parameters()))
        assert type(result) is torch.Tensor
        assert result.shape == (len(given[index][0]), WIDTH)
        if index in expected:
            assert_same((result, grads[:-count]), expected[index])
        assert_same(grads[-count:], [p.grad for p in reference.parameters()])

    on_mesh(rank, (3,))


@pytest.mark.parametrize("setup", ["replicated on 2", "sharded on 3", "hidden on 2"])
def test_a_slot_with_no_expert_and_padding_add_nothing(setup):
    layer = layer_of("mixtral eager")
    call = call_of(layer)
    call[1][::2, 0] = 4
    check(layer, SETUPS[setup], [call])
    layer = layer_of("sorted eager")
    check(layer, SETUPS[setup], [(torch.randn(9, WIDTH), torch.tensor([1, 0, 3, 2]))])


def test_arguments_may_be_keywords_in_any_order():
    layer, setup = layer_of("mixtral grouped_mm"), SETUPS["sharded on 2"]
    call = call_of(layer)

    def rank(mesh):
        x, ids, weights = setup.place(call, mesh)
        sharded = setup.shard(layer, mesh)
        assert_same(sharded(top_k_weights=weights, top_k_index=ids, hidden_states=x), expected)
        # The routing may be plain or pending beside sharded tokens.
        halves = DTensor.from_local(here(call[2]) / 2, mesh, [Partial()])
        assert_same(sharded(x, here(call[1]), halves), expected)

    expected = layer(*call)
    setup.run(rank)


@pytest.mark.parametrize("setup", ["replicated on 2", "sharded on 2", "both, sharded"])
def test_changing_routing_plans_nothing_anew(setup, monkeypatch):
    layer, setup = layer_of("mixtral grouped_mm"), SETUPS[setup]
    given = [call_of(layer, tokens=64) for _ in range(7)]
    for count, (_, ids, _) in enumerate(given, 65):  # So many rows go to the first rank.
        ids.copy_(ids % 2 + 2 * (torch.randperm(128) >= count).view(64, 2))

    def run(part):
        setup.run(lambda mesh: [step(setup.shard(layer, mesh), setup.place(c, mesh)) for c in part])

    forget_all()
    run(given[:1])
    monkeypatch.setattr(calls, "_answer_miss", None)
    run(given[1:])


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("setup", ["replicated on 3", "sharded on 3", "both, sharded"])
def test_activation_checkpointing(setup, is_reentrant):
    layer, setup = layer_of("mixtral eager"), SETUPS[setup]
    call = call_of(layer, 0)
    expected = step(copy.deepcopy(layer), tracked(call))[1]

    def rank(mesh):
        sharded, placed = setup.shard(layer, mesh), setup.place(call, mesh)
        checkpoint(sharded, *placed, use_reentrant=is_reentrant).square().sum().backward()
        assert_same([x.grad for x in (*placed[::2], *sharded.parameters())], expected)

    setup.run(rank)


@pytest.mark.parametrize("kind", ["mixtral grouped_mm", "mixtral eager"])
@pytest.mark.parametrize("setup", ["replicated on 2", "sharded on 2", "both, sharded"])
def test_autocast_is_as_near_to_float32_as_one_device(setup, kind, device):
    layer, setup = layer_of(kind), SETUPS[setup]
    call = call_of(layer)
    exact = step(copy.deepcopy(layer), tracked(call))

    def error_of(module, given):
        with torch.autocast(device, torch.bfloat16):
            result = module(*given)
        result.square().sum().backward()
        found = [result, *(x.grad for x in (*given[::2], *module.parameters()))]
        assert all(x.dtype == torch.float32 for x in found)
        pairs = zip(found, (exact[0], *exact[1]), strict=True)
        return max((whole(x).cpu() - y).norm() / y.norm() for x, y in pairs)

    alone = error_of(here(copy.deepcopy(layer)), tracked(map(here, call)))
    errors = setup.run(lambda mesh: error_of(setup.shard(layer, mesh), setup.place(call, mesh)))
    assert max(errors) <= 2 * alone + 1e-6


def test_autocast_with_tokens_that_it_has_cast(device):
    layer, setup = layer_of("mixtral eager"), SETUPS["sharded on 2"]
    x, ids, weights = call_of(layer)
    call = x.bfloat16(), ids[:, :1], torch.ones_like(weights[:, :1])
    with torch.autocast(device, torch.bfloat16):
        expected = here(copy.deepcopy(layer))(*map(here, call))

    def rank(mesh):
        with torch.autocast(device, torch.bfloat16):
            assert_same(setup.shard(layer, mesh)(*setup.place(call, mesh)), expected)

    setup.run(rank)


@pytest.mark.parametrize("setup", ["replicated on 3", "sharded on 2", "hidden on 2"])
def test_second_derivatives(setup):
    layer, setup = layer_of("mixtral grouped_mm"), SETUPS[setup]
    call, reference = call_of(layer), layer_of("mixtral eager")
    reference.load_state_dict(layer.state_dict())

    def penalty(module, given):
        (grad,) = torch.autograd.grad(module(*given).sin().sum(), given[0], create_graph=True)
        return torch.autograd.grad(grad.square().mean(), [given[0], *module.parameters()])

    expected = penalty(reference, tracked(call))
    setup.run(lambda m: assert_same(penalty(setup.shard(layer, m), setup.place(call, m)), expected))


@pytest.mark.parametrize(
    ("kind", "splits"),
    [
        ("mixtral eager", [Shard(1, period=12), Shard(2)]),
        ("gpt_oss eager", [Shard(2, unit=2), Shard(1, unit=2), S1, R]),
        ("sorted eager", [S1, Shard(2), S1]),
    ],
)
def test_hidden_features_are_found_by_shape(kind, splits):
    layer, setup = layer_of(kind), Setup((5,), ExpertParallel(hidden=True))
    found = setup.run(lambda mesh: [p.placements[0] for p in setup.shard(layer, mesh).parameters()])
    assert found[0] == splits


def test_a_sharded_layer_can_be_copied_pickled_and_sharded_again():
    layer, setup = layer_of("gpt_oss grouped_mm"), SETUPS["both, sharded"]
    call = call_of(layer)
    expected = step(copy.deepcopy(layer), tracked(call))

    def rank(mesh):
        sharded = setup.shard(layer, mesh)
        twins = [copy.deepcopy(sharded), pickle.loads(pickle.dumps(sharded))]
        twins.append(parallelize_module(copy.deepcopy(sharded), mesh["tp"], ExpertParallel()))
        torch.nn.init.zeros_(sharded.down_proj)
        for twin in twins:
            assert_same(step(twin, setup.place(call, mesh)), expected)

    setup.run(rank)


@pytest.mark.parametrize("setup", ["replicated on 2", "both, sharded"])
def test_tied_and_frozen_stacks(setup):
    layer = layer_of("sorted grouped_mm")
    layer.w3 = layer.w1
    layer.w2.requires_grad_(False)
    check(layer, SETUPS[setup], [call_of(layer)])


def test_the_weights_are_those_of_the_source_rank():
    layers = [layer_of("normed") for _ in range(4)]

    def rank(mesh):
        own = here(copy.deepcopy(layers[mesh.get_rank()]))
        parallelize_module(
            own, mesh["tp"], ExpertParallel(experts="ep", hidden=True), src_data_rank=1
        )
        assert_same(dict(own.state_dict()), dict(layers[1].state_dict()))

    on_mesh(rank, (2, 2), ("ep", "tp"))


@pytest.mark.parametrize(
    "source",
    [
        "ExpertParallel()",
        "ExpertParallel(experts='ep', hidden='tp', input_layouts=Shard(dim=0))",
        "ExpertParallel(hidden=True, hidden_splits={'up': Shard(dim=1, period=4)})",
    ],
)
def test_a_style_prints_as_its_source(source):
    style = eval(source)
    assert repr(style) == repr(pickle.loads(pickle.dumps(style))) == source
