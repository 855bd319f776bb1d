"""Settings of the Sphinx site. `nox -s docs` builds it, and nothing here uses the network."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "site"))

project = "Shardwise"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "operator_coverage",
    "reference",
]
source_suffix = ".md"
myst_heading_anchors = 3

autodoc_default_options = {
    "members": True,
    "inherited-members": "Tensor, TensorBase, TorchDispatchMode, Interpreter, BaseException, dict, "
    "tuple, Mapping, Enum",
}
autodoc_inherit_docstrings = False  # An override would show PyTorch's text.
autodoc_preserve_defaults = True
autosummary_generate = False
default_role = "name"
napoleon_numpy_docstring = False
napoleon_use_ivar = True
add_module_names = True
python_use_unqualified_type_names = True
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "Shardwise"
html_show_copyright = False
html_copy_source = False
html_static_path = ["site/style.css"]
html_css_files = ["style.css"]
