"""`from_pretrained(capture=True)` beside Transformers' own model, in one plain process."""

import copy
import gc
import io
import threading
import warnings

import captured_types
import pytest
import torch
import transformers
from model_types import CLASSES
from oracle import here, on_every_device, whole
from pretrained import MODELS, mesh_of, plain
from torch.testing import assert_close

import funcol
from dtensor import CaptureWarning
from dtensor.huggingface import from_pretrained

PROMPTS = torch.tensor([[5, 17, 42, 8, 23], [0, 0, 61, 3, 30]])
TYPES = """
    llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt_neox gpt_bigcode falcon bloom opt
    olmo2 cohere starcoder2 stablelm granite mixtral deepseek_v3 mamba2 jamba bart
"""
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
    "hidden states": {"output_hidden_states": True},
}


def generate(model, ids=PROMPTS, tokens=7, **options):
    torch.manual_seed(1)
    ids = here(ids)
    return model.generate(
        ids,
        attention_mask=ids.ne(0).long(),
        max_new_tokens=tokens,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_alike(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def states_of(cache):
    parts = [
        getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")
    ]
    return [
        (whole(x.keys), whole(x.values), int(x.get_seq_length()))
        for part in parts
        for x in part.layers
    ]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.exhaustive] * (i % 3 > 0))
        for i, kind in enumerate(TYPES.split())
    ],
)
@pytest.mark.sampled(3)
def test_each_architecture_has_one_processs_tokens_on_two_ranks(kind):
    assert captured_types.verdict(CLASSES["causal"][kind], 2) == ("captured", "")


@on_every_device
@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("llama", mode) for mode in MODES),
        ("gpt2", "greedy"),
        ("t5", "greedy"),
        ("t5", "beams"),
        ("mistral", "beams"),
    ],
)
@pytest.mark.sampled(4)
def test_generate_has_the_same_tokens_scores_and_cache(folder_of, kind, mode):
    expected = generate(plain(folder_of(kind)), **MODES[mode])

    def rank():
        model = from_pretrained(folder_of(kind), mesh_of({"tp": 2}), capture=True)
        assert_alike(found := generate(model, **MODES[mode]), expected)
        assert_close(
            states_of(cache_of(found)), states_of(cache_of(expected)), rtol=1e-4, atol=1e-4
        )
        return model.forward.counts

    assert funcol.simulate(rank, 2) == [(1, 5, 0, 1)] * 2


def test_a_rank_with_no_key_head_replays_too(folder_of):
    expected = generate(plain(folder_of("llama")))

    def rank():
        model = from_pretrained(folder_of("llama"), capture=True)
        assert_alike(generate(model), expected)
        return model.forward.counts.replays

    assert funcol.simulate(rank, 4) == [5] * 4


@pytest.mark.parametrize("kind", ["llama", "mistral", "t5"])
@pytest.mark.sampled(2)
def test_any_prompt_and_a_cache_that_grows_take_few_traces(folder_of, kind):
    options = {} if kind == "t5" else {"max_position_embeddings": 2048}
    model, theirs = (
        from_pretrained(folder_of(kind), capture=True, **options),
        plain(folder_of(kind), **options),
    )
    lengths = [(length, 3) for length in (1, 2, 3, 9, 40, 63)]
    lengths += [(5, 270)] if kind == "t5" else [(245, 300), (600, 3)]
    for length, tokens in lengths:
        ids = torch.randint(3, 100, (1, length))
        assert_alike(
            found := generate(model, ids, tokens), expected := generate(theirs, ids, tokens)
        )
        assert_close(
            states_of(cache_of(found)), states_of(cache_of(expected)), rtol=1e-4, atol=1e-4
        )
    assert model.forward.counts.traces == {"llama": 3, "mistral": 3, "t5": 2}[kind]
    assert model.forward.counts.eager_calls == 0


def test_the_last_positions_of_a_table_can_be_used(folder_of):
    ids = torch.randint(3, 100, (1, MODELS["gpt2"][1]["max_position_embeddings"] - 4))
    found = generate(from_pretrained(folder_of("gpt2"), capture=True), ids, 5)
    assert_alike(found, generate(plain(folder_of("gpt2")), ids, 5))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@torch.no_grad()
def test_a_loop_of_ones_own_may_do_anything_with_its_cache(folder_of, kind):
    def loop(model):
        output = model(PROMPTS + 3)
        name = next(name for name, value in output.items() if value is cache_of(output))
        cache, found = output[name], []

        def step(tokens=1):
            batch = len(found[-1]) if found else 2
            found.append(model(torch.full((batch, tokens), 7 + len(found)), **{name: cache}).logits)

        step(), step()
        kept = cache.layers[0].keys
        step(3), step(), step()
        torch.save(cache, file := io.BytesIO())
        earlier, cache = cache, copy.deepcopy(cache)
        step(), step()
        cache.layers[1].keys = cache.layers[1].keys * 2
        step()
        cache.reorder_cache(torch.tensor([1, 0]))
        step()
        if kind == "llama":
            cache.crop(-3)
        step()
        cache = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        step()
        return found, kept, states_of(earlier), states_of(cache)

    model = from_pretrained(folder_of(kind), capture=True)
    assert_close(loop(model), loop(plain(folder_of(kind))), rtol=1e-4, atol=1e-4)
    assert model.forward.counts == (1, 9, 0, 1)


@pytest.mark.parametrize("way", ["inference", "autocast", "after autocast", "dropout", "empty row"])
@torch.no_grad()
def test_a_cache_goes_on_under_other_modes(folder_of, way):
    def steps(model):
        def cast():
            return torch.autocast("cpu", torch.bfloat16)

        first = {"inference": torch.inference_mode, "after autocast": cast}.get(way, torch.no_grad)
        with first():
            output = generate(model, tokens=3)
        name = next(name for name, value in output.items() if value is cache_of(output))
        mask = torch.ones_like(output.sequences)
        mask[1] = way != "empty row"
        model.transformer.h[0].train(way == "dropout")
        with cast() if way == "autocast" else torch.no_grad():
            return model(
                output.sequences[:, -1:], attention_mask=mask, **{name: output[name]}
            ).logits

    options = {"attn_implementation": "eager"}
    found = steps(from_pretrained(folder_of("gpt2"), capture=True, **options))
    tolerance = 0.1 if "autocast" in way else 1e-4
    assert_close(found, steps(plain(folder_of("gpt2"), **options)), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("is_empty", [False, True])
@torch.no_grad()
def test_an_encoders_part_of_the_cache_may_be_written_to(folder_of, is_empty):
    def steps(model):
        mask = PROMPTS.ne(0) * torch.tensor([[1], [not is_empty]])
        given = {"attention_mask": mask, "encoder_outputs": model.encoder(PROMPTS, mask)}
        output = model(decoder_input_ids=PROMPTS, **given)
        given |= {name: value for name, value in output.items() if value is cache_of(output)}
        for _ in range(3):
            yield model(decoder_input_ids=PROMPTS[:, :1], **given).logits
            cache_of(output).cross_attention_cache.layers[0].values.mul_(0.5)

    found = [*steps(model := from_pretrained(folder_of("t5"), capture=True))]
    assert_close(found, [*steps(plain(folder_of("t5")))], rtol=1e-4, atol=1e-4)
    assert model.forward.counts.replays == 2


def test_training_adapters_copies_and_threads_come_after_capturing(folder_of):
    peft = pytest.importorskip("peft")
    ours, theirs = from_pretrained(folder_of("llama"), capture=True), plain(folder_of("llama"))
    assert_alike(generate(ours), generate(theirs))
    for model in (ours, theirs):
        model(PROMPTS, labels=PROMPTS).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_alike(generate(ours), expected := generate(theirs))
    assert_alike(generate(twin := copy.deepcopy(ours)), expected)
    assert (ours.forward.counts.traces, twin.forward.counts.traces) == (1, 1)
    thread = threading.Thread(target=generate, args=[ours])
    thread.start(), thread.join()
    assert ours.forward.counts[:2] == (1, 17)
    adapted = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval())
    assert_alike(*map(generate, adapted))
    with adapted[0].disable_adapter():
        assert_alike(generate(adapted[0]), expected)
    assert ours.forward.counts[:2] == (3, 27)


def test_attention_weights_and_a_hook_that_logs_are_as_in_eager_code(folder_of):
    found = []
    for load in (lambda *args, **kwargs: from_pretrained(*args, **kwargs, capture=True), plain):
        model, log = load(folder_of("llama"), attn_implementation="eager"), []
        weights = generate(model, output_attentions=True).attentions
        model.model.norm.register_forward_hook(lambda *call, log=log: log.append(call[-1]))
        with warnings.catch_warnings(record=True, action="always") as said:
            generate(model)
        found.append((weights, log, [str(each.message) for each in said]))
    assert_close(found[0][:2], found[1][:2], rtol=1e-4, atol=1e-4)
    (message,) = found[0][2]
    assert message.startswith("A decoding step of LlamaForCausalLM runs eagerly. It changes a list")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_model_that_counts_its_keys_is_not_captured(folder_of, dtype):
    class Counting(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
            width = attention_mask.shape[1]
            positions = torch.arange(width - input_ids.shape[1], width)[None]
            return super().forward(input_ids, attention_mask, positions, **kwargs)

    with pytest.warns(CaptureWarning, match="room to spare changes its results"):
        model = from_pretrained(folder_of("llama"), auto_class=Counting, dtype=dtype, capture=True)
    assert "forward" not in vars(model)
    assert generate(from_pretrained(folder_of("llama"), dtype=dtype, capture=True)).logits


def test_other_models_and_meshes_say_why_they_stay_eager(folder_of):
    with pytest.warns(CaptureWarning, match="generates no tokens"):
        from_pretrained(folder_of("vit"), capture=True)
    folder = folder_of("llama")
    with pytest.warns(CaptureWarning, match="fully_shard"):
        funcol.simulate(lambda: from_pretrained(folder, mesh_of({"dp": 2}), capture=True), 2)


def test_a_finished_generation_leaves_no_cache_behind(folder_of):
    def caches():
        return [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (2, 3, 64, 4)]

    model = from_pretrained(folder_of("llama"), capture=True)
    generate(model)
    gc.collect()
    gc.disable()
    try:
        output = generate(model)
        assert len(caches()) == 6
        del output
        assert not caches()
    finally:
        gc.enable()
