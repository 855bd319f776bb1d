"""`tensor_parallel_transformation`, compared with the module that was exported."""

import collections
import copy
import io
import subprocess
import sys

import pytest
import torch
from oracle import S1, device_type, here, on_every_device, positions
from torch import nn
from torch.export import Dim, export
from torch.nn import functional

import funcol
from dtensor import Replicate, Shard, ShardingError
from dtensor.export import tensor_parallel_transformation
from dtensor.parallel import ColwiseParallel, RowwiseParallel

# PyTorch's own copying of a program warns, and on 2.11 so does its loading.
pytestmark = QUIET = pytest.mark.filterwarnings(
    "ignore:.*LeafSpec:FutureWarning", "ignore:The given buffer is not writable"
)

both_forms = pytest.mark.parametrize("decomposed", [False, True], ids=["plain", "decomposed"])

MLP = {"0": ColwiseParallel, "2": RowwiseParallel}
BLOCK = {"[qkv]": ColwiseParallel, "out": RowwiseParallel}
BLOCK |= {f"mlp.{name}": style for name, style in MLP.items()}


def mlp(width=6, hidden=8, bias=True):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width, bias=bias))


class Block(nn.Module):
    def __init__(self, heads=4, size=2):
        super().__init__()
        width, self.heads = heads * size, heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.first, self.second, self.mlp = nn.LayerNorm(width), nn.LayerNorm(width), mlp(width, 12)

    def forward(self, x):
        (batch, length, width), h = x.shape, self.first(x)
        q, k, v = (
            layer(h).view(batch, length, self.heads, -1).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        h = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.second(x))


class Around(nn.Module):
    """Runs `fn(self, ...)` with two layers at hand."""

    def __init__(self, fn):
        super().__init__()
        self.up, self.down, self.fn = nn.Linear(6, 8), nn.Linear(8, 6), fn

    def forward(self, x):
        return self.fn(self, x)


AROUND = {"up": ColwiseParallel, "down": RowwiseParallel}


def exported(model, *args, decomposed=False, **options):
    program = export(model, args, **options)
    return program.run_decompositions() if decomposed else program


def transformed(program, strategies, ranks=2):
    return [
        tensor_parallel_transformation(program, rank, ranks, device_type(), strategies)
        for rank in range(ranks)
    ]


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def collectives_in(program):
    names = (str(node.target) for node in program.graph.nodes)
    return dict(collections.Counter(n.removesuffix(".default") for n in names if "funcol" in n))


def expected_collectives(**counts):
    space = "funcol_native" if funcol.native_funcol_enabled() else "funcol_legacy"
    counts["wait_tensor"] = sum(counts.values())
    return {f"{space}.{name}": count for name, count in counts.items()}


def on_ranks(programs, fn):
    modules = [program.module() for program in programs]
    return funcol.simulate(lambda: fn(modules[funcol.get_rank()]), len(programs))


def assert_outputs(programs, model, *args, **kwargs):
    expected = model(*args, **kwargs)
    for actual in on_ranks(programs, lambda module: module(*args, **kwargs)):
        torch.testing.assert_close(actual, expected)


def assert_gradients(programs, model, x, shards):
    """`shards` tells how parameters are split; the others must get the whole gradient."""

    def gradients(module):
        module.zero_grad()
        own = x.clone().requires_grad_(x.is_floating_point())
        module(own).sin().sum().backward()
        return {"x": own.grad} | {name: p.grad for name, p in module.named_parameters()}

    expected = gradients(model)
    for rank, actual in enumerate(on_ranks(programs, gradients)):
        wanted = dict(expected)
        for name, shard in shards.items():
            held = positions(shard, wanted[name].size(shard.dim), len(programs), rank)
            wanted[name] = wanted[name].index_select(shard.dim, here(torch.tensor(held).long()))
        torch.testing.assert_close(actual, wanted)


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

    torch.testing.assert_close(on_ranks(programs, gradient), [gradient(model)] * 2)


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
    found = on_ranks([reloaded(p) for p in transformed(program, {"up": ColwiseParallel})], twice)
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


def test_dropout_draws_the_numbers_of_one_device():
    model, x = Around(lambda m, x: m.down(functional.dropout(m.up(x)))), torch.randn(5, 6)

    def seeded(module):
        torch.manual_seed(1)
        return module(x)

    found = on_ranks(transformed(exported(model, x), AROUND), seeded)
    torch.testing.assert_close(found, [seeded(model)] * 2)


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


def test_the_given_program_is_unchanged_and_only_parts_are_kept():
    model, x = mlp(64, 512), torch.randn(2, 64)
    program = exported(model, x, dynamic_shapes=[{0: Dim("rows")}])
    text, weights = str(program), copy.deepcopy(program.state_dict)
    with torch.inference_mode():
        result = tensor_parallel_transformation(program, 3, 4, "cpu", MLP)
    torch.export.save(result, file := io.BytesIO())
    assert len(file.getvalue()) < 0.4 * sum(weight.nbytes for weight in weights.values())
    for weight in result.state_dict.values():
        weight.detach().zero_()
    assert str(program) == text
    torch.testing.assert_close(program.state_dict, weights, rtol=0, atol=0)


def test_inside_a_job_and_decomposed_afterwards():
    model, x = mlp(), torch.randn(5, 6)
    program = exported(model, x)

    def rank():
        result = tensor_parallel_transformation(program, funcol.get_rank(), 2, "cpu", MLP)
        result = result.run_decompositions()
        assert collectives_in(result) == expected_collectives(all_reduce=1)
        return result.module()(x)

    torch.testing.assert_close(funcol.simulate(rank, 2), [model(x)] * 2)


_JOB = """
import sys, torch, funcol

def rank(folder):
    module = torch.export.load(f"{folder}/{funcol.get_rank()}.pt2").module()
    x, expected = torch.load(f"{folder}/case.pt")
    torch.testing.assert_close(module(x), expected)

if __name__ == "__main__":
    funcol.spawn(rank, 2, args=(sys.argv[1],))
"""


def test_saved_programs_run_in_new_processes(tmp_path):
    model, x = Block(), torch.randn(3, 5, 8)
    for rank, program in enumerate(transformed(exported(model, x), BLOCK)):
        torch.export.save(program, tmp_path / f"{rank}.pt2")
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    (tmp_path / "job.py").write_text(_JOB)
    subprocess.run([sys.executable, tmp_path / "job.py", tmp_path], check=True, timeout=200)


def test_bad_arguments():
    model = nn.Sequential(mlp(), nn.LayerNorm(6))
    program, good = exported(model, torch.randn(5, 6)), {"0.0": ColwiseParallel}
    sharded = tensor_parallel_transformation(program, 0, 2, "cpu", good)
    for arguments, message in [
        ((program, 2, 2, "cpu", good), "rank 2 is out of range"),
        ((program, -1, 2, "cpu", good), "rank -1 is out of range"),
        ((program, 0, 0, "cpu", good), "1 or more"),
        ((program, 0, 2, "cuda", good), "move_to_device_pass"),
        ((program, 0, 2, "cpu", {"0.7": ColwiseParallel}), "'0.7' matches no module"),
        ((program, 0, 2, "cpu", {"1": ColwiseParallel}), "this is a LayerNorm"),
        ((program, 0, 2, "cpu", {"0.0": "colwise"}), "Give a style"),
        ((model, 0, 2, "cpu", good), "torch.export.export"),
        ((sharded, 0, 2, "cpu", good), "sharded already"),
    ]:
        with pytest.raises(ShardingError, match=message):
            tensor_parallel_transformation(*arguments)
    assert not funcol.is_initialized()


def test_a_pretended_rank_refuses_real_collectives():
    with funcol.pretend(5, 8):
        assert (funcol.get_rank(), funcol.get_world_size()) == (5, 8)
        with pytest.raises(funcol.CollectiveError, match="only pretends"):
            funcol.all_reduce(torch.ones(1), "sum", [4, 5])
