"""The project's tasks, which docs/contributing.md describes."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / ".ci"))
from environments import (
    PACKAGES,
    ROOT,
    at_start_up,
    distributions,
    group,
    install,
    link_torch,
    torch_folder,
    transformers_folder,
    wheel,
    wheel_arguments,
)

nox.needs_version = ">=2026.10.20"
if len(sys.argv) == 1:
    # Installing, building and starting processes each leave a core idle. Named sessions run one at
    # a time, so that their output shows as it comes.
    nox.options.parallel = 2
    nox.options.allow_parallel = True
# Not uv, which does not read pip's configuration; and not venv, which takes seconds to install pip.
nox.options.default_venv_backend = "virtualenv"
os.environ["VIRTUALENV_NO_PERIODIC_UPDATE"] = "1"
# Compiling all of torch and Transformers takes minutes, so modules are compiled as they are used.
os.environ["PIP_COMPILE"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

SWEPT = ("proxy_trace", "dtensor")  # The packages that have a sweep of `op_db`.
# Quick files that make many collectives: moves, reductions, agreement on errors and writes.
LEGACY_TESTS = (
    "test_conversions.py",
    "test_counter_based_rng.py",
    "test_embedding_and_argmax.py",
    "test_errors_on_every_rank.py",
    "test_known_faults_in_reductions.py",
    "test_known_faults_in_views.py",
    "test_parallelize_module.py",
    "test_writes.py",
)
# What `compat` runs: all that depends on the private parts of PyTorch's compiler and exporter.
COMPAT_TESTS = (
    *("*compile*", "*export*", "*dynamic_shapes*", "*subclass*", "borrowing"),
    *("composite_operators", "sharded_parameters", "state_dict_helpers", "pickled_parts"),
    *("histories", "frames", "repeated_calls", "exact_shortcuts", "function_transforms"),
    "capture*",
)
BENCHMARKS = (
    *("calls", "planning", "against_mpi", "against_gloo", "decode", "generation", "train"),
    *("agreement", "optimizers", "trace_time", "dispatch", "growth", "scaling", "imports"),
    *("loading", "from_pretrained", "experts", "attention", "peaks", "data_parallel", "two_hosts"),
    "pipeline",
)
TORCH_RELEASES = {"oldest": "torch==2.11.*", "newest": "torch"}
TWO_WORKERS = ("-n", "2", "--dist", "loadgroup")


@nox.session(default=False)
def quickstart(session: nox.Session) -> None:
    """Generate text with a sharded model. Arguments after `--` go to the example."""
    install(session, "dtensor", "transformers")
    session.run("python", "docs/examples/generate.py", "--compare", *session.posargs)


@nox.session(default=False)
def finetune(session: nox.Session) -> None:
    """Fine-tune a sharded model. Arguments after `--`, a text file first, go to the example."""
    install(session, "dtensor", "transformers")
    # Paths are relative to where the user is, which nox has left.
    with session.chdir(session.invoked_from):
        session.run("python", ROOT / "docs/examples/finetune.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style, the formatting and the layers."""
    session.install("-q", *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("pytest", "-q", ".ci/test_check_layers.py")
    session.run("python", ".ci/check_layers.py")


@nox.session
def types(session: nox.Session) -> None:
    """Check the types of the packages' source."""
    link_torch(session)
    session.install("-q", *group("types"))
    session.run("mypy")


@nox.session
@nox.parametrize("package", PACKAGES[::-1], ids=PACKAGES[::-1])  # The longest starts first.
def tests(session: nox.Session, package: str) -> None:
    """Test one installed package beside what it declares. Arguments after `--` go to pytest."""
    install(session, package, "test", tools=group("test"))
    hurry(session)
    # A second worker repeats the imports and starts ranks of its own, which pays only here.
    options = ["-c", "pyproject.toml", *(TWO_WORKERS if package == "dtensor" else ())]
    session.run("pytest", *options, f"packages/{package}/tests", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Put each sdist and wheel in dist/, and try them as a user would.

    Arguments after `--` go to the main job, docs/examples/generate.py.
    """
    session.install("-q", *group("installation"))
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    for package in PACKAGES:
        shutil.copytree(distributions(session, package), ROOT / "dist", dirs_exist_ok=True)
    session.run("twine", "--no-color", "check", "--strict", *(ROOT / "dist").iterdir())
    shared = [torch_folder(session), transformers_folder(session)]
    session.run("python", ".ci/check_installation.py", ROOT / "dist", *shared, *session.posargs)


@nox.session(default=False, tags=["back-ends"])
def sanitizers(session: nox.Session) -> None:
    """Run funcol's protocols under ThreadSanitizer, then AddressSanitizer and UBSan."""
    if sys.platform != "linux":
        session.skip("The engine needs Linux.")
    session.install("-q", *group("cmake"))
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


@nox.session(name="sanitizers-dtensor", default=False)
def sanitizers_dtensor(session: nox.Session) -> None:
    """Run random programs under AddressSanitizer and UBSan. Arguments after `--` go to pytest."""
    if sys.platform != "linux":
        session.skip("Preloading the sanitizer needs Linux.")
    install(session, "dtensor", tools=group("test"))
    session.run("python", "packages/dtensor/tests/sanitized.py", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/docs, and run its examples. Arguments after `--` go to pytest."""
    install(session, "dtensor", "matplotlib", "training", tools=group("docs"))
    hurry(session)
    site = ROOT / "build" / "docs"
    shutil.rmtree(site, ignore_errors=True)
    scratch = ["--fresh-env", "--doctree-dir", session.create_tmp()]
    session.run("sphinx-build", "--quiet", "--fail-on-warning", *scratch, "docs", site)
    session.run("pytest", "-q", "docs/tests", *session.posargs)
    session.log(f"The manual starts at {site / 'index.html'}")


@nox.session(default=False, tags=["back-ends"])
def legacy(session: nox.Session) -> None:
    """Test dtensor on funcol's legacy back end: its main paths, or everything with `-- --all`."""
    everything = "--all" in session.posargs
    extra = "test" if everything else "conformance"  # The second has NumPy, but not Transformers.
    install(session, "dtensor", extra, tools=group("test"))
    folder = "packages/dtensor/tests"
    hurry(session)
    options = [option for option in session.posargs if option != "--all"]
    paths = (
        [folder, *TWO_WORKERS]
        if everything
        else [next(Path(folder).rglob(n)) for n in LEGACY_TESTS]
    )
    environment = {"TORCH_DISABLE_NATIVE_FUNCOL": "1"}
    session.run("pytest", "-c", "pyproject.toml", *paths, *options, env=environment)


@nox.session(default=False, tags=["back-ends"])
def nvcc(session: nox.Session) -> None:
    """Compile the CUDA kernel for every chip, and fail on a warning or a spilled register."""
    if not shutil.which("nvcc"):
        session.skip("nvcc is not on the PATH.")
    session.install("-q", *group("cmake"))
    build = Path(session.create_tmp(), "build").resolve()
    shutil.rmtree(build, ignore_errors=True)
    options = ["-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", "-DFUNCOL_STRICT=ON"]
    session.run("cmake", "-S", ROOT / "packages" / "funcol", "-B", build, *options, silent=True)
    session.run("cmake", "--build", build, "--target", "_cuda", silent=True)


@nox.session
def api(session: nox.Session) -> None:
    """Fail if a public name or argument of an earlier commit is gone. Name commits after `--`."""
    if not (ROOT / ".git").exists() and not session.posargs:
        session.skip("This copy has no git history to compare with.")
    session.install("-q", *group("api"))
    session.run("pytest", "-q", ".ci/test_check_api.py")
    session.run("python", ".ci/check_api.py", *session.posargs)


@nox.session(default=False)
def exhaustive(session: nox.Session) -> None:
    """Run all tests, with the slow cases and whole sweeps. Arguments after `--` go to pytest."""
    install(session, "dtensor", "test", tools=group("test"))
    session.env["SHARDWISE_EXHAUSTIVE"] = "1"
    run_tests(session, ["*"], *TWO_WORKERS, "-m", "not gpu")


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
    install(session, "dtensor", "test", tools=group("test"))
    run_tests(session, ["*"], "-m", "gpu")


@nox.session(name="pretend-gpu", default=False, tags=["back-ends"])
def pretend_gpu(session: nox.Session) -> None:
    """Run a part of the CUDA tests on pretend GPUs: with `-- --all`, every one."""
    if sys.platform != "linux":
        session.skip("The pretend GPU needs Linux.")
    install(session, "dtensor", "test", tools=group("test"))
    hurry(session)
    launcher = ["python", ".ci/pretend_gpu"]
    options = ["-m", "gpu and not exhaustive", "--few-cases"]
    if "--all" in session.posargs:
        session.posargs.remove("--all")
        options = ["-m", "gpu"]
    own = ["-q", "-m", "gpu or not gpu", ".ci/test_pretend_gpu.py", ".ci/test_bring_up.py"]
    session.run(*launcher, "pytest", "-c", "pyproject.toml", *own)
    run_tests(session, ["*"], *TWO_WORKERS, *options, launcher=launcher)


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """Run 100,000 mixed collectives with random delays. Arguments after `--` go to the script."""
    install(session, "funcol")
    session.run("python", "packages/funcol/tests/soak.py", *session.posargs)


@nox.session(default=False)
@nox.parametrize("package", SWEPT, ids=SWEPT)
def conformance(session: nox.Session, package: str) -> None:
    """Try every operator of PyTorch's `op_db`. Arguments after `--` go to each sweep."""
    install(session, package, "conformance")
    with session.chdir(ROOT / "packages" / package):
        session.run("python", "-m", "conformance", *session.posargs)


@nox.session(name="model-types", default=False)
def model_types(session: nox.Session) -> None:
    """Load and save a tiny model of each of Transformers' types, or of those named after `--`."""
    install(session, "dtensor", "transformers", tools=["scipy"])
    session.run("python", "packages/dtensor/tests/model_types.py", *session.posargs)


@nox.session(default=False)
def models(session: nox.Session) -> None:
    """Shard each of Transformers' causal types and rewrite docs/models.md; or those after `--`."""
    install(session, "dtensor", "transformers", tools=["scipy", *group("pytest")])
    session.run("python", "packages/dtensor/tests/sharded_types.py", *session.posargs)


@nox.session(name="captured-types", default=False)
def captured_types(session: nox.Session) -> None:
    """Decode each of Transformers' causal types with capture, or those named after `--`."""
    install(session, "dtensor", "transformers", tools=["scipy"])
    session.run("python", "packages/dtensor/tests/captured_types.py", *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Run the benchmarks and rewrite docs/performance.md; or just run those named after `--`."""
    scripts = {path.stem: path for path in ROOT.glob("packages/*/benchmarks/*.py")}
    if unknown := set(session.posargs) - set(BENCHMARKS):
        session.error(
            f"No benchmark is called {min(unknown)}. Name any of {', '.join(BENCHMARKS)}."
        )
    install(session, "dtensor", "training", tools=group("bench"))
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
    ours = wheel_arguments(session, "dtensor", "test")
    session.install("-q", *group("pytest"), "hypothesis", *ours)
    # A kept environment has these versions already, built from older source.
    wheels = [wheel(session, package) for package in PACKAGES]
    session.install("-q", "--force-reinstall", "--no-deps", *wheels)
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    run_tests(session, COMPAT_TESTS)


def hurry(session: nox.Session) -> None:
    """Spare the session's processes, its ranks too, work that tests nothing of ours."""
    # Tracing and compiling make objects by the million.
    at_start_up(session, "rare-collection", "import gc; gc.set_threshold(50_000, 20, 100)")
    # Inductor would try out each vector instruction set. `exhaustive` and `compat` let it.
    session.env["TORCHINDUCTOR_VEC_ISA_OK"] = "0"


def run_tests(
    session: nox.Session, names: Sequence[str], *options: str, launcher: Sequence[str] = ()
) -> None:
    """Run the test files of these names, and go on to the next package after a failure."""
    failed = []
    for package in PACKAGES:
        folder = ROOT / "packages" / package / "tests"
        paths = sorted({path for name in names for path in folder.rglob(f"test_{name}.py")})
        try:
            # pytest ends with 5 where the arguments select none of a package's tests.
            arguments = ["-c", "pyproject.toml", *options, *paths, *session.posargs]
            codes = [0, 5] if session.posargs else [0]
            session.run(*launcher, "pytest", *arguments, success_codes=codes)
        except nox.command.CommandFailed:
            failed.append(package)
    if failed:
        session.error(f"Tests failed in {', '.join(failed)}.")
