"""Captured `generate` on 2 ranks, beside what a user would run instead.

Each round generates the same number of tokens once with each contender, in turn. The time includes
the prompt's. The first rank also runs the peers that take both cores, while the other sleeps.
"""

import argparse
import ctypes
import functools
import gc
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp
import torch
import torch.distributed as dist
import transformers
from from_pretrained import PEER as THEIRS
from from_pretrained import load_theirs
from loading import MIB, resident

import funcol
from dtensor import DTensor
from dtensor._rules import products
from dtensor.huggingface import from_pretrained
from dtensor.huggingface._trial import capture_decoding

sys.path.insert(0, str(Path(__file__).parents[3] / "docs" / "examples"))
sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
import generate as job
from measuring import report, report_figure

RANKS, TABLE = 2, "Generation"
SETTLED, LONG = 500, 10_500
OURS, HALF, EAGER = "ours", "ours in bfloat16", "ours with no capture"
ALONE, LLAMA, READING = "one process, two threads", "llama.cpp", "reading the weights"
TARGETS = {
    job.MODEL: {LLAMA: 1, ALONE: 2, READING: 0.5},
    "openai-community/gpt2": {ALONE: 1.4},
    "google/flan-t5-small": {ALONE: 1.4},
}


def generate(model, ids, count):
    options = {"do_sample": False, "eos_token_id": None, "attention_mask": torch.ones_like(ids)}
    tokens = model.generate(ids, max_new_tokens=count, **options)[0, -count:].tolist()
    assert len(tokens) == count
    return tokens


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def with_both_cores(function, *args):
    torch.set_num_threads(RANKS)
    try:
        return timed(function, *args)
    finally:
        torch.set_num_threads(1)


def reading(matrix, count):
    """`count` passes over this rank's half of the bytes, by the quicker of two kernels."""
    row, times = torch.ones(matrix.shape[1]), []
    for read in (matrix.sum, functools.partial(products.linear, row, matrix)):
        dist.barrier()
        own = timed(lambda read=read: [read() for _ in range(16)])[0] / 16 * count
        times.append(funcol.all_reduce(torch.tensor(own), "max", range(RANKS)).item())
    return min(times), None


def theirs_if_it_runs(name, kind, ids):
    try:
        generate(model := load_theirs(name, kind), ids, 2)
    except Exception as error:
        if dist.get_rank() == 0:
            print(f"{THEIRS} does not run {name}: {str(error).splitlines()[0][:150]}", flush=True)
        return None
    return model if any(hasattr(x, "to_local") for x in model.parameters()) else None


def first_delay(name, ids):
    """The trial at loading and the first step's trace, in new processes, in eager tokens' times."""
    job.be_quiet()
    model = from_pretrained(name, dtype="float32")
    delay = timed(capture_decoding, model, None)[0] + timed(generate, model, ids, 2)[0]
    delay -= timed(generate, model, ids, 1)[0]
    assert model.forward.counts.programs == 1
    del model.forward
    generate(model, ids, 33)
    return delay / ((timed(generate, model, ids, 33)[0] - timed(generate, model, ids, 1)[0]) / 32)


def memory_gained(folder):
    """The bytes by which a rank grows between two points of one generation, but for its cache."""
    job.be_quiet()
    model, seen = from_pretrained(folder, capture=True), []
    cache = transformers.DynamicCache(config=model.config)

    def note(ids, scores):
        if ids.shape[1] in (SETTLED, LONG):
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # The C library keeps the rooms that were outgrown.
            states = (x for layer in cache.layers for x in vars(layer._stand_in).values())
            held = sum(x.to_local().nbytes for x in states if isinstance(x, DTensor))
            seen.append(resident("VmRSS") - held)
        return scores

    options = {"eos_token_id": None, "logits_processor": [note], "cache": cache}
    model.generate(torch.tensor([[3, 4]]), max_new_tokens=LONG, **options)
    assert model.forward.counts.eager_calls == 0
    return seen[1] - seen[0]


def report_memory():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=4, vocab_size=512, max_position_embeddings=2 * LONG, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        gained = max(funcol.spawn(memory_gained, RANKS, args=[folder]))
    work = f"Memory beside the cache, from token {SETTLED:,} to {LONG:,} of a 4-block Llama"
    report_figure(TABLE, work, gained / MIB, "MiB more", 8)


def contenders(name, ids, count, folder):
    """Functions that give their seconds and their tokens: those of all ranks, and the first's."""
    models = {OURS: from_pretrained(name, dtype="float32", capture=True)}
    models[EAGER] = from_pretrained(name, dtype="float32")
    kind = type(models[OURS])
    if (theirs := theirs_if_it_runs(name, kind, ids)) is not None:
        models[THEIRS] = theirs
    is_llama = models[OURS].config.model_type == "llama"
    if is_llama:
        models[HALF] = from_pretrained(name, dtype="bfloat16", capture=True)
    shared = {key: functools.partial(timed, generate, m, ids, count) for key, m in models.items()}
    if is_llama:
        width = models[OURS].config.hidden_size
        half = torch.ones(models[OURS].num_parameters() // RANKS // width, width)
        shared[READING] = functools.partial(reading, half, count)
    if dist.get_rank() != 0:
        return shared, {}
    whole = kind.from_pretrained(name, dtype="float32", use_kernels=False)
    own = {ALONE: functools.partial(with_both_cores, generate, whole, ids, count)}
    if is_llama and llama_cpp.is_installed():
        llama_cpp.write(whole, file := Path(folder, "model.gguf"))
        own[LLAMA] = lambda: (llama_cpp.seconds(file, RANKS, ids.shape[1], count), None)
    elif is_llama:
        print(f"{LLAMA} is left out: {llama_cpp.PROGRAM} is not on the PATH.", flush=True)
    return shared, own


def measure(name, ids, rounds, count, folder):
    job.be_quiet()
    shared, own = contenders(name, ids, count, folder)
    times = {contender: [] for contender in shared | own}
    for _ in range(1 + rounds):
        tokens = {}
        for contender, run in (shared | own).items():
            if contender in shared:
                dist.barrier()
            seconds, tokens[contender] = run()
            times[contender].append(seconds / count)
        for contender in tokens.keys() & {EAGER, ALONE, THEIRS}:
            assert tokens[contender] == tokens[OURS], f"{contender} gave other tokens"
    dist.barrier()
    return {contender: each[1:] for contender, each in times.items()}  # The first round warms up.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TARGETS), help="Hub names, or folders")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=128, help="tokens in a round")
    options = parser.parse_args()
    if options.rounds < 2 or options.tokens < 1:
        parser.error("--rounds must be at least 2, and --tokens at least 1")
    job.be_quiet()
    report_memory()
    for name in options.models:
        tokenizer, title = transformers.AutoTokenizer.from_pretrained(name), Path(name).name
        ids = torch.tensor([job.encode(tokenizer, job.PROMPT)])
        with tempfile.TemporaryDirectory() as folder:
            arguments = (name, ids, options.rounds, options.tokens, folder)
            times = funcol.spawn(measure, RANKS, args=arguments)[0]
        ours, half = times.pop(OURS), times.pop(HALF, None)
        for peer in (each for each in (LLAMA, ALONE, THEIRS, EAGER, READING) if each in times):
            target = TARGETS.get(name, {}).get(peer)
            report(TABLE, f"{title} in float32", peer, ours, times[peer], target)
        if half is not None:
            report(TABLE, f"{title} in bfloat16", "ours in float32", half, ours, 1.3)
            delay = max(funcol.spawn(first_delay, RANKS, args=(name, ids)))
            work = f"The delay of the first captured token of {title}"
            report_figure(TABLE, work, delay, "eager tokens' time", 100)


if __name__ == "__main__":
    main()
