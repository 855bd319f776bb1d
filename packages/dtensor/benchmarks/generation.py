"""The main job, docs/examples/generate.py: a language model on 2 ranks, and in one process.

Each round generates the same tokens once with each, in turn, and compares them. The time includes
the prompt's. The first rank is also the one process, while the other rank sleeps.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import funcol

sys.path.insert(0, str(Path(__file__).parents[3] / "docs" / "examples"))
sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
import generate as job
from measuring import report

RANKS = 2
PEERS = {"one process, one thread": (1, 1), "one process, two threads": (2, None)}
"""The number of threads, and our target."""


def measure(name, prompt, rounds, count):
    torch.set_num_threads(1)
    job.be_quiet()
    model, alone, is_first = job.load_sharded(name), job.load_whole(name), dist.get_rank() == 0
    prompt_ids = job.encode(transformers.AutoTokenizer.from_pretrained(name), prompt)
    times = {contender: [] for contender in ("ours", *PEERS)}
    for number in range(rounds):
        dist.barrier()
        runs = {"ours": job.generate(model, prompt_ids, count, warm_up=number == 0)}
        for peer, (threads, _) in PEERS.items() if is_first else ():
            torch.set_num_threads(threads)
            runs[peer] = job.generate(alone, prompt_ids, count, warm_up=number == 0)
        torch.set_num_threads(1)
        for contender, run in runs.items():
            assert run.tokens == runs["ours"].tokens, f"{contender} gave other tokens"
            times[contender].append(1 / run.tokens_a_second)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=job.MODEL, help="Hub name, or a folder")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=20, help="tokens in a round")
    options = parser.parse_args()
    if options.rounds < 2 or options.tokens < 1:
        parser.error("--rounds must be at least 2, and --tokens at least 1")
    arguments = (options.model, job.PROMPT, options.rounds, options.tokens)
    times = funcol.spawn(measure, RANKS, args=arguments)[0]
    work = f"{Path(options.model).name} in the main job, a token"
    for peer, (_, target) in PEERS.items():
        report("Models", work, peer, times["ours"], times[peer], target)


if __name__ == "__main__":
    main()
