"""Tries our safetensors functions against `save_pretrained`, on a tiny model of each type.

`python model_types.py` sweeps all causal and image-text types, or those that are named. It fails
unless `load_safetensors` gives a sharded meta model the saved values, and `save_safetensors` then
writes the same names and values.
"""

import argparse
import copy
import gc
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers.models.auto import modeling_auto

import funcol
from dtensor import DTensor, Shard, distribute_tensor, init_device_mesh
from dtensor.checkpoint import load_safetensors, save_safetensors

RANKS = 3
MOST_ELEMENTS = 150_000_000
CLASSES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# The most that a setting may be, by how its name ends. The models are built, but never run.
HEADS = {"heads": 2, "_head": 2, "head_dim": 16, "d_kv": 16, "kv_channels": 16, "n_groups": 1}
WIDTHS = dict.fromkeys(("hidden_size", "d_model", "n_embd", "embed_dim", "hidden_dim"), 32)
WIDTHS |= dict.fromkeys(("base_channels", "adapter_in_dim", "adapter_out_dim"), 32)
INNER = dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "n_inner", "ffn_hidden_size"), 24)
INNER |= {"_rank": 8, "experts": 4, "experts_per_tok": 2, "n_group": 1, "topk_group": 1}
TABLES = {
    "codebook_size": 16,
    "vocab_size": 300,
    "position_embeddings": 64,
    "n_positions": 64,
    "per_layer_input": 300,
}
DEPTHS = dict.fromkeys(("hidden_layers", "coder_layers", "n_layer", "depth"), 4)
# Not every configuration is sound with all of these, so each attempt changes fewer.
ATTEMPTS = (
    INNER | TABLES | WIDTHS | HEADS | DEPTHS,
    INNER | TABLES | WIDTHS | HEADS,
    INNER | TABLES | WIDTHS | DEPTHS,
    INNER | TABLES | DEPTHS,
    INNER | TABLES,
    INNER | DEPTHS,
    DEPTHS,
)

MAMBA = {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_ssm": 64}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What the defaults leave out, or what must fit the shrunk sizes, by the class of the configuration.
SETTINGS = {
    **dict.fromkeys(("Bamba", "FalconH1", "GraniteMoeHybrid"), MAMBA),
    **{name: {"head_dim": 16} for name in ("HunYuanDenseV1", "HunYuanMoEV1", "HunYuanVLText")},
    "Apertus1p5": {"image_token_offset": 100, "audio_token_offset": 116},
    "Chameleon": {"vocabulary_map": {"<image>": 3}},
    "CohereCompassText": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [4, 2, 2]}}
    },
    "DbrxAttention": {"rope_theta": 1e4},
    "DeepseekOcr2Text": EXPERTS | {"mlp_layer_types": ["dense", "sparse"] * 2},
    "DiffusionGemmaText": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    "Dots1": EXPERTS,
    "Emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "Ernie4_5_VLMoeText": {"moe_intermediate_size": [24, 8], "hidden_size": 256},
    "Granite4Vision": {"downsample_rate": "4/8", "deepstack_layer_map": [[-1, 0]]},
    "InklingVision": {"n_layers": 2, "patch_size": 4},
    "Kolibri1_1": {"index_layers": [], "kv_source_layers": [0, 1, 2, 3]},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"] * 2},
    "Mamba2": {"head_dim": 32},
    "Ministral": {"head_dim": 16},
    "Nemotron": {"head_dim": 16, "num_key_value_heads": 2},
    "Qwen4ExpText": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "Reformer": {"is_decoder": True, "axial_pos_embds": False},
    "XLM": {"emb_dim": 32},
}
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
ARGUMENTS = {
    "Gemma4AssistantForCausalLM": {"text_config": {"model_type": "gemma4_text"} | ASSISTANT}
}


def shrink(config, limits, settings=None):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, limits, settings)
        elif type(value) is int:
            most = [limit for end, limit in limits.items() if name.endswith(end)]
            vars(config)[name] = min([value, *most, *[1] * name.endswith("pad_token_id")])
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == layers:
            vars(config)[name] = value[: config.num_hidden_layers]
    kind = type(config).__name__.removesuffix("Config")
    vars(config).update(SETTINGS.get(kind, {}) | (settings or {}).get(kind, {}))


def tiny(class_name, folder):
    """A model in which no two weights are alike, saved to `folder`; and one like it on meta."""
    cls, failure = getattr(transformers, class_name), None
    for limits in ATTEMPTS:
        try:
            shrink(config := cls.config_class(**ARGUMENTS.get(class_name, {})), limits)
            with torch.device("meta"):
                blank = cls(copy.deepcopy(config))
            if (elements := sum(t.numel() for t in blank.state_dict().values())) > MOST_ELEMENTS:
                raise MemoryError(f"it has {elements} elements")
            plain = cls(config)
            for name, parameter in plain.named_parameters():
                if name not in (plain._keys_to_ignore_on_save or ()):
                    parameter.data.random_(1 << 16 if parameter.is_floating_point() else 2)
            plain.save_pretrained(folder)
            return plain, blank
        except Exception as error:
            failure = failure or error
    raise LookupError(f"{type(failure).__name__}: {failure}")


def shard(model, mesh):
    """Split each parameter along another dimension, so that parts cut across every seam."""
    made = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.ndim and not isinstance(old, DTensor):
                if old not in made:
                    new = distribute_tensor(old.detach(), mesh, [Shard(len(made) % old.ndim)])
                    made[old] = nn.Parameter(new, old.requires_grad)
                setattr(module, name, made[old])
    return model


def contents(model):
    named = (*model.state_dict().items(), *model.named_buffers())
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in named}


def compare(plain, blank, folder):
    def rank():
        model = shard(blanks[funcol.get_rank()], init_device_mesh("cpu", (RANKS,)))
        assert load_safetensors(model, folder) == ([], [])
        torch.testing.assert_close(contents(model), contents(plain), rtol=0, atol=0)
        save_safetensors(model, folder / "ours")

    blanks = [copy.deepcopy(blank) for _ in range(RANKS)]
    funcol.simulate(rank, RANKS)
    ours, theirs = (load_file(path / "model.safetensors") for path in (folder / "ours", folder))
    assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def verdict(class_name):
    with tempfile.TemporaryDirectory() as folder:
        try:
            models = tiny(class_name, folder)
        except LookupError as error:
            return "not built", error
        try:
            compare(*models, Path(folder))
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {error}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="such as mixtral; by default all")
    wanted = parser.parse_args().types
    kinds = {name: kind for names in CLASSES.values() for kind, name in names.items()}
    if unknown := set(wanted).difference(*CLASSES.values()):
        parser.error(f"Transformers has no causal or image-text type {min(unknown)!r}.")
    if wanted:
        kinds = {
            names[kind]: kind for kind in wanted for names in CLASSES.values() if kind in names
        }
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for class_name, kind in kinds.items():
        torch.manual_seed(0)
        outcome, reason = verdict(class_name)
        counts[outcome] += 1
        print(f"{kind} ({class_name}): {outcome}", *str(reason)[:400].split(), flush=True)
        gc.collect()
    print(f"Transformers {transformers.__version__}: {dict(counts)}")
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
