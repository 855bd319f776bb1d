"""More ranks than key heads: groups of ranks that repeat a key head and divide its queries."""

import copy
import io
import itertools
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from compiling import compilers
from exporting import assert_outputs, collectives_in, expected_collectives, exported, transformed
from oracle import (
    S0,
    S1,
    P,
    R,
    assert_same,
    collectives,
    device_type,
    here,
    on_every_device,
    on_mesh,
    place,
    thinned,
    whole,
)
from torch import nn

import dtensor
from dtensor import Shard, ShardingError, checkpoint, init_device_mesh
from dtensor._layout.groups import grouped
from dtensor._runtime import calls
from dtensor.huggingface._serving import prepare_to_serve
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    ShardParameters,
    fully_shard,
    parallelize_module,
)

WIDTH, HEAD = 6, 2
GATHER, SCATTER = "all_gather_into_tensor", "reduce_scatter_tensor"


class Attention(nn.Module):
    def __init__(self, heads=8, key_heads=2, form="gqa", fused=False, dropout=0.0):
        super().__init__()
        self.sections = (heads * HEAD, key_heads * HEAD, key_heads * HEAD)
        self.repeats, self.form, self.dropout = heads // key_heads, form, dropout
        self.norm, self.out = nn.LayerNorm(WIDTH), nn.Linear(heads * HEAD, WIDTH)
        if fused:
            self.qkv = nn.Linear(WIDTH, sum(self.sections), bias=False)
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, n, bias=False) for n in self.sections)
        self.double()

    def forward(self, x):
        y = self.norm(x)
        is_fused = hasattr(self, "qkv")
        parts = (
            self.qkv(y).split(self.sections, -1) if is_fused else (self.q(y), self.k(y), self.v(y))
        )
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        if self.form != "gqa":
            k, v = (
                t[:, :, None].expand(-1, -1, self.repeats, -1, -1).flatten(1, 2) for t in (k, v)
            )
        if self.form == "eager":
            heads = F.dropout((q @ k.mT).softmax(-1), self.dropout) @ v
        else:
            heads = F.scaled_dot_product_attention(q, k, v, None, self.dropout, enable_gqa=True)
        return x + self.out(heads.transpose(1, 2).flatten(2))

    def plan(self, size=2, **output):
        queries = {"unit": self.repeats * HEAD, "group_size": size, "inner_unit": HEAD}
        plan = {"out": RowwiseParallel(**queries, **output)}
        if not hasattr(self, "qkv"):
            keys = ColwiseParallel(unit=HEAD, group_size=size)
            return plan | {"q": ColwiseParallel(**queries), "[kv]": keys}
        units = (self.repeats * HEAD, HEAD, HEAD)
        fused = ColwiseParallel(
            unit=units, period=self.sections, group_size=size, gathers_group=True
        )
        return plan | {"qkv": fused}


def batch(length=5):
    return here(torch.randn(2, length, WIDTH, dtype=torch.float64))


def step(model, x):
    """The output and all gradients, and the collectives of each pass."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    y, forward = collectives(lambda: model(x))
    backward = collectives(lambda: y.backward(y.detach().cos()))[1]
    return [y, x.grad, *(p.grad for p in model.parameters())], forward, backward


def train(model, plan, mesh_shape=(4,), layout=None, length=5):
    model, x = here(model), batch(length)
    expected = step(copy.deepcopy(model), x)[0]

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh["tp"], plan)
        for _ in range(2):
            found, *counts = step(sharded, place(x, mesh, layout))
            assert_same(found, expected)
        assert layout is None or found[0].device_mesh == mesh
        return counts

    return on_mesh(rank, mesh_shape, ("dp", "tp")[-len(mesh_shape) :])[0]


# The query heads, the key heads, the ranks and the size of a group.
DEALS = [(8, 2, 4, 2), (9, 3, 4, 2), (5, 1, 3, 3), (3, 1, 4, 4)]


@on_every_device
@pytest.mark.parametrize("form", ["gqa", "repeated", "eager"])
@pytest.mark.parametrize("deal", DEALS, ids=str)
def test_only_the_repeated_weights_add_to_one_all_reduce_each_way(form, deal):
    model = Attention(*deal[:2], form)
    forward, backward = train(model, model.plan(deal[3]), deal[2:3])
    assert forward == {"all_reduce": 1}
    # A GPU's host does not look for infinite factors, so four products reduce their terms first.
    assert backward == {"all_reduce": 3 if device_type() == "cpu" else 7}


@on_every_device
@pytest.mark.parametrize("form", ["gqa", "repeated", "eager"])
@pytest.mark.parametrize("deal", DEALS, ids=str)
def test_a_fused_weight_adds_one_gather_and_each_rank_has_its_own_heads(form, deal):
    model, seen = Attention(*deal[:2], form, fused=True), []
    model.out.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    assert train(model, model.plan(deal[3]), deal[2:3])[0] == {GATHER: 1, "all_reduce": 1}
    held = [heads._local_tensor.size(-1) for heads in seen[1:]]
    assert sum(held) == 2 * deal[0] * HEAD  # No two ranks have computed the same head.


@pytest.mark.parametrize("rows", [1, 2])
def test_falcon_broadcasts_its_one_key_head(rows):
    config = transformers.FalconConfig(
        vocab_size=7, hidden_size=5 * HEAD, num_attention_heads=5, num_hidden_layers=1
    )
    model, tokens = transformers.FalconModel(config).eval(), torch.randint(7, (rows, 4))
    fused = ColwiseParallel(unit=7 * HEAD, group_size=2, gathers_group=True)
    plan = {"query_key_value": fused, "dense": Attention(5, 1).plan()["out"]}

    def rank(mesh):
        attention, seen = (sharded := copy.deepcopy(model)).h[0].self_attention, []
        parallelize_module(attention, mesh, plan)
        attention.dense.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        found, counts = collectives(lambda: sharded(tokens)[0])
        assert_same(found, model(tokens)[0])
        assert counts == {GATHER: 1, "all_reduce": 1}
        return seen[0].to_local().size(-1) // HEAD

    assert on_mesh(rank) == [3, 2]


@pytest.mark.parametrize("fused", [False, True])
def test_a_group_may_have_no_key_head(fused):
    model = Attention(2, 1, "eager", fused)
    train(model, model.plan())


@pytest.mark.parametrize("where", [R, Shard(1, period=4)], ids=str)
def test_attention_with_another_number_of_key_heads_is_planned_anew(where):
    def rank(mesh):
        groups = grouped(mesh, 2)
        for keys in cases:
            given = place(query, groups, [R, where]), *[place(keys, groups, [R, R])] * 2
            found = F.scaled_dot_product_attention(*given, enable_gqa=True)
            assert_same(found, F.scaled_dot_product_attention(query, keys, keys, enable_gqa=True))

    query, *cases = (torch.randn(2, heads, 3, 4) for heads in (8, 2, 4, 2))
    on_mesh(rank)


@pytest.mark.parametrize("mesh_shape", [(4,), pytest.param((2, 4), marks=pytest.mark.exhaustive)])
def test_tensors_move_between_a_mesh_and_its_groups(mesh_shape):
    x, names = torch.randn(5, 7, dtype=torch.float64), ("dp", "tp")[-len(mesh_shape) :]
    outer = [S0] * (len(mesh_shape) - 1)

    def rank(mesh):
        meshes = [mesh, *(grouped(mesh, size, mesh.ndim - 1) for size in (2, 4))]
        cases = [(mesh, [*outer, p]) for p in (R, P, S0, S1)]
        pairs = [(R, R), (P, P), (S1, R), (S0, S0), (S1, P)]
        cases += [(each, [*outer, *pair]) for each in meshes[1:] for pair in pairs]
        for source, target in thinned(list(itertools.product(cases, repeat=2))):
            assert_same(place(x, *source).redistribute(*target), x)
            assert_same(place(x, *source) * place(x, *target), x * x)

    on_mesh(rank, mesh_shape, names)


def test_what_each_rank_holds():
    def rank(mesh):
        models = [Attention(fused=fused) for fused in (False, True)]
        apart, fused = (parallelize_module(model, mesh, model.plan()) for model in models)
        return [len(x.weight.to_local()) for x in (apart.q, apart.k, fused.qkv)]

    assert on_mesh(rank, (4,)) == [[4, 2, 6]] * 4


@pytest.mark.parametrize("form", ["gqa", "eager"])
@pytest.mark.parametrize("fused", [False, True])
def test_dropout_gives_one_devices_numbers(form, fused):
    model = Attention(form=form, fused=fused, dropout=0.4)
    assert train(model, model.plan())[0] == {"all_reduce": 1} | ({GATHER: 1} if fused else {})


@pytest.mark.parametrize(("deal", "length"), [(DEALS[0], 8), (DEALS[1], 5), (DEALS[2], 5)], ids=str)
def test_with_sequence_parallelism(deal, length):
    model = Attention(*deal[:2])
    plan = model.plan(deal[3], output_layouts=S1) | {"norm": SequenceParallel()}
    forward, backward = train(model, plan, deal[2:3], S1, length)
    assert forward == {GATHER: 1, SCATTER: 1}
    assert backward == forward | {"all_reduce": 4}  # Those of the weights that ranks repeat.


@pytest.mark.parametrize(("key_heads", "ways"), [(1, 2), (2, 4)])
@pytest.mark.parametrize("form", ["gqa", "eager"])
@pytest.mark.sampled
def test_beside_a_sharded_batch(key_heads, ways, form):
    model = Attention(key_heads=key_heads, form=form)
    forward, backward = train(model, model.plan(), (2, ways), [S0, R])
    assert forward == {"all_reduce": 1}
    assert backward == {"all_reduce": 1 + len(list(model.parameters()))}


def optimize(model, x, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        norm, sent = collectives(lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
        assert sent == ({} if type(norm) is torch.Tensor else {"all_reduce": 1})
        optimizer.step()
    return [norm, *model.parameters()]


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_optimizers_and_clipping_beside_ordinary_styles(options):
    model, x = nn.Sequential(Attention(), nn.Linear(WIDTH, 5).double()), batch()
    plan = {f"0.{key}": style for key, style in model[0].plan().items()} | {"1": ColwiseParallel()}
    expected = optimize(copy.deepcopy(model), x, **options)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        assert_same(optimize(sharded, x, **options), expected)

    on_mesh(rank, (4,))


@pytest.mark.parametrize(
    ("key_heads", "ways", "fused", "split"), [(1, 2, True, False), (2, 4, False, True)]
)
def test_with_fully_shard_and_a_batch_for_each_replica(key_heads, ways, fused, split):
    model, x = Attention(key_heads=key_heads, fused=fused), batch()
    plan = model.plan(output_layouts=S1) | {"norm": SequenceParallel()} if split else model.plan()
    expected = optimize(copy.deepcopy(model), x, foreach=True)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh["tp"], plan)
        fully_shard(sharded, mesh=mesh["dp"])
        own = place(x.chunk(2)[mesh.get_local_rank("dp")], mesh["tp"], S1 if split else None)
        assert_same(optimize(sharded, own, foreach=True), expected)

    on_mesh(rank, (2, ways), ("dp", "tp"))


@pytest.mark.parametrize("layout", [R, S1], ids=str)
def test_a_stated_output_lies_along_all_ranks(layout):
    layer, x = nn.Linear(WIDTH, 12).double(), batch()
    style = ColwiseParallel(unit=4, group_size=2, inner_unit=2, output_layouts=layout)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(layer), mesh["tp"], style)
        own = x + mesh.get_local_rank("dp")
        found = fully_shard(sharded, mesh=mesh["dp"])(own)
        assert_same(found, layer(own))
        assert type(found) is torch.Tensor if layout == R else found.device_mesh == mesh["tp"]

    on_mesh(rank, (2, 4), ("dp", "tp"))


def test_an_exported_program():
    model, x = Attention(), batch()
    programs = transformed(exported(model, x), model.plan(), 4)
    assert_outputs(programs, model, x)
    assert collectives_in(programs[0]) == expected_collectives(all_reduce=1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_follow(fused, use_dora):
    model, x = Attention(fused=fused), batch()
    names = ["out", "qkv"] if fused else ["out", "q", "k"]
    config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False, use_dora=use_dora)
    plan, model = model.plan(), peft.inject_adapter_in_model(config, model).double()
    expected = step(copy.deepcopy(model), x)[0]

    def rank(mesh):
        found, forward, _ = step(parallelize_module(copy.deepcopy(model), mesh, plan), x)
        assert_same(found, expected)
        return forward

    forward = on_mesh(rank, (4,))[0]
    assert use_dora or forward == {"all_reduce": 2} | ({GATHER: 2} if fused else {})


@pytest.mark.parametrize("fused", [False, True])
def test_files_load_into_a_model_on_the_meta_device(tmp_path, fused):
    model, x = Attention(9, 3, fused=fused), batch()

    def blank(mesh, size):
        with torch.device("meta"):
            return parallelize_module(Attention(9, 3, fused=fused), mesh, model.plan(size))

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, model.plan())
        checkpoint.save_safetensors(sharded, tmp_path / "weights")
        checkpoint.save(sharded.state_dict(), tmp_path / "state")
        checkpoint.load_safetensors(first := blank(mesh, 2), tmp_path / "weights")
        second = blank(mesh, 4).to_empty(device="cpu")
        checkpoint.load(second.state_dict(), tmp_path / "state")
        assert_same([first(x), second(x), copy.deepcopy(sharded)(x)], [model(x)] * 3)

    on_mesh(rank, (4,))


def llama(attention):
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 4, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "attn_implementation": attention}
    plan = Attention().plan()
    names = {"q": "q", "[kv]": "[kv]", "out": "o"}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    return model, {f"model.layers.0.self_attn.{names[key]}_proj": plan[key] for key in plan}


def phi(attention):
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 4, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "attn_implementation": attention}
    plan, names = Attention(fused=True).plan(), {"qkv": "qkv", "out": "o"}
    config = transformers.Phi3Config(**sizes, **heads, pad_token_id=0, eos_token_id=1)
    model = transformers.Phi3ForCausalLM(config)
    return model, {f"model.layers.0.self_attn.{names[key]}_proj": plan[key] for key in plan}


@pytest.mark.parametrize("autocast", [False, True])
def test_a_large_batch_takes_no_other_collectives(autocast):
    (model, plan), tokens = llama("sdpa"), torch.randint(11, (1200, 8))

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = sharded(tokens).logits.float().sum()
        return collectives(loss.backward)[1]

    # Autocast rounds the keys' gradient on each of the two ways through their rotation.
    assert on_mesh(rank, (4,))[0] == {"all_reduce": 3 + autocast}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("build", [llama, phi])
@pytest.mark.parametrize(
    ("attention", "cache"),
    [("sdpa", "dynamic"), ("sdpa", "padded"), ("eager", "dynamic"), ("sdpa", "static")],
)
@pytest.mark.sampled
def test_decoding_keeps_the_cache_sharded_and_plans_nothing(monkeypatch, build, attention, cache):
    (model, plan), tokens = build(attention), torch.randint(2, 11, (2, 9))
    mask, planned, make_plan = torch.ones(2, 9, dtype=torch.long), [], calls.make_plan
    mask[0, 0] = cache != "padded"
    expected = model.eval()(tokens, mask).logits[:, -1:]

    def noting(call):
        planned.append(call.op)
        return make_plan(call)

    monkeypatch.setattr(calls, "make_plan", noting)

    @torch.no_grad()
    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        prepare_to_serve(sharded, mesh)
        is_static = cache == "static"
        past = (
            transformers.StaticCache(model.config, 9) if is_static else transformers.DynamicCache()
        )

        def decode(start, stop):
            return sharded(tokens[:, start:stop], mask[:, :stop], past_key_values=past).logits

        for start, stop in ((0, 4), (4, 5), (5, 6), (6, 7)):
            decode(start, stop)
        before = len(planned)
        decode(7, 8)
        assert planned[before:] == []
        found, counts = collectives(lambda: decode(8, 9))
        assert_same(found, expected)
        assert past.layers[0].keys.placements == (S1, R)
        return counts

    assert on_mesh(rank, (4,))[0] == {"all_reduce": 1} | ({GATHER: 1} if build is phi else {})


@pytest.mark.parametrize("fused", [False, True])
def test_captured_calls(fused):
    model, inputs = Attention(fused=fused), [batch() for _ in range(4)]

    @torch.no_grad()
    def rank(mesh):
        captured = dtensor.capture(parallelize_module(copy.deepcopy(model), mesh, model.plan()))
        for x in inputs:
            assert_same(captured(x), model(x))

    on_mesh(rank, (4,))


def test_a_function_transform_and_a_whole_input_to_the_row_layer():
    model, x = Attention(), batch()

    def derivatives(model):
        heads = torch.ones(16, dtype=torch.float64)
        return torch.func.grad(lambda x: model(x).sin().sum())(x), model.out(heads)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, model.plan())
        assert_same(derivatives(sharded), derivatives(model))

    on_mesh(rank, (4,))


@compilers("aot_eager")
def test_compiled_and_pickled(on_ranks, compiler, backend):
    on_ranks(compiled_and_pickled, compiler, backend=backend)


def compiled_and_pickled(compiler):
    torch.manual_seed(0)
    mesh = init_device_mesh(device_type(), (2,))
    for fused in (False, True):
        model = here(Attention(5, 1, fused=fused))
        torch.save(
            parallelize_module(copy.deepcopy(model), mesh, model.plan()), file := io.BytesIO()
        )
        sharded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        compiled = torch.compile(sharded, backend=compiler, fullgraph=True)
        for x in (batch(4), batch(6)):
            outputs = [module(x) for module in (compiled, model)]
            sum(whole(y).sin().sum() for y in outputs).backward()
            assert_same(*outputs)
        assert_same([p.grad for p in sharded.parameters()], [p.grad for p in model.parameters()])


def test_shard_parameters_takes_pairs():
    model, heads = Attention(), Shard(0, unit=HEAD, period=8)
    placements = {"q.weight": (Shard(0, unit=8), heads), "k.weight": S0, "v.weight": (S0, R)}
    placements["out.weight"] = (Shard(1, unit=8), heads.along(1))
    style = ShardParameters(placements, output_layouts=R, group_size=2)
    assert train(model, style)[0] == {"all_reduce": 1}


def test_a_style_spells_its_groups_and_an_older_one_has_none():
    for style in (*Attention().plan().values(), *Attention(fused=True).plan().values()):
        assert vars(eval(repr(style))) == vars(style)
    older = ColwiseParallel(unit=2)
    for name in ("group_size", "inner_unit", "gathers_group", "_within"):
        del vars(older)[name]
    assert repr(pickle.loads(pickle.dumps(older))) == "ColwiseParallel(unit=2)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 0}, "positive integer"),
        ({"unit": 4, "inner_unit": 2}, "groups of several ranks"),
        ({"unit": 4, "group_size": 2, "inner_unit": 3}, "one unit that it divides"),
        ({"unit": (4, 2), "period": (8, 4), "group_size": 2, "inner_unit": 2}, "gathers_group"),
        ({"gathers_group": True}, "group_size above 1"),
        ({"group_size": 2, "use_local_output": True}, "Leave use_local_output out"),
    ],
)
def test_arguments_that_do_not_go_together(options, message):
    with pytest.raises(ShardingError, match=message):
        ColwiseParallel(**options)


def test_a_size_that_does_not_divide_the_mesh():
    def rank(mesh):
        model = Attention()
        with pytest.raises(ShardingError, match=r"group_size=2 does not divide the 3.*\[1, 3\]"):
            parallelize_module(model, mesh, model.plan())
        assert all(type(p) is nn.Parameter for p in model.parameters())

    on_mesh(rank, (3,))
