"""The peak that `explain` predicts for a training step, against the memory of 2 real ranks.

The prediction has a meta model and no ranks. The measurement is how far a rank's resident memory
rises from before it builds the model to the top of its second step. The C library returns what is
freed. It needs Linux and glibc.
"""

import argparse
import ctypes
import gc
import sys
from pathlib import Path

import torch
from loading import MIB, resident
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

import dtensor
import funcol
from dtensor.debug import explain, pretended_mesh
from dtensor.parallel import ExpertParallel, fully_shard, infer_plan, parallelize_module

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import report_figure

RANKS, MOST_ERROR = 2, 15
M_MMAP_THRESHOLD = -3


def llama(width):
    return LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=8,
        num_attention_heads=8,
        use_cache=False,
    )


def mixtral(width):
    return MixtralConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_local_experts=8,
        use_cache=False,
    )


def expert_parallel(model, mesh, tokens):
    parallelize_module(model, mesh, {"model.layers.*.mlp.experts": ExpertParallel()})


def tensor_parallel(model, mesh, tokens):
    parallelize_module(model, mesh, infer_plan(model, mesh, (tokens,)))


def fully_sharded(model, mesh, tokens):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def checkpointed(model, mesh, tokens):
    # Transformers 5.17 has only the second name, which later releases warn of.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    fully_sharded(model, mesh, tokens)


# The configuration, the sharding, and the sequences of a batch.
CASES = {
    "Llama, tensor parallelism": (llama, tensor_parallel, 4),
    "Llama, `fully_shard`": (llama, fully_sharded, 4),
    "Llama, `fully_shard`, few tokens": (llama, fully_sharded, 1),
    "Llama, `fully_shard` and checkpointing": (llama, checkpointed, 4),
    "Mixtral, `ExpertParallel`": (mixtral, expert_parallel, 4),
}


def training(case, mesh, width=512, has_weights=True):
    configure, shard, batch = CASES[case]
    tokens = torch.randint(width, (batch, width // 2), generator=torch.Generator().manual_seed(0))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(configure(width))
    shard(model, mesh, tokens)
    if has_weights:
        for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
            torch.nn.init.normal_(tensor, std=0.02)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def top_of(step):
    Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM.
    step()
    return resident("VmHWM")


def measure(case):
    torch.set_num_threads(1)
    # Each tensor then has a mapping of its own, which goes back to the system when it is freed.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16384)
    mesh = dtensor.init_device_mesh("cpu", (RANKS,))
    training(case, mesh, width=64)()  # Code that is loaded at its first use is no tensor.
    gc.collect()
    before = resident("VmRSS")
    step = training(case, mesh)
    step()
    return top_of(step) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    only, errors = parser.parse_args().only, []
    for case in (name for name in CASES if only in name):
        with pretended_mesh("cpu", (RANKS,)) as mesh:
            report = explain(training(case, mesh, has_weights=False))
        measured = funcol.spawn(measure, RANKS, args=(case,))
        rows = [(report.peak_by_rank[rank].bytes, held) for rank, held in enumerate(measured)]
        predicted, held = max(rows, key=lambda row: abs(row[0] / row[1] - 1))
        errors.append(abs(predicted / held - 1) * 100)
        work = f"{case}: {predicted / MIB:.0f} MiB predicted, {held / MIB:.0f} measured"
        report_figure("Peaks", work, errors[-1], "% apart", MOST_ERROR)
    if max(errors) > MOST_ERROR:
        sys.exit(f"A prediction is more than {MOST_ERROR}% from the measured peak.")


if __name__ == "__main__":
    main()
