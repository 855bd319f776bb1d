"""PyTorch's own attention and transformer modules, on their fused path and off it."""

import copy

import pytest
import torch
from compiling import compilers
from oracle import S0, R, assert_same, device_type, here, on_every_device, on_mesh, place
from torch import nn

import dtensor
from dtensor import Shard, ShardingError, init_device_mesh
from dtensor.debug import CommDebugMode
from dtensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    ShardParameters,
    fully_shard,
    parallelize_module,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.filterwarnings("ignore:enable_nested_tensor is True"),
    pytest.mark.filterwarnings("ignore:Converting mask without torch.bool"),
]

WIDTH, HEADS, BATCH, LENGTH = 8, 4, 3, 5
THIRDS = Shard(0, unit=WIDTH // HEADS, period=WIDTH)
ATTENTION = ShardParameters(
    {"in_proj_weight": THIRDS, "in_proj_bias": THIRDS, "out_proj.weight": Shard(1, unit=2)},
    output_layouts=R,
)
PADDING = torch.arange(LENGTH) >= torch.tensor([[4], [2], [3]])
HOLES = torch.tensor([[0, 1, 0, 0, 1], [1, 1, 1, 1, 1], [1, 0, 0, 0, 0]]).bool()
FUTURE = torch.ones(LENGTH, LENGTH).triu(1).bool()
BY_HEAD = (torch.arange(BATCH * HEADS * LENGTH**2) % 7 == 0).view(-1, LENGTH, LENGTH)


def plan_for(model, parts=("attn", "linear")):
    styles = {"attn": ATTENTION, "linear1": ColwiseParallel(), "linear2": RowwiseParallel()}
    return {
        name: style
        for name, _ in model.named_modules()
        for ending, style in styles.items()
        if name.endswith(ending) and ending.startswith(parts)
    }


def randomized(model):
    for parameter in model.parameters():  # Biases start as zeros, and all layers alike.
        nn.init.normal_(parameter, std=0.5)
    return here(model.double())


def encoder(**options):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 7, **{"batch_first": True, **options})
    return randomized(nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH))).eval()


def sequences(length=LENGTH, batch_first=True):
    shape = (BATCH, length) if batch_first else (length, BATCH)
    return here(torch.randn(*shape, WIDTH, dtype=torch.float64))


def counted(call):
    with CommDebugMode() as mode:
        result = call()
    assert not mode.get_last_resort_counts()
    return result, dict(mode.get_comm_counts())


def evaluate(model, plan, call, ways=2, mode=torch.no_grad):
    """Compare with one device, and return the collectives of a call."""
    with mode():
        expected = call(model)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        with mode():
            first, counts = counted(lambda: call(sharded))
            for found in (first, call(sharded), call(sharded)):
                assert_same(found, expected)
                tensors = found if isinstance(found, tuple) else [found]
                assert all(x is None or type(x) is torch.Tensor for x in tensors)
        return counts

    return on_mesh(rank, (ways,))[0]


ENCODER_MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": PADDING},
    "an empty sequence": {"src_key_padding_mask": PADDING | torch.tensor([[0], [1], [0]]).bool()},
    "holes": {"src_key_padding_mask": HOLES},
    "causal": {"mask": FUTURE, "is_causal": True},
    "both": {"mask": BY_HEAD, "src_key_padding_mask": PADDING},
    "finite": {"mask": FUTURE.double() / 2},
}


NESTED = dict.fromkeys(("padding", "an empty sequence"), pytest.mark.real_gpu("nested tensors"))


@on_every_device
@pytest.mark.parametrize(
    "masks", [pytest.param(name, marks=NESTED.get(name, ())) for name in ENCODER_MASKS]
)
@pytest.mark.parametrize(
    ("options", "ways", "mode"),
    [
        ({}, 2, torch.no_grad),
        ({"activation": "gelu"}, 3, torch.inference_mode),
        ({"norm_first": True}, 2, torch.no_grad),
    ],
    ids=["relu", "gelu", "norm first"],
)
def test_an_encoder_evaluates_with_two_all_reduces_a_layer(masks, options, ways, mode):
    model, x = encoder(**options), sequences()
    given = {name: here(m) if torch.is_tensor(m) else m for name, m in ENCODER_MASKS[masks].items()}
    counts = evaluate(model, plan_for(model), lambda m: m(x, **given), ways, mode)
    assert counts == {"all_reduce": 4}


@pytest.mark.parametrize("part", ["attn", "linear"])
def test_an_encoder_that_is_sharded_in_part(part):
    model, x = encoder(), sequences()
    counts = evaluate(model, plan_for(model, (part,)), lambda m: m(x, None, PADDING))
    assert counts == {"all_reduce": 2}


def test_a_hook_turns_only_the_fused_layer_off():
    model, x = encoder(), sequences()
    model.layers[0].register_forward_hook(lambda *_: None)
    evaluate(model, plan_for(model), lambda m: m(x, None, PADDING))


@pytest.mark.parametrize("padding", [None, PADDING, HOLES], ids=["none", "padding", "holes"])
def test_an_encoder_on_a_sharded_batch(padding):
    model, x = encoder().requires_grad_(False), sequences()

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh["tp"], plan_for(model))
        mask = padding if padding is None else place(padding, mesh, [S0, R])
        found, counts = counted(lambda: sharded(place(x, mesh, [S0, R]), None, mask))
        assert_same(found, model(x, None, padding))
        assert padding is not None or (counts, found.placements) == ({"all_reduce": 4}, (S0, R))

    on_mesh(rank, (2, 2), ("dp", "tp"))


def test_a_fully_sharded_encoder():
    model, x = encoder(), sequences()

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh["tp"], plan_for(model))
        for module in (*sharded.layers, sharded):
            fully_shard(module, mesh=mesh["dp"])
        own = x + mesh.get_local_rank("dp")
        with torch.no_grad():
            assert_same(sharded(own, None, PADDING), model(own, None, PADDING))

    on_mesh(rank, (2, 2), ("dp", "tp"))


def test_a_nested_batch_has_no_sequence_to_split():
    model, x = encoder(), sequences()

    def rank(mesh):
        plan = {"layers.*.norm1": SequenceParallel()}
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        with torch.no_grad(), pytest.raises(ShardingError, match="enable_nested_tensor=False"):
            sharded(x, None, PADDING)

    on_mesh(rank)


ATTENTION_MASKS = {
    "none": {},
    "holes": {"key_padding_mask": HOLES},
    "both": {"attn_mask": FUTURE, "key_padding_mask": PADDING},
    "by head": {"attn_mask": BY_HEAD},
}
WEIGHTS = [
    ({"need_weights": False}, {"all_reduce": 1}),
    ({}, {"all_reduce": 2}),
    ({"average_attn_weights": False}, {"all_reduce": 1, "all_gather_into_tensor": 1}),
]


@on_every_device
@pytest.mark.parametrize("masks", ATTENTION_MASKS)
@pytest.mark.parametrize(("weights", "sent"), WEIGHTS, ids=["none", "mean", "each"])
def test_attention_evaluates_by_head(masks, weights, sent):
    model, x = randomized(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)).eval(), sequences()
    given = weights | {name: here(mask) for name, mask in ATTENTION_MASKS[masks].items()}
    assert evaluate(model, ATTENTION, lambda m: m(x, x, x, **given)) == sent


@pytest.mark.parametrize(("weights", "sent"), WEIGHTS, ids=["none", "mean", "each"])
def test_attention_on_a_nested_batch(weights, sent):
    model = randomized(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)).eval()
    x = torch.nested.nested_tensor([row[:n] for row, n in zip(sequences(), (4, 2, 3), strict=True)])

    def call(model):
        output, scores = model(x, x, x, **weights)
        return *output.unbind(), scores

    assert evaluate(model, ATTENTION, call) == sent


def train(model, plan, call, *inputs, ways=2):
    """Compare a step with one device's, and return the collectives of each pass."""

    def step(model):
        leaves = [x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        output, forward = counted(lambda: call(model, *leaves))
        backward = counted(output.sin().sum().backward)[1]
        return [output, *(x.grad for x in (*leaves, *model.parameters()))], forward, backward

    expected = step(copy.deepcopy(model))[0]

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan)
        for _ in range(2):
            found, *counts = step(sharded)
            assert_same(found, expected)
            sharded.zero_grad()
        return counts

    return on_mesh(rank, (ways,))[0]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("sources", [(0, 0, 0), (0, 1, 1), (0, 1, 2)], ids=str)
@pytest.mark.parametrize(("need_weights", "ways"), [(False, 2), (True, 3)])
@pytest.mark.sampled
def test_attention_trains_by_head(batch_first, sources, need_weights, ways):
    model = randomized(nn.MultiheadAttention(WIDTH, HEADS, 0.3, batch_first=batch_first))
    inputs = [sequences(4 if i < max(sources) and not i else 5, batch_first) for i in {*sources}]

    def call(model, *inputs):
        return model(*(inputs[i] for i in sources), PADDING, need_weights)[0]

    forward, backward = train(model, ATTENTION, call, *inputs, ways=ways)
    assert forward == {"all_reduce": 1 + need_weights}
    assert backward == {"all_reduce": len(inputs)}


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.sampled(1)
def test_a_whole_transformer(batch_first):
    model = randomized(nn.Transformer(WIDTH, HEADS, 1, 2, 7, batch_first=batch_first))
    source, target = sequences(LENGTH, batch_first), sequences(4, batch_first)
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}

    def call(model, source=source, target=target):
        return model(source, target, tgt_mask=FUTURE[:4, :4], **masks)

    forward, backward = train(model, plan_for(model), call, source, target)
    assert forward == {"all_reduce": 2 + 2 * 3}
    assert backward == {"all_reduce": 2 + 2 * 3 + 1}  # The layers share that of the memory.
    assert evaluate(model.eval(), plan_for(model), call) == forward


@pytest.mark.parametrize("padding", [None, PADDING], ids=["none", "padding"])
def test_a_captured_encoder(padding):
    model, inputs = encoder(norm_first=padding is not None), [sequences() for _ in range(4)]

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(model), mesh, plan_for(model))
        captured = dtensor.capture(sharded)
        with torch.no_grad():
            for turn, x in enumerate(inputs):
                mask = padding if padding is None else padding.roll(turn, 0)
                assert_same(captured(x, None, mask), model(x, None, mask))

    on_mesh(rank)


@compilers("aot_eager")
def test_a_compiled_encoder(on_ranks, compiler, backend):
    on_ranks(compiled_encoder, compiler, backend=backend)


def compiled_encoder(compiler):
    torch.manual_seed(0)
    model, x, mesh = encoder(), sequences(), init_device_mesh(device_type(), (2,))
    sharded = parallelize_module(copy.deepcopy(model), mesh, plan_for(model))
    compiled = torch.compile(sharded, backend=compiler, fullgraph=True)
    with torch.no_grad():
        assert_same(compiled(x), model(x))
    for module in (compiled, model):
        module(x).sin().sum().backward()
    assert_same([p.grad for p in sharded.parameters()], [p.grad for p in model.parameters()])
