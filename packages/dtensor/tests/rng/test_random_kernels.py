"""Fused random kernels: those of an accelerator, and a user's own."""

import contextlib

import pytest
import torch
from drawing import (
    compare,
    default_generator,
    probabilities,
)
from oracle import (
    S0,
    R,
    assert_same,
    here,
    noting,
    on_every_device,
    on_mesh,
    place,
)

import dtensor
import funcol
from dtensor import DTensor, Shard
from dtensor._rng import fused
from proxy_trace import make_fx


@pytest.fixture
def _as_on_an_accelerator(monkeypatch):
    """The way through whole stand-ins is right for the CPU's kernels too."""
    monkeypatch.setattr(fused, "applies_to", lambda local: True)


FUSED = {
    "dropout": lambda x: torch.native_dropout(x, 0.25, True),
    "bernoulli": torch.bernoulli,
    "same order": lambda x: torch.empty_like(x, dtype=torch.int8).bernoulli_(x),
    "broadcast": lambda x: torch.empty_like(x, dtype=torch.float64).bernoulli_(x[:1]),
    "multinomial": lambda x: torch.multinomial(x, 5, True),
}


@on_every_device
@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUSED)
def test_kernels_that_draw_by_the_strides_and_alignment_of_their_operand(name, dtype):
    x = probabilities(9, 8, dtype=dtype)
    views = [
        *(torch.t, lambda x: x[1:], lambda x: x[:, 1:], lambda x: x[:, ::3].t()),
        *(lambda x, at=at: x.view(-1)[at : at + 48].view(6, 8) for at in (1, 2, 4)),
        *(lambda x: x[:, :1].expand(9, 4), lambda x: x[0].unfold(0, 4, 1)),
    ]

    def rank(mesh):
        for where in (S0, Shard(1, period=4)):
            compare(mesh, FUSED[name], x, where, strict=name not in ("broadcast", "multinomial"))
            for index, view in enumerate(views):
                with noting(f"With view {index}."):
                    compare(mesh, FUSED[name], x, where, strict=False, view=view)
        compare(mesh, FUSED[name], x[:1], S0, strict=False)

    on_mesh(rank)


@on_every_device
@pytest.mark.usefixtures("_as_on_an_accelerator")
@pytest.mark.parametrize("context", [contextlib.nullcontext, dtensor.counter_based_rng])
def test_those_kernels_in_a_graph_and_in_both_modes(context):
    x = probabilities(4, 6)

    def rank(mesh):
        def program(local):
            placed = DTensor.from_local(local, mesh, [S0]).t()
            drawn = [FUSED["dropout"](placed)[0], torch.bernoulli(placed)]
            return [each.full_tensor() for each in drawn]

        own, results = x.chunk(mesh.size())[mesh.get_rank()], []
        with context():
            for fn in (make_fx(program)(torch.zeros_like(own)), program):
                torch.manual_seed(5)
                results.append([each.tolist() for each in fn(own)])
        return results

    ((expected, _),) = on_mesh(rank, (1,))
    assert on_mesh(rank) == [[expected] * 2] * 2


@torch.library.custom_op(
    "random_test::jitter", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)


@on_every_device
def test_a_custom_kernel_with_a_rule_gives_one_devices_numbers():
    dtensor.rule(jitter, "... -> ...")
    torch.manual_seed(0)
    expected = [jitter(here(torch.zeros(4, 6))) for _ in range(2)]

    def rank(mesh):
        x = place(torch.zeros(4, 6), mesh, [R, S0])
        torch.manual_seed(funcol.get_rank())
        results = [jitter(x) for _ in range(2)]
        assert_same(results, expected, exact=True)
        assert results[0].placements == x.placements

    on_mesh(rank, (2, 2))


@on_every_device
def test_unchecked_it_gives_shards_different_numbers_and_replicas_the_same():
    dtensor.rule(jitter, "... -> ...", check=False)

    def rank(mesh):
        x, found = place(torch.zeros(4, 6), mesh, [R, S0]), []
        for repeat in range(4):  # Later calls find cached steps.
            torch.manual_seed(10 * repeat + funcol.get_rank())
            found.append(jitter(x).to_local())
        return torch.stack(found), default_generator().get_state()

    (a, b, c, d), states = zip(*on_mesh(rank, (2, 2)), strict=True)
    assert torch.equal(a, c)
    assert torch.equal(b, d)
    assert not (a == b).any()
    assert all(torch.equal(state, states[0]) for state in states)
