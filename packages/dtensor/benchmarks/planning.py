"""What an operator costs on a shape not seen before, and what planning costs on a 4-D mesh.

None of these calls communicates, so one process stands for the first of two ranks.
"""

import itertools
import operator
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.tensor as peer
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtensor
from dtensor._planning.call import Call
from dtensor._planning.plan import make_plan
from dtensor._planning.route import route
from dtensor.debug import pretended_mesh

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import duration, interleaved, report

aten = torch.ops.aten
TABLE, ROUNDS, CALLS = "Operators", 7, 8


def operators(library, mesh, rows, columns, grad):
    """Each operator with its arguments, where a rank holds `rows` by `columns` of the first."""
    split, whole = [library.Shard(0)], [library.Replicate()]

    def values(*shape):
        return torch.linspace(-1, 1, shape[0] * shape[1]).view(shape).clone().requires_grad_(grad)

    def placed(placements, *shape):
        return library.DTensor.from_local(values(*shape), mesh, placements)

    x, y = placed(split, rows, columns), placed(split, rows, columns)
    return {
        "add": (operator.add, x, y),
        "mm": (operator.matmul, x, placed(whole, columns, 8)),
        "view": (lambda x: x.view(2 * rows, columns // 2, 2), x),
        "linear": (F.linear, x, placed(whole, 6, columns)),
        "sum": (lambda x: x.sum(1), x),
        "cat": (torch.cat, [x, y], 1),
        "silu": (F.silu, x),
        "from_local": (library.DTensor.from_local, values(rows + 1, columns + 1), mesh, split),
        "redistribute": (
            library.DTensor.redistribute,
            placed(whole, 2 * rows, columns + 1),
            mesh,
            split,
        ),
    }


def attention(library, mesh, length):
    """What decoding does with a cache of `length` tokens, whose heads are split."""

    def placed(heads, tokens):
        local = torch.linspace(-1, 1, heads * tokens * 8).view(1, heads, tokens, 8)
        return library.DTensor.from_local(local, mesh, [library.Shard(1)])

    def step(query, cache, token):
        cache = torch.cat([cache, token], 2)
        keys = cache[:, :, None].expand(1, 4, 2, length + 1, 8).reshape(1, 8, length + 1, 8)
        return (query @ keys.transpose(2, 3) * 0.3).softmax(-1) @ keys

    return {"attention": (step, placed(4, 1), placed(2, length), placed(2, 1))}


def first_calls(make, sizes):
    """For each library and operator, the seconds a call in each round. No size comes twice."""
    meshes = {library: library.init_device_mesh("cpu", (2,)) for library in (dtensor, peer)}
    times = {library: {} for library in meshes}
    for _ in range(1 + ROUNDS):
        batch = list(itertools.islice(sizes, CALLS))
        calls = {lib: [make(lib, mesh, size) for size in batch] for lib, mesh in meshes.items()}
        for name in calls[peer][0]:
            parts = []
            for library in meshes:
                chosen = [each[name] for each in calls[library]]
                start = time.perf_counter()
                results = [function(*args) for function, *args in chosen]
                times[library].setdefault(name, []).append((time.perf_counter() - start) / CALLS)
                parts.append([(tuple(result.shape), result.to_local()) for result in results])
            torch.testing.assert_close(*parts)
    # The first round loads what each library needs for the operator.
    return [{name: rounds[1:] for name, rounds in side.items()} for side in times.values()]


def geometric_means(rows):
    return [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]


def new_shapes():
    shapes = {
        "that is not split": lambda size, fixed: (fixed, size),
        "that is split": lambda size, fixed: (size, fixed),
    }
    everything = []
    cases = itertools.product(shapes.items(), (False, True))
    for fixed, ((where, shape), grad) in zip(itertools.count(4, 2), cases):

        def make(library, mesh, size, shape=shape, fixed=fixed, grad=grad):
            return operators(library, mesh, *shape(size, fixed), grad)

        with torch.set_grad_enabled(grad):
            ours, theirs = first_calls(make, itertools.count(16 + 2 * grad, 4))
        for name in ours:
            own, other = (statistics.median(side[name]) for side in (ours, theirs))
            print(f"  {name}: {duration(own)}, PyTorch {duration(other)}")
        everything.append([geometric_means(side.values()) for side in (ours, theirs)])
        work = f"A new size on a dimension {where}, {'with' if grad else 'without'} grad"
        report(TABLE, work, "PyTorch's DTensor", *everything[-1], 8)
    means = map(geometric_means, zip(*everything, strict=True))
    report(TABLE, "A shape not seen before, geometric mean", "PyTorch's DTensor", *means, 8)
    with torch.no_grad():
        ours, theirs = first_calls(attention, itertools.count(16))
    work = "Attention over a cache that has grown"
    report(TABLE, work, "PyTorch's DTensor", ours["attention"], theirs["attention"], 8)


def layouts_on(ndim):
    """Calls whose operands are split along every mesh dimension. Half of them must move."""
    with pretended_mesh("cpu", (2,) * ndim) as mesh:

        def split(*dims):
            placements = [dtensor.Shard(dim) for dim in (dims * 4)[:ndim]]
            whole = torch.empty(64, 64, device="meta")
            return dtensor.distribute_tensor(whole, mesh, placements, src_data_rank=None)._layout

        x, y = split(0, 1), split(1, 0)
    return [
        (aten.add.Tensor, (x, y)),
        (aten.mm.default, (x, x)),
        (aten.view.default, (x, [16, 4, 16, 4])),
        (aten.sum.dim_IntList, (x, [1])),
        (aten.cat.default, ([x, y], 1)),
        (aten.silu.default, (x,)),
    ]


def planner(calls):
    def plan_all():
        for op, args in calls:
            plan = make_plan(Call(op, args, {}))
            assert not plan.is_last_resort, f"{op} has no rule to time"
            for source, target in zip(plan.call.operands, plan.targets, strict=True):
                route.__wrapped__(source, target)  # Like the plan, past its cache.

    return plan_all


def mesh_dimensions():
    flat, deep = layouts_on(1), layouts_on(4)
    times = interleaved({1: planner(flat), 4: planner(deep)})
    report(TABLE, "Planning six operators on a 4-D mesh", "a 1-D mesh", times[4], times[1], 1 / 8)
    each = [
        interleaved({1: planner([one]), 4: planner([four])}, rounds=7, seconds_a_turn=0.01)
        for one, four in zip(flat, deep, strict=True)
    ]
    worst = max(each, key=lambda times: statistics.median(times[4]) / statistics.median(times[1]))
    work = f"Planning the one that slows most, {flat[each.index(worst)][0].overloadpacket.__name__}"
    report(TABLE, work, "a 1-D mesh", worst[4], worst[1], 1 / 8)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    new_shapes()
    mesh_dimensions()
    dist.destroy_process_group()
