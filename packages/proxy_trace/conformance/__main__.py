"""Trace every op_db operator and replay it on new values, beside PyTorch's make_fx."""

import argparse
import fnmatch
import gc
import random
import sys
from pathlib import Path

import torch

from conformance import devices
from conformance.cases import OPERATORS
from conformance.report import report
from conformance.sweep import quieten, sweep
from conformance.verdicts import OURS, PEER, TRACERS

MODES = ("real", "fake", "symbolic")


def main(argv=None):
    options, names = _parse(argv)
    print(f"torch {torch.__version__} on {options.device}, seed {options.seed}")
    print(f"{len(names)} operators; samples of each: {options.samples or 'all'}", flush=True)
    quieten()
    tracers = (OURS, PEER) if options.peer else (OURS,)
    columns = [(mode, tracer) for mode in options.modes for tracer in tracers]
    # What tracing imports is imported once, and not in every process that is forked.
    for mode, tracer in columns:
        TRACERS[tracer](lambda x: x + 1, tracing_mode=mode)(torch.ones(2))
    torch.use_deterministic_algorithms(False)
    gc.freeze()

    devices.prepare(options.device)
    verdicts, unfinished = sweep(names, columns, options)
    finished = [name for name in names if name not in unfinished]
    passed = report(verdicts, finished, options.modes, options.verbose) and not unfinished
    if unfinished:
        print(f"\n{len(unfinished)} operators did not end within the time limit")
        print(f"  Unfinished: {', '.join(unfinished)}")
    print("\nPassed" if passed else "\nFAILED")
    return 0 if passed else 1


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add("operators", nargs="*", help="names or patterns, such as 'linalg.*' (default: all)")
    add("--pick", type=_positive, metavar="N", help="only N of these operators, by the seed")
    add("--modes", nargs="+", choices=MODES, default=MODES, help="default: all three")
    add("--samples", type=_samples, default=1, help="for each operator, or 'all' (1)")
    add("--gradients", action="store_true", help="trace the backward pass with the call")
    add("--seed", type=int, default=0, help="chooses values and samples (0)")
    add("--dtype", type=_dtype, help="default: float32, or else one that the operator has")
    add("--jobs", type=_positive, default=2, help="operators that run at once (2)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the samples lie (cpu)")
    add("--time-limit", type=_positive, metavar="S", help="stop after S seconds, and report")
    add("--log", type=Path, metavar="FILE", help="write a line of JSON as each result comes in")
    add("--no-peer", dest="peer", action="store_false", help="leave out PyTorch's make_fx")
    add("--verbose", action="store_true", help="show each refusal and error of ours")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none.")
    names = set()
    for pattern in options.operators or ["*"]:
        if not (matches := fnmatch.filter(OPERATORS, pattern)):
            parser.error(f"op_db has no operator like {pattern!r}. Try a pattern such as '*norm*'.")
        names.update(matches)
    if options.log is not None:
        try:
            options.log.write_text("")
        except OSError as error:
            parser.error(f"--log cannot be written: {error}")
    count = min(options.pick or len(names), len(names))
    return options, sorted(random.Random(options.seed).sample(sorted(names), count))


def _positive(text):
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _samples(text):
    return None if text == "all" else _positive(text)


def _dtype(text):
    if not isinstance(dtype := getattr(torch, text, None), torch.dtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype, such as bfloat16 or int64")
    return dtype


if __name__ == "__main__":
    sys.exit(main())
