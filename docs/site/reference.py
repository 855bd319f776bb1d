"""A Sphinx extension for the API reference: lists of names, and links between docstrings."""

import ast
import importlib
import re

import torch
from docutils import nodes
from sphinx import addnodes
from sphinx.pycode import ModuleAnalyzer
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


def name_the_original(app, what, name, obj, options, lines):
    """A function that has several names is described under its own."""
    module, _, short = name.rpartition(".")
    own = getattr(obj, "__name__", short)
    if what == "function" and own != short and own in importlib.import_module(module).__all__:
        lines[:] = [f"Another name of `{own}`.", ""]


def elide_made_defaults(app, what, name, obj, options, signature, returns):
    """A dataclass shows a default that it makes anew as `<factory>`, which Sphinx cannot parse."""
    return signature and signature.replace("<factory>", "..."), returns


def skip_pytorchs_methods(app, what, name, obj, skip, options):
    """A method that is only a quicker way to PyTorch's has PyTorch's docstring."""
    text = getattr(getattr(torch.Tensor, name, None), "__doc__", None)
    return True if what == "class" and text and text == obj.__doc__ else None


def lend_docstrings(app):
    """Autodoc looks for a constant's docstring in the public module, which only imports it."""
    for page in (app.srcdir / "reference").glob("*.md"):
        public = ModuleAnalyzer.for_module(page.stem)
        for node in ast.parse(public.code).body:
            if isinstance(node, ast.ImportFrom) and "._" in (node.module or ""):
                found = ModuleAnalyzer.for_module(node.module).find_attr_docs()
                keys = found.keys() & {("", alias.name) for alias in node.names}
                public.find_attr_docs().update({key: found[key] for key in keys})


def setup(app):
    app.add_role("name", Name())
    app.connect("autodoc-process-docstring", list_the_names)
    app.connect("autodoc-process-docstring", name_the_original)
    app.connect("autodoc-process-signature", elide_made_defaults)
    app.connect("autodoc-skip-member", skip_pytorchs_methods)
    app.connect("builder-inited", lend_docstrings)
    return {"parallel_read_safe": True}
