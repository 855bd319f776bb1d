"""Split experts in captured steps, traces, predictions and compiled code."""

import copy

import pytest
import torch
from compiling import compilers
from expert_layers import SETUPS, call_of, layer_of, step, tracked
from oracle import assert_same, device_type
from torch.utils.flop_counter import FlopCounterMode

import dtensor
from dtensor import CaptureWarning, ShardingError
from dtensor.debug import explain
from proxy_trace import make_fx

STATIC = [
    ("mixtral grouped_mm", "replicated on 2"),
    ("gpt_oss batched_mm", "replicated on 3"),
    ("gpt_oss grouped_mm", "hidden on 2"),
    ("mixtral grouped_mm", "both, replicated"),
    ("sorted grouped_mm", "replicated on 3"),
    ("normed", "replicated on 2"),
]


def calls_of(layer):
    return [call_of(layer), call_of(layer, 0), call_of(layer, -1), call_of(layer)]


@pytest.mark.parametrize(("kind", "setup"), STATIC)
def test_a_captured_step_replays_any_routing(kind, setup):
    layer, setup = layer_of(kind).eval(), SETUPS[setup]
    given = calls_of(layer)
    expected = [layer(*call) for call in given]

    @torch.no_grad()
    def rank(mesh):
        captured = dtensor.capture(setup.shard(layer, mesh))
        assert_same([captured(*call) for call in given], expected)
        assert captured.counts == (1, 3, 0, 1)
        with pytest.raises(RuntimeError, match="an expert that does not exist"):
            captured(given[0][0], given[0][1] + 9, *given[0][2:])

    setup.run(rank)


@pytest.mark.parametrize("mode", ["real", "fake"])
@pytest.mark.parametrize(("kind", "setup"), STATIC[:3])
def test_a_trace_holds_both_passes_for_any_routing(kind, setup, mode):
    layer, setup = layer_of(kind), SETUPS[setup]
    given = calls_of(layer)

    def both_passes(module):
        def run(parameters, *call):
            result = torch.func.functional_call(module, parameters, call)
            return result, torch.autograd.grad(
                result.square().sum(), [call[0], *parameters.values()]
            )

        return run, dict(module.named_parameters())

    run, parameters = both_passes(layer)
    expected = [run(parameters, *tracked(call)) for call in given]

    def rank(mesh):
        run, parameters = both_passes(setup.shard(layer, mesh))
        graph = make_fx(run, tracing_mode=mode)(parameters, *tracked(given[0]))
        assert_same([graph(parameters, *tracked(call)) for call in given], expected)

    setup.run(rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["mixtral grouped_mm", "gpt_oss grouped_mm", "gpt_oss batched_mm"])
def test_a_hidden_split_takes_one_all_reduce_in_a_graph_too(kind, dtype):
    layer, setup = layer_of(kind), SETUPS["hidden on 2"]
    x, ids, weights = call_of(layer)
    exact = layer(x, ids, weights)
    # Mixtral's router stays in float32.
    call = x.to(dtype), ids, weights.to(dtype) if "gpt_oss" in kind else weights
    looping = layer_of(f"{kind.split()[0]} eager")  # PyTorch's grouped product needs other sizes.
    looping.load_state_dict(layer.to(dtype).state_dict())
    alone = (looping.to(dtype)(*call) - exact).norm()

    @torch.no_grad()
    def rank(mesh):
        graph = make_fx(setup.shard(layer, mesh))(*call)
        report = explain(graph, *call)
        assert [c.bytes for c in report.collectives if not c.upkeep] == [call[0].nbytes]
        assert (report.output - exact).norm() <= 2 * alone + 1e-5

    setup.run(rank)


def test_tokens_that_travel_stay_out_of_graphs():
    layer, setup = layer_of("mixtral grouped_mm"), SETUPS["sharded on 2"]
    given = calls_of(layer)
    expected = [layer(*call) for call in given]

    @torch.no_grad()
    def rank(mesh):
        sharded = setup.shard(layer, mesh)
        placed = [setup.place(call, mesh) for call in given]
        with pytest.raises(ShardingError, match="A graph cannot hold"):
            make_fx(sharded)(*placed[0])
        captured = dtensor.capture(sharded)
        assert_same([captured(*call) for call in placed], expected)
        assert captured.counts.replays == 0
        with FlopCounterMode(display=False):
            assert_same(sharded(*placed[0]), expected[0])

    with pytest.warns(CaptureWarning, match="Its tokens travel"):
        setup.run(rank)


@pytest.mark.parametrize(
    "setup", ["replicated on 2", "sharded on 2", "hidden on 2", "both, sharded", "sharded across"]
)
def test_a_prediction_is_the_real_call_with_even_routing(setup):
    layer, setup = layer_of("mixtral grouped_mm"), SETUPS[setup]
    x, _, weights = call_of(layer, tokens=8)
    call = x, torch.arange(16).view(8, 2) % 4, weights

    def rank(mesh):
        real = explain(step, setup.shard(layer, mesh), setup.place(call, mesh))
        blank = setup.shard(layer, mesh).to("meta")
        predicted = explain(step, blank, setup.place([x.to("meta") for x in call], mesh))
        assert predicted.is_predicted
        sent = [[(c.kind, c.bytes, c.phase) for c in r.collectives] for r in (real, predicted)]
        assert sent[0] == sent[1]

    setup.run(rank)


def compiled_experts(compiler):
    layer = layer_of("mixtral grouped_mm")
    mesh = dtensor.init_device_mesh(device_type(), (2,), mesh_dim_names=("ep",))
    for setup in (SETUPS["replicated on 2"], SETUPS["sharded on 2"], SETUPS["hidden on 2"]):
        compiled = torch.compile(setup.shard(layer, mesh), backend=compiler)
        for call in calls_of(layer):
            expected = step(copy.deepcopy(layer), tracked(call))
            assert_same(step(compiled, setup.place(call, mesh)), expected)


@compilers("aot_eager")
def test_compiled_code_leaves_the_experts_to_eager_code(on_ranks, compiler, backend):
    on_ranks(compiled_experts, compiler, backend=backend)
