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
import os, sys, time, torch
from conformance import devices, ours
from conformance.__main__ import main
from dtensor import Signature, rule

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
    ours.synchronize = lambda device: broken and devices.synchronize("cuda")

def run_as(op, local):
    register = rule(op, check=False)
    register(lambda call: Signature(["..."] * len(call.operands), ["..."], local=local))

rule(aten.floor, "... -> ...", linear="self", check=False)
run_as(aten.tanh_backward, lambda share, grad, output: grad.clone())
run_as(aten.neg_, lambda share, x: x)
run_as(aten.exp, lambda share, x: x.exp() * (1 + 1e-4))
run_as(aten.tan, lambda share, x: os.abort())
run_as(aten.round.default, lambda share, x: break_device(x))
run_as(aten.trunc, lambda share, x: time.sleep(600))

if __name__ == "__main__":
    sys.exit(main())
"""


def python(*arguments):
    folder = Path(__file__).parents[2]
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


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.exhaustive])],
    indirect=True,
)
def test_a_seeded_slice_gives_the_plain_results(device):
    done = python(
        "-m", "conformance", "--pick=70", "--samples=1", "--no-peer", f"--device={device}"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) cases", done.stdout)[1]) > 400


@pytest.mark.exhaustive
def test_collectives_are_counted_on_both_sides():
    done = python("-m", "conformance", "sin", "--meshes=2", "--jobs=1")
    # Neither side communicates, and a tie misses the bound over all cases.
    assert re.search(r"of all: ours ([1-9]\d*), PyTorch's \1, ratio 1.000 \(MISSES", done.stdout)
    assert " 0 failed" in done.stdout
    assert done.returncode == 1


@pytest.mark.exhaustive
@pytest.mark.real_gpu("assertions that fail later, and spoil the device")
def test_wrong_rules_and_crashes_are_found(device, tmp_path):
    names = ["exp", "floor", "neg", "round", "sin", "tan", "tanh"]
    done, log = sabotaged(tmp_path, *names, "--no-peer", f"--device={device}")
    # `sin` comes next after the operator that breaks the device.
    assert "Failed: exp, floor, neg, round, tan, tanh\n" in done.stdout, done.stdout + done.stderr
    assert [entry["operator"] for entry in log] == names
    assert "broke the GPU" in log[3]["failures"][-1]
    assert (log[4]["failures"], log[4]["cases"] > 0) == ([], True)
    assert "its process died" in done.stdout
    variants = {
        name: set(re.findall(rf"FAIL {name}, sample \d+, ([\w-]+)", done.stdout))
        for name in ("tanh", "neg")
    }
    assert variants == {
        "tanh": {"gradient", "in-place-gradient"},
        "neg": {"in-place", "in-place-gradient"},
    }


@pytest.mark.exhaustive
def test_the_time_limit_ends_a_sweep_that_has_not_passed(tmp_path):
    done, log = sabotaged(tmp_path, "sin", "trunc", "--no-peer", "--time-limit=15")
    assert "Unfinished: trunc\n" in done.stdout
    assert [entry["operator"] for entry in log] == ["sin"]
