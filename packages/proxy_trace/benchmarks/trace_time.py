"""The time to trace a Transformer encoder's forward and backward, beside PyTorch's make_fx.

Usage: python packages/proxy_trace/benchmarks/trace_time.py [--modes M ...] [--rounds N]
"""

import argparse
import gc
import statistics
import time

import torch
from torch import nn
from torch.fx.experimental import proxy_tensor

import proxy_trace

TRACERS = {"ours": proxy_trace.make_fx, "PyTorch": proxy_tensor.make_fx}
TARGETS = {"real": 5, "fake": 1.5, "symbolic": 1.3}


def training_step(layers):
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, layers)

    def step(weights, x):
        loss = torch.func.functional_call(model, weights, x).sin().sum()
        return torch.autograd.grad(loss, list(weights.values()))

    return step, dict(model.named_parameters())


def measure(mode, layers, rounds):
    """Each tracer's times, and the nodes of its graph. Every timed graph is replayed."""
    example = torch.randn(2, 16, 64)
    other = torch.randn(3 if mode == "symbolic" else 2, 16, 64)
    # One layer has all the operators, so it imports and fills whatever a first trace does.
    step, weights = training_step(1)
    for make_fx in TRACERS.values():
        make_fx(step, tracing_mode=mode)(weights, example)

    step, weights = training_step(layers)
    expected = list(step(weights, other))
    times, nodes = {name: [] for name in TRACERS}, {}
    for turn in range(rounds):
        for name in reversed(TRACERS) if turn % 2 else TRACERS:
            gc.collect()  # So that neither pays for the other's garbage.
            start = time.perf_counter()
            module = TRACERS[name](step, tracing_mode=mode)(weights, example)
            times[name].append(time.perf_counter() - start)
            torch.testing.assert_close(list(module(weights, other)), expected)
            nodes[name] = len(module.graph.nodes)
    return times, nodes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--modes", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, help="default: 5, and 3 in symbolic mode")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}; {options.layers} layers; medians of interleaved rounds")
    header = "".join(f"{name:>12}{'nodes':>7}" for name in TRACERS)
    print(f"{'mode':<10}{header}   PyTorch's time over ours")
    for mode in options.modes:
        rounds = options.rounds or (3 if mode == "symbolic" else 5)
        times, nodes = measure(mode, options.layers, rounds)
        medians = {name: statistics.median(values) for name, values in times.items()}
        cells = "".join(f"{1e3 * medians[name]:>9.0f} ms{nodes[name]:>7}" for name in TRACERS)
        ratio = medians["PyTorch"] / medians["ours"]
        ratios = [b / a for a, b in zip(times["ours"], times["PyTorch"], strict=True)]
        verdict = "meets" if ratio >= TARGETS[mode] else "MISSES"
        spread = f"rounds {min(ratios):.1f} to {max(ratios):.1f}"
        print(f"{mode:<10}{cells}   {ratio:.2f} ({spread}; {verdict} {TARGETS[mode]})", flush=True)


if __name__ == "__main__":
    main()
