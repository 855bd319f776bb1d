"""Run every op_db operator on DTensors, against plain tensors and against PyTorch's DTensor."""

import gc
import importlib
import sys
import warnings

import torch

from conformance import devices
from conformance.command_line import count_or_all, new_parser, parse, positive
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
        arguments.uncached_every,
    )
    meshes = ", ".join(" x ".join(map(str, shape)) for shape in options.meshes)
    subset = "all samples" if options.samples is None else f"a seeded subset of {options.samples}"
    print(f"torch {torch.__version__} on {options.device}, seed {options.seed}, meshes {meshes}")
    print(f"{len(names)} operators; of each one's samples, on each mesh: {subset}", flush=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    importlib.import_module("torch._dynamo")  # Once, and not in every process that is forked.
    gc.freeze()  # Each collection would go through all of PyTorch's objects.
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
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--meshes", nargs="+", type=_mesh, default=[(2,), (3,), (2, 2)], help="default: 2 3 2x2")
    add("--samples", type=count_or_all, default=3, help="for each operator and mesh, or 'all' (3)")
    add("--uncached-every", type=positive, default=4, help="also run 1 case in N uncached (4)")
    add("--no-peer", dest="peer", action="store_false", help="do not count collectives")
    add("--verbose", action="store_true", help="show each case that only PyTorch does for free")
    arguments, names = parse(parser, argv, OPERATORS)
    arguments.peer &= arguments.device == "cpu"  # PyTorch's ranks would each need a GPU.
    return arguments, names


def _mesh(text):
    return tuple(map(positive, text.split("x")))


if __name__ == "__main__":
    sys.exit(main())
