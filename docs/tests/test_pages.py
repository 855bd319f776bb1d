"""The examples of the manual and the READMEs print what the pages say.

A `pycon` block is a doctest, and the blocks of a page share their variables. A `python` block is a
whole script, and the `text` block that comes next, if one does, is what it prints.
"""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATTERNS = ("*.md", "docs/*.md", "docs/reference/*.md", "packages/*/README.md")
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for pattern in PATTERNS
    for page in sorted(ROOT.glob(pattern))
}
BLOCK = re.compile(r"^```(\S*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def scripts():
    for page, text in PAGES.items():
        blocks = BLOCK.findall(text)
        for index, (language, code) in enumerate(blocks):
            # `nox -s build` runs a package's own example, with only that package installed.
            if language == "python" and not page.startswith("packages"):
                printed = [body for kind, body in blocks[index + 1 : index + 2] if kind == "text"]
                yield pytest.param(code, "".join(printed), id=f"{page}-{index}")


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if ">>> " in text])
def test_the_sessions_of_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A closing fence is no part of the expected output.
    text = re.sub(r"^```$", "", PAGES[page], flags=re.MULTILINE)
    session = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, page, page, 0)
    assert session.examples
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    # Dynamo keeps names in the globals of what it compiles, and removes them itself.
    assert runner.run(session, clear_globs=False).failed == 0


@pytest.mark.parametrize(("code", "printed"), list(scripts()))
def test_a_script(code, printed, tmp_path):
    (tmp_path / "example.py").write_text(code)
    command = [sys.executable, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, printed), done.stderr
