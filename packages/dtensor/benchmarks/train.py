"""Forward and backward on 2 ranks: ours, PyTorch's tensor parallelism over gloo, and one process.

Each round makes one pass with each, in turn. Their outputs and gradients are compared at the end.
PyTorch's styles pass local tensors between layers. Ours pass DTensors by default, and local tensors
on request. The model sharded by hand shows what PyTorch's kernels allow without DTensors.
"""

import argparse
import time

import blocks
import by_hand
import contenders
import torch
import torch.distributed as dist

import funcol
from dtensor._rules import products

BY_HAND = "sharding by hand"


def one_pass(model, x, grad):
    """The output and the input's gradient."""
    x = x.detach().requires_grad_()
    output = model(x)[0]
    output.backward(grad)
    return [output.detach() + 0, x.grad + 0]  # This waits for PyTorch's last collectives.


def whole_gradient(name, parameter):
    grad = parameter.grad
    return grad.full_tensor() if hasattr(grad, "full_tensor") else grad


def compare(models, results):
    for name, model in models.items():
        whole = by_hand.whole_gradient if name == BY_HAND else whole_gradient
        results[name] += [whole(*pair) for pair in model.named_parameters()]
    for found in results.values():
        for tensor, expected in zip(found, results["ours"], strict=True):
            torch.testing.assert_close(tensor, expected, atol=1e-4 * expected.abs().max(), rtol=0)


def measure(rounds, batch, length, rotary, blas):
    torch.set_num_threads(1)
    products.is_available &= not blas
    models = {BY_HAND: by_hand.build(rotary)} | contenders.models(rotary)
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
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rotary", action="store_true", help="add rotary position embeddings")
    parser.add_argument("--blas", action="store_true", help="leave our own product kernels out")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    arguments = (options.rounds, options.batch, options.length, options.rotary, options.blas)
    times = funcol.spawn(measure, contenders.RANKS, args=arguments)[0]
    work = "8 blocks, forward and backward"
    contenders.report(times, work, {contenders.THEIRS: 1.8, contenders.ALONE: 1.5, BY_HAND: None})
    contenders.report_other(times, f"{work}, sharded by hand", BY_HAND)


if __name__ == "__main__":
    main()
