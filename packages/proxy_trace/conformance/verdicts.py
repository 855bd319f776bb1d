"""Traces one case, replays it, and says how that went."""

import contextlib
import enum
import io
import traceback
from typing import NamedTuple

from torch.fx.experimental import proxy_tensor

import proxy_trace
from conformance.cases import copy_of, difference, observe
from conformance.devices import seed_generators

OURS, PEER = "ours", "PyTorch"
TRACERS = {OURS: proxy_trace.make_fx, PEER: proxy_tensor.make_fx}


class Outcome(enum.IntEnum):
    """From best to worst. An operator gets the worst of its cases."""

    RIGHT = enum.auto()
    REFUSED_AT_REPLAY = enum.auto()
    ERROR_AT_REPLAY = enum.auto()
    REFUSED_AT_TRACE = enum.auto()
    ERROR_AT_TRACE = enum.auto()
    SILENTLY_WRONG = enum.auto()
    CRASHED_OR_HUNG = enum.auto()

    def __str__(self):
        return self.name.lower().replace("_", " ")


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""
    traced: bool = True
    changed: bool = False
    resized: tuple = ()
    """The outcome of each replay at other sizes."""


def judge(cases, tracer, mode):
    verdicts = [_judge(case, TRACERS[tracer], mode) for case in cases]
    return max(verdicts, key=lambda verdict: verdict.outcome)._replace(
        traced=all(verdict.traced for verdict in verdicts),
        changed=any(case.changed for case in cases),
        resized=tuple(outcome for verdict in verdicts for outcome in verdict.resized),
    )


def _judge(case, make_fx, mode):
    seed_generators(case.device, 0)
    try:
        module = make_fx(case.function, tracing_mode=mode)(*map(copy_of, case.example))
    except Exception as error:
        refused = isinstance(error, proxy_trace.TraceError)
        outcome = Outcome.REFUSED_AT_TRACE if refused else Outcome.ERROR_AT_TRACE
        return Verdict(outcome, f"{case.label}: {_summary(error)}", traced=False)
    outcome, detail = _replay(module, case.new_values, case.device)
    resized = []
    for trial in case.new_sizes if mode == "symbolic" else ():
        found, why = _replay(module, trial, case.device)
        resized.append(found)
        # A graph may hold for some sizes only, as long as it says so.
        if found > max(outcome, Outcome.REFUSED_AT_REPLAY):
            outcome, detail = found, f"at {[list(x.shape) for x in trial.tensors]}, {why}"
    return Verdict(outcome, f"{case.label}: {detail}", resized=tuple(resized))


def _replay(module, trial, device):
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # FX prints the errors that it raises.
            actual = observe(module, trial.tensors, device)
    except proxy_trace.TraceError as error:
        return Outcome.REFUSED_AT_REPLAY, _summary(error)
    except Exception as error:
        return Outcome.ERROR_AT_REPLAY, _summary(error)
    how = difference(actual, trial.expected)
    return (Outcome.SILENTLY_WRONG, how) if how else (Outcome.RIGHT, "")


def _summary(error):
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
    if isinstance(error, proxy_trace.TraceError):
        return text
    frames = reversed(traceback.extract_tb(error.__traceback__)[-5:])
    return f"{text} at " + " < ".join(f"{f.filename.rpartition('/')[2]}:{f.lineno}" for f in frames)
