"""What a transformed program may hold: dynamic shapes, writes, control flow and randomness."""

import pytest
import torch
from exporting import (
    AROUND,
    BLOCK,
    MLP,
    QUIET,
    Around,
    Block,
    assert_gradients,
    assert_outputs,
    both_forms,
    collectives_in,
    expected_collectives,
    exported,
    mlp,
    on_each_rank,
    reloaded,
    transformed,
)
from oracle import S1
from torch import nn
from torch.export import Dim
from torch.nn import functional

from dtensor import Shard
from dtensor.parallel import ColwiseParallel, RowwiseParallel

pytestmark = QUIET


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_dynamic_shapes(decomposed):
    model, shapes = Block(), [{0: Dim("batch", min=1), 1: Dim("length", min=1, max=64)}]
    program = exported(model, torch.randn(3, 5, 8), decomposed=decomposed, dynamic_shapes=shapes)
    programs = [reloaded(p) for p in transformed(program, BLOCK)]
    assert collectives_in(programs[1]) == expected_collectives(all_reduce=2)
    for shape in [(2, 7, 8), (1, 1, 8), (6, 2, 8)]:
        assert_outputs(programs, model, torch.randn(shape))
    with pytest.raises(AssertionError, match="64"):
        programs[0].module()(torch.randn(2, 65, 8))


def test_a_loaded_program_with_a_derived_dimension():
    model = Around(lambda m, x: (m.up(x).flatten(0, 1), m.up(x).size(0)))
    shapes = [{0: 2 * Dim("half") + 1, 1: Dim("length")}]
    program = reloaded(exported(model, torch.randn(5, 3, 6), dynamic_shapes=shapes))
    assert_outputs(transformed(program, {"up": ColwiseParallel}), model, torch.randn(9, 4, 6))


def test_a_sharded_dynamic_dimension_is_right_or_refused():
    model, plan = mlp(), MLP | {"2": RowwiseParallel(output_layouts=Shard(0))}
    program = exported(model, torch.randn(6, 6), dynamic_shapes=[{0: Dim("rows")}])
    programs = [reloaded(p) for p in transformed(program, plan)]
    assert_outputs(programs, model, torch.randn(10, 6))
    for rows in (2, 3, 7):
        try:
            assert_outputs(programs, model, torch.randn(rows, 6))
        except RuntimeError as error:
            assert "This sharded program needs" in str(error)  # noqa: PT017


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.scale = nn.Linear(6, 5), nn.BatchNorm1d(5), torch.arange(5.0)
        self.register_buffer("total", torch.zeros(5))
        self.register_buffer("shift", torch.ones(5), persistent=False)

    def forward(self, pair, *, options, power=1):
        h = self.norm(self.up(pair[0] + pair[1])) * self.scale + self.shift
        h[:, 1:3].mul_(2)
        self.total.add_(h.detach().sum(0))
        options["seen"].add_(h.detach())
        return {"h": h**power, "rest": [None, 3, (h, h.argmax(1), pair[0])]}


@both_forms
def test_buffers_constants_writes_and_nested_arguments(decomposed):
    model, pair = Stateful(), (torch.randn(4, 6), torch.randn(4, 6))

    def arguments():
        return {"options": {"seen": torch.zeros(4, 5)}, "power": 2}

    def twice(module):
        given = arguments()
        results = [module(pair, **given) for _ in range(2)]
        return results, given, dict(module.named_buffers())

    program = exported(model, pair, kwargs=arguments(), decomposed=decomposed)
    found = on_each_rank(
        [reloaded(p) for p in transformed(program, {"up": ColwiseParallel})], twice
    )
    torch.testing.assert_close(found, [twice(model)] * 2)


def _without_gradients(m, x):
    with torch.no_grad():
        fixed = m.down(m.up(x))
    return fixed * m.down(m.up(x))


def _autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.up(x)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # From exporting `torch.cond`.
@pytest.mark.parametrize(
    "fn",
    [
        _autocast,
        lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.up(x),)),
        lambda m, x: (h := m.up(x))[h > 0].sum() + h.sum().item(),
        lambda m, x: m.up(x[x[:, 0] > 0]).double().softmax(-1),
        lambda m, x: m.down(torch.cat(m.up(x).chunk(2, -1)[::-1], -1)),
    ],
    ids=["autocast", "cond", "values", "mask", "chunks"],
)
def test_other_operators(fn):
    model = Around(fn)
    programs = transformed(exported(model, torch.randn(5, 6)), AROUND)
    assert_outputs([reloaded(p) for p in programs], model, torch.randn(5, 6))


def test_a_region_without_gradients():
    model, x = Around(_without_gradients), torch.randn(5, 6)
    programs = transformed(exported(model, x), AROUND)
    assert collectives_in(programs[0]) == expected_collectives(all_reduce=2)
    shards = {"up.weight": Shard(0), "up.bias": Shard(0), "down.weight": S1}
    assert_gradients(programs, model, x, shards)


@torch.library.custom_op("exporting::new_squares", mutates_args=())
def new_squares(x: torch.Tensor) -> torch.Tensor:
    return x * x


new_squares.register_fake(torch.empty_like)
new_squares.register_autograd(
    lambda ctx, grad: 2 * ctx.saved_tensors[0] * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_an_operator_that_is_only_named_like_a_factory_passes_gradients():
    model, x = Around(lambda m, x: m.down(new_squares(m.up(x)))), torch.randn(5, 6)
    shards = {"up.weight": Shard(0), "up.bias": Shard(0), "down.weight": S1}
    assert_gradients(transformed(exported(model, x), AROUND), model, x, shards)


def test_dropout_draws_the_numbers_of_one_device():
    model, x = Around(lambda m, x: m.down(functional.dropout(m.up(x)))), torch.randn(5, 6)

    def seeded(module):
        torch.manual_seed(1)
        return module(x)

    found = on_each_rank(transformed(exported(model, x), AROUND), seeded)
    torch.testing.assert_close(found, [seeded(model)] * 2)
