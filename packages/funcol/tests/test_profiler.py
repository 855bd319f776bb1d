"""Collectives by name in `torch.profiler`."""

import json
from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import funcol

GROUP = (0, 1)
KINDS = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast")


def every_kind(x):
    x = funcol.all_gather_tensor(funcol.all_reduce(x, "sum", GROUP), 0, GROUP)
    x = funcol.all_to_all_single(
        funcol.reduce_scatter_tensor(x, "sum", 0, GROUP), None, None, GROUP
    )
    return funcol.wait_tensor(funcol.broadcast(x, 0, GROUP))


def _profiled(needs_gradient, folder):
    x = torch.ones(2, 3, requires_grad=needs_gradient)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True) as seen:
        assert every_kind(x).tolist() == [[4.0] * 3] * 2
    path = folder / f"{funcol.get_rank()}.json"
    seen.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    return [(e["name"], e["args"]) for e in events if e.get("name", "").startswith("funcol::")]


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_each_collective_is_named_once(run_processes, needs_gradient, tmp_path):
    for events in run_processes(2, _profiled, needs_gradient, tmp_path):
        names = Counter(name for name, _ in events if name != "funcol::wait_tensor")
        assert names == {f"funcol::{kind}": 1 for kind in ("all_reduce", *KINDS)}
        details = dict(events)["funcol::reduce_scatter_tensor"]
        assert (details["Input Dims"], details["bytes"]) == ([[4, 3]], 48)
        assert details["group"] == "ranks:0,1"
