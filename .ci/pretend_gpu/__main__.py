"""Run a command on pretend GPUs: `python .ci/pretend_gpu pytest -m gpu packages/funcol/tests`.

Every Python that the command starts gets them as it imports torch. PRETEND_GPUS is their number.
"""

import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent.resolve()
ROOT = HERE.parents[1]
ENGINE = ROOT / "packages" / "funcol" / "engine"
COMPILER = (os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-pthread")


def build() -> Path:
    """The folder with the devices' library and the kernel's emulation, for this Python's torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None:
        sys.exit(f"{sys.executable} has no torch. Install it, or use another Python.")
    torch = Path(spec.origin).parent
    inputs = [*HERE.glob("*.cpp"), *HERE.glob("*.h"), *ENGINE.rglob("*.*"), torch / "version.py"]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sorted([*inputs, Path(__file__)])))
    folder = ROOT / "build" / "pretend-gpu" / key.hexdigest()[:12]
    if folder.exists():
        return folder
    devices = ["-std=c++20", "-O1", "-Wall", f"-isystem{torch / 'include'}"]
    devices += [*sorted(HERE.glob("*.cpp")), f"-L{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
    kernel = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-ffp-contract=off"]
    kernel += [f"-I{path}" for path in (ENGINE, ENGINE / "cuda", sysconfig.get_path("include"))]
    kernel += [ENGINE / "cuda" / n for n in ("binding.cpp", "job.cpp", "tests/host_runtime.cpp")]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, ThreadPoolExecutor() as pool:
        (built := Path(scratch, "built")).mkdir()
        commands = [
            [*COMPILER, *devices, "-o", built / "devices.so"],
            [*COMPILER, *kernel, "-o", built / "_cuda.so"],
        ]
        if any(pool.map(subprocess.call, commands)):
            sys.exit("The pretend GPU did not compile. It needs Linux and a C++20 compiler.")
        built.rename(folder)
    return folder


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    path = [str(HERE / "startup"), str(HERE.parent), os.environ.get("PYTHONPATH")]
    settings = {
        "PRETEND_GPU": str(build()),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "PYTEST_PLUGINS": "pretend_gpu.plugin",
    }
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | settings)


if __name__ == "__main__":
    main()
