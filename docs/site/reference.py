"""A Sphinx extension for the API reference: lists of names, and links between docstrings."""

import importlib
import re

from docutils import nodes
from sphinx import addnodes
from sphinx.util.docutils import SphinxRole


class Name(SphinxRole):
    """Text in backticks: code, which links to the public name that it spells, if there is one."""

    def run(self):
        code = nodes.literal(self.rawtext, self.text, classes=["xref", "py"])
        if not re.fullmatch(r"[A-Za-z_][\w.]*", self.text):
            return [code], []
        link = addnodes.pending_xref("", code, refdomain="py", reftype="obj", reftarget=self.text)
        link["refdoc"] = self.env.docname
        for scope in ("py:module", "py:class"):
            link[scope] = self.env.ref_context.get(scope)
        return [link], []


def list_the_names(app, what, name, obj, options, lines):
    """Start a module's page with a table of its names."""
    if what == "module":
        names = sorted(importlib.import_module(name).__all__, key=str.lower)
        lines += ["", ".. autosummary::", "   :signatures: none", "", *(f"   {n}" for n in names)]


def setup(app):
    app.add_role("name", Name())
    app.connect("autodoc-process-docstring", list_the_names)
    return {"parallel_read_safe": True}
