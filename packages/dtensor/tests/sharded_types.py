"""Shards a small model of each of Transformers' causal types by its inferred plan.

`python sharded_types.py` sweeps them all and rewrites the table of docs/models.md; or tries those
that are named. It fails if one raises, takes the last resort on a weight, or gives other scores or
gradients than one process; or if too few of them have nine tenths of their blocks sharded.
"""

import argparse
import contextlib
import copy
import gc
import math
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from inferring import counting_inside, largest_error, share_sharded
from model_types import ARGUMENTS, CLASSES, DEPTHS, HEADS, INNER, TABLES, WIDTHS, shrink
from oracle import on_mesh
from torch.nn.functional import cross_entropy

from dtensor._api.module_names import numberless
from dtensor._moves.events import CommEvent, listening
from dtensor.huggingface._plans import blocks_of
from dtensor.parallel import infer_plan, parallelize_module

PAGE, TABLE = Path(__file__).parents[3] / "docs/models.md", "<!-- Written by the sweep -->"
MOST_ELEMENTS, TOLERANCE, GOOD_SHARE, GOOD_TYPES = 30_000_000, 1e-4, 0.9, 0.85

# Near the proportions of published models, which decide how much of a block its norms are.
HEADS = dict.fromkeys(HEADS, 16) | {"heads": 4, "_head": 4, "key_value_heads": 2, "n_groups": 2}
WIDTHS = dict.fromkeys(WIDTHS, 64)
INNER = INNER | {name: 192 for name, most in INNER.items() if most == 24}
INNER |= {"moe_intermediate_size": 64, "_rank": 16, "chunk_size": 8, "state_size": 8, "d_state": 8}
ATTEMPTS = (
    INNER | TABLES | WIDTHS | HEADS | DEPTHS,
    INNER | TABLES | WIDTHS | HEADS,
    INNER | TABLES | WIDTHS | DEPTHS,
    INNER | TABLES | DEPTHS,
)
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_ssm": 128, "mamba_n_groups": 1}
ROUTING = {"num_expert_group": 1, "num_experts_per_token": 2}
HYBRID = ["linear_attention", "hybrid"] * 2
# Over those of model_types.py: what must also fit for the model to run.
SETTINGS = {
    **dict.fromkeys(("Bamba", "FalconH1", "GraniteMoeHybrid"), MAMBA),
    **{name: {"rotary_dim": 8} for name in ("CodeGen", "GPTJ")},
    **{name: ROUTING | {"num_key_value_heads": 4} for name in ("BailingHybrid", "KimiLinear")},
    **{name: {"num_codebooks": 1} for name in ("MusicgenDecoder", "MusicgenMelodyDecoder")},
    "Blt": {"encoder_hash_byte_group_vocab": 100},
    **{name: {"hidden_size_global": 128} for name in ("BltLocalEncoder", "BltLocalDecoder")},
    "BltGlobalTransformer": {"hidden_size": 128, "head_dim": 32, "encoder_cross_output_size": 128},
    "DbrxAttention": {"clip_qkv": 8},
    "DeepseekV2": {"num_key_value_heads": 4, "num_experts_per_tok": 2},
    "Ernie4_5_Moe": {"moe_k": 2},
    "Gemma3nText": {"num_kv_shared_layers": 0, "intermediate_size": [192] * 4},
    "LongcatFlash": {"qk_head_dim": 32, "num_key_value_heads": 4, "num_layers": 2}
    | {"zero_expert_num": 2, "moe_topk": 2},
    # Its dropout takes seeds from the operating system, so no two runs agree.
    "Reformer": dict.fromkeys(("hidden_dropout_prob", "local_attention_probs_dropout_prob"), 0.0),
    "Xmod": {"default_language": "en_XX"},
    "Zamba": {"layers_block_type": HYBRID, "attention_hidden_size": 128, "attention_head_dim": 32},
    "Zamba2": {"layers_block_type": HYBRID, "hybrid_layer_ids": [1, 3], "mamba_headdim": 32}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "xLSTM": {"embedding_dim": 64, "num_blocks": 4, "mode": "train", "chunk_size": 7},
}


class Outcome(NamedTuple):
    verdict: str
    note: str = ""
    share: float = 0
    collectives: float = 0


def step(model):
    """The scores and the gradients of a training step, with dropout and padding."""
    torch.manual_seed(1)
    ids = torch.randint(4, 60, (2, 7), device="cpu")
    mask = torch.arange(7) < torch.tensor([[7], [5]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}
    scores = model(**batch).logits.reshape(*ids.shape, -1)
    loss = cross_entropy(scores.flatten(0, 1), ids.roll(-1, 1).masked_fill(~mask, -100).flatten())
    loss.backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return batch, {"scores": [scores], "loss": [loss], "gradients": gradients}


def small(class_name):
    """A model that trains in one process, its batch and what it gives."""
    cls, failure = getattr(transformers, class_name), None
    for limits in ATTEMPTS:
        try:
            config = cls.config_class(**ARGUMENTS.get(class_name, {}))
            shrink(config, limits, SETTINGS)
            with torch.device("meta"):
                if (elements := cls(copy.deepcopy(config)).num_parameters()) > MOST_ELEMENTS:
                    raise MemoryError(f"it has {elements} elements")
            torch.manual_seed(0)
            model = cls(config).train()
            for weight in model.parameters():  # So that every one matters, also a gate of zeros.
                spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1
                weight.data.add_(torch.randn_like(weight), alpha=spread / 2)
            batch, expected = step(copy.deepcopy(model))
            if not all(x.isfinite().all() for group in expected.values() for x in group):
                raise FloatingPointError("its own results are not finite")
            return model, batch, expected
        except Exception as error:
            failure = failure or error
    raise LookupError(f"{type(failure).__name__}: {failure}")


def compare(model, batch, expected, ranks):
    plan = infer_plan(model, ranks, (), batch)
    weights = {tuple(sorted(p.shape)) for p in model.parameters() if p.ndim > 1}

    def rank(mesh):
        own, events = parallelize_module(copy.deepcopy(model), mesh, plan), []
        with counting_inside(blocks := blocks_of(own) or [own]) as counts, listening(events.append):
            _, found = step(own)
        for event in events:
            if isinstance(event, CommEvent) and event.is_last_resort:
                shapes = {tuple(sorted(source.shape)) for source, _ in event.moves}
                assert not shapes & weights, f"{event.cause} takes the last resort on a weight"
        for group, tensors in expected.items():
            error = largest_error(found[group], tensors)
            assert error < TOLERANCE, f"{group} differ by {error:.1e}"
        return share_sharded(blocks), sum(sum(each.values()) for each in counts) / len(counts)

    sizes = {name: model.get_parameter(name).numel() for name in plan.left_whole}
    inside = {id(p) for block in blocks_of(model) for p in block.parameters()}
    whole = [name for name in sizes if id(model.get_parameter(name)) in inside]
    note = max(whole, key=sizes.get, default="")
    return Outcome(
        "passed", note and f"{note}: {plan.left_whole[note]}", *on_mesh(rank, (ranks,))[0]
    )


def outcome_of(kind, ranks):
    with contextlib.redirect_stdout(None), warnings.catch_warnings(action="ignore"):
        try:
            built = small(CLASSES["causal"][kind])
        except LookupError as error:
            return Outcome("not built", str(error))
        try:
            return compare(*built, ranks)
        except Exception as error:
            return Outcome("FAILED", f"{type(error).__name__}: {error}")


def table(outcomes):
    """Each type once. Those that are alike in all figures share a row."""
    rows = {}
    for kind, each in outcomes.items():
        if each.verdict == "passed" and each.share >= GOOD_SHARE:
            rows.setdefault(math.ceil(each.collectives), []).append(f"`{kind}`")
    lines = ["| Collectives a block, at most | Nine tenths or more are sharded |", "|--:|---|"]
    lines += [f"| {count} | {', '.join(kinds)} |" for count, kinds in sorted(rows.items())]
    lines += ["", "| Type | Sharded | Its largest whole weight |", "|---|--:|---|"]
    for kind, each in outcomes.items():
        if each.verdict == "passed" and each.share < GOOD_SHARE:
            name, _, reason = numberless(each.note).partition(": ")
            lines.append(f"| `{kind}` | {each.share:.1%} | `{name}`: {reason.replace('*', 'n')} |")
    unbuilt = [f"`{kind}`" for kind, each in outcomes.items() if each.verdict == "not built"]
    return "\n".join([*lines, "", f"These have no small configuration here: {', '.join(unbuilt)}."])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="such as mamba; by default all")
    parser.add_argument("--ranks", type=int, default=2, help="only 2 rewrites the table")
    options, outcomes = parser.parse_args(), {}
    if unknown := set(options.types) - CLASSES["causal"].keys():
        parser.error(f"Transformers has no causal type {min(unknown)!r}.")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for kind in options.types or CLASSES["causal"]:
        outcomes[kind] = found = outcome_of(kind, options.ranks)
        figures = f"{found.share:.1%}, {found.collectives:.1f}" if found.verdict == "passed" else ""
        print(f"{kind}: {found.verdict}", figures, *found.note[:300].split(), flush=True)
        gc.collect()
    counts = Counter(each.verdict for each in outcomes.values())
    built = counts.total() - counts["not built"]
    good = sum(each.share >= GOOD_SHARE for each in outcomes.values())
    summary = (
        f"Of {built} types in Transformers {transformers.__version__}, {counts['passed']} give one "
        f"process's results, and {good} have at least nine tenths of their blocks sharded."
    )
    print(summary)
    if not options.types and options.ranks == 2 and not counts["FAILED"]:
        start = PAGE.read_text(encoding="utf-8").partition(TABLE)[0]
        PAGE.write_text(f"{start}{TABLE}\n{summary}\n\n{table(outcomes)}\n", encoding="utf-8")
    return bool(counts["FAILED"]) or (not options.types and good < GOOD_TYPES * built)


if __name__ == "__main__":
    sys.exit(main())
