"""A seeded slice of the op_db sweep, and proof that the sweep notices what it is meant to.

It runs in processes of its own, because importing op_db changes PyTorch's global settings.
"""

import re
import subprocess
import sys
from pathlib import Path

SABOTAGE = """
import os, sys, torch
from conformance.__main__ import main
from dtensor import Signature, rule

aten = torch.ops.aten

def run_as(op, local):
    rule(op)(lambda call: Signature(["..."] * len(call.operands), ["..."], local=local))

rule(aten.floor, "... -> ...", linear="self")
run_as(aten.tanh_backward, lambda share, grad, output: grad.clone())
run_as(aten.neg_, lambda share, x: x)
run_as(aten.exp, lambda share, x: x.exp() * (1 + 1e-4))
run_as(aten.tan, lambda share, x: os.abort())
sys.exit(main(["floor", "tanh", "neg", "exp", "tan", "sin", "--jobs=1", "--no-peer"]))
"""


def python(*arguments):
    folder = Path(__file__).parent.parent
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)


def test_a_seeded_slice_gives_the_plain_results():
    done = python("-m", "conformance", "--pick=70", "--samples=1", "--no-peer")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) cases", done.stdout)[1]) > 400


def test_collectives_are_counted_on_both_sides():
    done = python("-m", "conformance", "sin", "--meshes=2", "--jobs=1")
    # Neither side communicates, and a tie misses the bound over all cases.
    assert re.search(r"of all: ours ([1-9]\d*), PyTorch's \1, ratio 1.000 \(MISSES", done.stdout)
    assert " 0 failed" in done.stdout
    assert done.returncode == 1


def test_wrong_rules_and_crashes_are_found():
    done = python("-c", SABOTAGE)
    assert done.returncode == 1
    assert "Failed: exp, floor, neg, tan, tanh\n" in done.stdout, done.stdout + done.stderr
    assert "its process died" in done.stdout
    variants = {
        name: set(re.findall(rf"FAIL {name}, sample \d+, ([\w-]+)", done.stdout))
        for name in ("tanh", "neg")
    }
    assert variants == {"tanh": {"gradient", "in-place"}, "neg": {"in-place"}}
