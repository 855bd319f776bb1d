"""Run every op_db operator on DTensors, against plain tensors and against PyTorch's DTensor."""

import argparse
import faulthandler
import fnmatch
import functools
import importlib
import multiprocessing
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from conformance.operators import OPERATORS
from conformance.ours import Findings, check_operator
from conformance.peer import Peer
from conformance.report import report_cases, report_collectives
from conformance.selection import Options
from conformance.workers import Lost, Team, end_with_parent


def main(argv=None):
    arguments, names = _parse(argv)
    options = Options(tuple(arguments.meshes), arguments.samples, arguments.seed, arguments.dtype)
    meshes = ", ".join(" x ".join(map(str, shape)) for shape in options.meshes)
    subset = "all samples" if options.samples is None else f"a seeded subset of {options.samples}"
    print(f"torch {torch.__version__}, seed {options.seed}, meshes {meshes}")
    print(f"{len(names)} operators; of each one's samples, on each mesh: {subset}", flush=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")  # Once, and not in every process that is forked.
    shares = [names[job :: arguments.jobs] for job in range(arguments.jobs)]
    sweep = functools.partial(_sweep, options=options, count=arguments.peer)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(arguments.jobs, context, end_with_parent) as pool:
        done = {name: pair for share in pool.map(sweep, shares) for name, pair in share.items()}
    findings, theirs = ({name: done[name][side] for name in names} for side in (0, 1))
    passed = report_cases(findings, options)
    if arguments.peer:
        passed &= report_collectives(findings, theirs, arguments.verbose)
    print("\nPassed" if passed else "\nFAILED")
    return 0 if passed else 1


def _sweep(names, options, count):
    patience = 3600 if options.samples is None else 40 * options.samples

    def check(name):
        # A crash or a hang shows where each rank was.
        faulthandler.enable()
        faulthandler.dump_traceback_later(patience, exit=True)
        found = check_operator(name, options, count)
        faulthandler.cancel_dump_traceback_later()
        return found

    ours, peer, done = Team(lambda rank, folder: check, 1), Peer(options), {}
    try:
        for name in names:
            try:
                (found,) = ours.ask([name], patience + 10)
            except Lost as lost:
                found = Findings(failures=[f"{name}\n    its process {lost}"])
            for failure in found.failures:
                print(f"FAIL {failure}", flush=True)
            done[name] = found, {label: peer.try_case(name, label) for label in found.counted}
    finally:
        ours.close()
        peer.close()
    return done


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
    add("--no-peer", dest="peer", action="store_false", help="do not count collectives")
    add("--verbose", action="store_true", help="show each case that only PyTorch does for free")
    arguments = parser.parse_args(argv)
    names = set()
    for pattern in arguments.operators or ["*"]:
        if not (matches := fnmatch.filter(OPERATORS, pattern)):
            parser.error(f"op_db has no operator like {pattern!r}. Try a pattern such as '*norm*'.")
        names.update(matches)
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
