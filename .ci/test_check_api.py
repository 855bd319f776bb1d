"""The API check finds each kind of break in a small repository, and lets other changes pass."""

import subprocess
from pathlib import Path

import check_api
import pytest

FILES = {
    "top/__init__.py": "from top._impl import Box, cut\n__all__ = ['Box', 'cut']\n",
    "top/_impl.py": """
from base import Base
def cut(x, dim=0, *, unit=1): ...
def internal(): ...
class Box(Base):
    def __init__(self, size): ...
    def grow(self, by): ...
    def __hook__(self): ...
""",
    "top/debug/__init__.py": "from top.debug._show import show\n__all__ = ['show']\n",
    "top/debug/_show.py": "def show(x, header=''): ...\n",
    "base/__init__.py": "class Base:\n    def close(self): ...\n",
}


def file(name):
    return Path("packages", name.partition("/")[0], "src", name)


def edit(name, old, new):
    assert old in file(name).read_text()
    file(name).write_text(file(name).read_text().replace(old, new))


def commit():
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for arguments in (["add", "-A"], [*author, "commit", "-q", "--allow-empty", "-m", "Step"]):
        subprocess.run(["git", *arguments], check=True)


@pytest.fixture(autouse=True)
def _repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        file(name).parent.mkdir(parents=True, exist_ok=True)
        file(name).write_text(text)
    subprocess.run(["git", "init", "-q"], check=True)
    commit()


@pytest.mark.parametrize(
    ("name", "old", "new", "culprit"),
    [
        ("top/__init__.py", ", cut\n__all__ = ['Box', 'cut']", "\n__all__ = ['Box']", "top.cut"),
        ("top/__init__.py", "'Box', 'cut'", "'Box'", "top.cut"),
        ("top/_impl.py", "def cut", "def chop", "top.cut"),
        ("top/_impl.py", ", *, unit=1", "", "cut(unit)"),
        ("top/_impl.py", "dim=0", "axis=0", "cut(dim)"),
        ("top/_impl.py", "dim=0", "dim=1", "cut(dim)"),
        ("top/_impl.py", "self, size", "self", "__init__(size)"),
        ("top/_impl.py", "self, by", "self, by, limit", "grow(limit)"),
        ("top/_impl.py", "def grow", "def _grow", "Box.grow"),
        ("top/_impl.py", "Box(Base)", "Box", "Box.close"),
        ("top/debug/_show.py", ", header=''", "", "show(header)"),
    ],
)
def test_a_break_is_named(name, old, new, culprit):
    edit(name, old, new)
    assert culprit in str(check_api.main([]))


@pytest.mark.parametrize(
    ("old", "new"),
    [("unit=1", "unit=1, period=None"), ("def internal", "def other"), ("__hook__", "__other__")],
)
def test_other_changes_pass(old, new):
    edit("top/_impl.py", old, new)
    assert check_api.main([]) == 0


def test_a_private_module_may_move():
    file("top/_impl.py").rename(file("top/_moved.py"))
    edit("top/__init__.py", "_impl", "_moved")
    assert check_api.main([]) == 0


def test_a_release_is_checked_however_old():
    subprocess.run(["git", "tag", "top-v0.1.0"], check=True)
    edit("top/_impl.py", ", *, unit=1", "")
    for _ in range(3):
        commit()
    assert check_api.main(["HEAD~"]) == 0
    assert "cut(unit): Parameter was removed (since top-v0.1.0)" in check_api.main([])


def test_an_unknown_commit_is_an_error():
    assert "nowhere is no commit" in check_api.main(["nowhere"])
