"""Whose a piece of code is, and which names it uses."""

import dis
import functools
import itertools
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from types import CodeType
from typing import final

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


@final
class Names:
    """The names in a function and in those nested in it. It contains those that are read.

    A name is read if its value can affect more than itself, unlike in `self.calls += 1`. Only the
    instructions tell, and to decode those of a whole library of models takes longer than a trace.

    Attributes:
        spelt: Globals and attributes.
        used: Those, the free variables, and the strings that `getattr` might be given.
    """

    def __init__(self, code: CodeType) -> None:
        self._code, constants = code, code.co_consts
        self._inner = [names_in(each) for each in constants if isinstance(each, CodeType)]
        strings = (each for each in constants if isinstance(each, str) and each.isidentifier())
        self.spelt: frozenset[str] = frozenset(code.co_names).union(*(n.spelt for n in self._inner))
        others = code.co_freevars, code.co_cellvars, *(names.used for names in self._inner)
        self.used: frozenset[str] = self.spelt.union(strings, *others)

    def __contains__(self, name: object) -> bool:
        return name in self.used and (name in self._own[1] or any(name in n for n in self._inner))

    @property
    def globals(self) -> frozenset[str]:
        return self._own[0].union(*(names.globals for names in self._inner))

    @property
    def imports(self) -> frozenset[str]:
        """The modules of its import statements, with the dots of a relative one."""
        return self._own[2].union(*(names.imports for names in self._inner))

    @functools.cached_property
    def _own(self) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
        steps = list(dis.get_instructions(self._code))
        scoped = (step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
        # The level and the list of names are loaded before the import.
        operations = [step for step in steps if step.opname != "EXTENDED_ARG"]
        pairs = zip(operations, operations[2:], strict=False)
        modules = ("." * a.argval + b.argval for a, b in pairs if b.opname == "IMPORT_NAME")
        return frozenset(scoped), frozenset(_reads(steps)), frozenset(modules)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    return Names(code)


@final
class ReadNames:
    """Those that any of some functions reads."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._functions: list[Names] = []
        self._found, self._missing = set[object](known), set[object]()

    def add(self, names: Names) -> None:
        self._functions.append(names)
        self._missing.clear()

    def __contains__(self, name: object) -> bool:
        if name not in self._found and name not in self._missing:
            is_read = any(name in names for names in self._functions)
            (self._found if is_read else self._missing).add(name)
        return name in self._found

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self]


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
        if (
            step.opname.startswith(("LOAD", "IMPORT_FROM"))
            and is_earlier
            and _start(step) not in writes
        ):
            yield step.argval
