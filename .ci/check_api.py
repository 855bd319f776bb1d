"""Fails when a public name or argument of an earlier commit is gone, or a call would break.

Usage: python .ci/check_api.py [COMMIT ...], in the repository. It compares the working tree with
those commits, or by default with all that `earlier_commits` finds.
"""

import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import griffe

# The oldest commit of which every public name counts as released.
BASELINE = "06dd110"
# Other special methods are hooks for Python or PyTorch to call, and come and go with the design.
SPECIAL = {"__init__", "__new__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__"}


def git(*arguments: str) -> bytes:
    """What git prints, or nothing if it fails."""
    done = subprocess.run(["git", *arguments], capture_output=True, check=False)
    return b"" if done.returncode else done.stdout


def resolve(name: str) -> str:
    found = git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    return found.decode().strip()


def earlier_commits() -> list[str]:
    """The baseline, each release, the start of this branch, and the last two commits."""
    releases = git("tag", "--merged", "HEAD", "--list", "*-v[0-9]*").decode().split()
    fork = git("merge-base", "HEAD", "origin/main").decode().split()
    return [name for name in (BASELINE, *releases, *fork, "HEAD~", "HEAD") if resolve(name)]


def load(root: Path) -> dict[str, griffe.Module]:
    """Every package under `root`, read without running it."""
    sources = sorted(root.glob("packages/*/src"))
    loader = griffe.GriffeLoader(search_paths=sources, allow_inspection=False)
    names = [source.parent.name for source in sources]
    packages = {name: loader.load(name, try_relative_path=False) for name in names}
    loader.resolve_aliases(external=False)
    return packages


def breakages(commit: str, present: dict[str, griffe.Module]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
            archive.extractall(folder, filter="data")
        for name, old in load(Path(folder)).items():
            if name not in present:
                yield f"{name}: The package was removed"
                continue
            for path in sorted(set(exported(old)) - set(exported(present[name]))):
                yield f"{path}: It is no longer exported"
            for breakage in griffe.find_breaking_changes(old, present[name]):
                if concerns_users(breakage):
                    yield describe(breakage)


def exported(module: griffe.Module) -> Iterator[str]:
    """What `__all__` names and exists. griffe accepts a name that left it, and a broken import."""
    for name in map(str, module.exports or ()):
        member = module.members.get(name)
        if member is not None and (not member.is_alias or member.resolved):
            yield f"{module.path}.{name}"
    for child in module.members.values():
        if not child.is_alias and child.is_module and not child.name.startswith("_"):
            yield from exported(child)


def concerns_users(breakage: griffe.Breakage) -> bool:
    if breakage.kind is griffe.BreakageKind.CLASS_REMOVED_BASE:
        return False  # Each member that went with the base is reported by itself.
    return not breakage.obj.name.startswith("_") or breakage.obj.name in SPECIAL


def describe(breakage: griffe.Breakage) -> str:
    values = (breakage.old_value, breakage.new_value)
    argument = next((f"({v.name})" for v in values if isinstance(v, griffe.Parameter)), "")
    return f"{breakage.obj.path}{argument}: {breakage.kind.value}"


def main(names: list[str]) -> str | int:
    if unknown := [name for name in names if not resolve(name)]:
        return f"{unknown[0]} is no commit here. Name a commit, tag or branch, or fetch it first."
    if not names and not resolve(BASELINE):
        print(f"This clone lacks the baseline {BASELINE}. `git fetch --unshallow` would bring it.")
    commits = {resolve(name): name for name in names or earlier_commits()}
    if not commits:
        return "There is no commit to compare with. Run this in a clone of the repository."
    present = load(Path.cwd())
    found = {line: name for commit, name in commits.items() for line in breakages(commit, present)}
    if not found:
        print(f"The public API of {', '.join(commits.values())} is intact.")
        return 0
    lines = [f"{line} (since {name})" for line, name in found.items()]
    return "\n".join([*lines, "Programs rely on these. Put them back, if only as aliases."])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
