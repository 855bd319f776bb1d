"""Installs the packages as a user would, outside the checkout, and runs what the READMEs show.

Usage: python .ci/check_installation.py DIST TORCH TRANSFORMERS [ARGUMENTS OF THE MAIN JOB]

DIST holds the sdists and wheels. TORCH and TRANSFORMERS are folders in which pip has installed just
that requirement. Linking them spares installing gigabytes into each environment.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import virtualenv

ROOT = Path(__file__).parents[1].resolve()
PACKAGES = ("subclass_core", "proxy_trace", "funcol", "dtensor")
MAIN_JOB = ("--model", "distilbert/distilgpt2", "--tokens", "8")
SECONDS = 900
# A failed compilation gives a wheel without these, and no error.
COMPILED = {"funcol": ["_engine"], "dtensor": ["_interpreter", "_kernels"]}


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


def blocks(page: Path, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


class Environment:
    """A new virtual environment with pip and torch, and an empty folder to work in."""

    def __init__(self, folder: Path, torch: Path) -> None:
        self.folder = folder / "work"
        self.folder.mkdir(parents=True)
        made = virtualenv.cli_run([str(folder / "venv"), "--no-setuptools"], setup_logging=False)
        self.site_packages = Path(made.creator.purelib)
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self.variables["PATH"] = f"{made.creator.bin_dir}{os.pathsep}{os.environ['PATH']}"
        self.link(torch)

    def link(self, folder: Path) -> None:
        with (self.site_packages / "linked.pth").open("a") as file:
            print(folder, file=file)

    def run(self, *command: str | Path, **variables: str) -> str:
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
        spelled = " ".join(map(str, command))
        require(done.returncode == 0, f"{spelled} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def origins(self) -> dict[str, str]:
        """Where pip got each of our packages. It keeps no such record for an index's."""
        records = self.site_packages.glob("shardwise_*.dist-info/direct_url.json")
        return {
            path.parent.name.removeprefix("shardwise_").partition("-")[0]: url
            for path in records
            for url in [json.loads(path.read_text())["url"]]
        }


def only(dist: Path, package: str, suffix: str) -> Path:
    (path,) = dist.glob(f"shardwise_{package}-*{suffix}")
    return path


def check_files(dist: Path, package: str) -> None:
    with tarfile.open(only(dist, package, ".tar.gz")) as sdist:
        sources = {Path(name).name for name in sdist.getnames()}
    require({"CHANGELOG.md", "LICENSE"} <= sources, f"{package}'s sdist lacks its papers.")
    with zipfile.ZipFile(only(dist, package, ".whl")) as wheel:
        files = set(wheel.namelist())
    source = ROOT / "packages" / package / "src"
    shipped = [path for path in source.rglob("*") if path.suffix in (".py", ".pyi", ".typed")]
    missing = {path.relative_to(source).as_posix() for path in shipped} - files
    require(not missing, f"{package}'s wheel lacks {sorted(missing)}.")
    for module in COMPILED.get(package, ()) if sys.platform == "linux" else ():
        found = any(n.startswith(f"{package}/{module}.") and n.endswith(".so") for n in files)
        require(found, f"{package} did not compile. See `pip wheel -v ./packages/{package}`.")


def check_alone(environment: Environment, dist: Path, package: str) -> None:
    """Install the wheels of the folders that the README's command names, and run its example."""
    readme = ROOT / "packages" / package / "README.md"
    needed = re.findall(r"\./packages/(\w+)", blocks(readme, "sh")[0])
    if "dtensor" in needed:
        environment.run("pip", "install", "-q", "safetensors", "xxhash")
    environment.run("pip", "install", "--no-index", *(only(dist, n, ".whl") for n in needed))
    if sessions := blocks(readme, "pycon"):
        (environment.folder / "example.txt").write_text("\n".join(sessions))
        environment.run("python", "-m", "doctest", "example.txt")
    else:
        (environment.folder / "example.py").write_text(blocks(readme, "python")[0])
        printed = environment.run("python", "example.py")
        require(printed == blocks(readme, "text")[0], f"{readme}'s example printed:\n{printed}")
    print(f"{package}: the README's example runs beside {', '.join(needed[:-1]) or 'torch alone'}")


def check_main_job(environment: Environment, transformers: Path, arguments: list[str]) -> None:
    environment.link(transformers)
    shutil.copy(ROOT / "docs" / "examples" / "generate.py", environment.folder)
    printed = environment.run("python", "generate.py", "--compare", *MAIN_JOB, *arguments)
    print(printed)
    require(re.search(r"Equal to one process: +yes", printed), "The main job gave other tokens.")
    native = sys.platform != "linux" or re.search(r"Collectives: +native", printed)
    require(native, "The main job ran without the engine.")


def install_from_git(environment: Environment, repository: Path) -> None:
    """Run the manual's command on a repository of the working tree, uncommitted changes too."""
    environment.run("git", "init", "-q", repository)
    git = ["git", "-C", ROOT, f"--git-dir={repository / '.git'}", f"--work-tree={ROOT}"]
    environment.run(*git, "add", "packages")
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    environment.run(*git, *author, "commit", "-q", "--no-verify", "-m", "The working tree")
    (command,) = [b for b in blocks(ROOT / "docs" / "installing.md", "sh") if "git+$REPO" in b]
    # The wheels have the CUDA kernel and the optimised engine, which take minutes to compile.
    quickly = {"CMAKE_ARGS": "-DFUNCOL_CUDA=OFF", "SKBUILD_CMAKE_BUILD_TYPE": "Debug"}
    url = repository.as_uri()
    environment.run("sh", "-ec", command, REPO=url, **quickly)
    origins = environment.origins()
    require(origins == dict.fromkeys(PACKAGES, url), f"Not all came from {url}: {origins}")


def main(dist: Path, torch: Path, transformers: Path, arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        environments = {
            name: Environment(Path(scratch, name), torch) for name in (*PACKAGES, "git")
        }
        for package in PACKAGES:
            check_files(dist, package)
            check_alone(environments[package], dist, package)
        print("\nThe main job, from the wheels:")
        check_main_job(environments["dtensor"], transformers, arguments)
        print("The main job, from a git URL:")
        install_from_git(environments["git"], Path(scratch, "repository"))
        check_main_job(environments["git"], transformers, arguments)


if __name__ == "__main__":
    main(*(Path(folder).resolve() for folder in sys.argv[1:4]), sys.argv[4:])
