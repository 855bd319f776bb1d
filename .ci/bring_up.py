"""Bring a GPU machine into service, with no network: build, try each layer, and write a report.

It installs nothing into this Python, and goes on after a failure. The status is 0 if all passed.
"""

import argparse
import contextlib
import ctypes
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
# The first two run from their sources, since such a machine may lack their build back end.
PURE, COMPILED = ("subclass_core", "proxy_trace"), ("funcol", "dtensor")
NEEDED = """
    torch safetensors xxhash scikit-build-core pytest pytest-timeout pytest-xdist hypothesis numpy
    transformers
""".split()  # noqa: SIM905

# Each adds up to less than ten minutes, so a machine that is lent for that long can run one.
BUILD_SECONDS, SMOKE_SECONDS, PART_SECONDS = 270, 290, 570
TEST_SECONDS = 200
SHOWN_LINES = 60

# From the kernel up: a title, the most seconds, a package, and what to run of its tests.
SMOKE = (
    (
        "The kernel, between streams",
        45,
        "funcol",
        "transports/gpu/test_cuda_kernel.py::test_every_reduction_of_every_dtype",
        "transports/gpu/test_cuda_kernel.py::test_awkward_sizes_back_to_back",
    ),
    (
        "Collectives between processes",
        90,
        "funcol",
        "transports/gpu/test_cuda_routes.py::test_large_messages_and_other_hosts_go_to_nccl",
        "transports/gpu/test_cuda_faults.py::test_a_fault_is_reported_once_outside_its_group",
        "transports/gpu/test_cuda_streams.py::test_a_graph_replays",
    ),
    (
        "Operators",
        60,
        "dtensor",
        "rules/test_products.py",
        "rules/test_attention_kernels.py",
        "rules/test_attention_dropout.py",
        "capture/test_captured_calls.py",
    ),
    (
        "Sharded models",
        120,
        "dtensor",
        "parallel/fsdp/test_fully_shard.py::test_real_ranks",
        "whole_programs/test_generate_example.py",
        "whole_programs/test_host_never_waits.py::test_no_steady_step_waits[kernel-cuda]",
    ),
)
# The full tests. A folder stands for all in it that no other part names.
PARTS = (
    ("subclass_core", "."),
    ("proxy_trace", "."),
    ("funcol", "transports"),
    ("funcol", "."),
    ("dtensor", "rules"),
    ("dtensor", "compile"),
    ("dtensor", "parallel", "whole_programs"),
    ("dtensor", "."),
)

CARDS = """
import torch
print("torch", torch.__version__, "for CUDA", torch.version.cuda)
assert torch.cuda.is_available(), "PyTorch finds no GPU."
if torch.distributed.is_nccl_available():
    print("NCCL", ".".join(map(str, torch.cuda.nccl.version())))
for index in range(torch.cuda.device_count()):
    card = torch.cuda.get_device_properties(index)
    print(f"GPU {index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory >> 20} MiB")
assert torch.ones(3, device="cuda").sum().item() == 3
"""
_OUTCOME = re.compile(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) ", re.MULTILINE)
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Step:
    title: str
    status: int | None  # None if it was stopped at its limit.
    seconds: float
    output: str
    is_shown: bool  # Whether the report has its output even if it passed.

    def result(self) -> str:
        verdict = {0: "passed", None: "STOPPED at its time limit"}.get(self.status, "FAILED")
        counts = Counter(map(str.lower, _OUTCOME.findall(self.output)))
        tests = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return f"{verdict} ({tests})" if tests else verdict

    def details(self) -> str:
        if self.status == 0 and not self.is_shown:
            return ""
        lines = self.output.splitlines()
        failed = [line for line in lines[:-SHOWN_LINES] if re.search(r"\b(FAILED|ERROR) ", line)]
        shown = lines if self.status == 0 else [*failed, *lines[-SHOWN_LINES:]]
        # An indented block is text, whatever it holds.
        return f"\n## {self.title}\n\n" + "".join(f"    {line}\n" for line in shown)


class Run:
    """Steps, and their report, which is written anew after each."""

    def __init__(self, title: str, report: Path) -> None:
        self.title, self.report, self.steps = title, report, []
        self.log = report.with_suffix(".log")
        self.log.write_text("")
        self.environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        self.deadline = float("inf")

    def allow(self, seconds: float) -> None:
        """Limit all the steps from here on, together."""
        self.deadline = time.monotonic() + seconds

    def step(self, title: str, seconds: float, *command: object, is_shown: bool = False) -> bool:
        start = time.monotonic()
        limit = max(0, min(seconds, self.deadline - start))
        status, output = run_for(limit, list(map(str, command)), self.environment)
        self.steps.append(step := Step(title, status, time.monotonic() - start, output, is_shown))
        print(f"{title}: {step.result()}, in {step.seconds:.0f} s", flush=True)
        with self.log.open("a") as log:
            log.write(f"==== {title}\n{output}\n")
        self.report.write_text(self.text())
        return status == 0

    def tests(self, title: str, seconds: float, package: str, *arguments: str) -> None:
        # A test that hangs in compiled code ends its worker, and a new one takes the rest.
        workers = 1 if package == "funcol" or seconds < PART_SECONDS else min(4, os.cpu_count())
        options = ["-m", "gpu", "-v", "--tb=short", f"-n{workers}"]
        options += [f"--timeout={min(TEST_SECONDS, seconds * 0.8)}", "--timeout-method=thread"]
        pytest = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-p", "no:cacheprovider"]
        self.step(title, seconds, *pytest, *options, *arguments)

    def text(self) -> str:
        rows = [f"| {step.title} | {step.result()} | {step.seconds:.0f} |\n" for step in self.steps]
        found = "".join(f"    {name} {version}\n" for name, version in versions())
        return (
            f"# {self.title}\n\n| Step | Result | Seconds |\n|---|---|--:|\n{''.join(rows)}\n"
            f"All output is in {self.log.name}.\n\n## Versions\n\n{found}"
            + "".join(step.details() for step in self.steps)
        )


def run_for(seconds: float, command: list[str], environment: dict) -> tuple[int | None, str]:
    """The status and the output of a command, none of whose processes is left."""
    # A pipe would stay open for as long as any of them lived.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            status = subprocess.Popen(command, cwd=ROOT, env=environment, **streams).wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        except OSError as error:
            return 1, str(error)
        finally:
            end_descendants()
        output.seek(0)
        return status, output.read()


def end_descendants() -> None:
    """Orphans have become this process's children. One that the driver holds is given up on."""
    give_up = time.monotonic() + 2
    while (found := list(children())) and time.monotonic() < give_up:
        for child in found:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, os.WNOHANG)
        time.sleep(0.01)


def children() -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{os.getpid()}\n" in status.read_text(errors="replace"):
                yield int(status.parent.name)


def versions() -> Iterator[tuple[str, str]]:
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for name in NEEDED:
        try:
            yield name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "is MISSING"


def sources_key() -> str:
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted((ROOT / "packages").rglob("*")):
        skipped = {"tests", "benchmarks", "conformance", "__pycache__"}
        if path.is_file() and skipped.isdisjoint(path.relative_to(ROOT).parts):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def build(run: Run, site: Path) -> None:
    """Install the compiled packages into `site`, unless it holds these sources already."""
    sources = [str(ROOT / "packages" / name / "src") for name in PURE]
    paths = [str(site), *sources, os.environ.get("PYTHONPATH")]
    run.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # CMake and Ninja may be this Python's own, and its environment need not be active.
    run.environment["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    stamp, key = site / "sources", sources_key()
    if stamp.exists() and stamp.read_text() == key:
        return
    shutil.rmtree(site, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "-v", "--target", site]
    pip += ["--no-index", "--no-build-isolation", "--no-deps"]
    if run.step("Building", BUILD_SECONDS, *pip, *(ROOT / "packages" / name for name in COMPILED)):
        # A package installs without what did not compile.
        check = "import funcol._engine, funcol._cuda, dtensor._interpreter"
        if run.step("The compiled parts", 30, sys.executable, "-c", check):
            stamp.write_text(key)


def in_tests(package: str, names: Sequence[str]) -> list[str]:
    return [os.path.normpath(f"packages/{package}/tests/{name}") for name in names]


def part_arguments(number: int) -> list[str]:
    package, *own = PARTS[number - 1]
    others = [name for p, *names in PARTS if p == package for name in names if name != "."]
    ignored = in_tests(package, others if own == ["."] else [])
    return [*in_tests(package, own), *(f"--ignore={path}" for path in ignored)]


def smoke(run: Run) -> None:
    run.allow(SMOKE_SECONDS)
    run.step("Routes", 60, sys.executable, "-m", "funcol", is_shown=True)
    sizes = ["--sizes", "4K", "256K", "4M", "--seconds", "0.05"]
    bench = [sys.executable, "-m", "funcol", "bench", "--device", "cuda", *sizes]
    run.step("The kernel's timings", 60, *bench, is_shown=True)
    for title, seconds, package, *names in SMOKE:
        run.tests(title, seconds, package, *in_tests(package, names))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part",
        type=int,
        choices=range(1, len(PARTS) + 1),
        help="run this part of the full tests, in place of the smoke set",
    )
    home = ROOT / "build" / "bring-up"
    parser.add_argument("--out", type=Path, default=home, help="the folder for the report")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        name = f"part-{options.part}" if options.part else "report"
        title = f"GPU tests, part {options.part} of {len(PARTS)}" if options.part else "Bring-up"
        run = Run(title, options.out / f"{name}.md")
    except OSError as error:
        sys.exit(f"error: cannot write to {options.out}: {error.strerror}. Give another --out.")
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    run.allow(PART_SECONDS)
    has_gpu = run.step("Cards", 60, sys.executable, "-c", CARDS, is_shown=True)
    for tool in (["nvidia-smi"], ["nvcc", "--version"]):
        if shutil.which(tool[0]):
            run.step(tool[0], 20, *tool, is_shown=True)
    build(run, home / "site")
    # With no GPU the tests would be skipped, and seem to pass.
    if has_gpu and options.part:
        package = PARTS[options.part - 1][0]
        run.tests(f"Tests of {package}", PART_SECONDS, package, *part_arguments(options.part))
    elif has_gpu:
        smoke(run)
    print(f"The report is {run.report}.")
    return int(any(step.status != 0 for step in run.steps))


if __name__ == "__main__":
    sys.exit(main())
