"""What importing each package adds to `import torch`, in a new interpreter.

It fails if an import loads Dynamo or SymPy.
"""

import statistics
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import report_figure

MODULES = ("subclass_core", "proxy_trace", "funcol", "dtensor", "dtensor.parallel", "dtensor.debug")
ROUNDS, LIMIT = 3, 0.3
PROGRAM = """
import importlib, sys, time, torch
start = time.perf_counter()
importlib.import_module(sys.argv[1])
print(time.perf_counter() - start, *{"torch._dynamo", "sympy"} & sys.modules.keys())
"""


def seconds_to_import(module):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM, module]
    seconds, *heavy = subprocess.check_output(command, text=True).split()
    if heavy:
        sys.exit(f"Importing {module} loads {' and '.join(heavy)}.")
    return float(seconds)


if __name__ == "__main__":
    rounds = [[seconds_to_import(module) for module in MODULES] for _ in range(ROUNDS)]
    for module, times in zip(MODULES, zip(*rounds, strict=True), strict=True):
        report_figure("Imports", f"`import {module}`", statistics.median(times), "s", LIMIT)
