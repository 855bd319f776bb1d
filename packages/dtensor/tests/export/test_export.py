"""The plans of `tensor_parallel_transformation`, compared with the module that was exported."""

import pytest
import torch
from exporting import (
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
from oracle import S1, here, on_every_device
from torch import nn
from torch.nn import functional

import funcol
from dtensor import Replicate, Shard
from dtensor.parallel import ColwiseParallel, RowwiseParallel

pytestmark = QUIET


def normalized():
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    model(torch.randn(9, 3))
    return model.eval()


TABLE = {
    "norm": (normalized, (7, 3), {"0": ColwiseParallel}, {"all_gather_into_tensor": 1}),
    "two_mlps": (
        lambda: nn.Sequential(mlp(), mlp()),
        (2, 5, 6),
        {"*.0": ColwiseParallel, "*.2": RowwiseParallel()},
        {"all_reduce": 2},
    ),
    "no_bias": (lambda: mlp(bias=False), (5, 6), MLP, {"all_reduce": 1}),
    "block": (Block, (3, 5, 8), BLOCK, {"all_reduce": 2}),
}


@on_every_device
@both_forms
@pytest.mark.parametrize("case", TABLE)
@pytest.mark.sampled
def test_collectives_and_outputs(case, decomposed):
    make, shape, strategies, counts = TABLE[case]
    model = here(make())
    program = exported(model, here(torch.randn(shape)), decomposed=decomposed)
    programs = transformed(program, strategies)
    assert [collectives_in(p) for p in programs] == [expected_collectives(**counts)] * 2
    assert_outputs(programs, model, here(torch.randn(shape)))


@pytest.mark.parametrize("backend", ["native", "legacy"])
def test_the_namespace_is_that_of_the_back_end(backend):
    model, x = mlp(), torch.randn(5, 6)
    with funcol.use_backend(backend):
        programs = transformed(exported(model, x), MLP)
        assert {*collectives_in(programs[0])} == {
            f"funcol_{backend}.{name}" for name in ("all_reduce", "wait_tensor")
        }
        with torch.inference_mode():
            assert_outputs(programs, model, x)


@on_every_device
@both_forms
@pytest.mark.parametrize(("hidden", "ranks"), [(8, 1), (7, 2), (2, 3)])
@pytest.mark.sampled
def test_gradients_with_uneven_and_empty_shards(hidden, ranks, decomposed):
    model = here(nn.Sequential(nn.LayerNorm(6), mlp(6, hidden), mlp(6, hidden)))
    x = here(torch.randn(2, 3, 6))
    plan = {f"[12].{name}": style for name, style in MLP.items()}
    programs = transformed(exported(model, x, decomposed=decomposed), plan, ranks)
    assert_outputs(programs, model, x)
    shards = {"0.weight": Shard(0), "0.bias": Shard(0), "2.weight": S1}
    shards = {f"{index}.{name}": shard for name, shard in shards.items() for index in (1, 2)}
    assert_gradients(programs, model, x, shards)


@on_every_device
def test_gradients_where_a_rank_has_no_head():
    model, x = here(Block(heads=2, size=4)), here(torch.randn(2, 3, 8))
    plan = {"[qkv]": ColwiseParallel(unit=4), "out": RowwiseParallel(unit=4)}
    programs = transformed(exported(model, x), plan, 3)
    assert collectives_in(programs[2]) == expected_collectives(all_reduce=1)
    shards = {f"{n}.{kind}": Shard(0, unit=4) for n in "qkv" for kind in ("weight", "bias")}
    assert_gradients(programs, model, x, shards | {"out.weight": Shard(1, unit=4)})


def test_cuda_attention_keeps_what_its_backward_needs():
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention.default

    def attend(model, x):
        heads = model.up(x).unflatten(-1, (2, 4)).transpose(1, 2)
        return efficient(heads, heads, heads, None, False)[0]

    program = exported(Around(attend), torch.randn(2, 3, 6))
    for local in transformed(program, {"up": ColwiseParallel}):
        (node,) = local.graph.find_nodes(op="call_function", target=efficient)
        assert node.args[4] is True
        assert node.meta["val"][1].shape == (2, 1, 32)


@pytest.mark.parametrize(
    "fn",
    [
        lambda h: functional.cross_entropy(h, torch.tensor([0, 7, -100, 3, 4])),
        lambda h: functional.normalize(h).cumsum(-1),
        lambda h: h.detach().sum(-1, keepdim=True) * torch.ones_like(h) * h,
        lambda h: h[:, torch.tensor([7, 0, 0])],
    ],
    ids=["loss", "scan", "detached", "index"],
)
def test_gradients_where_ranks_run_different_operators(fn):
    model, x = Around(lambda m, x: fn(m.up(x))), torch.randn(5, 6)
    programs = transformed(exported(model, x), {"up": ColwiseParallel(unit=4)}, 3)
    assert_gradients(programs, model, x, dict.fromkeys(["up.weight", "up.bias"], Shard(0, unit=4)))


@on_every_device
@pytest.mark.parametrize(
    "plan",
    [
        {"0": ColwiseParallel, "2": ColwiseParallel},
        {"0": RowwiseParallel, "2": RowwiseParallel(output_layouts=Shard(0))},
        {"0": ColwiseParallel(period=4), "2": RowwiseParallel},
        {"0": ColwiseParallel(output_layouts=Replicate(), period=4)},
        {},
    ],
    ids=["columns", "rows", "exchange", "gathered", "none"],
)
def test_other_plans(plan):
    model, x = here(mlp()), here(torch.randn(5, 6))
    programs = [reloaded(p) for p in transformed(exported(model, x), plan)]
    assert_outputs(programs, model, x)

    def gradient(module):
        return torch.autograd.grad(module(own := x.clone().requires_grad_()).sin().sum(), own)

    torch.testing.assert_close(on_each_rank(programs, gradient), [gradient(model)] * 2)


@both_forms
def test_tied_embedding(decomposed):
    model = nn.Sequential(nn.Embedding(7, 4, padding_idx=5), nn.Linear(4, 7, bias=False))
    model[1].weight, tokens = model[0].weight, torch.tensor([[0, 6, 5], [3, 3, 4]])
    program = exported(model, tokens, decomposed=decomposed)
    programs = transformed(program, {"0": RowwiseParallel, "1": ColwiseParallel})
    assert programs[1].state_dict["0.weight"] is programs[1].state_dict["1.weight"]
    assert_gradients(programs, model, tokens, {"0.weight": Shard(0)})
    programs = transformed(reloaded(program), {"0": ColwiseParallel})
    assert programs[1].state_dict["1.weight"].shape == (7, 2)
    assert_outputs(programs, model, tokens)


def test_a_strict_program_with_a_layer_that_is_never_called():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), torch.randn(3, 5, 8)
    plan = {"linear1": ColwiseParallel, "linear2": RowwiseParallel, "*.out_proj": RowwiseParallel}
    programs = transformed(exported(model, x, strict=True), plan)
    assert collectives_in(programs[0]) == expected_collectives(all_reduce=2)
    assert_outputs(programs, model, x)


def test_gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": 12, "n_head": 3, "n_layer": 1, "vocab_size": 11, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(11, (2, 5))
    plan = {
        "transformer.h.*.attn.c_attn": ColwiseParallel(unit=4, period=12),
        "transformer.h.*.attn.c_proj": RowwiseParallel(unit=4),
        "transformer.h.*.mlp.c_fc": ColwiseParallel,
        "transformer.h.*.mlp.c_proj": RowwiseParallel,
    }
    programs = transformed(exported(model, tokens), plan)
    assert collectives_in(programs[0]) == expected_collectives(all_reduce=2)
    assert_outputs(programs, model, tokens)
