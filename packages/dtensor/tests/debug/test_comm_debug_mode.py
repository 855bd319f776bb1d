"""`CommDebugMode` and the profiler, against the collectives that reach a group's transport."""

import contextlib
import json
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as theirs  # noqa: F401 (defines their operators)
from compiling import compilers
from torch import nn
from torch.utils.checkpoint import checkpoint

import funcol
from dtensor import Replicate, Shard, distribute_tensor, init_device_mesh
from dtensor.debug import CommDebugMode
from dtensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    fully_shard,
    parallelize_module,
)
from funcol._launch.simulate import _SimulatedTransport
from funcol._world.context import find_group

ONE = {"all_reduce": 1}
GROUP = [0, 1]


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Model(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.norm, self.blocks, self.call = nn.LayerNorm(4), nn.ModuleList([MLP(), MLP()]), call

    def forward(self, x):
        x = self.norm(x)
        for block in self.blocks:
            x = x + self.call(block, x).sin()
        return x


def sharded(model):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def trained(make=lambda: sharded(Model())):
    def main():
        model = make()
        with CommDebugMode() as mode:
            model(torch.ones(2, 4)).sum().backward()
        return mode

    return funcol.simulate(main, 2)


@contextlib.contextmanager
def really_run():
    """By rank, the collectives that simulated ranks carry out."""
    counts, run = [Counter(), Counter()], _SimulatedTransport.run

    def counted(transport, call, tensor):
        name = call.kind.value.replace("all_gather", "all_gather_into")
        counts[funcol.get_rank()][name] += 1
        return run(transport, call, tensor)

    with mock.patch.object(_SimulatedTransport, "run", counted):
        yield counts


def program():
    mesh, x = init_device_mesh("cpu", (2,)), torch.ones(2, 4)
    model, data_parallel = sharded(Model()), fully_shard(MLP(), mesh=mesh)
    rows = distribute_tensor(x, mesh, [Shard(0)])

    def run():
        model(x).sum().backward()
        data_parallel(x).sum().backward()
        with torch.no_grad():
            model(x)
        rows.redistribute(mesh, [Shard(1)]).full_tensor()
        leaf = x.clone().requires_grad_()
        sum(funcol.all_reduce_coalesced([leaf, leaf], "sum", GROUP)).sum().backward()
        sum(funcol.all_gather_into_tensor_coalesced([x, x], GROUP)).sum()
        sum(funcol.reduce_scatter_tensor_coalesced([x, x], "sum", [0, 0], GROUP)).sum()
        funcol.broadcast(funcol.permute_tensor(x, [1, 0], GROUP), 0, GROUP).sum()

    return run


@pytest.fixture(params=["native", "legacy"])
def each_backend(request):
    if request.param == "native" and not funcol.native_funcol_enabled():
        pytest.skip("This run is of the legacy back end.")
    with funcol.use_backend(request.param):
        yield


def test_counts_are_those_of_a_run_with_no_mode(each_backend):
    def main():
        run, own = program(), real[funcol.get_rank()]
        run()
        own.clear()
        run()
        unobserved = dict(own)
        with CommDebugMode() as outer, CommDebugMode() as inner:
            run()
        assert dict(outer.get_comm_counts()) == dict(inner.get_comm_counts()) == unobserved
        assert 2 * inner.get_total_counts() == own.total()
        assert len(unobserved) == 5

    with really_run() as real:
        funcol.simulate(main, 2)


def named_in(events):
    names = Counter(event.name for event in events)
    names.pop("funcol::wait_tensor", None)
    return {name[8:]: count for name, count in names.items() if name.startswith("funcol::")}


def test_the_profiler_names_collectives_on_cached_paths(each_backend):
    def main():
        run = program()
        run(), run()
        if funcol.get_rank():
            return run()
        real[0].clear()
        with torch.autograd.profiler.profile() as profile:
            run()
        return profile.function_events

    with really_run() as real:
        assert named_in(funcol.simulate(main, 2)[0]) == real[0]
    assert len(real[0]) == 5


def _compiled(compiler):
    model = torch.compile(sharded(Model()), backend=compiler)

    def step():
        before = find_group(GROUP).begun
        model(torch.ones(2, 4)).sum().backward()
        return {"all_reduce": find_group(GROUP).begun - before}

    step()
    with torch.profiler.profile(acc_events=True) as profile:
        real = step()
    assert named_in(profile.events()) == real == {"all_reduce": 4}
    with CommDebugMode() as mode:
        real = step()
    assert dict(mode.get_comm_counts()) == real == {"all_reduce": 4}


@pytest.mark.exhaustive
@compilers("aot_eager")
def test_a_compiled_model(on_ranks, compiler, backend):
    on_ranks(_compiled, compiler, backend=backend)


def test_the_branch_of_a_cond_that_runs_is_counted():
    def main():
        branches = (lambda x: funcol.all_reduce(x, "sum", GROUP), torch.clone)
        with CommDebugMode() as mode:
            for taken in (True, False, True):
                torch.ops.higher_order.cond(torch.tensor(taken), *branches, (torch.ones(2),))
        return mode.get_comm_counts()

    assert funcol.simulate(main, 2) == [{"all_reduce": 2}] * 2


def test_operators_of_either_library_are_keys():
    counts, ops = trained()[0].get_comm_counts(), torch.ops
    keys = (ops.c10d_functional.all_reduce, ops._c10d_functional.all_reduce.default, "all_reduce")
    for key in (*keys, ops.funcol_legacy.all_reduce, funcol.all_reduce):
        assert (counts[key], counts.get(key), key in counts) == (4, 4, True)
        assert counts == {key: 4}
        assert counts != {key: 3}
    absent = ops.c10d_functional.broadcast
    assert (counts[absent], counts.get(absent), absent in counts) == (0, None, False)


def test_each_rank_counts_by_module_and_pass():
    expected = {"Global": ({"all_reduce": 2},) * 2, "Model": ({"all_reduce": 2},) * 2}
    expected["Model.norm"] = ({}, {})
    for name in ("Model.blocks.0", "Model.blocks.1"):
        expected |= {name: (ONE, ONE), f"{name}.up": ({}, ONE), f"{name}.down": (ONE, {})}
    for mode in trained():
        found = mode.comm_module_counts.items()
        assert {name: (c["forward"], c["backward"]) for name, c in found} == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_of_the_backward_pass(reentrant):
    def call(block, x):
        return checkpoint(lambda x: block(x).sin(), x, use_reentrant=reentrant)

    mode = trained(lambda: sharded(Model(call)))[0]
    for name in ("Model.blocks.0", "Model.blocks.1"):
        assert mode.comm_module_counts[f"{name}.down"] == {"forward": ONE, "backward": ONE}
        assert mode.comm_module_counts[f"{name}.up"] == {"forward": {}, "backward": ONE}
    assert mode.comm_module_counts["Model"]["backward"] == {"all_reduce": 4}
    assert "ACTIVATION CHECKPOINTING" in mode.generate_comm_debug_tracing_table(1)


def test_a_module_owns_its_hooks_and_ends_when_it_raises():
    def main():
        style = PrepareModuleOutput(output_layouts=Shard(0), desired_output_layouts=Replicate())
        model = parallelize_module(MLP(), init_device_mesh("cpu", (2,)), {"down": style})
        with CommDebugMode() as mode:
            with pytest.raises(RuntimeError):
                model(torch.ones(3))
            funcol.all_reduce(model(torch.ones(2, 4)).sum(), "sum", GROUP)
        return {name: c["forward"].total() for name, c in mode.comm_module_counts.items()}

    assert funcol.simulate(main, 2)[0] == {"Global": 2, "MLP": 1, "MLP.up": 0, "MLP.down": 1}


def test_a_unit_owns_its_gathers_and_its_reduction():
    def make():
        model, mesh = Model(), init_device_mesh("cpu", (2,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model

    gather, counts = {"all_gather_into_tensor": 1}, trained(make)[0].comm_module_counts
    backward = gather | {"reduce_scatter_tensor": 1}
    assert counts["Model.blocks.1"] == {"forward": gather, "backward": backward}
    assert counts["Model.blocks.1.down"] == {"forward": {}, "backward": {}}


def test_parameters_and_their_placements():
    mode = trained()[0]
    assert mode.get_parameter_info()["Model.blocks.1.up"]["weight"].shape == (6, 4)
    assert list(mode.get_parameter_info()["Model.norm"]) == ["weight", "bias"]
    where = {"up.weight": Shard(0), "up.bias": Shard(0), "down.weight": Shard(1)}
    where["down.bias"] = Replicate()
    assert mode.get_sharding_info() == {
        f"Model.blocks.{index}.{name}": (at,) for index in (0, 1) for name, at in where.items()
    }
    mode = trained(lambda: fully_shard(MLP(), mesh=init_device_mesh("cpu", (2,))))[0]
    assert list(mode.get_sharding_info().values()) == [(Shard(0),)] * 4


def test_reports_grow_with_the_noise_level(tmp_path):
    mode, path = trained()[0], tmp_path / "report"
    signs = ["*all_reduce: 1", "**aten.relu.default", "**aten.sin.default", "**aten.t.default"]
    for level in range(4):
        table = mode.generate_comm_debug_tracing_table(noise_level=level)
        assert [sign in table for sign in signs] == [index <= level for index in range(4)]
        mode.log_comm_debug_tracing_table_to_file(file_name=path, noise_level=level)
        assert path.read_text() == table
    mode.generate_json_dump(file_name=str(path), noise_level=1)
    block = json.loads(path.read_text())["children"][0]["children"][1]
    assert block["fqn"] == "Model.blocks.0"
    assert block["collectives_forward"] == block["collectives_backward"] == [["all_reduce", 1]]
    (relu,) = block["operations_forward"]
    assert relu["input_shape"] == [str(torch.Size([2, 6]))]
    assert relu["input_sharding"] == [str((Shard(1),))]
    with pytest.raises(TypeError, match="noise_level"):
        mode.generate_json_dump(path, "all")


def test_entering_again_starts_from_zero():
    mode = trained()[0]
    assert repr(mode) == "CommDebugMode(get_total_counts()=4)"
    with mode:
        pass
    assert (mode.get_total_counts(), mode.get_sharding_info()) == (0, {})
    assert mode.generate_comm_debug_tracing_table() == "Global\n"
