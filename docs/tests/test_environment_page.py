"""The page of environment variables has those of the source, and no others."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "environment.md").read_text()
DESCRIBED = {
    name
    for first_cell in re.findall(r"^\| ([^|]*)", PAGE, re.MULTILINE)
    for name in re.findall(r"`([A-Z_][A-Z0-9_]+)[`=]", first_cell)
}


def variables(*patterns):
    """The upper-case strings of files that use the environment. A name may be in a constant."""
    files = [file for pattern in patterns for file in ROOT.glob(f"packages/*/{pattern}")]
    texts = [text for file in files if re.search("environ|[gs]etenv", text := file.read_text())]
    return {name for text in texts for name in re.findall(r"[\"']([A-Z_]\w{3,})[\"']", text)}


def test_each_variable_of_the_product_is_described():
    found = variables("src/**/*.py", "engine/**/*.*", "interpreter/*.cpp", "products/*.*")
    found = set(filter(str.isupper, found))
    assert "FUNCOL_TIMEOUT" in found
    assert not found - DESCRIBED


def test_each_described_variable_exists():
    assert not DESCRIBED - variables("src/**/*.py", "tests/**/*.py", "benchmarks/*.py")
