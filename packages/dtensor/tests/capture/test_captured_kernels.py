"""The kernels that a replay runs in the place of PyTorch's, for each instruction set."""

import itertools
import random

import pytest
import torch
from capturing import INSTRUCTION_SETS, check_replays, instruction_set, operators_in
from torch.nn import functional
from torch.testing import assert_close

import dtensor
from dtensor._rules import products

FLOATS = [torch.float32, torch.bfloat16]
ODD = [0.0, -0.0, 1e-30, -1e-6, 1e-3, 0.6, -9.5, 20.0, 88.5, -87.0, -103.0, 200.0, -3e38]
ODD += [torch.inf, -torch.inf, torch.nan]

# Their every step is rounded as the standard says.
EXACT = {
    "add": lambda x, y: x + y + 0.3,
    "sub": lambda x, y: 0.7 - (x - y) - 1.1,
    "mul": lambda x, y: x * y * 0.1,
    "div": lambda x, y: x / y / 0.3,
    "square": lambda x, y: -x.pow(2),
    "reciprocal": lambda x, y: x.reciprocal(),
    "relu": lambda x, y: x.relu() + y,
    "in place": lambda x, y: x.mul_(y).add_(2).neg_(),
    "copy": lambda x, y: x.copy_(y),
    "casts": lambda x, y: (x.float() * y).bfloat16().float().to(x.dtype),
    "rotation": lambda x, y: x * y + torch.cat((-x[..., 4:], x[..., :4]), -1) * y,
    "transposed copy": lambda x, y: (x + y).transpose(0, -1).contiguous(),
}
ROUNDED = {
    "alpha": lambda x, y: torch.add(x, y, alpha=0.5),
    "cube": lambda x, y: x.pow(3),
    "sqrt": lambda x, y: x.sqrt(),
    "rsqrt": lambda x, y: x.rsqrt(),
    "exp": lambda x, y: x.exp(),
    "tanh": lambda x, y: x.tanh(),
    "sigmoid": lambda x, y: x.sigmoid(),
    "silu": lambda x, y: functional.silu(x),
}
ROWS = {
    "sum": lambda x, w: x.sum(-1),
    "rms": lambda x, w: (
        w * (x.float() * (x.float().pow(2).mean(-1, True) + 1e-5).rsqrt()).to(x.dtype)
    ),
    "softmax": lambda x, w: (x * 30).softmax(-1),
    "layer_norm": lambda x, w: functional.layer_norm(x + 10, w.shape, w, w),
    "bare layer_norm": lambda x, w: functional.layer_norm(x, w.shape),
    "gelu": lambda x, w: functional.gelu(x * 3),
    "tanh gelu": lambda x, w: functional.gelu(x * 3, approximate="tanh"),
}


@pytest.fixture(autouse=True, params=INSTRUCTION_SETS)
def kernels(request):
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with instruction_set(request.param):
        yield
    torch.set_num_threads(before)


def check_ours(function, make_arguments, **tolerances):
    captured = check_replays(function, make_arguments, **tolerances)
    given = make_arguments()
    assert not operators_in(lambda: captured(*given))


def whole_numbers(*shape, dtype):
    """Their sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", [*EXACT, *ROUNDED])
def test_an_elementwise_operator_has_pytorchs_values(name, dtype):
    def operands():
        x = torch.randn(3, 2, 211) * 4
        x[0, 0, : len(ODD)] = torch.tensor(ODD)
        return x.to(dtype).transpose(0, 1), torch.randn(3, 422).to(dtype)[:, ::2]

    last_bits = 0 if name in EXACT else 2 * torch.finfo(dtype).eps
    least = 0 if name in EXACT else 1e-36
    check_ours((EXACT | ROUNDED)[name], operands, rtol=last_bits, atol=least)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_masks_choose_and_fill(dtype):
    def function(x, mask):
        return torch.where(mask, x, x * 2).masked_fill(mask[:1], -torch.inf) * mask

    check_ours(
        function, lambda: (torch.randn(4, 9).to(dtype), torch.randn(4, 9) > 0), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("shape", [(2,), (3, 1, 37), (2, 577)], ids=str)
def test_an_operator_on_rows_has_pytorchs_values(name, shape, dtype):
    tolerances = (
        {"rtol": 1e-5, "atol": 2e-5} if dtype == torch.float32 else {"rtol": 0.02, "atol": 0.01}
    )
    check_ours(
        ROWS[name],
        lambda: (torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(dtype)),
        **tolerances,
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_products_are_exact_at_every_edge_of_a_tile(threads, is_transposed, dtype):
    torch.set_num_threads(threads if products.has_threads else 1)
    sizes = [(rows, 33, 9) for rows in (1, 2, 3, 5, 8)] + [(1, 1, 1), (2, 1, 3), (1, 5, 1)]
    sizes += [(1, 64, 35), (7, 31, 4200), (1, 7, 4200), (8, 2100, 5), (1, 700, 101)] + [
        (32, 40, 6)
    ] * is_transposed

    def function(*operands):
        return [torch.addmm(*each) for each in zip(*[iter(operands)] * 3, strict=True)]

    def operands():
        for rows, depth, columns in sizes:
            yield whole_numbers(columns, dtype=dtype)
            yield whole_numbers(rows, depth + 3, dtype=dtype)[:, 1:-2]
            matrix = whole_numbers(depth, columns, dtype=dtype)
            yield matrix.t().contiguous().t() if is_transposed else matrix

    check_ours(function, lambda: list(operands()), rtol=0, atol=0)


@pytest.mark.parametrize("value", [0.4, 400.4])
def test_layer_norm_of_a_constant_row_is_zero(value):
    def function(x):
        return functional.layer_norm(x, (768,), eps=1e-12)

    check_ours(function, lambda: [torch.full((2, 768), value)])


def test_products_of_one_input_are_joined_unless_one_needs_the_other():
    def function(x, *weights):
        first, *others = (functional.linear(x, w, w[:, 0]) for w in weights)
        return first, *others, torch.addmm(x @ weights[0], x, weights[0])

    def operands():
        return [whole_numbers(n, 12, dtype=torch.float32) for n in (2, 12, 3, 7, 1, 9, 4, 30)]

    check_ours(function, operands, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("way", ["grouped", "repeated", "by hand"])
@pytest.mark.parametrize(("queries", "depth"), [(1, 64), (3, 20)])
def test_attention_reads_shared_keys_where_they_are(way, queries, depth, dtype):
    def function(query, keys, values, mask):
        if way == "grouped":
            return functional.scaled_dot_product_attention(
                query, keys, values, mask, enable_gqa=True
            )
        keys, values = (
            x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (keys, values)
        )
        if way == "repeated":
            return functional.scaled_dot_product_attention(query, keys, values, mask, scale=0.2)
        return (query @ keys.transpose(2, 3) * 0.1 + mask).softmax(-1) @ values

    def operands():
        mask = torch.randn(4, 1, queries, 41)
        mask[0, ..., 30:] = mask[1, ..., :7] = mask[1, ..., 20] = mask[2, :, 0] = -torch.inf
        mask[3, :, -1, 2:] = torch.finfo(torch.bfloat16).min
        tensors = (
            torch.randn(4, queries, 6, depth).transpose(1, 2),
            *torch.randn(2, 4, 2, 41, depth),
        )
        return [x.to(dtype) for x in (*tensors, mask)]

    tolerances = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}
    check_ours(function, operands, **tolerances)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_rows_are_written_where_an_index_says_or_refused(dim):
    def function(cache, index, rows):
        cache.index_copy_(dim, index, rows * 2)

    def operands():
        return torch.randn(5, 5, 5), torch.randperm(5)[:2], torch.randn(5, 5, 5).narrow(dim, 1, 2)

    check_ours(function, operands, rtol=0, atol=0)
    captured, (cache, index, rows) = dtensor.capture(function), operands()
    captured(cache, index, rows)
    for wrong in (5, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            captured(cache, torch.tensor([0, wrong]), rows)


def random_program(seed):
    """Views, writes, repeats and chains, on whole numbers so that every bit can be compared."""

    generator = random.Random(seed)
    draws = [[generator.randrange(2**20) for _ in range(5)] for _ in range(26)]

    def function(*given):
        pool = list(given)
        for first, second, dim, start, way in draws[1:]:
            x = pool[first % len(pool)]
            dim %= x.ndim
            alike = [y for y in pool if y.shape == x.shape]
            y, start = alike[second % len(alike)], start % x.shape[dim]
            ways = [
                lambda x=x, y=y: x + y,
                lambda x=x, y=y: (x - y).relu(),
                lambda x=x: -x,
                lambda x=x: x.clone(),
                lambda x=x: x.bfloat16().float(),
                lambda x=x, dim=dim: x.transpose(0, dim),
                lambda x=x, dim=dim, start=start: x.narrow(dim, start, x.shape[dim] - start),
                lambda x=x: x.reshape(-1, x.shape[0]),
                lambda x=x: x[..., ::2],
                lambda x=x, y=y, dim=dim: torch.cat([x, y], dim)[:6],
                lambda x=x: x - x.sum(-1, keepdim=True).clamp(-2, 2),
                lambda x=x, y=y: x.clamp(-2, 2) @ y.clamp(-2, 2).transpose(-1, -2),
                lambda x=x: x[None].expand(2, *x.shape).flatten(0, 1).clone()[:6],
                lambda x=x, y=y: x.add_(y * 2),
                lambda x=x, y=y: x.copy_(y.neg()),
                lambda x=x: x.clamp_(-9, 9),
                lambda x=x: x * torch.ones(x.shape[-1]).add_(1),
                lambda x=x: x.clone().unsqueeze_(0).transpose_(0, 1).squeeze_(1),
            ]
            pool.append(ways[way % len(ways)]())
        return [pool[n % len(pool)] for n in draws[0]]

    return function


def test_random_programs_have_the_eager_bits():
    for seed, is_aliased in itertools.product(range(40), (False, True)):
        captured = dtensor.capture(function := random_program(seed))
        for call in range(2):
            found = []
            for each in (captured, function):
                torch.manual_seed(call)
                x, y = whole_numbers(2, 4, 4, 4, dtype=torch.float32)
                # The trace has not seen them overlap.
                given = (x, x[:] if is_aliased and call else y)
                found.append((each(*given), given))
            assert_close(*found, rtol=0, atol=0, msg=lambda text, seed=seed: f"{seed}: {text}")
        assert captured.counts.replays == 1
