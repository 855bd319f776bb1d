"""What a transformer block sends under tensor and sequence parallelism, and what it computes."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from compiling import compilers
from oracle import (
    S0,
    S1,
    R,
    assert_same,
    collectives,
    device_type,
    here,
    on_every_device,
    on_mesh,
    part,
    place,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dtensor import DTensor, init_device_mesh
from dtensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

WIDTH, HEAD, HEADS, KEY_HEADS, HIDDEN = 6, 2, 6, 3, 7
SECTIONS = (HEADS * HEAD, KEY_HEADS * HEAD, KEY_HEADS * HEAD)
GROUP = HEAD * HEADS // KEY_HEADS


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.out = fused, nn.Linear(SECTIONS[0], WIDTH)
        if fused:
            self.qkv = nn.Linear(WIDTH, sum(SECTIONS))
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, size) for size in SECTIONS)

    def forward(self, x):
        parts = self.qkv(x).split(SECTIONS, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.down = fused, nn.Linear(HIDDEN, WIDTH)
        if fused:
            self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN)
        else:
            self.gate, self.up = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1) if self.fused else (self.gate(x), self.up(x))
        return self.down(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention(fused)
        self.norm2, self.mlp = nn.RMSNorm(WIDTH), Gated(fused)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def tensor_plan(fused=False, **output):
    plan = {
        "attention.out": RowwiseParallel(unit=GROUP, **output),
        "mlp.down": RowwiseParallel(**output),
    }
    if fused:
        plan["attention.qkv"] = ColwiseParallel(unit=(GROUP, HEAD, HEAD), period=SECTIONS)
        return plan | {"mlp.gate_up": ColwiseParallel(period=HIDDEN)}
    plan["attention.q"] = ColwiseParallel(unit=GROUP)
    plan["attention.[kv]"] = ColwiseParallel(unit=HEAD)
    return plan | {"mlp.gate": ColwiseParallel(), "mlp.up": ColwiseParallel()}


def sequence_plan(fused=False, prepared=False, local=False):
    plan = tensor_plan(fused, output_layouts=S1, use_local_output=local)
    gather = PrepareModuleInput(input_layouts=S1, desired_input_layouts=R)
    plan["norm?"] = SequenceParallel()
    return plan | ({"attention": gather, "mlp": gather} if prepared else {})


class Traffic(TorchDispatchMode):
    """The collectives on activations, which here have 3 dimensions, and on anything else."""

    only_counts = True

    def __init__(self):
        super().__init__()
        self.activations, self.others = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.overloadpacket.__name__
        if func.namespace.startswith("funcol") and name != "wait_tensor":
            if args[0].ndim == 3:
                self.activations[name] += 1
            else:
                self.others.append((name, tuple(args[0].shape)))
        return func(*args, **(kwargs or {}))


def train(plan, layout, length=5, fused=False, mesh_shape=(2,), local=False):
    """Compare a pass with one device's. Returns the traffic forward and backward."""
    block = here(Block(fused).double())
    x, seed = here(torch.randn(2, 3, length, WIDTH, dtype=torch.float64))
    plain = copy.deepcopy(block)
    expected = plain(x.requires_grad_())
    expected.backward(seed)
    names = ("dp", "tp")[-len(mesh_shape) :]

    def rank(mesh):
        model = parallelize_module(copy.deepcopy(block), mesh["tp"], plan)
        lay = (lambda t: part(t, mesh, layout)) if local else (lambda t: place(t, mesh, layout))
        given, grad = lay(x.detach()).requires_grad_(), lay(seed)
        with Traffic() as forward:
            y = model(given)
        with Traffic() as backward:
            y.backward(grad)
        wanted = [expected, x.grad]
        assert_same([y, given.grad], [lay(t.detach()) for t in wanted] if local else wanted)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert_same(ours.grad, theirs.grad)
            assert getattr(ours.grad, "placements", None) == getattr(ours, "placements", None)
        with torch.no_grad(), Traffic() as inference:
            model(given)
        assert inference.activations == forward.activations
        return forward, backward

    return on_mesh(rank, mesh_shape, names)[0]


@on_every_device
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("layout", "ways"), [(None, 2), (None, 4), (R, 2)], ids=str)
def test_tensor_parallelism_takes_two_all_reduces_each_way(fused, layout, ways):
    plan = tensor_plan(fused, use_local_output=layout is None)
    for traffic in train(plan, layout, fused=fused, mesh_shape=(ways,)):
        assert (traffic.activations, traffic.others) == ({"all_reduce": 2}, [])


def test_so_it_does_beside_a_sharded_batch():
    forward, backward = train(tensor_plan(), [S0, R], mesh_shape=(2, 2))
    assert forward.activations == backward.activations == {"all_reduce": 2}
    assert not forward.others
    assert len(backward.others) == len(list(Block().parameters()))


SEQUENCE_TRAFFIC = {"all_gather_into_tensor": 2, "reduce_scatter_tensor": 2}


@on_every_device
@pytest.mark.parametrize(
    ("length", "ways", "options"),
    [
        (4, 2, {}),
        (5, 2, {"fused": True}),
        (5, 4, {}),
        (1, 2, {}),
        (5, 2, {"prepared": True}),
        (5, 2, {"prepared": True, "local": True}),
        (5, 4, {"local": True}),
    ],
    ids=str,
)
def test_sequence_parallelism_gathers_and_scatters_in_their_place(length, ways, options):
    fused, local = options.get("fused", False), options.get("local", False)
    forward, backward = train(sequence_plan(**options), S1, length, fused, (ways,), local)
    assert forward.activations == backward.activations == SEQUENCE_TRAFFIC
    assert not forward.others
    assert [shape for _, shape in backward.others] == [(WIDTH,)] * 3  # The norms' parameters.


def test_sequence_parallelism_beside_a_sharded_batch():
    forward, backward = train(sequence_plan(), [S0, S1], mesh_shape=(2, 2))
    assert forward.activations == backward.activations == SEQUENCE_TRAFFIC


def gpt2(output):
    config = transformers.GPT2Config(vocab_size=7, n_embd=6, n_head=3, n_layer=2)
    plan = {
        "h.*.attn.c_attn": ColwiseParallel(unit=2, period=6),
        "h.*.attn.c_proj": RowwiseParallel(unit=2, output_layouts=output),
        "h.*.mlp.c_fc": ColwiseParallel(),
        "h.*.mlp.c_proj": RowwiseParallel(output_layouts=output),
    }
    return transformers.GPT2Model(config), plan, "h.*.ln_?"


def llama(output):
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 2}
    sizes = {"vocab_size": 7, "hidden_size": 6, "intermediate_size": 5, "num_hidden_layers": 2}
    plan = {
        "layers.*.self_attn.[qkv]_proj": ColwiseParallel(unit=2),
        "layers.*.self_attn.o_proj": RowwiseParallel(unit=2, output_layouts=output),
        "layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "layers.*.mlp.down_proj": RowwiseParallel(output_layouts=output),
    }
    model = transformers.LlamaModel(transformers.LlamaConfig(**heads, **sizes))
    return model, plan, "layers.*.*_layernorm"


@on_every_device
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", [None, S1], ids=["tensor", "sequence"])
@pytest.mark.parametrize("build", [gpt2, llama])
@pytest.mark.sampled
def test_two_blocks_of_a_transformers_model_with_dropout(build, layout, autocast):
    batch = 1200 if autocast else 2  # Sizes count in the planner's choices.
    (model, plan, norms), (x, seed) = build(layout), here(torch.randn(2, batch, 5, 6))
    model = here(model)
    plan |= {norms: SequenceParallel()} if layout else {}

    def run(model, x):
        torch.manual_seed(1)
        with torch.autocast(device_type(), torch.bfloat16, enabled=autocast):
            y, forward = collectives(lambda: model(inputs_embeds=x).last_hidden_state)
        backward = collectives((y * seed).sum().backward)[1]
        grads = [x.grad, *(p.grad for p in model.parameters() if p.grad is not None)]
        return [y, *grads], forward, backward

    expected = run(copy.deepcopy(model), x.clone().requires_grad_())[0]

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        found, forward, backward = run(sharded, place(x, mesh, layout).requires_grad_())
        for got, wanted in zip(found, expected, strict=True):
            got = got.full_tensor() if isinstance(got, DTensor) else got
            # bfloat16 has 8 bits, and the ranks round their terms before they add them.
            assert (got - wanted).abs().max() <= (0.05 if autocast else 1e-4) * wanted.abs().max()
        if layout is None:
            assert forward == backward == {"all_reduce": 4}
        else:
            outside_layers = [n for n, _ in model.named_parameters() if "ln_" in n or "norm" in n]
            assert backward.pop("all_reduce") == len(outside_layers)
            assert forward == {"all_gather_into_tensor": 4, "reduce_scatter_tensor": 4}
            # GPT-2's table of positions is plain, so its gradient is gathered.
            assert backward == forward | {"all_gather_into_tensor": 4 + (build is gpt2)}

    on_mesh(rank)


def test_a_shared_gather_sees_a_write_and_a_change_of_mode():
    model, x = (
        nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3)).double(),
        torch.randn(2, 3, 4).double(),
    )

    def program(model, x):
        normed = model[0](x)
        with torch.no_grad():
            model[1](normed)
        before = model[1](normed)
        (grad,) = torch.autograd.grad(before.square().sum(), model[0].weight)
        normed[0].mul_(2)
        return before, grad, model[1](normed)

    def rank(mesh):
        plan = {"0": SequenceParallel(), "1": ColwiseParallel()}
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        assert_same(program(sharded, place(x, mesh, S1)), program(copy.deepcopy(model), x))

    on_mesh(rank)


@on_every_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_sequence_parallelism_with_dropout_and_recomputation(on_ranks, reentrant):
    on_ranks(recomputed, reentrant)


def recomputed(reentrant):
    mesh = init_device_mesh(device_type(), (2,))
    x = here(torch.randn(3, 5, WIDTH)).double().requires_grad_()
    plain = here(nn.Sequential(Block(), nn.Dropout(0.5)).double())
    plan = {f"0.{key}": style for key, style in sequence_plan().items()}
    sharded = parallelize_module(copy.deepcopy(plain), mesh, plan | {"1": SequenceParallel()})
    found = []
    for model, given in ((sharded, place(x, mesh, S1)), (plain, x)):
        torch.manual_seed(1)
        y = checkpoint(model, given, use_reentrant=reentrant)
        y.square().sum().backward()
        found.append([y, given.grad, *(p.grad for p in model.parameters())])
    assert_same(*found)


def compiled(compiler, prepared):
    mesh, plain = init_device_mesh(device_type(), (2,)), here(Block())
    sharded = parallelize_module(copy.deepcopy(plain), mesh, sequence_plan(prepared=prepared))
    model = torch.compile(sharded, backend=compiler, fullgraph=True)
    x = here(torch.randn(3, 5, WIDTH, requires_grad=True))
    given = place(x, mesh, S1)
    y, expected = model(given), plain(x)
    for output in (y, expected):
        output.square().mean().backward()
    assert_same([y, given.grad], [expected, x.grad])
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        assert ours.grad.placements == ours.placements
        assert_same(ours.grad, theirs.grad)


def compiled_with_autocast(compiler):
    plain, x = here(Gated(fused=False)), here(torch.randn(3, 5, WIDTH))
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(plain), init_device_mesh(device_type(), (2,)), plan)
    grads = []
    for model in (torch.compile(sharded, backend=compiler, fullgraph=True), plain):
        with torch.autocast(device_type(), torch.bfloat16):
            y = model(given := x.clone().requires_grad_())
        y.sum().backward()
        grads.append(given.grad)
    torch.testing.assert_close(*grads, atol=0.01, rtol=0.02)


@compilers("aot_eager", cuda=["aot_eager"])
def test_autocast_compiles(on_ranks, compiler, backend):
    on_ranks(compiled_with_autocast, compiler, backend=backend)


@compilers("aot_eager", cuda=["aot_eager"])
def test_sequence_parallelism_compiles(on_ranks, compiler, backend):
    on_ranks(compiled, compiler, False, backend=backend)


@compilers()
def test_prepared_inputs_compile(on_ranks, compiler, backend):
    on_ranks(compiled, compiler, True, backend=backend)
