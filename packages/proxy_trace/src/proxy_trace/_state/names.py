"""Whose a piece of code is, and which names it uses."""

import dis
import functools
import itertools
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_OURS = ("subclass_core", "proxy_trace", "funcol", "dtensor")
_STANDARD = sysconfig.get_path("stdlib")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")
_COLLECTORS = ("append", "extend")


class Author(Enum):
    USER = "the program itself"
    LIBRARY = "an installed package, such as a library of models"
    TORCH = "PyTorch"
    SYSTEM = "Python, or these packages"


@functools.lru_cache(maxsize=4096)
def author_of(module: str) -> Author:
    """Who wrote the module of this name."""
    package = module.partition(".")[0]
    if package == "torch":
        return Author.TORCH
    if package in _OURS:
        return Author.SYSTEM
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
    if package != "__main__" and file and _is_installed(package, file):
        return Author.LIBRARY
    # A script's own module may be called `code` or `trace`.
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD))
    return Author.SYSTEM if is_standard else Author.USER


def _is_installed(package: str, file: str) -> bool:
    """`pip install --target` puts a package in a folder of any name, with its record beside it."""
    return "-packages" in file or any(Path(file).parent.parent.glob(f"{package}-*.dist-info"))


class Names(NamedTuple):
    """The names in a function and in those nested in it."""

    globals: frozenset[str]
    used: frozenset[str]
    """Globals, free variables and attributes, and the strings that `getattr` might be given."""
    read: frozenset[str]
    """Those of `used` whose value can affect more than itself, unlike `self.calls += 1`."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = list(dis.get_instructions(code))
    named = [step for step in steps if _is_name(step)]
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    scoped = (step.argval for step in named if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return Names(
        frozenset(scoped).union(*(names.globals for names in inner)),
        frozenset(step.argval for step in named).union(*(names.used for names in inner)),
        frozenset(_reads(steps)).union(*(names.read for names in inner)),
    )


def _is_name(step: dis.Instruction) -> bool:
    is_local = "FAST" in step.opname or step.opname == "LOAD_CLOSURE"
    return isinstance(step.argval, str) and step.argval.isidentifier() and not is_local


def _start(step: dis.Instruction) -> object:
    """Where its expression starts in the source; or, if that is not known, a place of its own."""
    span = step.positions
    return (span.lineno, span.col_offset) if span and span.col_offset is not None else step.offset


def _reads(steps: list[dis.Instruction]) -> Iterator[str]:
    # The loads on the way to a write, as in `self.log[key] = x`, start where the write does.
    writes = {
        _start(step)
        for step in steps
        if step.opname in _STORES or (step.opcode in dis.hasname and step.argval in _COLLECTORS)
    }
    # After `self.y = ...`, `self.y` is not earlier state, unless a jump can pass the assignment.
    always: set[tuple[str, str]] | None = None
    assigned: set[tuple[str, str]] = set()
    for last, step in itertools.pairwise(steps):
        if step.opcode in dis.hasjrel or step.is_jump_target or step.opname == "PUSH_EXC_INFO":
            always = set(assigned) if always is None else always
            assigned = set(always)
        if not _is_name(step):
            continue
        is_of_variable = last.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        attribute = (last.argrepr.rpartition(" ")[2], step.argval)
        if step.opname == "STORE_ATTR" and is_of_variable:
            assigned.add(attribute)
        is_earlier = not (is_of_variable and step.opname == "LOAD_ATTR" and attribute in assigned)
        if step.opname.startswith("LOAD") and is_earlier and _start(step) not in writes:
            yield step.argval
