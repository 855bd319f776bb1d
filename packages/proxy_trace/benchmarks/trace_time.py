"""The time to trace a Transformer encoder's forward and backward, beside PyTorch's make_fx.

Usage: python packages/proxy_trace/benchmarks/trace_time.py [--modes M ...] [--rounds N]
"""

import argparse
import gc
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental import proxy_tensor

import proxy_trace

sys.path.append(str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import report, report_figure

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
    """Each tracer's times. Every timed graph is replayed."""
    example = torch.randn(2, 16, 64)
    other = torch.randn(3 if mode == "symbolic" else 2, 16, 64)
    # One layer has all the operators, so it imports and fills whatever a first trace does.
    step, weights = training_step(1)
    for make_fx in TRACERS.values():
        make_fx(step, tracing_mode=mode)(weights, example)

    step, weights = training_step(layers)
    expected = list(step(weights, other))
    times = {name: [] for name in TRACERS}
    for turn in range(rounds):
        for name in reversed(TRACERS) if turn % 2 else TRACERS:
            gc.collect()  # So that neither pays for the other's garbage.
            start = time.perf_counter()
            module = TRACERS[name](step, tracing_mode=mode)(weights, example)
            times[name].append(time.perf_counter() - start)
            torch.testing.assert_close(list(module(weights, other)), expected)
    return times


def growth(mode, layers):
    """The time of one trace of ten times the layers, over that of ten traces around it."""

    def seconds(count):
        step, weights = training_step(count)
        start = time.perf_counter()
        proxy_trace.make_fx(step, tracing_mode=mode)(weights, torch.randn(2, 16, 64))
        return time.perf_counter() - start

    times = [seconds(count) for count in (*[layers] * 5, 10 * layers, *[layers] * 5)]
    return times.pop(5) / sum(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--modes", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, help="default: 5, and 3 in symbolic mode")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for mode in options.modes:
        rounds = options.rounds or (3 if mode == "symbolic" else 5)
        ours, theirs = measure(mode, options.layers, rounds).values()
        work = f"A trace of {options.layers} layers, {mode} mode"
        report("Tracing", work, "PyTorch's `make_fx`", ours, theirs, TARGETS[mode])
        work = f"A {mode} trace of 20 layers, against 2"
        report_figure("Growth", work, growth(mode, 2), "times the time a layer", 1.5)


if __name__ == "__main__":
    main()
