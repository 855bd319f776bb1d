"""Trace every op_db operator and replay it on new values, beside PyTorch's make_fx."""

import gc
import sys

import torch

from conformance import devices
from conformance.cases import OPERATORS
from conformance.command_line import count_or_all, new_parser, parse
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
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--modes", nargs="+", choices=MODES, default=MODES, help="default: all three")
    add("--samples", type=count_or_all, default=1, help="for each operator, or 'all' (1)")
    add("--gradients", action="store_true", help="trace the backward pass with the call")
    add("--no-peer", dest="peer", action="store_false", help="leave out PyTorch's make_fx")
    add("--verbose", action="store_true", help="show each refusal and error of ours")
    return parse(parser, argv, OPERATORS)


if __name__ == "__main__":
    sys.exit(main())
