"""Dotted names of modules and parameters, as `named_modules()` gives them."""

import re


def numberless(name: str) -> str:
    """What all numbered layers have in common: "layers.3.mlp" becomes "layers.*.mlp"."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
