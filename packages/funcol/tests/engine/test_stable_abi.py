"""The compiled modules are built with any Python's headers, and run on every one from 3.11."""

import re
import sys
from pathlib import Path

import pytest
import torch

import funcol
from funcol._extension import engine
from funcol._world.context import find_group

ENGINE = Path(__file__).parents[2] / "engine"
CALLS = 2000


def code():
    paths = [path for path in ENGINE.rglob("*") if path.suffix in (".cpp", ".cu", ".h")]
    return {path.name: re.sub("//.*", "", path.read_text()) for path in paths}


@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param(r"[<\"]Python\.h", id="headers that still have the macros"),
        pytest.param(r"Py_RETURN_", id="macros that take no reference from 3.12"),
    ],
)
def test_only_one_header_names(pattern):
    assert {name for name, text in code().items() if re.search(pattern, text)} == {"stable_abi.h"}


@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param(r'"[\w|$()]*[syzuU]#', id="a format that 3.13's headers break on 3.11"),
        pytest.param(r"return Py_(None|True|False|NotImplemented)\b", id="a borrowed result"),
    ],
)
def test_no_source_has(pattern):
    assert [name for name, text in code().items() if re.search(pattern, text)] == []


def count_lost_references():
    dense, strided = torch.ones(4), torch.ones(8)[::2]

    def work(count):
        for _ in range(count):
            engine.advise_huge_pages(0, 0)
            funcol.all_reduce(dense, "sum", (0, 1))
            funcol.all_reduce(strided, "sum", (0, 1))  # The repeater declines it.
            find_group((0, 1)).transport("native", on_cpu=True)._channel.broken()
        return [sys.getrefcount(each) for each in (None, True, False)]

    return [before - after for before, after in zip(work(10), work(CALLS), strict=True)]


def test_calls_lose_no_reference_to_a_constant(run_native):
    for lost in run_native(2, count_lost_references):
        assert max(lost) < CALLS / 2
