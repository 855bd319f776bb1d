"""Trace every op_db operator and replay it on new values, beside PyTorch's make_fx."""

import argparse
import fnmatch
import functools
import gc
import logging
import random
import sys
import warnings

import torch

from conformance.cases import OPERATORS, cases_of
from conformance.report import report
from conformance.verdicts import OURS, PEER, TRACERS, Outcome, Verdict, judge
from conformance.workers import Lost, run_all

MODES = ("real", "fake", "symbolic")


def main(argv=None):
    options, names = _parse(argv)
    print(f"torch {torch.__version__}, seed {options.seed}")
    print(f"{len(names)} operators; samples of each: {options.samples or 'all'}", flush=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # Fake tensors log each error that they go on to raise.
    tracers = (OURS, PEER) if options.peer else (OURS,)
    columns = [(mode, tracer) for mode in options.modes for tracer in tracers]
    # What tracing imports is imported once, and not in every process that is forked.
    for mode, tracer in columns:
        TRACERS[tracer](lambda x: x + 1, tracing_mode=mode)(torch.ones(2))
    torch.use_deterministic_algorithms(False)
    gc.freeze()

    prepared = functools.lru_cache(maxsize=1)(lambda name: cases_of(name, options))

    def work(name, mode, tracer):
        return judge(cases, tracer, mode) if (cases := prepared(name)) else None

    batches = [[(name, *column) for column in columns] for name in names]
    patience = 120 * (options.samples or 30)
    verdicts = {column: {} for column in columns}
    for (name, mode, tracer), answer in run_all(work, batches, options.jobs, patience):
        if isinstance(answer, Lost):
            answer = Verdict(Outcome.CRASHED_OR_HUNG, f"its process {answer.reason}", traced=False)
        if answer is not None:
            verdicts[mode, tracer][name] = answer
    passed = report(verdicts, names, options.modes, options.verbose)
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
    add("--no-peer", dest="peer", action="store_false", help="leave out PyTorch's make_fx")
    add("--verbose", action="store_true", help="show each refusal and error of ours")
    options = parser.parse_args(argv)
    names = set()
    for pattern in options.operators or ["*"]:
        if not (matches := fnmatch.filter(OPERATORS, pattern)):
            parser.error(f"op_db has no operator like {pattern!r}. Try a pattern such as '*norm*'.")
        names.update(matches)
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
