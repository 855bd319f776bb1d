"""Every way to draw random numbers, and how the tests compare one with a plain tensor's."""

import contextlib

import torch
import torch.nn.functional as F
from oracle import (
    assert_same,
    device_type,
    here,
    noting,
    place,
)
from torch import Generator

import dtensor
import funcol

aten = torch.ops.aten

FILLS = {
    "uniform_": lambda x, **g: x.uniform_(-1, 3, **g),
    "normal_": lambda x, **g: x.normal_(1, 2, **g),
    "bernoulli_": lambda x, **g: x.bernoulli_(0.3, **g),
    "exponential_": lambda x, **g: x.exponential_(2, **g),
    "cauchy_": lambda x, **g: x.cauchy_(**g),
    "log_normal_": lambda x, **g: x.log_normal_(**g),
    "geometric_": lambda x, **g: x.geometric_(0.2, **g),
    "random_": lambda x, **g: x.random_(**g),
    "random_to": lambda x, **g: x.random_(9, **g),
    "random_from": lambda x, **g: x.random_(-4, 9, **g),
}
UNREAD = FILLS | {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randn_like_half": lambda x, **g: torch.randn_like(x, dtype=torch.bfloat16, **g),
    "randn_like_row_major": lambda x, **g: torch.randn_like(
        x, memory_format=torch.contiguous_format, **g
    ),
    "randint_like": lambda x, **g: torch.randint_like(x, 7, **g),
    "randint_like_low": lambda x, **g: torch.randint_like(x, -3, 7, dtype=torch.int8, **g),
    "bernoulli_p": lambda x, **g: torch.bernoulli(x, 0.4, **g),
    "bernoulli_plain_p": lambda x, **g: x.bernoulli_(torch.linspace(0, 1, x.size(-1)), **g),
    "uniform": aten.uniform,
    "normal_functional": aten.normal_functional,
    "exponential": aten.exponential,
    "rand_out": lambda x, **g: torch.rand(x.shape, out=x, **g),
    "randn_out": lambda x, **g: torch.randn(x.shape, out=x, **g),
    "randint_out": lambda x, **g: torch.randint(5, x.shape, out=x, **g),
    "normal_out": lambda x, **g: torch.normal(1.0, 2.0, x.shape, out=x, **g),
}
ELEMENTWISE = {
    "bernoulli": torch.bernoulli,
    "bernoulli_tensor": lambda x, **g: torch.empty_like(x, dtype=torch.bool).bernoulli_(x, **g),
    "bernoulli_functional": lambda x, **g: aten.bernoulli.Tensor(x, x, **g),
    "bernoulli_out": lambda x, **g: torch.bernoulli(x, out=torch.empty_like(x), **g),
    "normal_mean": lambda x, **g: torch.normal(x, 2.0, **g),
    "normal_std": lambda x, **g: torch.normal(0.7, x, **g),
    "normal_both": lambda x, **g: torch.normal(x, x.double(), **g),
    "normal_broadcast": lambda x, **g: torch.normal(torch.ones(2, 1, 1, device=x.device), x, **g),
    "normal_both_out": lambda x, **g: torch.normal(x, x, out=torch.empty_like(x), **g),
    "dropout": lambda x, **g: F.dropout(x, 0.3),
    "dropout_": lambda x, **g: F.dropout(x, 0.3, inplace=True),
    "alpha_dropout": lambda x, **g: F.alpha_dropout(x, 0.3, training=True),
    "channel_dropout": lambda x, **g: F.dropout1d(x, 0.5),
    "native_dropout": lambda x, **g: torch.native_dropout(x, 0.3, True),
    "native_dropout_all": lambda x, **g: torch.native_dropout(x, 1.0, None),
    "native_dropout_off": lambda x, **g: torch.native_dropout(x, 0.3, False),
    "rrelu_off": lambda x, **g: F.rrelu(x - 0.5),
}
SEQUENTIAL = {
    "poisson": lambda x, **g: torch.poisson(x * 30, **g),
    "gamma": torch._standard_gamma,
    "dirichlet": torch._sample_dirichlet,
    "binomial": lambda x, **g: torch.binomial(torch.full_like(x, 9), x, **g),
    "rrelu": lambda x, **g: torch.rrelu((x - 0.5).contiguous(), training=True, **g),
    "rrelu_": lambda x, **g: torch.rrelu_((x - 0.5).contiguous(), training=True, **g),
}
SAMPLES = {
    "one": lambda x, **g: torch.multinomial(x, 1, **g),
    "distinct": lambda x, **g: torch.multinomial(x, 3, **g),
    "replaced": lambda x, **g: torch.multinomial(x, 9, True, **g),
}

EVERY_DRAW = UNREAD | ELEMENTWISE | SEQUENTIAL | SAMPLES


def default_generator():
    if device_type() == "cpu":
        return torch.default_generator
    index = torch.cuda.current_device()  # This fills the list.
    return torch.cuda.default_generators[index]


def compare(mesh, fn, x, where, *, strict=True, own_generator=False, view=lambda x: x):
    """`fn` on ranks that were seeded differently does what it does on the first one alone."""

    def run(tensor, seed, context):
        torch.manual_seed(seed)
        generator = Generator(device_type()).manual_seed(seed + 50) if own_generator else None
        tensor = view(tensor)
        with context:
            result = fn(tensor, **({"generator": generator} if own_generator else {}))
        return result, (generator or default_generator()).get_state()

    with noting(f"With {x.dtype}{list(x.shape)} as {where} on {mesh}."):
        plain, placed = here(x).clone(), place(x, mesh, where)
        expected, state = run(plain, 7, contextlib.nullcontext())
        context = dtensor.strict() if strict else contextlib.nullcontext()
        # A call that draws nothing need not bring the ranks' generators together.
        is_idle = torch.equal(state, Generator(device_type()).manual_seed(7).get_state())
        actual, actual_state = run(placed, 7 if is_idle else 7 + funcol.get_rank(), context)
        assert torch.equal(actual_state, state)
        assert_same(actual, expected, exact=True)
        assert_same(placed, plain, exact=True)
    return actual


def probabilities(*shape, dtype=torch.float32):
    return here(torch.randint(1, 16, shape) / 16).to(dtype)
