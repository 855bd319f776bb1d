"""A seeded slice of the op_db sweep, and proof that the sweep notices what it is meant to.

It runs in processes of its own, because importing op_db changes PyTorch's global settings.
"""

import re
import subprocess
import sys
from pathlib import Path

SABOTAGE = """
import os, sys, torch, proxy_trace
from conformance import verdicts
from conformance.__main__ import main

aten = torch.ops.aten

def refuse(x):
    raise proxy_trace.TraceError("Not this one.")

def make_fx(function, tracing_mode):
    def trace(*example):
        table = {aten.tan.default: lambda x: os.abort(), aten.exp.default: refuse}
        module = proxy_trace.make_fx(function, table, tracing_mode)(*example)
        if "floor" in module.code:  # Keeps the example's data.
            return lambda *new: function(*example)
        if "cos" in module.code:  # Keeps the example's size.
            return lambda x: function(x)[: len(example[0])]
        return module
    return trace

verdicts.TRACERS["ours"] = make_fx
sys.exit(main(["floor", "cos", "tan", "exp", "sin", "--jobs=1", "--modes", "real", "symbolic"]))
"""


def python(*arguments):
    folder = Path(__file__).parent.parent
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)


def test_a_seeded_slice_replays_right():
    done = python("-m", "conformance", "--pick=40", "--no-peer")
    assert done.returncode == 0, done.stdout + done.stderr
    right = [int(count) for count in re.findall(r"^  right +(\d+)$", done.stdout, re.MULTILINE)]
    assert len(right) == 3
    assert min(right) >= 35, done.stdout
    assert int(re.search(r"right at some other size +(\d+)", done.stdout)[1]) >= 25


def test_stale_data_stale_sizes_crashes_and_refusals_are_found():
    done = python("-c", SABOTAGE)
    assert done.returncode == 1
    assert set(re.findall(r"FAIL (\w+), (\w+), ([\w ]+),", done.stdout)) == {
        ("floor", "real", "silently wrong"),
        ("floor", "symbolic", "silently wrong"),
        ("cos", "symbolic", "silently wrong"),
        ("tan", "real", "crashed or hung"),
        ("tan", "symbolic", "crashed or hung"),
    }, done.stdout + done.stderr
    assert "FAIL real: 3 operators trace, and 5 with PyTorch's" in done.stdout
