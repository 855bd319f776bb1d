"""Plans and explains a Llama of 70 billion parameters for a mesh of 8 x 8, in one process.

The model is on the meta device and the ranks do not exist. The aim for `infer_plan` and the
forward pass's `explain` together is 2 minutes and 2 GB on 2 cores.
"""

import argparse
import contextlib
import resource
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from dtensor import DeviceMesh
from dtensor.debug import explain
from dtensor.parallel import fully_shard, infer_plan, parallelize_module

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    use_cache=False,
)


@contextlib.contextmanager
def timed(name, seconds):
    start = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--backward", action="store_true", help="explain the backward pass too")
    options, seconds = parser.parse_args(), {}
    mesh = DeviceMesh("cpu", torch.arange(64).view(8, 8), mesh_dim_names=("dp", "tp"))
    tokens = torch.zeros(1, options.tokens, dtype=torch.long)
    with timed("building", seconds), torch.device("meta"):
        model = LlamaForCausalLM(CONFIG).to(torch.bfloat16)
    print(f"{sum(p.numel() for p in model.parameters()) / 1e9:.1f} billion parameters\n")

    with timed("infer_plan", seconds):
        plan = infer_plan(model, mesh["tp"], (tokens,))
    with timed("sharding", seconds):
        parallelize_module(model, mesh["tp"], plan)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
    with timed("explain", seconds):
        if options.backward:
            report = explain(lambda: model(tokens, labels=tokens).loss.backward())
        else:
            report = explain(model, tokens)

    print(plan, report, sep="\n\n", end="\n\n")
    for name, spent in (*seconds.items(), ("in all", sum(seconds.values()))):
        print(f"{name:<12}{spent:7.1f} s")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{'peak memory':<12}{peak / 1e6:7.0f} MB")


if __name__ == "__main__":
    main()
