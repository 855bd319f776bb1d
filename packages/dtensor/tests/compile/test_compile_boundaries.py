"""What crosses the edge of a graph: aliases, writes, graph breaks and the caller's situation."""

import contextlib
import io
import subprocess
import sys

import pytest
import torch
from compiling import compilers
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import dtensor
import funcol
from dtensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    ShardingError,
    distribute_tensor,
    init_device_mesh,
)
from subclass_core._torch import frames_offered_to_dynamo


def pair(*shape, placement=Shard(0)):  # noqa: B008
    plain = torch.randn(shape)
    return distribute_tensor(plain, init_device_mesh("cpu", (2,)), [placement]), plain


def same(sharded, plain):
    assert_close(sharded.full_tensor(), plain)


def assert_entry_points_were_not_compiled():
    for entry in (DTensor.__new__, DTensor.__torch_dispatch__, DTensor.from_local):
        assert not _debug_get_cache_entry_list(entry.__code__)


def constructor_after_a_graph_break(compiler):
    mesh = init_device_mesh("cpu", (1, 2))

    def build(x):
        print("This breaks the graph.")
        return DTensor(
            x,
            mesh,
            (Replicate(), Shard(0)),
            shape=[128, 32],
            dtype=x.dtype,
            requires_grad=x.requires_grad,
            stride=[32, 1],
        )

    whole = torch.randn(128, 32)
    local = whole.chunk(2)[mesh.get_rank()].clone().requires_grad_()
    with contextlib.redirect_stdout(io.StringIO()):
        result = torch.compile(build, backend=compiler)(local)
    same(result, whole)
    assert (result.placements, result.stride()) == ((Replicate(), Shard(0)), (32, 1))
    assert result.is_leaf
    (result * 2).sum().backward()
    same(result.grad, torch.full((128, 32), 2.0))
    assert local.grad is None
    assert_entry_points_were_not_compiled()

    def build_whole(x):
        return DTensor(x, mesh, (Replicate(), Shard(0)), requires_grad=True)

    result = torch.compile(build_whole, backend=compiler, fullgraph=True)(local)
    same(result, whole)
    (result * 2).sum().backward()
    same(result.grad, torch.full((128, 32), 2.0))
    assert local.grad is None


def constructor_in_a_disabled_function(compiler):
    mesh = init_device_mesh("cpu", (2,))

    def build(x):
        return DTensor(x, mesh, (Replicate(),), shape=torch.Size([32]), dtype=x.dtype, stride=(1,))

    @torch._dynamo.disable(recursive=False)
    def disabled(x):
        made = DTensor(x, mesh, (Replicate(),), shape=[32], dtype=x.dtype, stride=[1])
        return made, DTensor.from_local(x, mesh).redistribute(mesh, [Shard(0)]).view(4, 8) * 2

    x = torch.randn(32, requires_grad=True)
    counter = CompileCounter()
    for compiled in (
        torch.compile(disabled, backend=compiler),
        torch.compile(lambda x: disabled(x), backend=counter),
    ):
        made, doubled = compiled(x)
        same(made, x)
        same(doubled, x.view(4, 8) * 2)
    assert counter.frame_count == 0
    assert_entry_points_were_not_compiled()
    offered = frames_offered_to_dynamo(lambda: build(x).sin())
    assert not {DTensor.__new__.__code__, DTensor.__torch_dispatch__.__code__} & offered


def writes_to_inputs(compiler):
    def step(x, total, uneven, plain):
        x[1:3].mul_(2)
        total.add_(x.sum(0)).clamp_(-1, 1)
        uneven.copy_(uneven.flip(0))
        plain.add_(x.mean())
        return x

    pairs = [pair(4, 6), pair(6, placement=Partial()), pair(5, 3), (torch.ones(2), torch.ones(2))]
    sharded, plain = zip(*pairs, strict=True)
    compiled, column = torch.compile(step, backend=compiler, fullgraph=True), sharded[0][:, 1]
    for _ in range(2):
        assert compiled(*sharded) is sharded[0]
        step(*plain)
        assert_close([x.full_tensor() for x in sharded[:3]] + [sharded[3]], list(plain))
        same(column, plain[0][:, 1])


def differentiable_write(compiler):
    def step(x, y):
        return x.mul_(2).add_(y.sin()).sum(0)

    (x, plain_x), (y, plain_y) = pair(5, 4), pair(5, 4, placement=Shard(1))
    for fn, a, b in [
        (torch.compile(step, backend=compiler, fullgraph=True), x, y),
        (step, plain_x, plain_y),
    ]:
        written = a.requires_grad_() * 1
        (fn(written, b.requires_grad_()).sum() + written.sin().sum()).backward()
    same(x.grad, plain_x.grad)
    same(y.grad, plain_y.grad)


def writes_before_the_backward_pass(compiler):
    (x, _), (w, _) = pair(4, 6), pair(4, 6)
    loss = torch.compile(torch.mul, backend=compiler, fullgraph=True)(x, w.requires_grad_()).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def placements_across_graph_breaks(compiler):
    def program(t):
        y, wanted = t * 2, [Shard(1, unit=2)]
        mesh, had = y.device_mesh, y.placements
        torch._dynamo.graph_break()
        return y.redistribute(mesh, wanted), mesh, *had, *wanted

    x, plain = pair(4, 6)
    y, *constants = torch.compile(program, backend=compiler)(x)
    same(y, plain * 2)
    assert [type(each) for each in constants] == [dtensor.DeviceMesh, Shard, Shard]
    assert constants == [x.device_mesh, Shard(0), Shard(1, unit=2)]


def views_as_outputs(compiler):
    def views(x):
        return x[:, 1:].t(), x[1:3], x.chunk(2, 1)[1], x[:, x.size(1) - 2 :].detach()

    for dynamic, sizes in [(False, [8]), (True, [8, 12])]:
        compiled = torch.compile(views, backend=compiler, fullgraph=True, dynamic=dynamic)
        for size in sizes:
            x, plain = pair(6, size)
            for start in (0, 2):
                part, plain_part = (
                    x[:, start : start + size - 2],
                    plain[:, start : start + size - 2],
                )
                got, wanted = compiled(part), views(plain_part)
                assert [y.placements for y in got] == [y.placements for y in views(part)]
                for index in range(len(got)):
                    got[index].add_(index + 1)
                    wanted[index].add_(index + 1)
                    same(x, plain)
                assert_close([y.full_tensor() for y in got], list(wanted))
                del got


def views_as_inputs(compiler):
    x, plain = pair(4, 6)
    compiled = torch.compile(lambda a, b: (a.t(), a * b.sum()), backend=compiler, fullgraph=True)
    for cut in (lambda t: t.chunk(2, 1), lambda t: (t[1:3], t), lambda t: (t.t()[2:], t[0])):
        for mode in (torch.enable_grad, torch.no_grad, torch.no_grad):
            with mode():
                views = cut(x)
            with torch.no_grad():
                x.add_(1)
                plain.add_(1)
            a, b = cut(plain)
            assert_close([y.full_tensor() for y in compiled(*views)], [a.t(), a * b.sum()])


def writes_that_a_graph_cannot_pass_on(compiler):
    def double(t):
        return t.mul_(2) + 1

    x, plain = pair(4, 6)
    compiled = torch.compile(double, backend=compiler)
    same(compiled(x), double(plain))
    rows, plain_rows = x[1:3], plain[1:3]
    for target, plain_target in [(x, plain), (rows, plain_rows)]:
        same(compiled(target), double(plain_target))
        same(rows, plain_rows)
        same(x, plain)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="view which took communication"):
        torch.compile(double, backend=compiler, fullgraph=True)(rows)


def base_and_mirror_as_outputs(compiler):
    def both(t):
        y = t * 2
        return y, y[1:3], (t + 1)[1:3]

    x, plain = pair(4, 6)
    compiled = torch.compile(both, backend=compiler, fullgraph=True)
    earlier, (y, rows, lone), wanted = compiled(x), compiled(x), both(plain)
    same(lone.add_(1), wanted[2].add_(1))
    same(y.add_(1), wanted[0].add_(1))
    same(earlier[1], plain[1:3] * 2)
    if compiler == "eager":
        same(rows, wanted[1])
    else:
        with pytest.raises(ShardingError, match="Take the view outside"):
            rows.full_tensor()
        earlier[0].to_local().add_(1)
        with pytest.raises(ShardingError, match="Take the view outside"):
            earlier[1].full_tensor()


def shapes_from_other_ranks(compiler):
    x, plain = pair(5, 3)
    mapped = dtensor.local_map(torch.sin, [Shard(0)])

    def rebuilt(t):
        return mapped(DTensor.from_local(t.to_local(), t.device_mesh, [Shard(0)], run_check=True))

    same(torch.compile(rebuilt, backend=compiler)(x), plain.sin())
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="shape="):
        torch.compile(rebuilt, backend=compiler, fullgraph=True)(x)


def meshes_by_context_and_from_pytorch(compiler):
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(4, 6)
    theirs = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))

    def by_context(t):
        return DTensor.from_local(t).redistribute(placements=[Shard(0)]) * 2

    def entering(t):
        with mesh:
            return by_context(t)

    def with_theirs(t):
        return DTensor.from_local(t, theirs).redistribute(theirs, [Shard(0)]) * 2

    compiled = torch.compile(by_context, backend=compiler, fullgraph=True)
    for entered in (mesh, dtensor.DeviceMesh("cpu", [1, 0])):
        with entered:
            result = compiled(x)
        assert result.device_mesh == entered
        same(result, x * 2)
    whole = torch.__version__ >= (2, 12)  # See docs/compile.md.
    same(torch.compile(with_theirs, backend=compiler, fullgraph=whole)(x), x * 2)
    same(torch.compile(entering, backend=compiler)(x), x * 2)


def eager_calls_between_traced_ones(compiler):
    def program(x, w):
        y = (x @ w + 1).view(-1, 2).max(0).values
        return y, torch.nn.functional.cross_entropy(x, torch.tensor([2, -100, 4, 5, 0]))

    compiled = torch.compile(program, backend=compiler, fullgraph=True)
    for fn in (compiled, program, program, compiled, program):
        (x, plain_x), (w, plain_w) = pair(5, 6), pair(6, 4, placement=Shard(1))
        with torch.no_grad():
            assert_close([y.full_tensor() for y in fn(x, w)], list(program(plain_x, plain_w)))
        torch.compiler.reset()


SCENARIOS = [
    writes_to_inputs,
    differentiable_write,
    writes_before_the_backward_pass,
    placements_across_graph_breaks,
    views_as_outputs,
    views_as_inputs,
    writes_that_a_graph_cannot_pass_on,
    base_and_mirror_as_outputs,
    shapes_from_other_ranks,
    meshes_by_context_and_from_pytorch,
    eager_calls_between_traced_ones,
]
ALSO_ON_INDUCTOR = [
    constructor_after_a_graph_break,
    constructor_in_a_disabled_function,
]


@compilers("aot_eager")
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_at_the_boundary(on_ranks, scenario, compiler, backend):
    on_ranks(scenario, compiler, backend=backend)


@compilers("eager", "inductor")
@pytest.mark.parametrize("scenario", ALSO_ON_INDUCTOR)
@pytest.mark.sampled
def test_the_constructor(on_ranks, scenario, compiler, backend):
    on_ranks(scenario, compiler, backend=backend)


def other_meshes_and_placements():
    def place(x, mesh, placement):
        return DTensor.from_local(x, mesh).redistribute(mesh, [placement])

    compiled, x = torch.compile(place, backend="aot_eager", fullgraph=True), torch.randn(4, 6)
    for ranks, placement in [([0, 1], Shard(0)), ([1, 0], Shard(0)), ([1, 0], Shard(0, unit=4))]:
        result = compiled(x, dtensor.DeviceMesh("cpu", ranks), placement)
        assert (list(result.device_mesh.ranks), result.placements) == (ranks, (placement,))
        same(result, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x, init_device_mesh("cpu", (2,)), Shard(0))


def test_meshes_and_placements_are_guarded_by_value(on_ranks):
    on_ranks(other_meshes_and_placements)


def switching_back_ends():
    graphs = []

    def note(module, inputs):
        graphs.append(funcol.native_funcol_enabled())
        return module

    x, plain = pair(4, 6)
    compiled = torch.compile(lambda t: t.full_tensor(), backend=note, fullgraph=True)
    for backend in ("native", "legacy", "native", "legacy"):
        with funcol.use_backend(backend):
            assert_close(compiled(x), plain)
    assert graphs == [True, False]


def test_each_back_end_gets_its_own_graph(on_ranks):
    on_ranks(switching_back_ends)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_simulated_ranks_get_their_own_graphs():
    whole = torch.arange(6.0)

    def constructed(mesh):
        return DTensor(whole, mesh, [Replicate()]).redistribute(mesh, [Shard(0)]).to_local() + 0

    def given(x):
        return x.redistribute(placements=[Shard(0)]).to_local() + 0

    def asked(mesh):
        return whole.chunk(3)[mesh.get_local_rank()] + 0

    fns = [
        torch.compile(f, backend="aot_eager", fullgraph=True) for f in (constructed, given, asked)
    ]

    def rank():
        mesh = init_device_mesh("cpu", (3,))
        arguments = (mesh, distribute_tensor(whole, mesh), mesh)
        return [fn(argument) for fn, argument in zip(fns, arguments, strict=True)]

    assert_close(funcol.simulate(rank, 3), [[part] * 3 for part in whole.chunk(3)])


@pytest.mark.exhaustive
def test_dynamo_may_be_imported_before_or_after():
    script = """if True:
        import torch, torch._dynamo, funcol, dtensor
        def rank():
            mesh = dtensor.init_device_mesh("cpu", (1,))
            build = lambda x: dtensor.DTensor.from_local(x, mesh, [dtensor.Shard(0)]) * 2
            print(torch.compile(build, backend="eager", fullgraph=True)(torch.ones(2)).tolist())
        funcol.simulate(rank, 1)
    """
    for text in (script, script.replace(" torch._dynamo,", "")):
        done = subprocess.run(
            [sys.executable, "-c", text], capture_output=True, text=True, timeout=120, check=False
        )
        assert done.stdout == "[2.0, 2.0]\n", done.stderr
