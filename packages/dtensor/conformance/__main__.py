"""Run every op_db operator on DTensors, against plain tensors and against PyTorch's DTensor."""

import argparse
import fnmatch
import importlib
import random
import sys
import warnings
from pathlib import Path

import torch

from conformance import devices
from conformance.operators import OPERATORS
from conformance.report import report_cases, report_collectives, report_unfinished
from conformance.selection import Options
from conformance.sweep import sweep


def main(argv=None):
    arguments, names = _parse(argv)
    options = Options(
        tuple(arguments.meshes),
        arguments.samples,
        arguments.seed,
        arguments.dtype,
        arguments.device,
    )
    meshes = ", ".join(" x ".join(map(str, shape)) for shape in options.meshes)
    subset = "all samples" if options.samples is None else f"a seeded subset of {options.samples}"
    print(f"torch {torch.__version__} on {options.device}, seed {options.seed}, meshes {meshes}")
    print(f"{len(names)} operators; of each one's samples, on each mesh: {subset}", flush=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")  # Once, and not in every process that is forked.
    devices.prepare(options.device)
    limits = {"jobs": arguments.jobs, "time_limit": arguments.time_limit}
    done = sweep(names, options, count=arguments.peer, log=arguments.log, **limits)
    findings, theirs = ({name: pair[side] for name, pair in done.items()} for side in (0, 1))
    passed = report_cases(findings, options)
    if arguments.peer:
        passed &= report_collectives(findings, theirs, arguments.verbose)
    passed &= report_unfinished([name for name in names if name not in done])
    print("\nPassed" if passed else "\nFAILED")
    return 0 if passed else 1


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    add = parser.add_argument
    add("operators", nargs="*", help="names or patterns, such as 'linalg.*' (default: all)")
    add("--pick", type=_positive, metavar="N", help="only N of these operators, by the seed")
    add("--meshes", nargs="+", type=_mesh, default=[(2,), (3,), (2, 2)], help="default: 2 3 2x2")
    add("--samples", type=_samples, default=3, help="for each operator and mesh, or 'all' (3)")
    add("--seed", type=int, default=0, help="chooses values, samples and placements (0)")
    add("--dtype", type=_dtype, help="default: float32, or else one that the operator has")
    add("--jobs", type=_positive, default=2, help="operators that run at once (2)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where the samples lie (cpu)")
    add("--time-limit", type=_positive, metavar="S", help="stop after S seconds, and report")
    add("--log", type=Path, metavar="FILE", help="write a line of JSON as each result comes in")
    add("--no-peer", dest="peer", action="store_false", help="do not count collectives")
    add("--verbose", action="store_true", help="show each case that only PyTorch does for free")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none.")
    arguments.peer &= arguments.device == "cpu"  # PyTorch's ranks would each need a GPU.
    names = set()
    for pattern in arguments.operators or ["*"]:
        if not (matches := fnmatch.filter(OPERATORS, pattern)):
            parser.error(f"op_db has no operator like {pattern!r}. Try a pattern such as '*norm*'.")
        names.update(matches)
    if arguments.log is not None:
        try:
            arguments.log.write_text("")
        except OSError as error:
            parser.error(f"--log cannot be written: {error}")
    count = min(arguments.pick or len(names), len(names))
    return arguments, sorted(random.Random(arguments.seed).sample(sorted(names), count))


def _positive(text):
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _samples(text):
    return None if text == "all" else _positive(text)


def _mesh(text):
    return tuple(map(_positive, text.split("x")))


def _dtype(text):
    if not isinstance(dtype := getattr(torch, text, None), torch.dtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype, such as bfloat16 or int64")
    return dtype


if __name__ == "__main__":
    sys.exit(main())
