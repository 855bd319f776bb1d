"""What the packages declare agrees with their code, their changelogs and the install commands."""

import importlib
import importlib.metadata
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


def siblings(package):
    needed = map(Requirement, importlib.metadata.requires(f"shardwise-{package}"))
    ours = [item for item in needed if item.name.startswith("shardwise-")]
    return {item.name.removeprefix("shardwise-").replace("-", "_"): item for item in ours}


def commands(page):
    return re.findall(r"pip install ([^`\n]*)", page.read_text().replace("\\\n", ""))


def named(command):
    return set(re.findall(r"packages/(\w+)", command))


@pytest.mark.parametrize("package", PACKAGES)
def test_the_versions_agree(package):
    version = importlib.import_module(package).__version__
    assert importlib.metadata.version(f"shardwise-{package}") == version
    changelog = (ROOT / "packages" / package / "CHANGELOG.md").read_text()
    assert re.search(r"^## (\d.*)", changelog, re.MULTILINE)[1] == version
    for sibling, requirement in siblings(package).items():
        assert {bound.operator for bound in requirement.specifier} == {">=", "<"}
        assert importlib.import_module(sibling).__version__ in requirement.specifier


@pytest.mark.parametrize("package", PACKAGES)
def test_the_readmes_give_its_command_and_it_carries_the_licence(package):
    folder = ROOT / "packages" / package
    for page in (ROOT / "README.md", folder / "README.md"):
        assert {package, *siblings(package)} in map(named, commands(page))
    assert (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_command_asks_the_index_for_a_name_like_ours(page):
    like_ours = "|".join(["shardwise", *(name.replace("_", "[-_]") for name in PACKAGES)])
    for command in commands(page):
        assert not re.search(rf"(^|[\s\"'])({like_ours})[\w-]*+(?! @)", command)
        for package in named(command):
            assert set(siblings(package)) <= named(command), command
