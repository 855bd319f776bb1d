"""Predicts a training step of a Llama of 70 billion parameters on several meshes of 64 ranks.

It prints the table of docs/meshes.md. The model is on the meta device and the ranks do not exist.
Weights and AdamW's moments are float32, blocks compute in bfloat16 and are checkpointed.
"""

import argparse
import collections

import torch
from planning_70b import CONFIG
from transformers import AttentionInterface, LlamaForCausalLM

from dtensor.debug import explain, pretended_mesh
from dtensor.huggingface import distribute_batch, parallelize
from dtensor.parallel import MixedPrecisionPolicy

# Rows, tokens in each, and the mesh. Every batch has 524,288 tokens.
CASES = [
    (64, 8192, {"dp": 64}),
    (64, 8192, {"dp": 8, "tp": 8}),
    (64, 8192, {"pp": 4, "dp": 2, "tp": 8}),
    (4, 131072, {"dp": 4, "cp": 2, "tp": 8}),
    (4, 131072, {"dp": 4, "cp": 4, "tp": 4}),
]
MICROBATCHES = 8
GIB = 2**30


def predicted(rows, length, sizes, rank):
    shape, names = tuple(sizes.values()), tuple(sizes)
    with pretended_mesh("cpu", shape, rank=rank, mesh_dim_names=names) as mesh:
        with torch.device("meta"):
            model = LlamaForCausalLM(CONFIG)
        parallelize(
            model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16), microbatches=MICROBATCHES
        )
        # For fake tensors Transformers would build a mask, which real ones with no padding skip.
        AttentionInterface.register("sdpa, no mask", AttentionInterface()["sdpa"])
        model.config._attn_implementation = "sdpa, no mask"
        model.train().activation_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step(tokens):
            model(**distribute_batch({"input_ids": tokens, "labels": tokens}, mesh)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return explain(step, torch.zeros(rows, length, dtype=torch.long))


def row_for(rows, length, sizes):
    """Of a pipeline, the first and the last stage are tried, and the fuller one is shown."""
    ranks = (0, 63) if "pp" in sizes else (0,)
    reports = [predicted(rows, length, sizes, rank) for rank in ranks]
    report = max(reports, key=lambda each: each.peak.bytes)
    sent = collections.Counter()
    for each in report.collectives:
        sent[each.mesh_dim] += each.bytes
    traffic = ", ".join(f"{dim} {n / GIB:,.0f}" for dim, n in sent.most_common() if n > GIB / 2)
    memory = report.peak.bytes, report.parameter_bytes, report.peak.largest["activations"]
    mesh = " x ".join(f"{name} {size}" for name, size in sizes.items())
    cells = [f"{rows} x {length:,}", mesh, *(f"{n / GIB:,.1f}" for n in memory), traffic]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=int, help="rows of the table; by default all")
    parser.add_argument("--blocks", type=int, default=CONFIG.num_hidden_layers)
    options = parser.parse_args()
    CONFIG.num_hidden_layers = options.blocks
    print("| Batch | Mesh | Peak | Weights | Activations | Sent |\n|---|---|--:|--:|--:|---|")
    for case in options.cases or range(len(CASES)):
        print(row_for(*CASES[case]), flush=True)


if __name__ == "__main__":
    main()
