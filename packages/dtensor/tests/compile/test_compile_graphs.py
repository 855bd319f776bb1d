"""Functions of DTensors, compiled whole, against the same arithmetic on plain tensors."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from compiling import compilers
from oracle import device_type, here, whole
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dtensor
import funcol
from dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()
PLAIN = None


class Case(NamedTuple):
    sharded: Callable
    """Gets the mesh and the inputs."""
    plain: Callable
    inputs: tuple
    """A shape and placements for each."""


CASES, GRID_CASES = {}, {}


def case(*inputs, plain=None, table=CASES):
    def add(fn):
        table[fn.__name__] = Case(fn, plain or (lambda *args: fn(None, *args)), inputs)

    return add


@case(((4, 6), [S0]), ((6, 3), [S1]))
def operators(mesh, x, w):
    return (x @ w).relu(), x.mean(), x.softmax(0)


@case(((5, 3), [S0]), ((1, 3), [S0]), ((3, 7), [S1]))
def uneven_and_empty(mesh, x, y, w):
    return (x + y) @ w, y.amax(0), y * 2, x.var(0)


@case(((4, 6), [P]), ((4, 6), [S1]))
def pending_reductions(mesh, x, y):
    return x * 2, y.sum(1), x.sin()


@case(((4, 6), [S0]), ((2, 4, 3, 5), [S1]))
def not_contiguous(mesh, x, y):
    return (x * 2).t(), x.t().sin(), (y + 1).permute(0, 2, 3, 1), x.sum(0).expand(3, 6)


@case(((4, 6), [S0]))
def views_of_an_input(mesh, x):
    return x.t(), x.view(-1), x[:, 1:4], x[1:3], x.reshape(2, 2, 6).transpose(0, 2)


@case(((4, 6), [S0]))
def aliased_outputs(mesh, x):
    y = x.cos()
    return y, y.t(), y[1:3], *(x * 2).chunk(2, 1)


@case(((4, 6), [S0]), ((6,), PLAIN), ((6, 6), PLAIN))
def plain_operands(mesh, x, b, w):
    return x + b, x @ w.t() * b.sin(), x + torch.arange(6.0, device=x.device), x[[0, 2]], b * 2


@case(((7, 4), [S0]))
def row_sharded_embedding(mesh, table):
    rows = F.embedding(torch.tensor([[0, 6, 3], [4, 4, 1]], device=table.device), table)
    return rows, rows * rows


@case(((4, 6), [S0]), plain=lambda x: (x, x * 2, x * 3, x.sum(0)))
def redistributing(mesh, x):
    return (
        x.redistribute(mesh, [Shard(1)]),
        (x * 2).redistribute(placements=[Replicate()], async_op=True),
        (x * 3).redistribute(device_mesh=x.device_mesh, placements=(Shard(1, unit=2),)),
        x.sum(0).redistribute(mesh, [Shard(0)]),
    )


@case(((5, 6), [S0]), plain=lambda x: (x, x.sum(0) * 2))
def full_tensors(mesh, x):
    return x.full_tensor(), x.sum(0).full_tensor(grad_placements=[Replicate()]) * 2


@case(((5, 6), [S0]), ((6, 4), [S1]), plain=lambda x, w: (x.sin(), x.sin() @ w, w.exp()))
def through_local_tensors(mesh, x, w):
    y = DTensor.from_local(x.to_local().sin(), mesh, x.placements, shape=x.shape, stride=x.stride())
    return y, y @ w, DTensor.from_local(w.to_local().exp(), w.device_mesh, [Shard(-1)])


@case(((4, 6), [S0]), ((6,), [R]), plain=lambda x, b: (x * b,))
def gradient_placements(mesh, x, b):
    local = x.to_local() * b.to_local(grad_placements=[Partial()])
    return (DTensor.from_local(local, mesh, [S0]),)


@case(((4, 6), [S0]), ((6,), [R]), plain=lambda x, b: (x * b.sin(),))
def a_gradient_left_pending(mesh, x, b):
    local = b.to_local(grad_placements=[P]).sin()
    return (x * DTensor.from_local(local, mesh, [R], grad_placements=[P]),)


@case(((4, 6), PLAIN), plain=lambda x: (x * 2, x.t() + 1, x.sin()))
def plain_inputs_only(mesh, x):
    whole = DTensor.from_local(x, mesh, run_check=True)
    return (
        whole.redistribute(mesh, [S1]) * 2,
        DTensor.from_local(x.t(), mesh, [R]) + 1,
        distribute_tensor(x.sin(), mesh, [S0]),
    )


@case(((4, 6), [S0]), plain=lambda x: (x.detach() * 2 * x,) * 3)
def constructor(mesh, x):
    local = x.to_local() * 2
    return tuple(
        x * DTensor(local, mesh, [S0], shape=kind([4, 6]), dtype=x.dtype, stride=kind([6, 1]))
        for kind in (list, tuple, torch.Size)
    )


@case(((5, 6), [S0]), plain=lambda x: (x + 1, x * 2.5, x.new_zeros(3)))
def factories(mesh, x):
    return (
        x + dtensor.ones(5, 6, device_mesh=mesh, placements=[S1]),
        x * dtensor.full((5, 6), 2.5, device_mesh=mesh, placements=[S0]),
        dtensor.zeros(3, device_mesh=mesh),
    )


TRACES_UNIONS = torch.__version__ >= (2, 12)  # See docs/compile.md.


@case(((4, 6), [S0]), plain=lambda x: (x * 2, x + 1))
def branches(mesh, x):
    y = x.t() * 2
    (given,), (made,) = x.placements, y.placements
    assert given == Shard(0) != made
    assert isinstance(made, Shard)
    assert not isinstance(given, (Replicate, Partial))
    if TRACES_UNIONS:
        assert not isinstance(given, Replicate | Partial)
    assert made.dim == 1
    assert made.is_shard(1)
    assert given in (Replicate(), Shard(0))
    assert y.placements != x.placements
    assert x.sum(0).placements[0].is_partial("sum")
    assert x.device_mesh == y.device_mesh == mesh
    assert (y.device_mesh.ndim, mesh.size(), mesh.shape) == (1, 2, (2,))
    assert mesh.device_type == x.device.type
    assert isinstance(y, DTensor)
    assert not isinstance(y.to_local(), DTensor)
    rank = mesh.get_local_rank()
    assert y.device_mesh.get_coordinate() == (rank,)
    own = x.full_tensor(grad_placements=[P])[2 * rank : 2 * rank + 2]
    return y.t(), DTensor.from_local(own + 1, mesh, [Shard(given.dim)])


@case(((4, 6), [S0]), plain=lambda x: (x.sum(0), x.sum(0)))
def funcol_calls(mesh, x):
    term = x.to_local().sum(0)
    # Each rank's result counts for half, since a collective's gradient adds up the ranks'.
    return tuple(
        DTensor.from_local(funcol.all_reduce(term, "sum", group), mesh, [Partial("avg")])
        for group in (mesh, (x.device_mesh, 0))
    )


@dtensor.local_map(out_placements=([P], [S1]), in_placements=([S1], [S0]), redistribute_inputs=True)
def _local_product(x, w):
    return x @ w, x.sin()


@case(((4, 6), [S0]), ((6, 3), [S0]), plain=lambda x, w: (x @ w, x.sin(), w * 2))
def local_maps(mesh, x, w):
    return *_local_product(x, w), dtensor.local_map(lambda t: t * 2, [S0])(w)


@case(((5, 6), [S0]), ((5, 6), [S1]))
def writes_to_intermediates(mesh, x, y):
    a, b, c = x * 2, y.sum(1), x.clone()
    a.add_(y)
    a[:, 1].zero_()
    c[1:4].mul_(3)
    return a, b.clamp_(-0.5, 0.5), c


@case(((5, 6), [S0]), ((6, 4), [S1]), ((4, 6), [S0]), ((6,), PLAIN))
def activation_checkpointing(mesh, x, up, down, bias):
    def block(x):
        return ((x @ up).sin() @ down + bias).tanh()

    return (checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False),)


@case(((4, 6), [S0]), plain=lambda x: (x.sin().cos(),))
def checkpointed_boundaries(mesh, x):
    def block(local):
        y = DTensor.from_local(local.sin(), mesh, [S0]).redistribute(mesh, [Shard(1)])
        return y.full_tensor().cos()

    return (checkpoint(block, x.to_local(), use_reentrant=False),)


@case(((5, 6), [S0, S1]), ((6, 3), [R, S0]), table=GRID_CASES)
def grid_operators(mesh, x, w):
    return x @ w, x.sum(), (x * 2).t()


@case(((5, 6), [S0, S0]), plain=lambda x: (x, x * 2, x, x.sin()), table=GRID_CASES)
def grid_boundaries(mesh, x):
    local = x.to_local().sin()
    return (
        x.redistribute(mesh, [S1, S0]),
        (x * 2).redistribute(mesh, [S0, S0], order=("tp", "dp")),
        x.full_tensor(),
        DTensor.from_local(local, mesh, x.placements, shape=(5, 6)),
    )


@case(((4, 6), PLAIN), plain=lambda x: (x * 2,), table=GRID_CASES)
def grid_sub_meshes(mesh, x):
    row = mesh["tp"]
    assert (row.size(), mesh.size("dp"), row.mesh_dim_names) == (2, 2, ("tp",))
    return ((DTensor.from_local(x, row).redistribute(row, [S1]) * 2).full_tensor(),)


def gradient_for(output, values, kind):
    """A gradient for `output` that is plain, or a DTensor that lies in some way."""
    if kind == "plain" or not isinstance(output, DTensor):
        return values
    mesh = output.device_mesh
    last = Shard(values.ndim - 1) if values.ndim else R
    return distribute_tensor(values, mesh, [last if kind == "sharded" else P] * mesh.ndim)


def compare(names, compiler, shape):
    """Compile the cases as one graph, and call it with several kinds of gradient."""
    mesh = init_device_mesh(device_type(), shape, mesh_dim_names=("dp", "tp")[-len(shape) :])
    cases = [(CASES | GRID_CASES)[name] for name in names]
    functions = [each.sharded for each in cases]

    @torch.compile(backend=compiler, fullgraph=True, dynamic=False)
    def compiled(inputs):
        return [y for fn, args in zip(functions, inputs, strict=True) for y in fn(mesh, *args)]

    for kind in ("sharded", "partial", "plain", "first only", "last only"):
        plain = [[here(torch.randn(s)).requires_grad_() for s, _ in each.inputs] for each in cases]
        sharded = [
            [
                distribute_tensor(x, mesh, placements)
                if placements
                else x.detach().requires_grad_()
                for x, (_, placements) in zip(args, each.inputs, strict=True)
            ]
            for args, each in zip(plain, cases, strict=True)
        ]
        expected = [y for each, args in zip(cases, plain, strict=True) for y in each.plain(*args)]
        with torch.compiler.set_stance("default" if kind == "sharded" else "fail_on_recompile"):
            outputs = compiled(sharded)
        assert_close([whole(y) for y in outputs], expected)

        used = [i for i, y in enumerate(expected) if y.requires_grad]
        used = {"first only": used[:1], "last only": used[-1:]}.get(kind, used)
        values = [here(torch.randn(expected[i].shape)) for i in used]
        gradients = [gradient_for(outputs[i], v, kind) for i, v in zip(used, values, strict=True)]
        torch.autograd.backward([expected[i] for i in used], values)
        torch.autograd.backward([outputs[i] for i in used], gradients)
        for x, reference in zip(sum(sharded, []), sum(plain, []), strict=True):  # noqa: RUF017
            assert x.grad is None or isinstance(x, DTensor) or type(x.grad) is torch.Tensor
            got, wanted = (
                torch.zeros_like(reference) if t.grad is None else t.grad for t in (x, reference)
            )
            assert_close(whole(got), wanted)


@compilers("aot_eager", cuda=["aot_eager"])
@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(on_ranks, name, compiler, backend):
    on_ranks(compare, [name], compiler, (2,), backend=backend)


@compilers(cuda=["inductor"])
def test_many_cases_in_one_graph(on_ranks, compiler, backend):
    names = ["not_contiguous", "plain_operands", "through_local_tensors", "checkpointed_boundaries"]
    on_ranks(compare, names, compiler, (2,), backend=backend)


@compilers()
def test_on_a_grid(on_ranks, compiler, backend):
    on_ranks(compare, list(GRID_CASES), compiler, (2, 2), size=4, backend=backend)
