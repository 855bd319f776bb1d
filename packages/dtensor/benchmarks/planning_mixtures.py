"""Plans and explains mixtures of experts at full width for 8 ranks, each in a process of its own.

The models are on the meta device and the ranks do not exist. It fails if too little is sharded, a
rank holds too much, or one takes longer or more memory than planning_70b.py aims for.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

from dtensor import DeviceMesh, DTensor
from dtensor.debug import explain
from dtensor.parallel import infer_plan, parallelize_module

RANKS, LEAST_SHARE, MOST_IMBALANCE, MOST_SECONDS, MOST_BYTES = 8, 0.97, 1.15, 120, 2e9
# The default configurations are those of the published models, apart from these settings.
MODELS = {
    "Mixtral-8x7B": ("mixtral", {}),
    "Qwen3-30B-A3B": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
    "DeepSeek-V3": ("deepseek_v3", {}),
    "gpt-oss-120b": ("gpt_oss", {}),
}


def measure(name, length):
    torch.set_num_threads(1)
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    mesh, tokens = DeviceMesh("cpu", range(RANKS)), torch.zeros(1, length, dtype=torch.long)
    start = time.perf_counter()
    parallelize_module(model, mesh, infer_plan(model, mesh, (tokens,)))
    report = explain(model, tokens)
    seconds = time.perf_counter() - start
    blocks = list(model.model.layers.parameters())
    split = [x for x in blocks if isinstance(x, DTensor) and x.to_local().numel() < x.numel()]
    even = sum(x.nbytes for x in model.parameters()) / RANKS
    unit = 1 if sys.platform == "darwin" else 1024
    return (
        model.num_parameters(),
        sum(x.nbytes for x in split) / sum(x.nbytes for x in blocks),
        max(report.parameter_bytes_by_rank.values()) / even,
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    length, is_missed = parser.parse_args().tokens, False
    for name in MODELS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            count, share, most, seconds, peak = pool.submit(measure, name, length).result()
        print(
            f"{name}: {count / 1e9:.0f} billion parameters, {share:.2%} of the blocks sharded, "
            f"{most:.3f} times an even share, {seconds:.0f} s, {peak / 1e6:.0f} MB"
        )
        is_missed |= share < LEAST_SHARE or most > MOST_IMBALANCE
        is_missed |= seconds > MOST_SECONDS or peak > MOST_BYTES
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
