"""What a captured call takes, returns and changes."""

import collections
import copy
import dataclasses
import itertools
import subprocess
import sys
import types
import warnings

import numpy
import pytest
import torch
from capturing import (
    check_replays,
    no_grad,  # noqa: F401
    operators_in,
)
from oracle import device_type, here, on_every_device
from torch import nn
from torch.testing import assert_close

import dtensor
from dtensor import CaptureWarning, capture

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Cache:
    rows: list
    length: int = 0
    last: torch.Tensor = None


def rand(*shape):
    return here(torch.randn(shape))


@on_every_device
def test_a_replay_calls_no_module():
    model = here(nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Linear(3, 5), nn.LayerNorm(5)))
    captured, calls = check_replays(model, lambda: [rand(1, 2, 5)]), []
    x = rand(1, 2, 5)
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_name))
    try:
        captured(x)
    finally:
        sys.setprofile(None)
    assert "replay" in calls
    assert "forward" not in calls


@on_every_device
def test_results_of_every_kind_are_made_anew():
    def function(x, options):
        y, shared = x * 2, [x + 1]
        held = types.SimpleNamespace(both=(shared, shared), size=y.shape, empty=())
        best = x.max(0)
        return Pair(y, y), y[1:], held, best, {1: None, "x": x, "a": options}, torch.ones(2), 0.5

    captured = capture(function)
    calls = [(x := rand(3), options := {"a": [1]}, captured(x, options)) for _ in range(3)]
    for x, options, (pair, tail, held, best, named, ones, half) in calls:
        assert type(pair) is Pair
        assert pair.low is pair.high
        assert held.both[0] is held.both[1]
        assert (held.size, held.empty, half, type(held.size)) == ((3,), (), 0.5, torch.Size)
        assert named["x"] is x
        assert named["a"] is options
        assert_close((pair.low, held.both[0][0], best.values), (x * 2, x + 1, x.max()))
        assert ones.tolist() == [1, 1]
        tail.zero_(), ones.zero_()
        assert not pair.low[1:].any()
    assert captured.counts.replays == 2


@on_every_device
def test_a_view_of_an_argument_stays_one_and_a_write_is_counted():
    captured = capture(lambda x: x.mul_(2)[1:].t())
    for _ in range(3):
        x = rand(4, 5)[1:]
        before, version = x.clone(), x._version
        view = captured(x)
        assert x._version > version
        view.zero_()
        assert_close(x, torch.cat([before[:1] * 2, before[1:] * 0]))
    assert captured.counts.replays == 2


@on_every_device
def test_changes_to_an_arguments_objects_are_repeated():
    def step(cache, x):
        cache.rows.append(x * 2)
        cache.length += 1
        cache.last = torch.stack(cache.rows).sum(0)
        return cache.last * cache.length

    captured = capture(step)
    for _ in range(3):
        ours, theirs = Cache([]), Cache([])
        for x in rand(3, 2):
            assert_close(captured(ours, x), step(theirs, x))
            assert_close(vars(ours), vars(theirs))
    assert captured.counts == (3, 6, 0, 3)


@on_every_device
def test_buffers_are_written_and_random_numbers_are_the_eager_ones():
    ours = here(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.RReLU()))
    theirs, captured = copy.deepcopy(ours), capture(ours)
    found, batches = [], rand(4, 8, 4)
    for model in (captured, theirs):
        torch.manual_seed(1)
        found.append([*map(model, batches), torch.rand(3, device=device_type())])
    assert_close(*found)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert captured.counts.replays == 3


def test_equal_and_unused_draws_all_happen():
    def function(x, generator):
        torch.rand(3), torch.rand(3, generator=generator)
        return torch.rand(2) + x, torch.rand(2) + x, torch.rand(1, generator=generator)

    generator, captured, found = torch.Generator(), capture(function), []
    for each in (captured, function):
        torch.manual_seed(0), generator.manual_seed(1)
        found.append([each(torch.ones(2), generator) for _ in range(3)])
    assert_close(*found, rtol=0, atol=0)
    assert captured.counts.replays == 2


@on_every_device
def test_a_branch_on_values_has_a_program_for_each_way_and_writes_once():
    def function(x, total):
        total.add_(1)
        return x[x > 0] * 2 if (x.sum() > 0).item() else -x

    def checks_first(x, total):
        y = x[x > 0] * 2 if (x.sum() > 0).item() else -x
        total.add_(1)
        return y

    captured, total = capture(checks_first), here(torch.zeros(()))
    rows = here(torch.tensor([[1.0, 2], [-1, -2], [3, -1], [5, 6], [-3, 1], [-1, 2]]))
    for x in rows:
        assert_close(captured(x, total), checks_first(x, total.clone()))
    assert total == 6
    assert captured.counts == (3, 3, 0, 3)
    with pytest.warns(CaptureWarning, match=r"depends on add_(.|\n)*test_captured_calls.py:\d+"):
        capture(function)(rows[0], total)


def test_a_tensor_that_is_also_found_by_name_is_not_taken_for_the_argument():
    known = torch.ones(3)
    captured = capture(lambda x: x + 2 * known)
    for x in (known, known, torch.zeros(3), torch.full((3,), 5.0), known):
        assert_close(captured(x), x + 2)
    captured = capture(lambda x, y: x - 2 * y)
    for x, y in itertools.product(list(torch.randn(2, 3)), repeat=2):
        assert_close(captured(x, y), x - 2 * y)


def test_bytes_that_are_read_as_another_dtype_show_later_writes():
    def function(x):
        y = x * 2
        bits = y.view(torch.int32)
        y.add_(1)
        bits.bitwise_and_(-(1 << 16))
        return y + 1, bits[1:] + 0

    check_replays(function, lambda: [torch.randn(4)], rtol=0, atol=0)


def test_a_function_may_turn_gradients_off_by_itself():
    layer = nn.Linear(2, 2)
    for context in (torch.no_grad, torch.inference_mode):
        captured = capture(context()(lambda x, total: layer(x) + total.add_(1)))
        with context():
            total = torch.zeros(2)
        with torch.enable_grad():
            results = [captured(torch.ones(2, requires_grad=True), total) for _ in range(3)]
        assert_close(results[2], layer(torch.ones(2)) + 3)
        assert not results[2].requires_grad
        assert captured.counts.replays == 2


def test_a_cache_that_the_first_call_fills_delays_the_capture_by_one():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            return x + self.table

    captured = capture(Lazy())
    for x in torch.randn(4, 3):
        assert_close(captured(x), x + torch.arange(3.0))
    assert captured.counts == (2, 2, 0, 1)


def test_packed_sequences_have_their_lengths():
    lstm = nn.LSTM(2, 3)

    def function(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        padded, lengths = nn.utils.rnn.pad_packed_sequence(lstm(packed)[0])
        return padded.sum(0) / lengths[:, None]

    captured = capture(function)
    for lengths in ([4, 1, 3], [4, 1, 3], [2, 2, 1], [3, 4, 1], [2, 2, 1]):
        given = torch.randn(4, 3, 2), torch.tensor(lengths)
        assert_close(captured(*given), function(*given))
    assert captured.counts.replays == 3


def test_pytorchs_encoder_has_its_zeros_for_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    captured = check_replays(encoder, lambda: [torch.randn(2, 3, 4)])
    given = torch.randn(2, 3, 4), None, torch.arange(3) >= torch.tensor([[3], [1]])
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert_close([captured(*given), captured(*given)], [encoder(*given)] * 2)


def test_a_lazy_module_is_captured_once_it_has_its_shapes():
    captured, x = (
        capture(model := nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).eval()),
        torch.ones(3, 4),
    )
    assert_close([captured(x) for _ in range(3)], [model(x)] * 3)
    assert captured.counts.replays == 1


def test_a_view_of_a_parameter_and_frozen_arguments_are_captured():
    weight = nn.Parameter(torch.ones(4))
    captured = capture(lambda names, flag: weight[: len(names) + int(flag)])
    for flag in (True, True, False):
        weight.mul_(2)
        assert_close(captured(frozenset("ab"), numpy.bool_(flag)), weight[: 2 + flag])
    assert captured.counts == (2, 1, 0, 2)


def test_a_module_that_the_function_imports_is_watched(tmp_path, monkeypatch):
    def function(x):
        from captured_settings import FACTOR

        return x * FACTOR

    (tmp_path / "captured_settings.py").write_text("FACTOR = 2")
    monkeypatch.syspath_prepend(tmp_path)
    captured = capture(function)
    assert [captured(torch.ones(())) for _ in range(3)] == [2] * 3
    sys.modules["captured_settings"].FACTOR = 3
    assert (captured(torch.ones(())), captured.counts.replays) == (3, 1)
    del sys.modules["captured_settings"]


def test_constants_are_folded_and_repeats_and_unused_work_are_dropped():
    def function(x):
        x.sort()
        return x.cumsum(0).amax() + x.cumsum(0).amin() + torch.arange(3.0).cos()

    captured, x = check_replays(function, lambda: [torch.randn(3)]), torch.randn(3)
    with torch.profiler.profile(acc_events=True) as run:
        captured(x)
    assert [event.name for event in run.events()].count("aten::cumsum") == 1
    assert not operators_in(lambda: captured(x)) & {"aten::sort", "aten::arange", "aten::cos"}


def test_a_custom_operator_runs_each_time_and_may_keep_its_operand():
    with torch.library._scoped_library("captured", "DEF") as library:
        kept = []
        library.define("keep(Tensor x, *, int from) -> Tensor")
        library.impl("keep", lambda x, **least: kept.append(x) or x[x > least["from"]], "CPU")
        captured = capture(lambda x: torch.ops.captured.keep(x * 2, **{"from": 0})[1:])
        assert [captured(torch.full((2,), n)).item() for n in (1.0, 2.0, 3.0)] == [2, 4, 6]
        assert [each[0] for each in kept] == [2, 4, 6]
        with pytest.raises(RuntimeError, match="dynamic_output_shape"):
            captured(torch.tensor([1.0, -1.0]))


WITHOUT_COMPILED_CODE = """
import sys
sys.modules["dtensor._interpreter"] = sys.modules["dtensor._kernels"] = None
import torch, dtensor
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU()).requires_grad_(False)
captured = dtensor.capture(model)
for step, x in enumerate(torch.randn(4, 2, 3)):
    model[1].approximate = "tanh" if step > 1 else "none"
    assert torch.equal(captured(x), model(x))
print(*captured.counts)
"""


def test_it_works_with_no_compiled_code():
    command = [sys.executable, "-W", "ignore", "-c", WITHOUT_COMPILED_CODE]
    assert subprocess.check_output(command, text=True, timeout=120).split() == list("2201")


@pytest.mark.gpu
@pytest.mark.real_gpu("CUDA graphs")
def test_a_replay_can_be_put_in_a_cuda_graph():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).cuda()
    captured, x, graph = (
        dtensor.capture(model),
        torch.ones(2, 8, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    captured(x), captured(x)
    with torch.cuda.graph(graph):
        result = captured(x)
    x.normal_()
    graph.replay()
    assert_close(result, model(x))
    assert captured.counts.replays == 2
