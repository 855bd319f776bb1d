"""The base class of the other packages' dispatch modes."""

import subprocess
import sys

import torch

from subclass_core._internals import DispatchMode
from subclass_core._torch import frames_offered_to_dynamo

UNDER_A_MODE = """
import sys, torch
from subclass_core._internals import DispatchMode

class Passing(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print(func)
        return func(*args, **(kwargs or {}))

with Passing():
    torch.ones(2)
print("torch._dynamo" in sys.modules, "sympy" in sys.modules)
"""


def test_an_operator_under_a_mode_loads_neither_dynamo_nor_sympy():
    command = [sys.executable, "-c", UNDER_A_MODE]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout.split() == ["aten.ones.default", "False", "False"]


def test_dynamo_is_not_offered_the_handler_of_a_mode():
    class Doubling(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) * 2

    results = []

    def run():
        with Doubling():
            results.append(torch.ones(2))

    offered = frames_offered_to_dynamo(run)
    assert results[0].tolist() == [2, 2]
    assert run.__code__ in offered
    assert Doubling.__torch_dispatch__.__code__ not in offered
