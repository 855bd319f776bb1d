"""The CUDA kernel is built for the chips that the user names, and the engine whatever nvcc does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(
        not all(map(shutil.which, ("cmake", "nvcc"))), reason="needs CMake and nvcc"
    ),
]

# It passes CMake's trials, and then notes what it is asked for the kernel, and fails.
FAILING_NVCC = """#!/bin/sh
case "$*" in *runtime.cu*) echo "$*" >> "$0.log"; exit 1;; esac
exec nvcc "$@"
"""


def build(folder, *options, target="all", **environment):
    """Returns what nvcc was asked."""
    (nvcc := folder / "failing-nvcc").write_text(FAILING_NVCC)
    nvcc.chmod(0o755)
    options = [*options, f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DPython_EXECUTABLE={sys.executable}"]
    for arguments in (
        ["-S", Path(__file__).parents[2], "-B", folder / "build", *options],
        ["--build", folder / "build", "--parallel=2", "--target", target],
    ):
        subprocess.run(["cmake", *arguments], env=os.environ | environment, check=True, timeout=200)
    return nvcc.with_suffix(".log").read_text()


def test_the_engine_is_installed_when_nvcc_fails(tmp_path):
    asked = build(tmp_path)
    assert ("sm_80" in asked, "sm_90" in asked) == (True, True)
    install = ["cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "site"]
    subprocess.run(install, check=True, timeout=60)
    assert os.listdir(tmp_path / "site" / "funcol") == ["_engine.abi3.so"]


@pytest.mark.parametrize(
    ("options", "environment"),
    [(["-DCMAKE_CUDA_ARCHITECTURES=86;89"], {}), ([], {"CUDAARCHS": "86;89"})],
)
def test_the_users_chips_replace_ours(tmp_path, options, environment):
    asked = build(tmp_path, *options, target="_cuda", **environment)
    assert [f"sm_{chip}" in asked for chip in (80, 86, 89, 90)] == [False, True, True, False]


def test_a_strict_build_fails_with_nvcc(tmp_path):
    with pytest.raises(subprocess.CalledProcessError, match="--build"):
        build(tmp_path, "-DFUNCOL_STRICT=ON", target="_cuda")
