"""What a worker process does, and what becomes of its answers."""

import functools
import json
import logging
import traceback
import warnings

import torch

from conformance.cases import cases_of
from conformance.devices import BrokenDevice, synchronize
from conformance.verdicts import Outcome, Verdict, judge
from conformance.workers import Lost, Spent, run_all


def quieten():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # Fake tensors log each error that they go on to raise.


def sweep(names, columns, options):
    """The verdicts by mode and tracer, and the operators that the time limit left unfinished."""
    batches = [[(name, *column) for column in columns] for name in names]
    timeout = 120 * (options.samples or 30)
    verdicts, left = {column: {} for column in columns}, dict.fromkeys(names, len(columns))
    start = functools.partial(_start, options)
    for task, answer in run_all(start, batches, options.jobs, timeout, options.time_limit):
        name, mode, tracer = task
        left[name] -= 1
        if isinstance(answer, Lost):
            answer = _crashed(f"its process {answer.reason}")
        if isinstance(answer, BrokenDevice):
            print(f"{name}, {mode}: not run, because the eager call broke the GPU: {answer}")
        elif answer is not None:
            verdicts[mode, tracer][name] = answer
            if options.log is not None:
                _write(options.log, task, answer)
    return verdicts, [name for name in names if left[name]]


def _write(log, task, verdict):
    entry = dict(zip(("operator", "mode", "tracer"), task, strict=True))
    with open(log, "a") as file:
        entry |= {"outcome": str(verdict.outcome), "detail": verdict.detail}
        print(json.dumps(entry), file=file)


def _crashed(detail):
    return Verdict(Outcome.CRASHED_OR_HUNG, detail, traced=False)


def _start(options):
    quieten()

    @functools.lru_cache(maxsize=1)
    def prepared(name):
        try:
            return cases_of(name, options)
        finally:
            synchronize(options.device)

    def verdict(name, mode, tracer):
        try:
            cases = prepared(name)
        except BrokenDevice as error:
            return Spent(BrokenDevice(str(error)), ends_batch=True)
        try:
            return judge(cases, tracer, mode) if cases else None
        finally:
            synchronize(options.device)

    def work(name, mode, tracer):
        try:
            return verdict(name, mode, tracer)
        except BrokenDevice as error:
            return Spent(_crashed(f"it broke the GPU: {error}"))
        except Exception:
            return _crashed(f"the sweep raised:\n{traceback.format_exc(-4)}")

    return work
