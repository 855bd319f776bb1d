"""A seeded slice of the op_db sweep, and proof that the sweep notices what it is meant to.

It runs in processes of its own, because importing op_db changes PyTorch's global settings.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SABOTAGE = """
import os, sys, time, torch, proxy_trace
from conformance import devices, sweep, verdicts
from conformance.__main__ import main

aten = torch.ops.aten

def synchronize():
    if broken:
        raise RuntimeError("device-side assert triggered")

def break_device(x):
    if x.is_cuda:
        torch._assert_async(torch.zeros((), dtype=torch.bool, device=x.device))
    else:  # Like a GPU, it fails from now on.
        broken.append(True)
        torch.cuda.synchronize = synchronize
    return x

broken = []
if "--device=cpu" in sys.argv:
    sweep.synchronize = lambda device: broken and devices.synchronize("cuda")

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
        if "round" in module.code and tracing_mode == "symbolic":
            return break_device
        if "trunc" in module.code:
            time.sleep(600)
        return module
    return trace

verdicts.TRACERS["ours"] = make_fx

if __name__ == "__main__":
    sys.exit(main())
"""


def python(*arguments):
    folder = Path(__file__).parent.parent
    command = [sys.executable, *arguments]
    paths = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": paths}, "timeout": 280}
    return subprocess.run(command, capture_output=True, text=True, **options)


def sabotaged(folder, *arguments):
    """The sweep and its log. The sabotage is a file, since workers that are no forks import it."""
    script, log = folder / "sabotage.py", folder / "log.jsonl"
    script.write_text(SABOTAGE)
    done = python(script, *arguments, "--jobs=1", f"--log={log}")
    assert done.returncode == 1, done.stdout + done.stderr
    return done, [json.loads(line) for line in log.read_text().splitlines()]


def test_a_seeded_slice_replays_right(device):
    done = python("-m", "conformance", "--pick=40", "--no-peer", "--verbose", f"--device={device}")
    assert done.returncode == 0, done.stdout + done.stderr
    right = [int(count) for count in re.findall(r"^  right +(\d+)$", done.stdout, re.MULTILINE)]
    assert len(right) == 3
    assert min(right) >= 35, done.stdout
    assert int(re.search(r"right at some other size +(\d+)", done.stdout)[1]) >= 25


@pytest.mark.exhaustive
@pytest.mark.real_gpu("assertions that fail later, and spoil the device")
def test_stale_data_stale_sizes_crashes_and_refusals_are_found(device, tmp_path):
    names = ["cos", "exp", "floor", "round", "sin", "tan"]
    done, log = sabotaged(tmp_path, *names, f"--device={device}", "--modes", "real", "symbolic")
    assert set(re.findall(r"FAIL (\w+), (\w+), ([\w ]+),", done.stdout)) == {
        ("floor", "real", "silently wrong"),
        ("floor", "symbolic", "silently wrong"),
        ("cos", "symbolic", "silently wrong"),
        ("round", "symbolic", "crashed or hung"),
        ("tan", "real", "crashed or hung"),
        ("tan", "symbolic", "crashed or hung"),
    }, done.stdout + done.stderr
    assert "FAIL real: 4 operators trace, and 6 with PyTorch's" in done.stdout
    assert len(log) == 4 * len(names)
    # No task is blamed for the device that an earlier one broke.
    others = [entry for entry in log if entry["tracer"] == "PyTorch" or entry["operator"] == "sin"]
    assert {entry["outcome"] for entry in others} == {"right"}


@pytest.mark.exhaustive
def test_the_time_limit_ends_a_sweep_that_has_not_passed(tmp_path):
    done, log = sabotaged(tmp_path, "sin", "trunc", "--no-peer", "--time-limit=15")
    assert "Unfinished: trunc\n" in done.stdout
    assert {entry["operator"] for entry in log} == {"sin"}
