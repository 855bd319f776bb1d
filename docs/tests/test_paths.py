"""The source files and folders that the manual names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TREE = [
    f"/{path.relative_to(ROOT)}"
    for top in ("packages", "docs", ".ci")
    for path in (ROOT / top).rglob("*")
]
TREE += [f"/{path.name}" for path in ROOT.iterdir()]
# Names that stand for the reader's own files.
EXAMPLES = {"mlp.py", "example.py"}
PATH = re.compile(r"[` ]((?:packages|docs)/[\w./]*\w|[\w./]+\.(?:py|cpp|cu|h)(?=`)|_[\w/]+(?=/`))")


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_the_paths_of_a_page(page):
    named = set(PATH.findall(page.read_text())) - EXAMPLES
    assert not [name for name in named if not any(path.endswith(f"/{name}") for path in TREE)]
