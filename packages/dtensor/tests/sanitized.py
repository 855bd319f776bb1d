"""Runs random programs and captured steps with dtensor's C++ under AddressSanitizer and UBSan.

It builds the modules into a copy of the `dtensor` that Python finds. Arguments go to pytest.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
COMPILER = os.environ.get("CXX", "g++")
TESTS = ("test_random_programs.py", "test_captured_kernels.py", "test_capture_guards.py")
FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-O1", "-g1", "-fno-omit-frame-pointer"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
)


def build(folder):
    """The kernels are built for no particular instruction set."""
    copy = folder / "dtensor"
    shutil.copytree(Path(importlib.util.find_spec("dtensor").origin).parent, copy)
    for name in ("interpreter", "kernels"):
        for module in copy.glob(f"_{name}.*so"):
            module.unlink()
            options = [f"-I{sysconfig.get_path('include')}", "-DKERNELS_RUN=portable", "-o", module]
            subprocess.run([COMPILER, *FLAGS, *options, *PACKAGE.glob(f"{name}/*.cpp")], check=True)
            print(f"Built {module.name}", flush=True)
    if not any(copy.glob("*.so")):
        sys.exit("This dtensor has no compiled module. Install it where there is a C++ compiler.")


def library(name):
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def main():
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
            # The sanitizer wraps C++'s `throw` when it starts, and Python does not link that.
            "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
            "PYTHONMALLOC": "malloc",  # Python's own pools would hide a freed object.
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=8",  # Python frees little at exit.
        }
        tests = [next((PACKAGE / "tests").rglob(name)) for name in TESTS]
        # A report goes to the descriptor as the process ends, so pytest must leave that alone.
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--capture=sys",
            "-c",
            PACKAGE.parents[1] / "pyproject.toml",
        ]
        return subprocess.run(
            [*command, *tests, *sys.argv[1:]], env=os.environ | environment
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
