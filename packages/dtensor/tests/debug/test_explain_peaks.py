"""The memory that `explain` reports: by hand, against real runs, and against the allocator."""

import functools
import gc
import itertools
import json

import pytest
import torch
import torch.nn.functional as F
from explaining import NAMES, PLAN, Model, absent_mesh, opaque, tokens
from torch import nn
from torch.profiler import profile
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import dtensor
import funcol
from dtensor import Shard, distribute_tensor
from dtensor.debug import Explanation, explain, pretended_mesh
from dtensor.parallel import ExpertParallel, MixedPrecisionPolicy, fully_shard, parallelize_module

pytestmark = pytest.mark.timeout(200)

# The bytes of a float32 number, of a weight of `layers`, and of 100 rows of their input or output.
NUMBER, WEIGHT, ROWS = 4, 16 * 16 * 4, 100 * 16 * 4


@pytest.fixture(params=["predicted", "measured"])
def peak_of(request):
    def run(fn, *args):
        is_predicted = request.param == "predicted"
        call = functools.partial(explain, fn, *args)
        report = call() if is_predicted else funcol.simulate(call, 1)[0]
        assert report.is_predicted == is_predicted
        return report.peak

    return run


def layers(count):
    return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(count)))


def held(peak):
    assert sum(peak.parts.values()) == peak.bytes
    return {use: size for use, size in peak.parts.items() if size}


def test_inference_holds_two_results_at_a_time(peak_of):
    model = layers(4)
    model[3].weight = model[0].weight
    model.register_buffer("table", torch.ones(7))
    peak = peak_of(torch.no_grad()(lambda x: model(x)), torch.ones(100, 16))
    assert held(peak) == {"parameters": 3 * WEIGHT, "other": 3 * ROWS + 7 * NUMBER}
    assert (peak.phase, peak.largest) == ("forward", peak.parts)


def test_a_forward_pass_alone_has_its_activations(peak_of):
    peak = peak_of(layers(4), torch.ones(100, 16))
    assert held(peak) == {"parameters": 4 * WEIGHT, "activations": 3 * ROWS, "other": 2 * ROWS}


def test_views_share_their_memory(peak_of):
    whole = torch.ones(100, 16)
    peak = peak_of(lambda a, b: (a.t(), (b * 2).view(-1)[:5].detach()), whole[:75], whole[75:])
    assert held(peak) == {"other": ROWS + ROWS // 4}


def test_a_wrapper_takes_the_memory_of_what_it_wraps(peak_of):
    wrapper = TwoTensor(torch.ones(100, 16), torch.ones(100, 16))
    assert peak_of(lambda x: x.t(), wrapper).bytes == 2 * ROWS


def test_a_storage_that_grows_counts_at_its_new_size(peak_of):
    peak = peak_of(lambda x: torch.neg(x, out=torch.empty(0)), torch.ones(100, 16))
    assert peak.bytes == 2 * ROWS


def test_a_cache_that_is_replaced_is_freed(peak_of):
    cache = [torch.ones(100, 16) for _ in range(3)]

    def decode():
        for layer in range(3):
            cache[layer] = torch.cat([cache[layer]] * 2)

    assert held(peak_of(decode)) == {"other": 7 * ROWS}


def test_garbage_in_a_cycle_counts_until_its_last_use(peak_of):
    def litter():
        for _ in range(3):
            cycle = [torch.ones(100, 16)]
            cycle.append(cycle)

    assert peak_of(litter).bytes == ROWS


def test_a_collective_keeps_nothing_alive_and_has_one_result():
    def run():
        local = torch.ones(100, 16)
        total = funcol.all_reduce(local, "sum", [0, 1])
        del local
        return total + 1

    with pretended_mesh("cpu", (2,)):
        assert explain(run).peak.bytes == 2 * ROWS


def test_a_last_resort_keeps_nothing_alive():
    x = distribute_tensor(torch.empty(100, 16, device="meta"), absent_mesh(2), [Shard(0)])

    def run():
        opaque(x)
        torch.ones(1000, 16)

    gc.disable()
    try:
        assert explain(run).peak.bytes == ROWS // 2 + 10 * ROWS
    finally:
        gc.enable()


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_the_first_step_counts_the_state_that_later_ones_hold(peak_of, earlier_steps):
    model, x = layers(4), torch.ones(100, 16)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    for _ in range(earlier_steps):
        step()
    peak = peak_of(step)
    # The third layer has just made both of its gradients. The loss and its gradient are numbers.
    assert held(peak) == {
        "parameters": 4 * WEIGHT,
        "gradients": 2 * WEIGHT,
        "optimizer_state": 4 * (2 * WEIGHT + NUMBER),
        "activations": 2 * ROWS + NUMBER,
        "other": 3 * ROWS + NUMBER,
    }
    assert (peak.phase, peak.largest["gradients"]) == ("backward", 4 * WEIGHT)


def test_a_list_optimizer_has_a_temporary_for_every_parameter(peak_of):
    model = layers(4)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    peak = peak_of(optimizer.step)
    assert (peak.phase, held(peak)) == (
        "optimizer",
        dict.fromkeys(("parameters", "gradients", "other"), 4 * WEIGHT)
        | {"optimizer_state": 4 * (2 * WEIGHT + NUMBER)},
    )


def test_state_that_is_replaced_at_each_step_counts_once(peak_of):
    class Summing(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["sum"] = self.state[parameter].get("sum", 0) + parameter.data

    def train(model):
        optimizer = Summing(model.parameters(), {})
        for _ in range(3):
            torch.ones(100, 16)
            optimizer.step()

    peak = peak_of(train, layers(4))
    assert held(peak) == {"parameters": 4 * WEIGHT, "optimizer_state": 4 * WEIGHT, "other": ROWS}
    assert peak.largest["optimizer_state"] == 5 * WEIGHT


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_keeps_the_inputs_and_one_block(peak_of, is_reentrant):
    blocks = nn.ModuleList(layers(4) for _ in range(3))

    def step(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=is_reentrant)
        x = x.sum()
        x.backward()

    peak = peak_of(step, torch.ones(100, 16, requires_grad=True))
    assert peak.largest["activations"] == (2 + 3) * ROWS + NUMBER


def test_autocast_saves_its_copies(peak_of):
    forward = torch.autocast("cpu")(lambda model, x: model(x))
    peak = peak_of(forward, layers(2), torch.ones(100, 16))
    # Both layers' inputs, and the second one's weight: the first input needs no gradient.
    assert peak.largest["activations"] == (2 * ROWS + WEIGHT) // 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fully_shard_gathers_two_units_at_a_time(dtype):
    model, mesh = layers(4), absent_mesh(4)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    peak = explain(lambda x: model(x).sum().backward(), torch.ones(100, 16)).peak
    whole = 16 * 16 * dtype.itemsize
    # The shards; of two layers the part that is sent and the gathered buffer; and one's weight.
    assert peak.largest["parameters"] == WEIGHT + 2 * (whole // 4 + whole) + whole
    # Three layers' shards; and of the last the whole gradient, the buffer and the part that comes
    # back, with a flag for each rank in the buffer and beside it.
    flags = (4 + 1) * dtype.itemsize
    assert peak.largest["gradients"] == 3 * WEIGHT // 4 + 2 * whole + whole // 4 + flags


def test_the_allocator_has_the_same_peak():
    model, x = nn.Sequential(layers(2), nn.GELU(), layers(2)), torch.ones(100, 16)

    def step():
        model(x).square().sum().backward()

    predicted = explain(step).peak.bytes
    with profile(profile_memory=True, acc_events=True) as run:
        step()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    rise = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    assert predicted == 4 * WEIGHT + ROWS + rise


def training(mesh, recomputes):
    model = parallelize_module(Model(1), mesh["tp"], PLAN)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["dp"])
    batch, optimizer = tokens(20), torch.optim.AdamW(model.parameters())

    def step():
        logits = checkpoint(model, batch, use_reentrant=False) if recomputes else model(batch)
        F.cross_entropy(logits.flatten(0, 1), batch.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_prediction_is_what_a_real_rank_holds(recomputes):
    def rank():
        mesh = dtensor.init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
        return explain(training(mesh, recomputes)).peak

    real = funcol.simulate(rank, 4)
    with pretended_mesh("cpu", (2, 2), rank=3, mesh_dim_names=NAMES) as mesh:
        report = explain(training(mesh, recomputes))
    assert report.peak == real[3] != real[0]
    assert report.fullest_rank == 0
    for use in ("optimizer_state", "activations"):
        told = [peak.largest[use] for peak in report.peak_by_rank.values()]
        assert told == [peak.largest[use] for peak in real]


@pytest.mark.parametrize("rank", [0, 3])
def test_any_rank_tells_the_others_uneven_parts(rank):
    with pretended_mesh("cpu", (4,), rank=rank) as mesh:
        weight = nn.Parameter(distribute_tensor(torch.ones(5, 16), mesh, [Shard(0)]))
        optimizer = torch.optim.SGD([weight], momentum=0.9)
        report = explain(lambda: (weight.exp().sum().backward(), optimizer.step()))
    uses = ("parameters", "gradients", "optimizer_state")
    for peak, rows in zip(report.peak_by_rank.values(), (2, 2, 1, 0), strict=True):
        assert [peak.largest[use] for use in uses] == [rows * 16 * NUMBER] * 3
        assert peak.largest["activations"] == rows * 16 * NUMBER + NUMBER


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_mixture_in_float32(is_sharded):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=11, num_hidden_layers=1, num_key_value_heads=2, num_local_experts=3, **sizes
    )
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config)
    whole = sum(parameter.nbytes for parameter in model.parameters())
    if is_sharded:
        parallelize_module(model, absent_mesh(2), {"model.layers.*.mlp.experts": ExpertParallel()})
    report = explain(lambda x: model(x, labels=x).loss.backward(), tokens())
    expert = 3 * 16 * 12 * NUMBER
    expected = [whole - expert, whole - 2 * expert] if is_sharded else [whole]
    for use in ("parameters", "gradients"):
        assert [peak.largest[use] for peak in report.peak_by_rank.values()] == expected


def test_the_report_shows_the_fullest_rank():
    with pretended_mesh("cpu", (2,), rank=1) as mesh:
        weight = nn.Parameter(distribute_tensor(torch.ones(3, 256), mesh, [Shard(0)]))
        report = explain(lambda: weight.neg())
    told = "4.0 KiB on rank 0, the fullest, in the forward pass. The emptiest has 2.0 KiB."
    assert told in str(report)
    assert '<td style="text-align:left">optimizer state</td>' in report._repr_html_()
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["fullest_rank"], data["peak_by_rank"]["1"]) == (0, vars(report.peak))


def test_a_report_needs_no_peaks():
    report = Explanation((), 0, {0: 8}, True, (), None)
    assert "Peak" not in str(report)
    assert report.to_dict()["peak_by_rank"] == {}
