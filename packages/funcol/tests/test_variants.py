"""`permute_tensor`, the coalesced collectives, and PyTorch's other names."""

import inspect

import pytest
import torch
import torch.distributed._functional_collectives as peer
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_arithmetic import DTYPES, assert_same, reduced, sample

import funcol
from funcol._world.context import find_group

GROUP = (2, 0, 1)
shapes = st.lists(st.integers(0, 4), max_size=3)
few = settings(max_examples=8)


@pytest.mark.parametrize("name", [n for n in funcol.__all__ if n.islower() and hasattr(peer, n)])
def test_arguments_are_pytorchs(name):
    own = inspect.signature(getattr(funcol, name)).parameters.values()
    theirs = inspect.signature(getattr(peer, name)).parameters.values()
    positional = [(p.name, p.default) for p in own if p.kind is not p.KEYWORD_ONLY]
    assert positional == [(p.name, p.default) for p in theirs]


def test_no_collective_of_pytorchs_is_missing():
    kinds = ("all_", "reduce_scatter", "broadcast", "permute")
    internal = ("_backward", "_setup_context", "_inplace")
    names = {n for n in vars(peer) if n.startswith(kinds) and not n.endswith(internal)}
    assert len(names) > 10
    assert names <= set(funcol.__all__)


def permute(inputs, src_dst):
    own = inputs[funcol.get_rank()]
    return funcol.wait_tensor(funcol.permute_tensor(own, src_dst, range(len(inputs))))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@few
@given(data=st.data(), dtype=st.sampled_from(DTYPES), shape=shapes)
def test_permute(run, size, data, dtype, shape):
    src_dst = data.draw(st.permutations(range(size)))
    inputs = [sample((*shape, 2), dtype, seed)[..., 0] for seed in range(size)]
    results = run(size, permute, inputs, src_dst)
    for source, target in enumerate(src_dst):
        assert_same(results[target], inputs[source])


def permute_and_differentiate():
    index = GROUP.index(funcol.get_rank())
    x = torch.full((2, 2), index + 1.0, requires_grad=True)
    loss = (funcol.permute_tensor(x, [1, 2, 0], GROUP) ** 3).sum() * 10**index
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    return first.unique().item(), second.unique().item()


def test_gradients_of_permute(run):
    results = run(3, permute_and_differentiate)
    assert [results[rank] for rank in GROUP] == [(30, 60), (1200, 1200), (27, 18)]


def coalesce(inputs):
    own, group = inputs[funcol.get_rank()], range(len(inputs))
    results = (
        funcol.all_reduce_coalesced(own, "sum", group),
        funcol.all_gather_into_tensor_coalesced(own, group),
        funcol.reduce_scatter_tensor_coalesced(own, "sum", [-1] * len(own), group),
    )
    return [[funcol.wait_tensor(tensor) for tensor in tensors] for tensors in results]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@few
@given(kinds=st.lists(st.tuples(shapes, st.sampled_from(DTYPES)), max_size=3))
def test_coalesced(run, size, kinds):
    inputs = [[sample((*s, size), dtype, rank) for s, dtype in kinds] for rank in range(size)]
    columns = list(zip(*inputs, strict=True))
    for rank, results in enumerate(run(size, coalesce, inputs)):
        for parts, total, whole, piece in zip(columns, *results, strict=True):
            assert_same(total, reduced(parts, "sum"))
            assert_same(whole, torch.cat(parts))
            assert_same(piece, reduced(parts, "sum")[..., rank : rank + 1])


def coalesce_alike(compiler):
    """Return results and gradients, packed and one by one, and how many collectives each took."""
    rank, group = funcol.get_rank(), find_group(GROUP)

    def packed(xs):
        return [
            *funcol.all_reduce_coalesced(xs, "max", GROUP),
            *funcol.all_gather_into_tensor_coalesced([xs[0].sum(), *xs], GROUP),
            *funcol.reduce_scatter_tensor_coalesced(xs, "avg", [1, 0, -1, 0], GROUP),
        ]

    def singly(xs):
        pairs = zip(xs, [1, 0, -1, 0], strict=True)
        return [
            *(funcol.all_reduce(x, "max", GROUP) for x in xs),
            *(funcol.all_gather_tensor(x, 0, GROUP) for x in [xs[0].sum(), *xs]),
            *(funcol.reduce_scatter_tensor(x, "avg", dim, GROUP) for x, dim in pairs),
        ]

    def outcome(function):
        xs = [sample(shape, torch.float64, rank) for shape in [(2, 4), (5, 3), (3, 0), (1,)]]
        leaves, before = [x.requires_grad_() for x in xs[:2]], group.begun
        results = function(xs)
        count = group.begun - before
        loss = sum(result.square().sum() for result in results) * (rank + 1)
        needs = [result.requires_grad for result in results]
        return count, (results, needs, torch.autograd.grad(loss, leaves))

    if compiler:
        packed = torch.compile(packed, backend=compiler, fullgraph=True, dynamic=True)
    (count, actual), (_, expected) = outcome(packed), outcome(singly)
    torch.testing.assert_close(actual, expected)
    # Only the shapes differ, which packing must not hide.
    xs = [torch.ones(2 + (rank == 0)), torch.ones(3 - (rank == 0))]
    with pytest.raises(funcol.CollectiveMismatchError, match=r"\[5\], packed from \[3\], \[2\]"):
        funcol.all_reduce_coalesced(xs, "sum", GROUP)
    return count


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_a_coalesced_call_is_one_collective(run_native, compiler):
    assert run_native(3, coalesce_alike, compiler) == [3] * 3


X = torch.ones(2)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("permute_tensor", (X, [0, 0]), ValueError, "not a permutation"),
        ("permute_tensor", (X, [0]), ValueError, "not a permutation"),
        ("permute_tensor", (X, [0.0, 1]), TypeError, "not an integer"),
        ("all_reduce_coalesced", (X, "sum"), TypeError, "list of tensors"),
        ("all_reduce_coalesced", ([X, X.int()], "avg"), TypeError, "not defined"),
        ("all_gather_single_coalesced", ([X, 1],), TypeError, "takes a tensor"),
        ("reduce_scatter_single_coalesced", ([X, X], "sum", [0]), ValueError, "one dimension"),
        ("reduce_scatter_single_coalesced", ([X, X], "sum", [0, 1]), IndexError, "out of range"),
    ],
)
def test_bad_arguments_send_nothing(name, arguments, error, message):
    def call_on_one_rank():
        if funcol.get_rank() == 0:
            with pytest.raises(error, match=message):
                getattr(funcol, name)(*arguments, (0, 1))

    funcol.simulate(call_on_one_rank, 2)
