"""Compiled random operators give the eager numbers, however the ranks were seeded."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from compiling import compilers
from oracle import device_type, here, whole
from torch.utils.checkpoint import checkpoint

import dtensor
import funcol
from dtensor import Replicate, Shard, distribute_tensor, init_device_mesh

WAYS = (Shard(0), Shard(1, unit=1, period=3), Replicate())


def compiled(program, compiler, **options):
    settings = {"cpp.vec_isa_ok": False} if compiler == "inductor" else None
    return torch.compile(
        program, backend=compiler, options=settings, **{"fullgraph": True} | options
    )


def example(rows=5):
    return here(torch.linspace(0.05, 0.95, rows * 6).view(rows, 6))


def outcome(program, placement, rows=5):
    """Results, gradient and the generator's next number. No placement stands for a plain tensor."""
    x = example(rows)
    if placement is not None:
        x = distribute_tensor(x, init_device_mesh(device_type(), (2,)), [placement])
    # Sharded ranks follow the first one.
    torch.manual_seed(7 if placement is None else 7 + funcol.get_rank())
    results = [whole(result) for result in program(x.requires_grad_())]
    results[0].square().sum().backward()
    return [result.detach() for result in results], whole(x.grad), torch.rand((), device=x.device)


def fills(x):
    dropped = F.dropout(x * 2, 0.25)
    torch.rand_like(x)  # Unused, but it moves the generator on.
    p = x.detach()
    return (
        dropped,
        torch.rand_like(x),
        torch.rand_like(x),
        torch.randn_like(x),
        torch.randint_like(x, 9),
        torch.empty_like(x).normal_(1, 2),
        torch.empty_like(x).exponential_(),
        torch.empty_like(x).uniform_(-1, 1),
        torch.bernoulli(p),
        torch.normal(p, p),
        torch.poisson(p * 9),
        torch.multinomial(p, 2),
    )


def checkpointed(x):
    def block(x):
        return F.dropout(x.sin(), 0.5) * torch.rand_like(x) * x

    return (F.dropout(checkpoint(block, x, use_reentrant=False), 0.25),)


def matches_one_device(program, compiler, ways):
    for placement in ways:
        got = outcome(compiled(program, compiler), placement)
        torch.testing.assert_close(got, outcome(program, None))


@compilers("eager", "aot_eager", cuda=("aot_eager", "inductor"))
def test_draws_give_the_numbers_of_one_device(on_ranks, compiler, backend):
    ways = WAYS[:1] if compiler == "inductor" else WAYS
    on_ranks(matches_one_device, fills, compiler, ways, backend=backend)


def on_one_device(program, compiler):
    """PyTorch's "eager" back end draws anew when it recomputes, for plain tensors too."""
    return compiled(program, compiler) if compiler == "eager" else program


def survives_checkpointing(compiler):
    got = outcome(compiled(checkpointed, compiler), Shard(0))
    torch.testing.assert_close(got, outcome(on_one_device(checkpointed, compiler), None))


@compilers("eager", "aot_eager", cuda=("aot_eager", "inductor"))
def test_checkpointing_keeps_the_numbers(on_ranks, compiler, backend):
    on_ranks(survives_checkpointing, compiler, backend=backend)


def checkpointed_attention(x):
    def block(x):
        heads = x.repeat(1, 4).view(1, 4, -1, 8).sin()
        return F.scaled_dot_product_attention(heads, heads * 2, heads, dropout_p=0.5).cos()

    return (checkpoint(block, x, use_reentrant=False),)


def attends_as_one_device(compiler):
    for placement in (Replicate(), Shard(0)):
        got = outcome(compiled(checkpointed_attention, compiler), placement, rows=4)
        reference = on_one_device(checkpointed_attention, compiler)
        torch.testing.assert_close(got, outcome(reference, None, rows=4))


@compilers(cuda=("aot_eager", "inductor"))
def test_checkpointed_attention_keeps_the_numbers(on_ranks, compiler, backend):
    on_ranks(attends_as_one_device, compiler, backend=backend)


def follows_the_mode(compiler):
    def drawing(x):
        return (F.dropout(x) * torch.rand_like(x),)

    function, seen = compiled(drawing, compiler), []
    for context in (contextlib.nullcontext, dtensor.counter_based_rng, contextlib.nullcontext):
        with context():
            seen.append(outcome(function, Shard(0)))
            torch.testing.assert_close(seen[-1], outcome(drawing, Shard(1)))
    assert not torch.equal(seen[0][1], seen[1][1])

    def entering(x):
        with dtensor.counter_based_rng(seed=3):
            first = F.dropout(x)
        return first, torch.rand_like(x)

    def breaking(x):
        with dtensor.counter_based_rng(seed=3):
            torch._dynamo.graph_break()
            first = F.dropout(x)
        return first, torch.rand_like(x)

    for program in (entering, breaking):
        got = outcome(compiled(program, compiler, fullgraph=program is entering), Shard(0))
        torch.testing.assert_close(got, outcome(entering, Shard(1)))


@compilers("eager", "aot_eager", cuda=["aot_eager"])
def test_compiled_code_follows_counter_based_rng(on_ranks, compiler, backend):
    on_ranks(follows_the_mode, compiler, backend=backend)


def leaves_its_block(compiler):
    def program(x):
        with dtensor.counter_based_rng(seed=3):
            return torch.bernoulli(x)

    x = distribute_tensor(example() + 1, init_device_mesh(device_type(), (2,)), [Shard(0)])
    function = compiled(program, compiler)
    for _ in range(2):
        torch.manual_seed(1)
        expected = torch.rand_like(example())
        torch.manual_seed(1)
        with pytest.raises(RuntimeError, match="0 <= p <= 1"):
            function(x)
        assert torch.equal(torch.rand_like(x).full_tensor(), expected)


@compilers("eager", "aot_eager")
def test_a_graph_that_raises_leaves_its_counter_based_block(on_ranks, compiler, backend):
    on_ranks(leaves_its_block, compiler, backend=backend)


def samples_as_eager_code(compiler):
    def program(x):
        return x * 2, torch.multinomial(x, 3, True), torch.multinomial(x.t(), 2)

    function = compiled(program, compiler, dynamic=True)
    torch.testing.assert_close(outcome(function, Shard(0)), outcome(program, None))
    with dtensor.counter_based_rng():
        torch.testing.assert_close(outcome(function, Shard(0)), outcome(program, Shard(1)))


@compilers("aot_eager")
def test_multinomial_follows_the_mode(on_ranks, compiler, backend):
    on_ranks(samples_as_eager_code, compiler, backend=backend)


def serves_new_sizes(compiler):
    def program(x):
        return F.dropout(x), torch.randint_like(x, x.shape[0])

    function = compiled(program, compiler, dynamic=True)
    for rows in (8, 10, 7):
        torch.testing.assert_close(outcome(function, Shard(0), rows), outcome(program, None, rows))


@compilers("eager", "aot_eager", cuda=["aot_eager"])
def test_sizes_may_be_symbolic(on_ranks, compiler, backend):
    on_ranks(serves_new_sizes, compiler, backend=backend)


def replicas_agree(compiler):
    def program(x):
        return (F.rrelu(x - 0.5, training=True),)

    result = outcome(compiled(program, compiler), Replicate())[0][0]
    first, second = funcol.all_gather_tensor(result[None], 0, (0, 1))
    assert torch.equal(first, second)
    assert len((result / (example() - 0.5))[:2].round(decimals=4).unique()) > 6


@compilers("eager", "inductor")
def test_replicas_agree_where_the_compiler_has_its_own_formula(on_ranks, compiler, backend):
    on_ranks(replicas_agree, compiler, backend=backend)


def refuses_on_every_rank():
    p = distribute_tensor(
        torch.tensor([0.5, 1.5]), init_device_mesh(device_type(), (2,)), [Shard(0)]
    )
    with pytest.raises(RuntimeError, match="0 <= p <= 1"):
        compiled(lambda p: torch.bernoulli(p), "aot_eager")(p)


def test_a_bad_probability_raises_on_every_rank(on_ranks):
    on_ranks(refuses_on_every_rank)
