"""Unchanged Transformers models, with a batch of 3 sharded over 2 ranks.

With SHARDWISE_PRETRAINED=1 the published weights take the place of small random models, and
`pytest -s` shows the errors.
"""

import copy
import os

import pytest
import torch
import transformers
from oracle import S0, R, here, on_every_device, on_mesh, place
from torch import nn

from dtensor import DTensor
from dtensor.debug import CommDebugMode

PRETRAINED = os.environ.get("SHARDWISE_PRETRAINED") == "1"
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}

# The class, the published name, settings for both sizes, and those of the small one.
MODELS = {
    "gpt2": (
        "GPT2LMHeadModel",
        "distilbert/distilgpt2",
        NO_DROPOUT,
        {
            "vocab_size": 50,
            "n_embd": 16,
            "n_layer": 1,
            "n_head": 2,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
    ),
    "t5": (
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        {"dropout_rate": 0.0, "decoder_start_token_id": 0},
        {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
    "vit": (
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        {},
        {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 24,
            "image_size": 32,
            "num_labels": 5,
        },
    ),
    "resnet": (
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        {},
        {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5},
    ),
}


def build(name):
    kind, published, settings, small = MODELS[name]
    cls = getattr(transformers, kind)
    if PRETRAINED:
        return cls.from_pretrained(published, **settings).train()
    return cls(cls.config_class(**settings, **small)).train()


def batch_for(name):
    if name in ("vit", "resnet"):
        side = 224 if PRETRAINED else 32
        return {"pixel_values": torch.randn(3, 3, side, side), "labels": torch.tensor([4, 0, 2])}
    ids, mask = torch.randint(1, 50, (3, 7)), torch.arange(7) < torch.tensor([[7], [4], [6]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def replicate(model, mesh):
    made = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, made.setdefault(weight, nn.Parameter(place(weight, mesh, R))))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, place(buffer, mesh, R))


def step(model, batch):
    """What one pass leaves behind, in groups of tensors."""
    output = model(**batch)
    output.loss.backward()
    return {
        "loss": [output.loss],
        "logits": [output.logits],
        "gradients": [weight.grad for weight in model.parameters()],
        "buffers": list(model.buffers()),
    }


def error(actual, expected):
    """The largest difference in a group of tensors, as a fraction of the group's largest value."""
    actual = [x.full_tensor() if isinstance(x, DTensor) else x for x in actual]
    pairs = [pair for pair in zip(actual, expected, strict=True) if pair[1].is_floating_point()]
    differences = [((a - b).abs().max().item(), b.abs().max().item()) for a, b in pairs]
    return max(d for d, _ in differences) / max(s for _, s in differences) if pairs else 0


@on_every_device
@pytest.mark.parametrize("parameters", ["plain", "replicated"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled
def test_a_sharded_batch_gives_one_process_outputs_and_gradients(name, parameters):
    model, batch = here(build(name)), {key: here(x) for key, x in batch_for(name).items()}
    tolerance = 1e-5
    if name == "resnet":
        # In float32, one process's own gradients of ResNet-50 are right to only two digits.
        model, tolerance = model.double(), 1e-10
        batch["pixel_values"] = batch["pixel_values"].double()
    expected = step(copy.deepcopy(model), batch)

    def rank(mesh):
        own = copy.deepcopy(model)
        if parameters == "replicated":
            replicate(own, mesh)
        with CommDebugMode() as mode:
            found = step(own, {key: place(value, mesh, S0) for key, value in batch.items()})
        assert not mode.get_last_resort_counts()
        assert set(mode.get_comm_counts()) == {"all_reduce"}
        assert found["logits"][0].placements == (S0,)
        assert all(isinstance(g, DTensor) == (parameters != "plain") for g in found["gradients"])
        with torch.no_grad():
            return {group: error(found[group], expected[group]) for group in expected}

    for errors in on_mesh(rank):
        print(name, parameters, {group: f"{value:.1e}" for group, value in errors.items()})
        assert all(value < tolerance for value in errors.values())
