"""The project's tasks. Plain `nox` runs lint, types, tests and the checks of the engine."""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nox

nox.needs_version = ">=2025.2.9"
# Not uv, which does not read pip's configuration; and not venv, which takes seconds to install pip.
nox.options.default_venv_backend = "virtualenv"
os.environ["VIRTUALENV_NO_PERIODIC_UPDATE"] = "1"
# Compiling all of torch and Transformers takes minutes, so modules are compiled as they are used.
os.environ["PIP_COMPILE"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent.resolve()
PACKAGES = ("subclass_core", "proxy_trace", "funcol", "dtensor")
SWEPT = ("proxy_trace", "dtensor")  # The packages that have a conformance/ folder.
# Quick files that make many collectives: moves, reductions, agreement on errors and writes.
LEGACY_TESTS = (
    "test_conversions.py",
    "test_counter_based_rng.py",
    "test_embedding_and_argmax.py",
    "test_errors_on_every_rank.py",
    "test_known_faults_in_reductions.py",
    "test_known_faults_in_views.py",
    "test_parallelize_module.py",
    "test_redistribution.py",
    "test_writes.py",
)
# What `compat` runs: all that depends on the private parts of PyTorch's compiler and exporter.
COMPAT_TESTS = ("*compile*", "*export*", "*dynamic_shapes*", "*subclass*")
BENCHMARKS = (
    *("calls", "planning", "against_mpi", "against_gloo", "decode", "generation", "train"),
    *("optimizers", "trace_time", "dispatch", "growth", "scaling", "imports"),
)
TORCH_RELEASES = {"oldest": "torch==2.11.*", "newest": "torch"}
TWO_WORKERS = ("-n", "2", "--dist", "worksteal")
SETTINGS = nox.project.load_toml(ROOT / "pyproject.toml")

_wheels: dict[str, Path] = {}


@nox.session(default=False)
def quickstart(session: nox.Session) -> None:
    """Generate text with a sharded model. Arguments after `--` go to the example."""
    link_torch(session)
    session.install("-q", *local_requirements(session, "dtensor", "transformers"))
    session.run("python", "docs/examples/generate.py", *session.posargs)


@nox.session(default=False)
def finetune(session: nox.Session) -> None:
    """Fine-tune a sharded model. Arguments after `--`, a text file first, go to the example."""
    link_torch(session)
    session.install("-q", *local_requirements(session, "dtensor", "transformers"))
    # Paths are relative to where the user is, which nox has left.
    with session.chdir(session.invoked_from):
        session.run("python", ROOT / "docs/examples/finetune.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style, the formatting and the layers."""
    session.install("-q", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("pytest", "-q", ".ci")
    session.run("python", ".ci/check_layers.py")


@nox.session
def types(session: nox.Session) -> None:
    """Check the types of the packages' source."""
    link_torch(session)
    session.install("-q", *group("types"))
    session.run("mypy")


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def tests(session: nox.Session, package: str) -> None:
    """Test one installed package beside what it declares. Arguments after `--` go to pytest."""
    link_torch(session)
    extras = test_extras(package)
    session.install("-q", *group("test"), *local_requirements(session, package, *extras))
    # Tracing and compiling make objects by the million, in the ranks' processes too.
    at_start_up(session, "rare-collection", "import gc; gc.set_threshold(50_000, 20, 100)")
    options = ["-c", "pyproject.toml", *TWO_WORKERS]
    session.run("pytest", *options, f"packages/{package}/tests", *session.posargs)


@nox.session(default=False)
def exhaustive(session: nox.Session) -> None:
    """Run the slow cases that `tests` leaves out. Arguments after `--` go to pytest."""
    link_torch(session)
    session.install("-q", *group("test"), *all_requirements(session))
    test_each_package(session, ["*"], *TWO_WORKERS, "-m", "exhaustive and not gpu")


@nox.session(name="tests-gpu", default=False)
def tests_gpu(session: nox.Session) -> None:
    """Run every package's tests on CUDA tensors. Arguments after `--` go to pytest."""
    if sys.platform != "linux" or not ctypes.util.find_library("cuda"):
        session.skip("There is no GPU to test on: NVIDIA's Linux driver is not installed.")
    link_torch(session)
    probe = "import torch; print(torch.version.cuda, torch.cuda.device_count())"
    cuda, gpus = session.run("python", "-W", "ignore", "-c", probe, silent=True).split()[-2:]
    if gpus == "0":
        why = "this build of torch has no CUDA" if cuda == "None" else "PyTorch finds none"
        session.skip(f"There is no GPU to test on: {why}.")
    session.install("-q", *group("test"), *all_requirements(session))
    test_each_package(session, ["*"], "-m", "gpu")


@nox.session
def nvcc(session: nox.Session) -> None:
    """Compile the CUDA kernel for every chip, and fail on a warning or a spilled register."""
    if not shutil.which("nvcc"):
        session.skip("nvcc is not on the PATH.")
    session.install("-q", *group("sanitizers"))
    build = Path(session.create_tmp(), "build").resolve()
    shutil.rmtree(build, ignore_errors=True)
    options = ["-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", "-DFUNCOL_STRICT=ON"]
    session.run("cmake", "-S", ROOT / "packages" / "funcol", "-B", build, *options, silent=True)
    session.run("cmake", "--build", build, "--target", "_cuda", silent=True)


@nox.session
def sanitizers(session: nox.Session) -> None:
    """Run funcol's protocols under ThreadSanitizer, then AddressSanitizer and UBSan."""
    if sys.platform != "linux":
        session.skip("The engine needs Linux.")
    session.install("-q", *group("sanitizers"))
    # Older sanitizers cannot start where addresses are widely randomised, and some containers
    # forbid turning that off.
    launcher = ["setarch", "-R"]
    if not shutil.which("setarch") or subprocess.run([*launcher, "true"], check=False).returncode:
        launcher = []
    for checks in ("thread", "address,undefined"):
        build = Path(session.create_tmp(), checks.replace(",", "-")).resolve()
        options = ["-G", "Ninja", "-DFUNCOL_PYTHON=OFF", f"-DFUNCOL_SANITIZE={checks}"]
        session.run("cmake", "-S", ROOT / "packages" / "funcol", "-B", build, *options, silent=True)
        session.run("cmake", "--build", build, silent=True)
        environment = {"TSAN_OPTIONS": "halt_on_error=1"}
        for test in ("protocol_test", "engine/cuda/kernel_test"):
            session.run(*launcher, build / test, env=environment, external=True)


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Run 100,000 mixed collectives with random delays. Arguments after `--` go to the script."""
    link_torch(session)
    session.install("-q", *local_requirements(session, "funcol"))
    session.run("python", "packages/funcol/tests/soak.py", *session.posargs)


@nox.session
def legacy(session: nox.Session) -> None:
    """Test dtensor on funcol's legacy back end: its main paths, or everything with `-- --all`."""
    link_torch(session)
    everything = "--all" in session.posargs
    extra = "test" if everything else "conformance"  # The second has NumPy, but not Transformers.
    session.install("-q", *group("test"), *local_requirements(session, "dtensor", extra))
    folder = "packages/dtensor/tests"
    options = [*TWO_WORKERS, *(option for option in session.posargs if option != "--all")]
    paths = [folder] if everything else [f"{folder}/{n}" for n in LEGACY_TESTS]
    environment = {"TORCH_DISABLE_NATIVE_FUNCOL": "1"}
    session.run("pytest", "-c", "pyproject.toml", *paths, *options, env=environment)


@nox.session(default=False)
@nox.parametrize("package", SWEPT, ids=SWEPT)
def conformance(session: nox.Session, package: str) -> None:
    """Try every operator of PyTorch's `op_db`. Arguments after `--` go to each sweep."""
    link_torch(session)
    session.install("-q", *local_requirements(session, package, "conformance"))
    with session.chdir(ROOT / "packages" / package):
        session.run("python", "-m", "conformance", *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Run the benchmarks and rewrite docs/performance.md; or just run those named after `--`."""
    scripts = {path.stem: path for path in ROOT.glob("packages/*/benchmarks/*.py")}
    if unknown := set(session.posargs) - set(BENCHMARKS):
        session.error(
            f"No benchmark is called {min(unknown)}. Name any of {', '.join(BENCHMARKS)}."
        )
    link_torch(session)
    session.install("-q", *group("bench"), *local_requirements(session, "dtensor", "transformers"))
    rows = Path(session.create_tmp(), "rows.jsonl").resolve()
    rows.unlink(missing_ok=True)
    for name in session.posargs or BENCHMARKS:
        session.run("python", scripts[name], env={"SHARDWISE_BENCH_ROWS": str(rows)})
    if not session.posargs:
        session.run("python", "docs/performance/publish.py", rows)


@nox.session(default=False, reuse_venv=True)
@nox.parametrize("torch", list(TORCH_RELEASES.values()), ids=list(TORCH_RELEASES))
def compat(session: nox.Session, torch: str) -> None:
    """Test compiling and exporting on other releases of torch. Arguments after `--` go to pytest.

    The environments take several gigabytes each, so they are kept between runs.
    """
    session.install("-q", "--upgrade", torch)
    session.install("-q", *group("pytest"), "hypothesis", *all_requirements(session))
    # A kept environment has these versions already, built from older source.
    wheels = [wheel(session, package) for package in PACKAGES]
    session.install("-q", "--force-reinstall", "--no-deps", *wheels)
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    test_each_package(session, COMPAT_TESTS)


def test_each_package(session: nox.Session, names: Sequence[str], *options: str) -> None:
    """Run the test files of these names, and go on to the next package after a failure."""
    failed = []
    for package in PACKAGES:
        folder = ROOT / "packages" / package / "tests"
        paths = sorted({path for name in names for path in folder.glob(f"test_{name}.py")})
        try:
            # pytest ends with 5 where the arguments select none of a package's tests.
            arguments = ["-c", "pyproject.toml", *options, *paths, *session.posargs]
            session.run("pytest", *arguments, success_codes=[0, 5] if session.posargs else [0])
        except nox.command.CommandFailed:
            failed.append(package)
    if failed:
        session.error(f"Tests failed in {', '.join(failed)}.")


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(SETTINGS, name)


def project(package: str) -> dict[str, Any]:
    return nox.project.load_toml(ROOT / "packages" / package / "pyproject.toml")["project"]


def test_extras(package: str) -> list[str]:
    return ["test"] if "test" in project(package).get("optional-dependencies", {}) else []


def link_torch(session: nox.Session) -> None:
    """Put the pinned torch on the session's path, before anything can ask for another.

    Every package declares torch, and it takes longer to install than all the rest, so the
    environments share one copy. Its scripts are not on PATH: `python -m torch.distributed.run`
    stands for `torchrun`.
    """
    pins = group("torch")
    name = re.sub(r"[^\w.]+", "-", "-".join([*pins, sys.implementation.cache_tag]))
    shared = (session.cache_dir / name).resolve()
    if not shared.exists():
        # Renamed once complete, so that an interrupted install is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=session.cache_dir) as scratch:
            target = Path(scratch, name)
            session.run("python", "-m", "pip", "install", "-q", "--target", target, *pins)
            target.rename(shared)
    at_start_up(session, "shared-torch", str(shared))


def at_start_up(session: nox.Session, name: str, line: str) -> None:
    """Give every Python of the session a folder for its path, or an import statement to run."""
    (site_packages,) = Path(session.virtualenv.location).glob("[Ll]ib/**/site-packages")
    (site_packages / f"{name}.pth").write_text(f"{line}\n")


def local_requirements(session: nox.Session, package: str, *extras: str) -> list[str]:
    """`package` and the siblings that it needs, as files, so that no index is asked for them."""
    own = f"{wheel(session, package)}" + (f"[{','.join(extras)}]" if extras else "")
    return [own, *(str(wheel(session, sibling)) for sibling in sorted(siblings(package, *extras)))]


def all_requirements(session: nox.Session) -> list[str]:
    return [f"{wheel(session, p)}{'[test]' * len(test_extras(p))}" for p in PACKAGES]


def siblings(package: str, *extras: str) -> set[str]:
    declared = project(package)
    requirements = [*declared["dependencies"]]
    for extra in extras:
        requirements += declared["optional-dependencies"][extra]
    matches = [re.match(r"shardwise[-_]([\w-]+)", requirement) for requirement in requirements]
    direct = {match[1].replace("-", "_") for match in matches if match} - {package}
    return direct.union(*map(siblings, direct))


def wheel(session: nox.Session, package: str) -> Path:
    """Build `package` once in a run of nox, since funcol's engine takes a while to compile."""
    if package not in _wheels:
        folder = session.cache_dir / "wheels" / package
        shutil.rmtree(folder, ignore_errors=True)
        source = ROOT / "packages" / package
        session.run("python", "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, source)
        (_wheels[package],) = folder.resolve().glob("*.whl")
    return _wheels[package]
