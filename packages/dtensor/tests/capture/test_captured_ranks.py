"""Captured calls on DTensors: their results, and the ranks' agreement."""

import copy
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from oracle import device_type, here, on_every_device, whole
from torch import nn
from torch.testing import assert_close

import dtensor
import funcol
from dtensor import (
    CaptureWarning,
    DTensor,
    Partial,
    Replicate,
    Shard,
    capture,
    distribute_tensor,
    init_device_mesh,
)
from dtensor.debug import CommDebugMode
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    fully_shard,
    loss_parallel,
    parallelize_module,
)

pytestmark = on_every_device


def line(size=2):
    return init_device_mesh(device_type(), (size,))


def values(*shape, seed=0):
    return here(torch.randn(shape, generator=torch.Generator().manual_seed(seed)))


@contextmanager
def raising_mismatch():
    """Ranks with GPUs compare at a later collective."""
    with pytest.raises((funcol.ReplicaMismatchError, funcol.CollectiveMismatchError)):  # noqa: PT012
        yield
        for _ in range(64 * (device_type() != "cpu")):
            funcol.wait_tensor(funcol.all_reduce(values(1), "sum", [0, 1]))


def block(mesh):
    """A plain model, and its sharded twin."""
    model = here(nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6), nn.LayerNorm(6)))
    for seed, parameter in enumerate(model.requires_grad_(False).parameters()):
        parameter.copy_(values(*parameter.shape, seed=seed))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return copy.deepcopy(model), parallelize_module(model, mesh, plan)


FUNCTIONS = {
    "product": lambda x, y: x @ y.t() * y.sum(),
    "reductions": lambda x, y: (x.softmax(0), y.amax(1), (x * y).mean(), x.argmax(0)),
    "views": lambda x, y: (x[:, None], (x + y).unsqueeze(0)),
    "write": lambda x, y: x.mul_(2).add_(y),
    "write through a view": lambda x, y: x.t().add_(y.t()).sum(0),
    "moved views inside": lambda x, y: (x * 2).flatten()[3:11].add_(1).clone(),
    "dropout": lambda x, y: nn.functional.dropout(x, 0.5) + torch.rand_like(y),
    "sorting": lambda x, y: x.topk(2, 0).values,
}


@pytest.mark.parametrize("backend", ["native", "legacy"])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled
def test_a_replay_has_one_devices_results_and_writes(name, backend):
    function = FUNCTIONS[name]
    captured = capture(function)  # The ranks share it.

    def rank():
        mesh = init_device_mesh(device_type(), (2, 2))
        for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(0)], [Partial(), Shard(1)]):
            for seed in range(3):
                plain = [values(5, 7, seed=2 * seed + i) for i in range(2)]
                given = [distribute_tensor(x.clone(), mesh, placements) for x in plain]
                torch.manual_seed(seed)
                found = captured(*given)
                torch.manual_seed(seed)
                expected = function(*plain)
                found = [whole(x) for x in found] if isinstance(found, tuple) else whole(found)
                assert_close((found, [*map(whole, given)]), (expected, plain), rtol=1e-4, atol=1e-4)
        return captured.counts

    def on_backend():
        with funcol.use_backend(backend):
            return rank()

    assert funcol.simulate(on_backend, 4) == [(3, 6, 0, 3)] * 4


def test_real_ranks_replay_a_sharded_model():
    assert funcol.spawn(_replay_a_model, 2, args=[device_type()], timeout=120) == [(1, 3, 0, 1)] * 2


def _replay_a_model(device):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6)).requires_grad_(False)
    mesh, plan = init_device_mesh(device, (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    captured = capture(parallelize_module(copy.deepcopy(plain.to(device)), mesh, plan))
    for x in torch.randn(4, 3, 6).to(device):
        assert_close(captured(x), plain(x))
    return tuple(captured.counts)


def test_aliases_of_a_replays_tensors_see_each_others_writes():
    def rank():
        mesh, captured = line(), capture(lambda x: (x.add_(1)[:, 1:], *(x * 2).chunk(2, 1)))
        for _ in range(3):
            x = distribute_tensor(plain := values(4, 4), mesh, [Shard(0)])
            row, plain = x[1:3], plain + 1  # It takes communication, and is a copy.
            view, left, right = captured(x)
            assert_close(whole(row), plain[1:3])
            view.zero_()
            assert_close(whole(row), plain[1:3] * here(torch.tensor([1, 0, 0, 0])))
            assert_close(whole(right), plain[:, 2:] * 2)
            assert left.placements == (Shard(0),)
        with pytest.warns(CaptureWarning, match="view that took communication"):
            assert_close(whole(capture(torch.neg)(row)), -whole(row))
        return captured.counts.replays

    assert funcol.simulate(rank, 2) == [2, 2]


def test_parts_go_in_and_out():
    def rank():
        mesh = line()

        def function(part):
            x = DTensor.from_local(part, mesh, [Shard(0)])
            return x.cumsum(0).full_tensor(), x.sum(1).to_local(), x

        captured = capture(function)
        for seed in range(3):
            part = (plain := values(4, 3, seed=seed)).chunk(2)[mesh.get_rank()].clone()
            total, sums, x = captured(part)
            assert_close((total, sums), (plain.cumsum(0), part.sum(1)))
            part.zero_()
            assert not whole(x).any()
        return captured.counts.replays

    assert funcol.simulate(rank, 2) == [2, 2]


@pytest.mark.parametrize("way", ["resets", "is watched", "has a hook that logs"])
def test_one_rank_may_trace_or_run_eagerly_while_the_other_replays(way):
    def rank():
        (plain, model), log, is_first = block(mesh := line()), [], funcol.get_rank() == 0
        # A term's factor is looked at by an eager call, and by no graph.
        terms = DTensor.from_local(values(3, 6), mesh, [Partial()])
        captured = capture(lambda x, state: (model(x) + state, (terms * x).redistribute()))
        state = distribute_tensor(total := values(3, 6), mesh, [Shard(0)])
        for step in range(8):
            x, is_odd = values(3, 6, seed=step), is_first and step in (3, 5)
            if is_odd and way == "resets":
                captured.reset()
            if is_odd and way == "has a hook that logs":
                model[1].register_forward_hook(lambda *_: log.append(1))
            with CommDebugMode() if is_odd and way == "is watched" else nullcontext():
                state, scaled = captured(x, state)
            total = total + plain(x)
            assert_close(
                (whole(state), whole(scaled)), (total, 2 * values(3, 6) * x), atol=1e-4, rtol=1e-4
            )
        return captured.counts.replays

    with warnings.catch_warnings(action="ignore", category=CaptureWarning):
        first, second = funcol.simulate(rank, 2)
    assert first < second == 7


def _other_input(step, x, y, is_odd):
    return step(x + is_odd, y, 2)


def _other_number(step, x, y, is_odd):
    return step(x, y, 3 if is_odd else 2)


def _new_number(step, x, y, is_odd):
    return step(x, y, 4 if is_odd else 2)


def _other_tensor(step, x, y, is_odd):
    return step(x, y * 2 if is_odd else y, 2)


def _skipped_write(step, x, y, is_odd):
    if is_odd:
        step.weight.mul_(2)
    return step(x, y, 2)


@pytest.mark.parametrize(
    "differ", [_other_input, _other_number, _new_number, _other_tensor, _skipped_write]
)
def test_ranks_that_differ_in_a_replay_all_raise(differ):
    def rank():
        weight, y = (distribute_tensor(values(4, 4), line(), [Shard(0)]) for _ in range(2))
        step = capture(lambda x, y, n: ((weight * x + y) * n).sum().full_tensor())
        step.weight, x = weight, values(4, 4)
        for number in (2, 3, 2, 3):
            step(x, y, number)
        assert step.counts.replays == 2
        with raising_mismatch():
            whole(
                distribute_tensor(differ(step, x, y, funcol.get_rank() == 1), line(), [Replicate()])
            )

    funcol.simulate(rank, 2)


@pytest.mark.parametrize("known", [(False, True), (False,)], ids=["both replay", "one traces"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, way: x.sin() if way else x.cos(),
        lambda x, way: nn.functional.gelu(x, approximate="tanh" if way else "none"),
        lambda x, way: x * 2 + 3 if way else x * 3 + 2,
        lambda x, way: x * (2.5 if way else 1.5),
    ],
    ids=["operator", "option", "order", "float"],
)
def test_ranks_that_take_different_programs_all_raise(function, known):
    def rank():
        x = distribute_tensor(values(4), line(), [Shard(0)])
        inside, outside = capture(lambda *args: function(*args).full_tensor()), capture(function)
        for step in (inside, lambda *args: outside(*args).full_tensor()):
            for way in known:
                step(x, way)
            with raising_mismatch():
                step(x, funcol.get_rank() == 1)

    funcol.simulate(rank, 2)


def test_labels_are_still_compared_after_ranks_have_traced_at_different_calls():
    def rank():
        x = distribute_tensor(values(4), line(), [Shard(0)])
        step = capture(lambda x, y: (x.mul_(y.sum()), (x + y)[None]))
        y = x.clone()
        for call in range(4):
            if call == 2 and funcol.get_rank() == 0:
                step.reset()
            whole(y := step(x, y)[1][0]), whole(x)
        with raising_mismatch():
            whole(y.sin() if funcol.get_rank() else y.cos())

    funcol.simulate(rank, 2)


def test_a_replays_results_have_labels_of_their_own():
    def rank():
        x, step = (
            distribute_tensor(values(4), line(), [Shard(0)]),
            capture(lambda x: (x * 2, x * 3)),
        )
        step(x)
        results = step(x)
        with raising_mismatch():
            results[funcol.get_rank()].full_tensor()

    funcol.simulate(rank, 2)


def test_our_own_switches_choose_the_program():
    def rank():
        scores, labels = distribute_tensor(values(4, 6), line(), [Shard(0)]), here(torch.arange(4))
        loss, flip = capture(nn.functional.cross_entropy), capture(lambda x: x.flip(0))
        draw = capture(torch.rand_like)
        flip(scores), draw(scores)
        with dtensor.strict():
            with pytest.raises(dtensor.ShardingError, match="strict"):
                flip(scores)
            loss(scores, labels, reduction="sum")
            with loss_parallel():
                assert loss(scores, labels, reduction="sum").placements == (Replicate(),)
        found = []
        for each in (draw, draw, torch.rand_like):
            with dtensor.counter_based_rng(seed=1):
                found.append(whole(each(scores)))
        assert_close(found[:2], [found[2]] * 2, rtol=0, atol=0)

    funcol.simulate(rank, 2)


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("fully_shard", lambda mesh: fully_shard(block(mesh)[0], mesh=mesh)),
        (
            "depends on all_reduce",
            lambda mesh: (m := block(mesh)[1], lambda x: x * m(x).max().item())[1],
        ),
        (
            "depends on all_gather",
            lambda mesh: parallelize_module(
                here(nn.LayerNorm(6)), mesh, SequenceParallel(sequence_dim=0, use_local_output=True)
            ),
        ),
    ],
)
def test_what_the_ranks_decide_at_each_call_stays_eager(reason, make):
    @torch.no_grad()
    def rank():
        captured = capture(function := make(line()))
        for seed in range(3):
            assert_close(captured(x := values(3, 6, seed=seed)), function(x))
        return captured.counts.replays

    with pytest.warns(CaptureWarning, match=reason):
        assert funcol.simulate(rank, 2) == [0, 0]
