"""Under `torch.compile`, a new size takes no more graphs than it does for plain tensors."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from compiling import compilers
from oracle import S0, S1, P, R, assert_same, device_type, here, noting, place, sample
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import funcol
from dtensor import DTensor, init_device_mesh
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 6


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def compiled(function, compiler, mode="automatic"):
    counter = CompileCounterWithBackend(compiler)
    options = {"backend": counter, "fullgraph": True, "dynamic": True if mode == "all" else None}
    return torch.compile(function, **options), counter


def world():
    return init_device_mesh(device_type(), (funcol.get_world_size(),))


def graphs_for(function, compiler, mesh, placements, sizes, mode="automatic"):
    """Check results and gradients for x of each size. Returns how many graphs there are by each."""
    run, counter = compiled(function, compiler, mode)
    counts = []
    weight = (sample(WIDTH, WIDTH) / 8).requires_grad_()
    for size in sizes:
        plain = [(sample(*size, WIDTH) / 64).requires_grad_(), weight]
        placed = [place(t, mesh, where) for t, where in zip(plain, placements, strict=True)]
        if mode == "marked":
            torch._dynamo.mark_dynamic(placed[0], [0, 1])
        with noting(f"For x of size {size}."):
            actual, expected = run(*placed), function(*plain)
            assert_same(actual, expected)
            assert_same(
                torch.autograd.grad(actual.sin().sum(), placed),
                torch.autograd.grad(expected.sin().sum(), plain),
            )
        counts.append(counter.frame_count)
    return counts


def layer(x, weight):
    return F.layer_norm(F.linear(x, weight).relu() + x, [WIDTH]) - x.mean(1, keepdim=True)


def serves_new_sizes(compiler, placements, mode):
    sizes = [(8, 10), (12, 14), (9, 17), (21, 20), (40, 700)]
    counts = graphs_for(layer, compiler, world(), placements, sizes, mode)
    expected = [1, 2, 2, 2, 2] if mode == "automatic" else [1] * 5
    if compiler == "inductor":  # It has guards of its own, on the lengths of reductions.
        torch.compiler.reset()
        expected = graphs_for(layer, compiler, world(), (None, None), sizes, mode)
    assert all(map(operator.le, counts, expected)), (counts, expected)


@compilers("aot_eager")
@pytest.mark.parametrize(
    ("placements", "mode"),
    [
        ((S0, R), "automatic"),
        exhaustive((S1, R), "all"),
        exhaustive((S0, S0), "marked"),
        exhaustive((P, S1), "automatic"),
    ],
    ids=str,
)
def test_new_sizes_take_the_graphs_of_plain_tensors(on_ranks, compiler, backend, placements, mode):
    on_ranks(serves_new_sizes, compiler, placements, mode, backend=backend)


def scaled(x, weight):
    return (x @ weight).softmax(0) * x.sum(0)


def serves_tiny_parts(compiler):
    lengths = [8, 10, 7, 5, 4, 3, 2, 9, 3, 2, 8, 13, 5]
    counts = graphs_for(scaled, compiler, world(), (S0, R), [(n,) for n in lengths])
    # Plain tensors take 2. This rank's part may also have 1 row, or none. The last of three ranks
    # has 2 rows of both 8 and 10, so its part turns symbolic one graph later.
    assert counts[-1] <= 4 + (funcol.get_rank() == 2)


@compilers("aot_eager")
@pytest.mark.parametrize("size", [2, exhaustive(3)])
def test_parts_of_one_row_or_none(on_ranks, compiler, backend, size):
    on_ranks(serves_tiny_parts, compiler, size=size, backend=backend)


def drops_out(compiler):
    mesh = world()
    run, counter = compiled(lambda x: F.dropout(x, 0.5) + torch.rand_like(x), compiler)
    counts = []
    for rows in (8, 12, 30, 9, 15, 20):
        x = sample(rows, WIDTH)
        placed = place(x, mesh, S0)
        torch.manual_seed(rows)
        actual = run(placed)
        torch.manual_seed(rows)
        assert_same(actual, F.dropout(x, 0.5) + torch.rand_like(x))
        counts.append(counter.frame_count)
    # The ranks' graphs are alike, so Inductor's disk cache can give one the guards of the other.
    assert counts == [1, 2, 2, 2, 2, 2] or (compiler == "inductor" and counts == [1, 2, 2, 3, 3, 3])


@compilers("aot_eager", cuda=["aot_eager"])
def test_random_numbers_of_a_symbolic_size(on_ranks, compiler, backend):
    on_ranks(drops_out, compiler, backend=backend)


def wraps_local_parts(compiler):
    mesh = world()

    def gathered(local):
        x = DTensor.from_local(local, mesh, [S0])
        return (x - x.mean(0)).redistribute(mesh, [S1]).full_tensor()

    run, counter = compiled(gathered, compiler)
    for rows in (8, 10, 14, 60):
        x = sample(rows, WIDTH)
        assert_same(run(place(x, mesh, S0).to_local().clone()), x - x.mean(0))
    assert counter.frame_count == 2


@compilers("aot_eager")
def test_from_local_of_a_symbolic_size(on_ranks, compiler, backend):
    on_ranks(wraps_local_parts, compiler, backend=backend)


def returns_to_the_first_size():
    mesh, weight = world(), sample(WIDTH, 512)
    run, _ = compiled(lambda x, weight: x @ weight, "aot_eager")
    # For 2000 rows it is cheaper to gather the weight, and for a few to gather them.
    for rows in (2000, 3, 2000, 3, 40):
        x = sample(rows, WIDTH)
        assert_same(run(place(x, mesh, S0), place(weight, mesh, S1)), x @ weight)


def test_ranks_that_recompile_at_different_calls_keep_one_plan(on_ranks):
    on_ranks(returns_to_the_first_size)


def follows_a_change_of_placement():
    """Only the local sizes change, so Dynamo makes those symbolic and not the global ones."""
    run, _ = compiled(lambda x: (F.dropout(x * 2, 1e-9), x + 1), "aot_eager")
    for placement in (S0, R):
        x = place(sample(5, WIDTH).requires_grad_(), world(), placement)
        run(x)[0].sum().backward()
        assert_same(x.grad, torch.full(x.shape, 2.0, dtype=x.dtype))


def test_a_replicated_input_after_a_sharded_one(on_ranks):
    on_ranks(follows_a_change_of_placement)


def squares(x, weight):
    return x.sin() @ weight, x + 1


def returns_squares(compiler):
    """Equal sizes share a symbol, so a stride is its square."""
    run, _ = compiled(squares, compiler, "all")
    plain = [sample(12, WIDTH, WIDTH).requires_grad_(), sample(WIDTH, WIDTH)]
    placed = [place(plain[0], world(), S0), plain[1]]
    actual, expected = run(*placed), squares(*plain)
    assert_same(actual, expected)
    assert_same(
        torch.autograd.grad(actual[1].sin().sum(), placed[0]),
        torch.autograd.grad(expected[1].sin().sum(), plain[0]),
    )


@compilers("aot_eager")
def test_a_gradient_with_two_equal_symbolic_sizes(on_ranks, compiler, backend):
    on_ranks(returns_squares, compiler, backend=backend)


CUTS = {
    "slice": lambda t: t[:, 1:-1],
    "reshape": lambda t: t.flatten(1),
    "rows": lambda t: t[2:],
    "detached": lambda t: t.detach()[:, 2:].detach(),
}


def takes_views(compiler, cut, mode):
    def function(view, base):
        return view.sin() * base.sum()

    run, counter = compiled(function, compiler, mode)
    counts = []
    for size in [(24, 7, 4), (40, 9, 8), (32, 13, 3)]:
        plain = (sample(*size) / 64).requires_grad_()
        x = place(plain, world(), S0)
        actual, expected = run(CUTS[cut](x), x), function(CUTS[cut](plain), plain)
        assert_same(actual, expected)
        assert_same(
            torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), plain)
        )
        counts.append(counter.frame_count)
    assert counts == ([1, 1, 1] if mode == "all" else [1, 2, 2]), counts


@compilers("aot_eager")
@pytest.mark.parametrize(
    ("cut", "mode"),
    [
        ("slice", "all"),
        *(exhaustive(cut, "all") for cut in CUTS if cut != "slice"),
        *(exhaustive(cut, "automatic") for cut in CUTS),
    ],
)
def test_a_view_of_a_symbolic_size_as_an_input(on_ranks, compiler, backend, cut, mode):
    on_ranks(takes_views, compiler, cut, mode, backend=backend)


def writes_to_views(compiler):
    double, _ = compiled(lambda view: view.mul_(2) + 1, compiler, "all")
    for size in [(12, 7), (20, 9)]:
        plain = sample(*size)
        x = place(plain, world(), S0)
        assert_same(double(x[:, 2:]), plain[:, 2:].mul_(2) + 1)
        assert_same(x, plain)

    def beside_an_alias(view, alias):
        return view.mul_(2).sum() + alias.sum()

    for cut, refusal in [
        (lambda t: (t[:, 2:], t[:, 1:]), "aliased inputs"),
        (lambda t: (t[:, 2:].detach(), t), "storage|size_bytes"),
    ]:
        torch.compiler.reset()
        run, _ = compiled(beside_an_alias, compiler, "all")
        if compiler == "eager":
            assert_same(run(*cut(x)), beside_an_alias(*cut(plain)))
        else:
            with pytest.raises(RuntimeError, match=refusal):
                run(*cut(x))


@compilers("aot_eager")
def test_a_write_to_such_a_view_reaches_its_aliases_or_is_refused(on_ranks, compiler, backend):
    on_ranks(writes_to_views, compiler, backend=backend)


def flattened(x, weight):
    return (x.flatten(0, 1) @ weight).tanh()


def returns_symbolic_placement(compiler, placement):
    sizes, mesh = [(9, 11), (13, 10), (8, 15), (12, 20)], world()
    counts = graphs_for(flattened, compiler, mesh, (placement, R), sizes, "marked")
    assert counts[-1] <= 2
    run, _ = compiled(flattened, compiler, "all")
    for size in sizes:
        x, weight = place(sample(*size, WIDTH), mesh, placement), sample(WIDTH, WIDTH)
        assert run(x, weight).placements == flattened(x, weight).placements


@compilers()
@pytest.mark.parametrize("placement", [S0, S1], ids=str)
def test_a_result_with_a_symbolic_unit_or_period(on_ranks, compiler, backend, placement):
    on_ranks(returns_symbolic_placement, compiler, placement, backend=backend)


def branching(x, weight):
    rows = x.flatten(0, 1) @ weight
    if isinstance(rows, DTensor):
        assert rows.placements[0].is_shard(0)
        rows = DTensor.from_local(
            rows.to_local(), rows.device_mesh, rows.placements, shape=rows.shape
        )
    return rows.view(x.shape)


def reads_symbolic_placement(compiler):
    sizes = [(8, 11), (10, 13), (12, 15), (9, 14)]
    assert graphs_for(branching, compiler, world(), (S0, R), sizes)[:3] == [1, 2, 2]


@compilers("eager")
def test_reading_a_symbolic_placement(on_ranks, compiler, backend):
    on_ranks(reads_symbolic_placement, compiler, backend=backend)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.qkv, self.out = nn.Linear(12, 36), nn.Linear(12, 12)
        self.up, self.down = nn.Linear(12, 20), nn.Linear(20, 12)

    def forward(self, x):
        heads = [t.unflatten(2, (3, 4)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, 2)]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


def runs_block(compiler):
    plain = here(Block().double())
    plan = {
        "qkv": ColwiseParallel(unit=4, period=12),
        "out": RowwiseParallel(unit=4),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(),
    }
    sharded = parallelize_module(copy.deepcopy(plain), world(), plan)
    run, counter = compiled(sharded, compiler)
    for length in (5, 8, 3, 200):
        x = here(torch.randn(2, length, 12, dtype=torch.float64))
        actual, expected = run(x), plain(x)
        assert_same(actual, expected)
        assert_same(
            torch.autograd.grad(actual.square().sum(), list(sharded.parameters())),
            torch.autograd.grad(expected.square().sum(), list(plain.parameters())),
        )
    assert counter.frame_count == 2


@compilers(cuda=["aot_eager"])
def test_a_tensor_parallel_block_with_a_second_length(on_ranks, compiler, backend):
    on_ranks(runs_block, compiler, backend=backend)


def clips_lists(compiler):
    def clipped(a, b):
        scaled = torch._foreach_add([a, b], [a, b])
        torch._foreach_mul_(scaled, 1 / nn.utils.get_total_norm([a, b]))
        return scaled

    run, counter = compiled(clipped, compiler, "all")
    counts = []
    for rows in (8, 12):
        plain = [sample(rows, WIDTH), sample(rows + 2)]
        assert_same(run(*(place(t, world(), S0) for t in plain)), clipped(*plain))
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]


@compilers("aot_eager")
def test_lists_may_have_symbolic_sizes(on_ranks, compiler, backend):
    on_ranks(clips_lists, compiler, backend=backend)
