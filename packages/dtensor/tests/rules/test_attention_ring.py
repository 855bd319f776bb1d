"""Attention over a sharded sequence, whose keys go round a ring."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    S2,
    R,
    assert_same,
    check,
    collectives,
    device_type,
    here,
    on_every_device,
    on_mesh,
    only_on_cpu,
    place,
    positions,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import dtensor
import funcol
from dtensor import Shard, ShardingError
from dtensor._planning.plan import make_plan
from dtensor._rules.ring import tiles
from dtensor._runtime.calls import call_of
from dtensor.export import tensor_parallel_transformation
from dtensor.parallel import RowwiseParallel, causal_shard

pytestmark = on_every_device

attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
causal = functools.partial(attend, is_causal=True)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """So that short sequences take several pieces, as long ones do."""
    monkeypatch.setattr(tiles, "_SHORTEST_PIECE", {True: 6, False: 6})


def operands(length, heads=2, key_heads=1, batch=1, keys=None, dtype=torch.float64, width=4):
    sizes = [(heads, length), *[(key_heads, keys or length)] * 2]
    return [here(torch.randn(batch, *size, width, dtype=dtype)) for size in sizes]


def with_gradients(fn, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = fn(*leaves)
    return output.detach(), *torch.autograd.grad((output * output).sum(), leaves)


def masks(length):
    at = torch.arange(length)
    before, documents = at <= at[:, None], torch.bucketize(at, torch.tensor([5, 6, 30]))
    padding = torch.stack([at >= 9, at < length - 14])[:, None, None]
    found = {
        "window": before & (at > at[:, None] - 7),
        "padding": padding,
        "padding, and rows that see nothing": padding & before,
        "documents": (before & (documents == documents[:, None])).expand(2, 1, -1, -1),
        "a bias for each head": torch.randn(1, 2, length, length, dtype=torch.float64),
        "rows that are all very low": (~(padding & before)).double() * torch.finfo().min,
    }
    return {name: here(mask) for name, mask in found.items()}


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("ways", "length", "shard"),
    [
        (2, 64, causal_shard(2, 64, 2)),
        (3, 101, causal_shard(2, 101, 3)),
        (4, 37, S2),
        (4, 5, S2),
        (2, 96, Shard(2, period=2)),
    ],
    ids=["balanced", "uneven", "plain", "a rank with no token", "striped"],
)
def test_values_and_gradients(ways, length, shard, is_causal):
    fn = functools.partial(attend, is_causal=is_causal)
    found = check(fn, *operands(length), mesh_shape=(ways,), placements=[shard] * 3)
    assert found == (shard,)


@pytest.mark.parametrize("keys", [13, 50])
@pytest.mark.parametrize("where", [(S2, S2), (Shard(2, period=8), R), (R, S2)], ids=str)
def test_keys_that_are_not_split_as_the_queries_are(where, keys):
    check(causal, *operands(32, keys=keys), placements=[where[0], where[1], where[1]])


def test_whole_keys_need_no_communication_forward():
    check(causal, *operands(32), placements=[causal_shard(2, 32, 2), R, R], strict="forward")


@pytest.mark.parametrize(
    ("queries", "keys"),
    [([S0, S2], [S0, S2]), ([S1, S2], [S1, S2]), ([S2, S2], [S2, S2]), ([S2, S2], [R, S2])],
    ids=["batch", "heads", "twice", "queries twice"],
)
def test_beside_another_split(queries, keys):
    tensors = operands(27, heads=4, key_heads=2, batch=3)
    check(causal, *tensors, mesh_shape=(2, 2), placements=[queries, keys, keys])


@pytest.mark.parametrize("name", masks(41))
def test_masks(name):
    fn = functools.partial(attend, attn_mask=masks(41)[name])
    shard = causal_shard(2, 41, 3)
    assert check(fn, *operands(41, batch=2), mesh_shape=(3,), placements=[shard] * 3) == (shard,)


@pytest.mark.parametrize("where", [R, S0, S2, Shard(3)], ids=str)
def test_a_mask_that_is_a_dtensor(where):
    check(attend, *operands(41, batch=2), masks(41)["documents"], placements=[S2] * 3 + [where])


def test_a_mask_beside_is_causal():
    only_on_cpu("Only its kernel takes both.")
    fn = functools.partial(causal, attn_mask=masks(41)["padding"])
    check(fn, *operands(41, batch=2), placements=[causal_shard(2, 41, 2)] * 3)


def test_a_learned_bias():
    check(attend, *operands(9), here(torch.randn(2, 9, 9).double()), placements=[S2] * 3 + [None])


def test_values_of_another_width():
    query, key, _ = operands(21)
    assert check(causal, query, key, operands(21, width=3)[2], placements=[S2] * 3) == (S2,)


@pytest.mark.parametrize("mask", [None, "documents", "rows that are all very low"])
def test_dropout_has_one_devices_numbers(mask, device):
    def program(*tensors):
        torch.manual_seed(3)
        return attend(*tensors, mask, 0.25, mask is None), torch.rand(3, device=device)

    mask, shard = mask and masks(41)[mask], causal_shard(2, 41, 2)
    tensors = operands(41, heads=4, key_heads=2, batch=2)
    found = check(program, *tensors, mesh_shape=(2, 2), placements=[[S1, shard]] * 3)
    assert found[0] == (S1, shard)


def test_second_derivatives_with_dropout():
    def program(x):
        torch.manual_seed(3)
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(
            causal(x, x, x, None, 0.25).sin().sum(), x, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), x)

    x = operands(9)[0]
    on_mesh(lambda mesh: assert_same(program(place(x, mesh, S2)), program(x)))


@pytest.mark.parametrize("rate", [0, 0.25])
def test_the_keys_are_passed_and_never_gathered(rate):
    def rank(mesh):
        placed = [place(x, mesh, causal_shard(2, 96, 4)) for x in tensors]
        with torch.no_grad():
            _, forward = collectives(lambda: causal(*placed, None, rate))
        _, both = collectives(lambda: with_gradients(lambda *x: causal(*x, None, rate), *placed))
        return forward, both

    tensors = operands(96)
    # Four pieces make three steps each: forward, and backward with their gradients behind them.
    assert on_mesh(rank, (4,))[0] == ({"all_to_all_single": 12}, {"all_to_all_single": 36})


@pytest.mark.parametrize(
    ("heads", "key_heads", "is_balanced", "ways", "dim"),
    [(8, 8, True, 4, 1), (8, 1, True, 4, 2), (8, 2, True, 2, 2), (8, 2, False, 2, 1)],
    ids=["many key heads", "one", "few", "few, but unbalanced"],
)
def test_the_planner_chooses(heads, key_heads, is_balanced, ways, dim):
    only_on_cpu("Costs do not depend on the device.")

    def rank(mesh):
        shard = causal_shard(2, 4096, ways) if is_balanced else S2
        tensors = [
            dtensor.empty(1, n, 4096, 64, device_mesh=mesh, placements=[shard]) for n in counts
        ]
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        plan = make_plan(call_of(kernel, (*tensors, 0.0, True), {}))
        return [target.placements[0].dim for target in plan.targets]

    counts = (heads, key_heads, key_heads)
    assert on_mesh(rank, (ways,))[0] == [dim] * 3


@pytest.mark.parametrize("kind", ["causal", "mask", "dropout"])
def test_no_rank_makes_anything_of_the_whole_length_squared(kind, on_ranks):
    only_on_cpu("The profiler sees the CPU's allocator.")
    assert (
        max(on_ranks(largest_allocation, kind))
        <= {"causal": 1 / 4, "mask": 2, "dropout": 1 / 2}[kind]
    )


def largest_allocation(kind):
    """In bytes a score."""
    mesh, length = dtensor.init_device_mesh("cpu", (2,)), 2048
    torch.manual_seed(0)
    placed = [place(x, mesh, causal_shard(2, length, 2)) for x in operands(length, 1, dtype=None)]
    mask = torch.ones(length, length, dtype=torch.bool).tril() if kind == "mask" else None
    fn = functools.partial(attend, attn_mask=mask, is_causal=mask is None)
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as recording:
        found = with_gradients(functools.partial(fn, dropout_p=0.1 * (kind == "dropout")), *placed)
    if kind != "dropout":
        expected = with_gradients(fn, *(x.full_tensor() for x in placed))
        torch.testing.assert_close(
            [x.full_tensor() for x in found], list(expected), atol=1e-3, rtol=1e-4
        )
    return max(event.nbytes() for event in recording.profiler.kineto_results.events()) / length**2


@pytest.mark.parametrize("mask", [None, "padding, and rows that see nothing"])
@pytest.mark.parametrize("length", [41, 512])
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_each_kernel_in_half_precision(kernel, length, mask, device):
    if kernel != "FLASH" if device == "cpu" else kernel == "FLASH" and mask:
        pytest.skip("The device has no such kernel for this call.")
    key_heads = 2 if kernel == "EFFICIENT" else 1
    tensors = operands(length, 2, key_heads, batch=2, dtype=torch.bfloat16, width=8)
    fn = functools.partial(attend, attn_mask=mask and masks(length)[mask], is_causal=not mask)

    def rank(mesh):
        placed = [place(x, mesh, causal_shard(2, length, 2)) for x in tensors]
        with torch.no_grad():
            inferred = fn(*placed)
        found = (inferred, *with_gradients(fn, *placed))
        for actual, wanted in zip(found, (expected[0], *expected), strict=True):
            assert (actual.placements, actual.dtype) == (placed[0].placements, wanted.dtype)
            error = (actual.full_tensor() - wanted).abs().max()
            assert error <= 4 * torch.finfo(wanted.dtype).eps * wanted.abs().max()

    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        expected = with_gradients(fn, *tensors)
        on_mesh(rank)


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        heads = self.layer(x).unsqueeze(1)
        return causal(heads, heads, heads)


def test_an_exported_program_has_one_devices_gradients():
    only_on_cpu("Exporting has tests of its own on other devices.")
    model, x = Attending(), torch.randn(1, 20, 4)
    program, plan = torch.export.export(model, (x,)), {"layer": RowwiseParallel(output_layouts=S1)}
    programs = [tensor_parallel_transformation(program, at, 2, "cpu", plan) for at in (0, 1)]
    assert "all_to_all" in str(programs[0].graph)
    modules = [each.module() for each in programs]
    for found in funcol.simulate(lambda: with_gradients(modules[funcol.get_rank()], x), 2):
        assert_same(found, with_gradients(model, x))


def compiled(backend, dynamic, rate):
    mesh = dtensor.init_device_mesh(device_type(), (2,))
    fn = functools.partial(causal, dropout_p=rate)
    graph = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)
    tensors = operands(24, heads=1, dtype=torch.float32 if rate == 0 else torch.float64)
    placed = [place(x, mesh, S2 if dynamic else Shard(2, period=12)) for x in tensors]
    torch.manual_seed(1)
    found = with_gradients(graph, *placed)
    torch.manual_seed(1)
    expected = [*with_gradients(fn, *tensors)]
    torch.testing.assert_close([x.full_tensor() for x in found], expected, rtol=1e-4, atol=1e-4)
    return found[0].placements == placed[0].placements


@pytest.mark.exhaustive
@pytest.mark.parametrize("rate", [0, 0.25])
@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("aot_eager", False),
        ("aot_eager", True),
        pytest.param("inductor", False, marks=pytest.mark.real_gpu("Triton")),
    ],
)
def test_compiled(backend, dynamic, rate, on_ranks):
    assert all(on_ranks(compiled, backend, dynamic, rate)) or dynamic


@pytest.mark.parametrize(("length", "ways"), [(8192, 2), (8192, 8), (10_007, 3), (7, 4), (0, 2)])
def test_causal_shard_balances_tokens_and_work(length, ways):
    held = [positions(causal_shard(0, length, ways), length, ways, at) for at in range(ways)]
    assert sorted(itertools.chain(*held)) == list(range(length))
    assert max(map(len, held)) <= math.ceil(length / ways)
    if length > 1000:
        assert max(map(sum, held)) < (1 + 1 / 16) * sum(map(sum, held)) / ways


@pytest.mark.parametrize("sizes", [(-1, 2), (8, 0), (8.0, 2)], ids=str)
def test_causal_shard_refuses_other_sizes(sizes):
    with pytest.raises(ShardingError, match="number of tokens"):
        causal_shard(1, *sizes)


@torch.library.custom_op("test_ring::distances", mutates_args=())
def distances(points: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (points[:, None] - others).abs().sum(1)


distances.register_fake(lambda points, others: torch.empty_like(points))


def distances_in_a_ring(share, points, others):
    total = distances(points, others)
    for runs in share.ring_positions("s")[1:]:
        others = share.start_passing(others.contiguous(), sum(b - a for a, b in runs), "s")()
        total = total + distances(points, others)
    return total


def test_a_users_rule_with_a_ring():
    with pytest.raises(ShardingError, match="Name two factors"):
        dtensor.rule(distances, "l, s -> l", ring="l s")
    dtensor.rule(distances, "l, s -> l", ring="l s", local=distances_in_a_ring)
    tensors = [here(torch.randn(length, dtype=torch.float64)) for length in (7, 11)]
    assert check(distances, *tensors, mesh_shape=(3,), placements=[S0, S0], grad=False) == (S0,)
