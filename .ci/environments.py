"""What the sessions of `noxfile.py` install: shared third-party folders, and our own wheels.

Sessions run at the same time, so whatever they share is made under a lock.
"""

import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import nox
from filelock import FileLock  # Comes with virtualenv, which nox needs.

ROOT = Path(__file__).parents[1].resolve()
PACKAGES = ("subclass_core", "proxy_trace", "funcol", "dtensor")
NOT_SHIPPED = {"tests", "benchmarks", "conformance", "__pycache__"}


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)


def settings(package: str) -> dict[str, Any]:
    return nox.project.load_toml(ROOT / "packages" / package / "pyproject.toml")


def requirements(package: str, *extras: str) -> list[str]:
    project = settings(package)["project"]
    optional = project.get("optional-dependencies", {})
    return [*project["dependencies"], *(r for extra in extras for r in optional.get(extra, ()))]


def siblings(package: str) -> set[str]:
    matches = [re.match(r"shardwise-([\w-]+)", needed) for needed in requirements(package)]
    direct = {match[1].replace("-", "_") for match in matches if match}
    return direct.union(*map(siblings, direct))


def install(session: nox.Session, package: str, *extras: str, tools: Sequence[str] = ()) -> None:
    """Install `package` with what it declares. Its siblings are files, so no index is asked."""
    ours = wheel_arguments(session, package, *extras)  # While another session installs torch.
    link_torch(session)
    if any(needed.startswith("transformers") for needed in requirements(package, *extras)):
        at_start_up(session, "shared-transformers", str(transformers_folder(session)))
    session.install("-q", *tools, *ours)


def wheel_arguments(session: nox.Session, package: str, *extras: str) -> list[str]:
    offered = settings(package)["project"].get("optional-dependencies", {})
    chosen = ",".join(extra for extra in extras if extra in offered)
    own = f"{wheel(session, package)}" + (f"[{chosen}]" if chosen else "")
    return [own, *(str(wheel(session, sibling)) for sibling in sorted(siblings(package)))]


def link_torch(session: nox.Session) -> None:
    """Put the pinned torch on the session's path, before anything can ask for another.

    Its scripts are not on PATH: `python -m torch.distributed.run` stands for `torchrun`.
    """
    at_start_up(session, "shared-torch", str(torch_folder(session)))


def torch_folder(session: nox.Session) -> Path:
    return _installed(session, "torch", group("torch"))


def transformers_folder(session: nox.Session) -> Path:
    extra = settings("dtensor")["project"]["optional-dependencies"]["transformers"]
    return _installed(session, "transformers", extra)


def at_start_up(session: nox.Session, name: str, line: str) -> None:
    """Give every Python of the session a folder for its path, or an import statement to run."""
    (site_packages,) = Path(session.virtualenv.location).glob("[Ll]ib/**/site-packages")
    (site_packages / f"{name}.pth").write_text(f"{line}\n")


def wheel(session: nox.Session, package: str) -> Path:
    (path,) = distributions(session, package).glob("*.whl")
    return path


def distributions(session: nox.Session, package: str) -> Path:
    """A folder with the sdist of `package`, and the wheel that was built from that sdist."""
    source = ROOT / "packages" / package
    back_ends = {needed for p in PACKAGES for needed in settings(p)["build-system"]["requires"]}
    tools = _installed(session, "build-tools", [*group("packaging"), *sorted(back_ends)])

    def build(folder: Path) -> None:
        command = ["python", "-m", "build", "--no-isolation", "--outdir", folder, source]
        session.run_install(*command, env={"PYTHONPATH": str(tools)}, silent=True)

    shipped = [
        (str(path), path.read_bytes())
        for path in sorted(source.rglob("*"))
        if path.is_file() and NOT_SHIPPED.isdisjoint(path.relative_to(source).parts)
    ]
    compilers = [shutil.which(name) for name in (os.environ.get("CXX", "c++"), "nvcc")]
    return _cached(session, package, (shipped, compilers, os.environ.get("CMAKE_ARGS")), build)


def _installed(session: nox.Session, name: str, wanted: Sequence[str]) -> Path:
    """One copy for all environments, of what takes longer to install than most sessions run."""

    def fill(folder: Path) -> None:
        session.run_install("python", "-m", "pip", "install", "-q", "--target", folder, *wanted)

    return _cached(session, name, wanted, fill)


def _cached(session: nox.Session, name: str, inputs: object, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` made for these inputs. It replaces the one for any others."""
    home = (session.cache_dir / f"{name}-{sys.implementation.cache_tag}").resolve()
    folder = home / hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    with FileLock(f"{home}.lock"):
        if not folder.exists():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            # Renamed once complete, so that an interrupted run leaves nothing that looks whole.
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                fill(Path(scratch, name))
                Path(scratch, name).rename(folder)
    return folder
