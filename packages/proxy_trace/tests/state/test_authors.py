"""Telling a program's own code from a library's, whose globals a trace does not search."""

import sys
from types import ModuleType

import pytest

from proxy_trace._state.names import Author, author_of


@pytest.mark.parametrize(("name", "author"), [("bought", Author.LIBRARY), ("own", Author.USER)])
def test_a_package_is_a_library_in_any_folder_that_has_its_record(
    tmp_path, monkeypatch, name, author
):
    (tmp_path / "bought-1.0.dist-info").mkdir()
    monkeypatch.setitem(sys.modules, name, package := ModuleType(name))
    package.__file__ = str(tmp_path / name / "__init__.py")
    assert author_of(f"{name}.layers") is author
