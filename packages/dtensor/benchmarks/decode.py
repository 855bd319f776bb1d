"""Decoding on 2 ranks: ours, PyTorch's tensor parallelism over gloo, and one process.

Each round decodes the same tokens once with each, in turn, and compares their outputs. By default
every token follows the same 32 in the key-value cache. PyTorch's styles pass local tensors between
layers. Ours pass DTensors by default, and local tensors on request.
"""

import argparse
import time

import blocks
import contenders
import torch
import torch.distributed as dist

import funcol
from dtensor._rules import products

PROMPT = 32


@torch.no_grad()
def measure(rounds, tokens, rotary, growing, blas):
    torch.set_num_threads(1)
    products.is_available &= not blas
    models = contenders.models(rotary)
    prompt = torch.randn(1, PROMPT, blocks.WIDTH, generator=torch.Generator().manual_seed(1))
    caches = {name: model(prompt)[1] for name, model in models.items()}
    times = {name: [] for name in models}
    for number in range(rounds + 1):
        outputs = {}
        for name, model in models.items():
            if name != contenders.ALONE:
                dist.barrier()
            model(prompt[:, :1], caches[name])[0] + 0  # The last turn has emptied the CPU's caches.
            start = time.perf_counter()
            for index in range(tokens):
                output, cache = model(prompt[:, index % PROMPT, None], caches[name])
                if growing:
                    caches[name] = cache
            outputs[name] = output + 0  # This waits for PyTorch's last collective.
            if number > 0:  # The first round warms up.
                times[name].append((time.perf_counter() - start) / tokens)
        for output in outputs.values():
            torch.testing.assert_close(output, outputs["ours"], atol=1e-4, rtol=1e-4)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--tokens", type=int, default=6, help="tokens in a round")
    parser.add_argument("--rotary", action="store_true", help="add rotary position embeddings")
    parser.add_argument("--growing", action="store_true", help="keep every token in the cache")
    parser.add_argument("--blas", action="store_true", help="leave our own product kernels out")
    options = parser.parse_args()
    if options.rounds < 2 or options.tokens < 1:
        parser.error("--rounds must be at least 2, and --tokens at least 1")
    arguments = (options.rounds, options.tokens, options.rotary, options.growing, options.blas)
    times = funcol.spawn(measure, contenders.RANKS, args=arguments)[0]
    targets = {contenders.THEIRS: 5, contenders.ALONE: 1.2}
    contenders.report(times, "8 blocks, decoding a token", targets)


if __name__ == "__main__":
    main()
