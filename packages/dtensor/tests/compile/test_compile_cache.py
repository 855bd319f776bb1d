"""One cache folder serves all ranks, placements, world sizes, back ends and versions."""

import contextlib
import os
import types
from collections import Counter
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import dtensor
import funcol
import subclass_core
from dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from dtensor._layout import guards
from dtensor._planning import record
from dtensor._planning.declaring import declare

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]

S0 = Shard(0)
X = torch.arange(36.0).view(6, 6) / 8
# The keys are the same without generated kernels, which would take most of the time.
OPTIONS = {"cpp.vec_isa_ok": False, "fallback_by_default": True, "compile_threads": 1}


def given_a_dtensor(x, zeros):
    # Ranks have the same graph and local shapes here, but cut different rows out of `x`.
    return (x * x + zeros).full_tensor()


def built_inside(x, zeros, mesh):
    x, zeros = DTensor.from_local(x, mesh, [Replicate()]), DTensor.from_local(zeros, mesh, [S0])
    return given_a_dtensor(x, zeros)


def built_in_a_region(*args):
    return checkpoint(built_inside, *args, use_reentrant=False)


def step(program, placement):
    mesh = init_device_mesh("cpu", (2,) if placement == "first two" else (funcol.get_world_size(),))
    if mesh.get_coordinate() is None:
        return
    x, zeros = X.clone(), dtensor.zeros(6, 6, device_mesh=mesh, placements=[S0])
    others = (zeros.to_local(), mesh)
    if program is given_a_dtensor:
        x = distribute_tensor(x, mesh, [Replicate() if placement == "first two" else placement])
        others = (zeros,)
    result = torch.compile(program, fullgraph=True, options=OPTIONS)(x.requires_grad_(), *others)
    result.backward(X)
    gradient = x.grad.full_tensor() if program is given_a_dtensor else x.grad
    torch.testing.assert_close((result, gradient), (X * X, 2 * X * X))


@contextlib.contextmanager
def counting(folder):
    """Use the cache in `folder`, with nothing in memory. Yields what the caches then did."""
    seen = Counter()
    torch.compiler.reset()
    counters.clear()
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
        yield seen
    seen.update(counters["aot_autograd"] + counters["inductor"])


def job(folder, program=given_a_dtensor, placement=Replicate(), size=2, backend="native"):  # noqa: B008
    with counting(folder) as seen, funcol.use_backend(backend):
        funcol.simulate(step, size, args=(program, placement))
    return seen


def hits(seen):
    return seen["autograd_cache_hit"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A cache that holds the default job."""
    folder = str(tmp_path_factory.mktemp("cache"))
    seen = job(folder)
    assert (hits(seen), seen["autograd_cache_saved"]) == (0, 2)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        {"placement": Partial()},
        {"placement": Shard(1)},
        {"placement": Shard(1, period=3)},
        {"placement": "first two", "size": 3},
        {"size": 3},
        {"backend": "legacy"},
        {"program": built_in_a_region},
    ],
    ids=["partial", "columns", "units", "sub-mesh", "three ranks", "legacy", "region"],
)
@pytest.mark.sampled(3)
def test_another_job_misses_once(folder, change):
    assert hits(job(folder, **change)) == 0
    again = job(folder, **change)
    assert hits(again) >= 2
    assert again["autograd_cache_miss"] == 0


def test_a_graph_that_builds_its_dtensors_reuses_inductors_code(folder):
    job(folder, built_inside)
    again = job(folder, built_inside)
    assert (again["fxgraph_cache_hit"], again["fxgraph_cache_miss"]) == (4, 0)


@pytest.mark.parametrize("package", [dtensor, funcol, subclass_core], ids=lambda p: p.__name__)
def test_another_version_misses(folder, package):
    with mock.patch.object(package, "__version__", "99"):
        assert hits(job(folder)) == 0


def real_step(folder):
    with counting(folder) as seen:
        step(given_a_dtensor, Replicate())
    return hits(seen)


def test_other_processes_find_their_own_entries(folder, on_ranks):
    assert on_ranks(real_step, folder, backend="native") == [1, 1]


@pytest.mark.parametrize("program", [given_a_dtensor, built_in_a_region])
def test_a_key_without_the_rank_would_be_noticed(tmp_path, program):
    with mock.patch.object(guards, "cache_key", str):
        with contextlib.suppress(AssertionError):  # An entry is saved with its backward pass.
            job(str(tmp_path), program)
        with pytest.raises(AssertionError, match="not close"):
            job(str(tmp_path), program)


@torch.library.custom_op("compile_cache::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * SETTINGS.factor


scaled.register_fake(torch.empty_like)
SETTINGS = types.SimpleNamespace(factor=2)


def times_the_factor(x):
    return x * SETTINGS.factor


def by_text(dim):
    dtensor.rule(scaled, ["m _ -> m _", "_ n -> _ n"][dim])


def by_a_closure(dim):
    dims = [[0, None], [None, 0]][dim]
    dtensor.rule([scaled])(lambda call: dtensor.Signature([dims], [dims]))


def by_pairs(dim):
    dtensor.register_sharding(torch.ops.compile_cache.scaled)(lambda x: [([Shard(dim)],) * 2])


@pytest.mark.parametrize("register", [by_text, by_a_closure, by_pairs])
def test_a_changed_rule_takes_effect(folder, register):
    compiled = torch.compile(lambda x: scaled(x), fullgraph=True, options=OPTIONS)

    def rank(dim):
        x = distribute_tensor(X, init_device_mesh("cpu", (2,)), [S0])
        for _ in range(2):
            assert compiled(x).placements == scaled(x).placements
            assert (compiled(x).placements == (S0,)) == (dim == 0)

    with mock.patch.dict(
        guards.users_rules,
    ):
        for order, expected in [((0,), 0), ((1,), 0), ((0, 1), 4)]:
            with counting(folder) as seen:
                for dim in order:
                    register(dim)
                    funcol.simulate(rank, 2, args=[dim])
            assert hits(seen) == expected


def test_so_does_a_change_to_what_its_function_reads():
    compiled, dims = torch.compile(lambda x: scaled(x), backend="aot_eager"), [0, None]
    dtensor.rule(scaled)(lambda call: dtensor.Signature([dims], [dims]))

    def keeps_the_rows():
        x = distribute_tensor(X, init_device_mesh("cpu", (2,)), [S0])
        return compiled(x).placements == (S0,)

    torch.compiler.reset()
    assert funcol.simulate(keeps_the_rows, 2) == [True] * 2
    dims.reverse()
    assert funcol.simulate(keeps_the_rows, 2) == [False] * 2


def test_a_graph_is_keyed_only_by_the_rules_that_it_can_reach(folder):
    with contextlib.ExitStack() as stack:
        stack.callback(declare, [])
        for entries in (guards.users_rules, record.declared):
            stack.enter_context(mock.patch.dict(entries))
        by_text(0)
        assert hits(job(folder)) == 2
        dtensor.rule(torch.ops.aten.mul.Tensor)(lambda call: None)
        assert hits(job(folder)) == 0


def test_a_change_to_what_a_local_function_reads_takes_effect(folder, monkeypatch):
    compiled = torch.compile(lambda x: scaled(x).full_tensor(), fullgraph=True, options=OPTIONS)

    def rank():
        x = distribute_tensor(X, init_device_mesh("cpu", (2,)), [S0])
        torch.testing.assert_close(compiled(x), X * SETTINGS.factor)

    with mock.patch.dict(guards.users_rules, clear=True):
        dtensor.rule(scaled, "... -> ...", local=lambda share, x: times_the_factor(x))
        for factors, expected in [((2, 2), 0), ((3, 2), 2)]:
            with counting(folder) as seen:
                for factor in factors:
                    monkeypatch.setattr(SETTINGS, "factor", factor)
                    funcol.simulate(rank, 2)
            assert hits(seen) == expected


def test_collectives_on_plain_tensors_are_keyed_by_the_version(folder):
    def program(x):
        return funcol.all_reduce(x, "product", (0, 1))

    def rank():
        x = (X + funcol.get_rank()).requires_grad_()
        torch.compile(program, fullgraph=True, options=OPTIONS)(x).sum().backward()
        torch.testing.assert_close(x.grad, 2 * (X + 1 - funcol.get_rank()))

    def misses():
        with counting(folder) as seen:
            funcol.simulate(rank, 2)
        return seen["autograd_cache_miss"]

    assert misses() > 0
    assert misses() == 0
    with mock.patch.object(funcol, "__version__", "99"):
        assert misses() > 0
