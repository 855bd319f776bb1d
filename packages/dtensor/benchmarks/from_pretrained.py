"""`from_pretrained` on 2 ranks: the memory of the main job, and the time beside Transformers' own.

It fails if a rank's memory rises by more than its share, the largest tensor and the cache. It needs
Linux.
"""

import argparse
import functools
import gc
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from loading import MIB, resident

import funcol
from dtensor import init_device_mesh
from dtensor.huggingface import from_pretrained
from dtensor.parallel import infer_plan

sys.path.insert(0, str(Path(__file__).parents[3] / "docs" / "examples"))
sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
import generate as job
from measuring import report, report_figure

RANKS, TOKENS = 2, 48
PEER = "Transformers' tensor parallelism"


def prepare(name):
    """Import the model's code, as any way to load it must."""
    job.be_quiet()
    getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    gc.collect()
    dist.barrier()


def memory(name, prompt_ids):
    """The rise during the main job, and its limit."""
    prepare(name)
    before = resident("VmRSS")
    model = job.load_sharded(name, capture=True)
    run = job.generate(model, prompt_ids, TOKENS)
    rise, config = resident("VmHWM") - before, model.config
    width = config.num_key_value_heads * config.head_dim
    cache = 2 * config.num_hidden_layers * width * (len(prompt_ids) + TOKENS) * 4
    return rise, run.parameter_bytes + max(x.nbytes for x in model.parameters()) + cache


def plan_of(name):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return dict(infer_plan(model, RANKS, (torch.zeros(1, 2, dtype=torch.long),)))


def load_with(plan, name):
    return from_pretrained(name, init_device_mesh("cpu", (RANKS,)), plan=plan, dtype="float32")


def load_theirs(name, auto=transformers.AutoModelForCausalLM):
    settings = transformers.distributed.DistributedConfig(tp_size=RANKS)
    return auto.from_pretrained(name, dtype="float32", distributed_config=settings)


def seconds(load, name):
    """A program loads once, so each round has new processes."""
    prepare(name)
    start = time.perf_counter()
    model = load(name)
    dist.barrier()
    elapsed = time.perf_counter() - start
    held = sum(getattr(x, "_local_tensor", x).numel() for x in model.parameters())
    assert held < 0.8 * model.num_parameters(), "the model is not sharded"
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=job.MODEL, help="Hub name, or a folder of a Llama")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    name, title = options.model, Path(options.model).name
    prompt_ids = job.encode(transformers.AutoTokenizer.from_pretrained(name), job.PROMPT)
    rise, limit = max(funcol.spawn(memory, RANKS, args=[name, prompt_ids]))
    work = f"Peak memory of a rank in the main job, with {title}"
    report_figure("Pretrained", work, rise / MIB, "MiB", round(limit / MIB))
    loads = {
        "inferring its plan": job.load_sharded,
        "with a plan at hand": functools.partial(load_with, plan_of(name)),
        PEER: load_theirs,
    }
    times = {way: [] for way in loads}
    for _ in range(options.rounds):
        for way, load in loads.items():
            times[way].append(max(funcol.spawn(seconds, RANKS, args=[load, name])))
    theirs = times.pop(PEER)
    for way, ours in times.items():
        report("Pretrained", f"`from_pretrained` of {title}, {way}", PEER, ours, theirs, 1)
    return rise > limit


if __name__ == "__main__":
    sys.exit(main())
