"""Forward and backward on 2 ranks: ours, PyTorch's tensor parallelism over gloo, and one process.

Each round makes one pass with each, in turn. Their outputs and gradients are compared at the end.
PyTorch's styles pass local tensors between layers. Ours pass DTensors by default, and local tensors
on request.
"""

import argparse
import time

import blocks
import contenders
import torch
import torch.distributed as dist

import funcol


def one_pass(model, x, grad):
    """The output and the input's gradient."""
    x = x.detach().requires_grad_()
    output = model(x)[0]
    output.backward(grad)
    return [output.detach() + 0, x.grad + 0]  # This waits for PyTorch's last collectives.


def compare(models, results):
    for name, model in models.items():
        grads = (parameter.grad for parameter in model.parameters())
        results[name] += [g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads]
    for found in results.values():
        for tensor, expected in zip(found, results["ours"], strict=True):
            torch.testing.assert_close(tensor, expected, atol=1e-4 * expected.abs().max(), rtol=0)


def measure(rounds, batch, length, rotary):
    torch.set_num_threads(1)
    models = contenders.models(rotary)
    generator = torch.Generator().manual_seed(1)
    x, grad = torch.randn(2, batch, length, blocks.WIDTH, generator=generator)
    times, results = {name: [] for name in models}, {}
    for number in range(-1, rounds):  # One round warms up.
        for name, model in models.items():
            model.zero_grad()
            if name != contenders.ALONE:
                dist.barrier()
            start = time.perf_counter()
            results[name] = one_pass(model, x, grad)
            if number >= 0:
                times[name].append(time.perf_counter() - start)
    compare(models, results)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rotary", action="store_true", help="add rotary position embeddings")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    arguments = (options.rounds, options.batch, options.length, options.rotary)
    times = funcol.spawn(measure, contenders.RANKS, args=arguments)[0]
    targets = {contenders.THEIRS: 1.8, contenders.ALONE: 1.5}
    contenders.report(times, "8 blocks, forward and backward", targets)


if __name__ == "__main__":
    main()
