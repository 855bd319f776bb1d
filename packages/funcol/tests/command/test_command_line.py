"""`python -m funcol` and `python -m funcol bench`."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from resident_ranks import TIME_LIMIT

from funcol import __main__, _backend, _extension


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(_backend.switch, "default", None)
        monkeypatch.setattr(sys, "argv", ["funcol", *arguments])
        __main__.main()
        return capsys.readouterr().out

    return run


def test_the_report(device):
    output = subprocess.check_output(
        [sys.executable, "-m", "funcol"],
        env={**os.environ, "FUNCOL_ISA": "portable"},
        text=True,
        timeout=TIME_LIMIT,
    )
    facts = dict(line.split(":", 1) for line in output.splitlines()[1:])
    assert facts["back end"].strip().startswith("native (the default")
    assert facts["instruction set"].strip().startswith("portable (set by FUNCOL_ISA")
    assert facts["transport"].strip().startswith("shared memory")
    if "PRETEND_GPU" in os.environ:
        assert "emulated on the host" in facts["CUDA kernel"]
    elif shutil.which("nvcc"):
        assert "sm_80 sm_90" in facts["CUDA kernel"]
    assert (
        facts["CUDA tensors"]
        .strip()
        .startswith("kernel" if device == "cuda" else ("none", "kernel"))
    )


def test_the_report_says_that_the_cuda_kernel_is_missing(command, monkeypatch):
    monkeypatch.setenv(_backend.DISABLE, "1")
    monkeypatch.setitem(sys.modules, "funcol._cuda", None)
    assert "missing (the CUDA kernel was not built; install" in command()


def test_the_report_says_why_legacy_is_on(command, monkeypatch):
    monkeypatch.setattr(_extension, "why_missing", "it was not built")
    assert "missing (it was not built)" in command()
    monkeypatch.setenv(_backend.DISABLE, "1")
    assert f"legacy ({_backend.DISABLE} is set)" in command()
    monkeypatch.setenv(_backend.INSIST, "1")
    with pytest.raises(SystemExit, match="Unset one"):
        command()


def test_bench(command):
    lines = command("bench", "--sizes", "4K", "1MiB", "--seconds", "0.01").splitlines()
    rows = [line.split() for line in lines[2:]]
    assert [int(row[1]) for row in rows] == [2**12, 2**20] * 5
    for _, size, latency, bandwidth in rows:
        assert float(bandwidth) == pytest.approx(int(size) / float(latency) / 1e3, 0.1, 0.001)


def test_bench_against_a_peer(command, device):
    peer = ["--against", "gloo"] if device == "cpu" else []
    lines = command("bench", "--device", device, *peer, "--sizes", "4K", "--seconds", "0.01")
    _, head, *rows = lines.splitlines()
    assert ("nccl" if device == "cuda" and torch.cuda.device_count() > 1 else "gloo") in head
    assert len(rows) == 5
    for _, _, ours, _, theirs, ratio in map(str.split, rows):
        assert float(ratio) == pytest.approx(float(theirs) / float(ours), 0.1, 0.01)


def test_bench_needs_a_gpu_for_cuda(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no GPU"):
        command("bench", "--device", "cuda")


@pytest.mark.parametrize("option", ["--sizes", "--ranks"])
def test_bench_refuses_zero(command, capsys, option):
    with pytest.raises(SystemExit):
        command("bench", option, "0")
    assert "'0' is not a" in capsys.readouterr().err
