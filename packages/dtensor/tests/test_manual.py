"""The manual's examples print what it says they do."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]
SECONDS = 200


@pytest.mark.timeout(SECONDS)
@pytest.mark.parametrize(
    "page",
    [
        "sharding.md",
        "parallel.md",
        "planning.md",
        "rules.md",
        "random.md",
        "export.md",
        "checkpoints.md",
        "training.md",
        "debugging.md",
    ],
)
def test_a_page_of_the_manual(page):
    result = doctest.testfile(str(PACKAGE.parents[1] / "docs" / page), module_relative=False)
    assert result.attempted > 0
    assert result.failed == 0


def test_the_readme(tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL))
    script = tmp_path / "example.py"
    script.write_text(blocks["python"])
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=SECONDS)
    assert done.stdout == blocks["text"], done.stderr
