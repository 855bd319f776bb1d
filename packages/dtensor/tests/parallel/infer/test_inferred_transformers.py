"""Inferred plans for unchanged Transformers models, against one process.

With SHARDWISE_PRETRAINED=1 the published weights take the place of small random models, and
`pytest -s` shows the figures.
"""

import copy
import os

import pytest
import torch
import transformers
from inferring import counting_inside, largest_error, share_sharded
from oracle import on_mesh
from sharded_types import outcome_of
from torch import nn

from dtensor.parallel import infer_plan, parallelize_module

PRETRAINED = os.environ.get("SHARDWISE_PRETRAINED") == "1"
SMALL = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 6, "vocab_size": 101}
SMALL |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "intermediate_size": 50}

# The class, the published name, and the settings of the small one.
NAMED = {
    "llama": (
        "LlamaForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    ),
    "gpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2", {}),
    "t5": (
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        {"d_kv": 4, "d_ff": 50, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
    "bert": ("BertForMaskedLM", "google-bert/bert-base-uncased", {}),
    "vit": ("ViTForImageClassification", "google/vit-base-patch16-224", {"image_size": 32}),
}
GROUPED = {"num_key_value_heads": 3, "head_dim": 6}
# The settings of other causal models, and whether all their blocks' weights can be sharded.
OTHERS = {
    "phi3": (GROUPED, True),
    "gpt_neox": ({"hidden_size": 48}, True),
    "qwen3": (GROUPED, True),
    "gemma2": (GROUPED, True),
    "bloom": ({}, True),
    "opt": ({"ffn_dim": 50, "word_embed_proj_dim": 36}, True),
    "gptj": ({"rotary_dim": 4}, True),
    "mpt": ({}, True),
    "codegen": ({"rotary_dim": 4, "num_attention_heads": 12, "hidden_size": 72}, True),
    "mistral": ({"num_key_value_heads": 1, "head_dim": 6}, False),
    "mixtral": (GROUPED | {"intermediate_size": 48, "hidden_size": 48}, True),
}


def batch_for(model):
    if model.main_input_name == "pixel_values":
        side = model.config.image_size
        return {"pixel_values": torch.randn(2, 3, side, side), "labels": torch.tensor([1, 0])}
    ids, mask = torch.randint(1, 100, (2, 7)), torch.arange(7) < torch.tensor([[7], [4]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def blocks_of(model):
    """Each block, with the number of attentions and MLPs in it."""
    lists = {n: m for n, m in model.named_modules() if isinstance(m, nn.ModuleList)}
    stacks = [n for n in lists if not any(n.startswith(f"{other}.") for other in lists)]
    return [(block, 2 + n.startswith("decoder")) for n in stacks for block in lists[n]]


def run(model, batch):
    torch.manual_seed(1)
    output = model(**batch)
    output.loss.backward()
    used = [p for p in model.parameters() if p.grad is not None]
    return {"outputs": [output.logits], "loss": [output.loss], "gradients": [p.grad for p in used]}


def check(model, ranks, least_share=0.9):
    batch = batch_for(model)
    expected = run(copy.deepcopy(model), batch)
    with torch.device("meta"):
        plan = infer_plan(type(model)(model.config), ranks, (), batch)

    def rank(mesh):
        own = parallelize_module(copy.deepcopy(model), mesh, plan, src_data_rank=None)
        blocks, pairs = zip(*blocks_of(own), strict=True)
        with counting_inside(blocks) as counts:
            found = run(own, batch)
        assert counts == [{"all_reduce": number} for number in pairs]
        errors = {group: largest_error(found[group], expected[group]) for group in expected}
        return share_sharded(blocks), errors

    for share, errors in on_mesh(rank, (ranks,)):
        print(f"{share:.1%} sharded", {group: f"{value:.1e}" for group, value in errors.items()})
        assert share >= least_share
        assert all(error < (1e-4 if PRETRAINED else 1e-5) for error in errors.values()), errors
    return plan


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.exhaustive), 3])
@pytest.mark.sampled(3)
def test_outputs_gradients_and_collectives(name, ranks):
    kind, published, settings = NAMED[name]
    cls = getattr(transformers, kind)
    if PRETRAINED:
        model = cls.from_pretrained(published, dtype=torch.float32)
    else:
        model = cls(cls.config_class(**SMALL | settings))
    plan = check(model.train(), ranks)
    if name != "vit":
        names = {module: path for path, module in model.named_modules()}
        assert repr(plan[names[model.get_output_embeddings()]]) == "ColwiseParallel()"


@pytest.mark.exhaustive
@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("name", OTHERS)
def test_other_causal_models(name, attention):
    settings, is_all_sharded = OTHERS[name]
    config = transformers.AutoConfig.for_model(name, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    check(model.train(), 3, 0.9 if is_all_sharded else 0.8)


# A slice of `nox -s models`, with the collectives of a block.
@pytest.mark.parametrize(
    ("kind", "ranks", "collectives"),
    [
        ("qwen3_moe", 4, 2),
        ("deepseek_v3", 2, 2.25),
        ("gpt_oss", 3, 2),
        ("llama4_text", 2, 3),
        ("olmo2", 2, 4),
        ("falcon", 2, 3),
        ("mamba", 2, 2),
        ("bamba", 2, 4),
        ("qwen3_next", 2, 3),
        ("bart", 2, 2),
    ],
)
@pytest.mark.sampled(3)
def test_todays_models(kind, ranks, collectives):
    outcome = outcome_of(kind, ranks)
    assert outcome.verdict == "passed", outcome.note
    assert outcome.share > 0.9
    assert outcome.collectives == collectives
