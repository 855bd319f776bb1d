"""Deals the operators out to worker processes, and reports each as it ends."""

import faulthandler
import functools
import json
import math
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from conformance.ours import Findings, check_operator
from conformance.peer import Peer
from conformance.workers import Lost, Team, end_with_parent

# The processes that deal run no operator, so they may be forks even where CUDA has started.
_CONTEXT = multiprocessing.get_context("fork")
_taken = _CONTEXT.Value("i", 0)


def sweep(names, options, *, count, jobs, time_limit, log):
    """Our findings and PyTorch's, for each operator that ended within the time limit."""
    deadline = time.monotonic() + (time_limit or math.inf)
    _taken.value = 0
    with ProcessPoolExecutor(jobs, _CONTEXT, end_with_parent) as pool:
        shares = [pool.submit(_deal, names, options, count, deadline, log) for _ in range(jobs)]
        return dict(sorted(pair for share in shares for pair in share.result().items()))


def _deal(names, options, count, deadline, log):
    patience = 3600 if options.samples is None else 40 * options.samples
    ours = Team(functools.partial(_start, options, count, patience), 1)
    peer, done = Peer(options), {}
    try:
        while (began := time.monotonic()) < deadline and (name := _take(names)):
            try:
                # A process that is not a fork needs time to import `op_db`.
                (found,) = ours.ask([name], min(patience + 60, deadline - began))
            except Lost as lost:
                if time.monotonic() >= deadline:
                    break
                found = Findings(failures=[f"{name}\n    its process {lost}"])
            if found.broke_device:
                ours.close()
            _announce(name, found, time.monotonic() - began, log)
            done[name] = found, {label: peer.try_case(name, label) for label in found.counted}
    finally:
        ours.close()
        peer.close()
    return done


def _take(names):
    with _taken.get_lock():
        index, _taken.value = _taken.value, _taken.value + 1
    return names[index] if index < len(names) else None


def _announce(name, found, seconds, log):
    for failure in found.failures:
        print(f"FAIL {failure}\n", end="", flush=True)
    if log is not None:
        entry = {"operator": name, "seconds": round(seconds, 2), "cases": found.cases.total()}
        entry |= {"broke_device": found.broke_device, "failures": found.failures}
        with open(log, "ab", buffering=0) as file:  # One write, so that lines do not mix.
            file.write(f"{json.dumps(entry)}\n".encode())


def _start(options, count, patience, rank, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    faulthandler.enable()

    def check(name):
        # A crash or a hang shows where each rank was.
        faulthandler.dump_traceback_later(patience, exit=True)
        found = check_operator(name, options, count)
        faulthandler.cancel_dump_traceback_later()
        return found

    return check
