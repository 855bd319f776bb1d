"""One trace with symbolic sizes serves other sizes, for each family of rules and each move."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, S2, Arrangement, P, R, assert_same, noting, on_mesh, sample

from dtensor import DTensor, Shard
from proxy_trace import TraceError, make_fx

WIDTH = 6
# Even and uneven, and a length at which other moves would be cheaper.
SIZES = [(11, 17), (8, 20), (14, 25), (10, 300)]
# Parts of one element, and of none.
TINY = [(2, 3), (1, 2), (3, 1)]


def moved(*placements):
    def move(x):
        return x.redistribute(placements=placements) * 2 if isinstance(x, DTensor) else x * 2

    return move


def attention(x):
    heads = x.unflatten(2, (3, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads * 2, heads * 3, is_causal=True)


def attention_by_hand(x):
    heads = x.unflatten(2, (3, 2)).transpose(1, 2) / 50
    scores = (heads @ heads.transpose(2, 3)).tril().softmax(-1)
    return (scores @ heads).transpose(1, 2).flatten(2)


def written(x):
    y = x * 2
    y[:, 1:].mul_(3)
    return y


def rotated(x):
    return torch.cat([-x[..., 3:], x[..., :3]], -1)


# Each takes x of shape [batch, length, WIDTH], and perhaps a square weight or ids [batch, length].
CASES = {
    "pointwise": lambda x: (x * x + 1).tanh() - x[:, :1],
    "flatten": lambda x: x.flatten(0, 1) * 2,
    "flatten_the_rest": lambda x: x.flatten(1) * 2,
    "unflatten": lambda x: (x.view(-1) * 2).view(x.shape),
    "reshape_a_transpose": lambda x: x.transpose(0, 1).reshape(-1, WIDTH) * 2,
    "expand": lambda x: x.unsqueeze(2).expand(-1, -1, 2, -1).flatten(2) * 2,
    "linear": lambda x, weight: F.linear(x, weight, weight[0]),
    "attention": attention,
    "attention_by_hand": attention_by_hand,
    "layer_norm": lambda x, weight: F.layer_norm(x, [WIDTH], weight[0], weight[1]),
    "rms_norm": lambda x, weight: F.rms_norm(x, [WIDTH], weight[0]),
    "group_norm": lambda x: F.group_norm(x.transpose(1, 2), 3),
    "batch_norm": lambda x: F.batch_norm(x.transpose(1, 2), None, None, training=True),
    "convolution": lambda x, weight: F.conv1d(
        x.transpose(1, 2), weight.view(3, WIDTH, 2), padding=1
    ),
    "embedding": lambda x, weight, ids: F.embedding(ids, weight) + x,
    "cross_entropy": lambda x, ids: F.cross_entropy(x.flatten(0, 1) / 50, ids.flatten()),
    "mse_loss": lambda x: F.mse_loss(x, x.detach().sin()),
    "softmax": lambda x: (x / 50).softmax(1) + (x / 50).log_softmax(0),
    "sum": lambda x: x.sum(1) + x.mean((0, 1)),
    "variance": lambda x: x.var((0, 1)) + x.norm() + x.logsumexp((0, 1)),
    "extremes": lambda x: x.amax(1) + x.argmax(1) + x.min(1).values,
    "cumsum": lambda x: x.cumsum(1),
    "sort": lambda x: x.sort(1).values + x.topk(1, 1).values,
    "cat": lambda x: torch.cat([x, x * 2], 1),
    "cat_one_more": lambda x: torch.cat([x, x[:, -1:] * 2], 1),
    "stack": lambda x: torch.stack([x, x * 2], 1),
    "slice": lambda x: x[:, 1:] * x[:, :-1],
    "select": lambda x: x[:, -1] + x[0, 0],
    "chunk": lambda x: torch.mul(*x.chunk(2, -1)),
    "rotate": rotated,
    "pad": lambda x: F.pad(x, (0, 0, 1, 2)).roll(1, 1).flip(0),
    "repeat": lambda x: x.repeat(1, 2, 1),
    "gather": lambda x, ids: x.gather(2, ids.unsqueeze(2)),
    "index": lambda x, ids: x[:, :, ids[0]] + x.index_select(2, ids[0]),
    "factories": lambda x: x.new_ones(x.shape) * x.size(1) + torch.zeros_like(x) + x,
    "write": written,
    "to_replicate": moved(R),
    "to_batch": moved(S0),
    "to_length": moved(S1),
    "to_partial": moved(P),
    "periodic_to_plain": lambda x: moved(S0)(x.flatten(0, 1)),
    "periodic_to_width": lambda x: moved(S1)(x.flatten(0, 1)),
}


def operands(function, batch, length):
    drawn = {
        "x": sample(batch, length, WIDTH).requires_grad_(),
        "weight": sample(WIDTH, WIDTH).requires_grad_(),
        "ids": torch.randint(WIDTH, (batch, length)),
    }
    code = function.__code__
    return {name: drawn[name] for name in code.co_varnames[: code.co_argcount]}


def with_gradients(function, tensors):
    result = function(*tensors)
    return result, *torch.autograd.grad(result.sin().sum(), [t for t in tensors if t.requires_grad])


def count_traces(function, placements, mesh_shape, sizes):
    """Check each size with the first trace that takes it. Returns how many the ranks needed."""
    calls = [operands(function, *size) for size in sizes]
    expected = [with_gradients(function, list(call.values())) for call in calls]

    def rank(mesh):
        traces = []

        def step(wholes):
            tensors = [
                DTensor.from_local(whole, mesh).redistribute(
                    mesh, Arrangement.of(placements[name])[0]
                )
                for name, whole in wholes.items()
            ]
            return [tensor.full_tensor() for tensor in with_gradients(function, tensors)]

        def run(tensors):
            for trace in traces:
                try:
                    return trace(tensors)
                except TraceError as error:
                    print(error)
            traces.append(make_fx(step, tracing_mode="symbolic")(tensors))
            return traces[-1](tensors)

        for call, wanted in zip(calls, expected, strict=True):
            with noting(f"For x of shape {list(call['x'].shape)}."):
                assert_same(run(call), wanted)
        return len(traces)

    return max(on_mesh(rank, mesh_shape))


ON_ONE_DIMENSION = {
    "batch": {"x": S0, "weight": R, "ids": S0},
    "length": {"x": S1, "weight": R, "ids": R},
    "width": {"x": Shard(2, unit=2), "weight": S0, "ids": R},
    "partial": {"x": P, "weight": S1, "ids": S1},
}


USUAL = {
    "linear-length",
    "cross_entropy-length",
    "embedding-width",
    "cat-length",
    "periodic_to_plain-length",
    "to_length-batch",
}


def combinations(names, splits):
    for name, split in itertools.product(names, splits):
        case = f"{name}-{split}"
        yield pytest.param(
            name, split, id=case, marks=() if case in USUAL else pytest.mark.exhaustive
        )


@pytest.mark.parametrize(("name", "split"), list(combinations(CASES, ON_ONE_DIMENSION)))
@pytest.mark.sampled(3)
def test_one_trace_serves_all_sizes(name, split):
    # Only an uneven batch has rows to send in that move, and PyTorch treats an empty message apart.
    traces = 2 if (name, split) == ("periodic_to_plain", "batch") else 1
    assert count_traces(CASES[name], ON_ONE_DIMENSION[split], (2,), SIZES) == traces


@pytest.mark.exhaustive
@pytest.mark.parametrize("split", ["batch", "length"])
@pytest.mark.parametrize("name", ["linear", "cross_entropy", "softmax", "to_batch", "to_length"])
def test_tiny_parts(name, split):
    count_traces(CASES[name], ON_ONE_DIMENSION[split], (3,), TINY)


ON_TWO_DIMENSIONS = {
    "nested": {"x": [S1, S1], "weight": [R, R]},
    "crossed": {"x": [S0, S1], "weight": [R, R]},
    "with_width": {"x": [S0, S2], "weight": [R, S1]},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("split", ON_TWO_DIMENSIONS)
@pytest.mark.parametrize("name", ["linear", "flatten", "sum"])
def test_two_mesh_dimensions(name, split):
    # A flattened inner split is free only where the outer one is even.
    assert count_traces(CASES[name], ON_TWO_DIMENSIONS[split], (2, 2), SIZES) <= 2
