"""The time to trace a Transformer encoder's forward and backward, beside PyTorch's make_fx.

Usage: python packages/proxy_trace/benchmarks/trace_time.py [--layers N] [--rounds N]
"""

import argparse
import statistics
import time

import torch
from torch import nn
from torch.fx.experimental import proxy_tensor

import proxy_trace

TRACERS = {"proxy_trace": proxy_trace.make_fx, "PyTorch": proxy_tensor.make_fx}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, options.layers)
    weights = dict(model.named_parameters())

    def step(weights, x):
        loss = torch.func.functional_call(model, weights, x).sin().sum()
        return torch.autograd.grad(loss, list(weights.values()))

    example, other = torch.randn(2, 2, 16, 64)
    nodes = {}
    for name, make_fx in TRACERS.items():  # Also the warm-up, which imports what each needs.
        module = make_fx(step)(weights, example)
        torch.testing.assert_close(list(module(weights, other)), list(step(weights, other)))
        nodes[name] = len(module.graph.nodes)

    times = {name: [] for name in TRACERS}
    for _ in range(options.rounds):
        for name, make_fx in TRACERS.items():
            start = time.perf_counter()
            make_fx(step)(weights, example)
            times[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"torch {torch.__version__}; real mode, {options.layers} layers, rounds interleaved")
    for name, median in medians.items():
        print(f"{name:<12}{1e3 * median:>8.0f} ms{nodes[name]:>7} nodes")
    print(f"PyTorch's time over ours: {medians['PyTorch'] / medians['proxy_trace']:.1f}")


if __name__ == "__main__":
    main()
