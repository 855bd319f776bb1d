"""What one rank's values make a kernel refuse is refused by all ranks, which then carry on."""

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, R, assert_same, collectives, on_mesh, place, sample

import dtensor
import funcol
from dtensor import DTensor
from proxy_trace import make_fx

X, V = torch.arange(15.0).view(5, 3), torch.ones(4, 3)


def refused(fn, *tensors, placements, mesh_shape=(2,)):
    """Assert that every rank raises what plain tensors do. Returns the messages."""
    with pytest.raises(Exception, match=r".") as plain:
        fn(*(tensor.clone() for tensor in tensors))

    def rank(mesh):
        for _ in range(2):
            placed = [place(t, mesh, where) for t, where in zip(tensors, placements, strict=True)]
            with pytest.raises(plain.type) as caught:
                fn(*placed)
            assert caught.type is plain.type
        assert_same(place(X, mesh, [S0] * mesh.ndim), X)
        return str(caught.value)

    return on_mesh(rank, mesh_shape)


def wide(index):
    return index[:, None].expand(4, 3)


INDEXED = {
    "index": lambda x, i, v: x[i],
    "index_put_": lambda x, i, v: x.index_put_((i,), v, accumulate=True),
    "index_select": lambda x, i, v: x.index_select(0, i),
    "index_add": lambda x, i, v: x.index_add(0, i, v),
    "index_copy_": lambda x, i, v: x.index_copy_(0, i, v),
    "index_fill": lambda x, i, v: x.index_fill(0, i, 1),
    "gather": lambda x, i, v: x.gather(0, wide(i)),
    "scatter_add": lambda x, i, v: x.scatter_add(0, wide(i), v),
    "take": lambda x, i, v: x.take(i * 3),
    "put": lambda x, i, v: x.put(i * 3, v[:, 0]),
    "embedding": lambda x, i, v: F.embedding(i, x),
    "embedding_bag": lambda x, i, v: F.embedding_bag(i, x, torch.tensor([0, 2])),
    "cross_entropy": lambda x, i, v: F.cross_entropy(x.t()[[0, 1, 2, 0]], i),
}


@pytest.mark.parametrize("bad", [5, -6])
@pytest.mark.parametrize("fn", INDEXED.values(), ids=INDEXED)
def test_an_index_out_of_range(fn, bad):
    tensors = X, torch.tensor([0, 4, 1, bad]), V
    for placements in ([S0, R, R], [R, S0, S0], [S1, R, S1]):
        refused(fn, *tensors, placements=placements, mesh_shape=(4,))
    refused(fn, *tensors, placements=[[R, S0], [S0, R], [S0, R]], mesh_shape=(2, 2))


MATRICES = torch.stack([torch.eye(2), torch.eye(2), torch.zeros(2, 2)])
VALUES = {
    "floor_divide": (lambda x: 6 // x, torch.tensor([1, 2, 0])),
    "remainder_": (lambda x: (x + 1).remainder_(x), torch.tensor([0, 2, 1])),
    "by a number": (lambda x: x // 0, torch.tensor([1, 2, 3])),
    "probability": (lambda x: F.binary_cross_entropy(x, x * 0), torch.tensor([0.5, 0.5, 2])),
    "cholesky": (torch.linalg.cholesky, MATRICES),
    "inv": (torch.linalg.inv, MATRICES),
    "checked": (lambda x: torch.linalg.inv_ex(x, check_errors=True), MATRICES),
    "svd": (torch.linalg.svdvals, MATRICES / MATRICES.amax((1, 2), keepdim=True)),
    "a dtype with no kernel": (lambda x: x.softmax(1), torch.ones(3, 2, dtype=torch.long)),
    "a source too narrow": (lambda x: x.index_add(0, torch.arange(3), x[:, :1]), torch.ones(3, 2)),
    "a negative power": (lambda x: x**-1, torch.tensor([1, 2, 3])),
    "ordering complex numbers": (lambda x: x.cummax(1), torch.ones(3, 2, dtype=torch.cfloat)),
}


@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize(("fn", "x"), VALUES.values(), ids=VALUES)
def test_other_refusals_reach_ranks_with_good_values_or_none(fn, x, ways):
    assert len(set(refused(fn, x, placements=[S0], mesh_shape=(ways,)))) == 1


DTYPES = {
    "argmax": (lambda x: x.argmax(1), torch.bool),
    "argmin of all": (torch.argmin, torch.bool),
    "complex argmax": (lambda x: x.argmax(0), torch.cfloat),
    "complex max": (lambda x: x.max(1), torch.cfloat),
    "unsigned min": (lambda x: x.min(1), torch.uint16),
    "var": (lambda x: x.var(0), torch.int64),
    "std": (lambda x: x.std(1), torch.bool),
    "instance_norm": (lambda x: F.instance_norm(x[None]), torch.cfloat),
    "nll_loss": (lambda x: F.nll_loss(x, torch.tensor([0, 1, 1])), torch.int64),
}


@pytest.mark.parametrize("placement", [S0, S1], ids=str)
@pytest.mark.parametrize("ways", [2, 4])
@pytest.mark.parametrize(("fn", "dtype"), DTYPES.values(), ids=DTYPES)
def test_a_dtype_is_refused_also_where_a_part_is_empty(fn, dtype, ways, placement):
    refused(fn, torch.ones(3, 2).to(dtype), placements=[placement], mesh_shape=(ways,))


def test_a_bad_matrix_is_named_by_its_place_in_the_whole_batch():
    for message in refused(torch.linalg.cholesky, MATRICES, placements=[S0]):
        assert "Batch element 2" in message


@pytest.mark.parametrize(
    ("placements", "strict", "exchanges"),
    [([R, S0], False, 2), ([R, S0], True, 0), ([S0, R], False, 0), ([S1, R], False, 0)],
)
def test_ranks_agree_only_where_they_must_and_uncounted(monkeypatch, placements, strict, exchanges):
    calls, all_reduce, x = [], funcol.all_reduce, sample(5, 3)
    monkeypatch.setattr(funcol, "all_reduce", lambda *args: calls.append(1) or all_reduce(*args))

    def rank(mesh):
        table, index = place(x, mesh, placements[0]), place(torch.arange(4), mesh, placements[1])
        read = dtensor.strict()(F.embedding) if strict else F.embedding
        assert collectives(lambda: read(index, table))[1] == {}

    on_mesh(rank)
    assert len(calls) == exchanges


def test_a_trace_holds_no_agreement():
    def rank(mesh):
        def read(local):
            return X[DTensor.from_local(local, mesh, [S0], shape=(4,))].to_local()

        graph = make_fx(read)(torch.tensor([0, 1]))
        assert "funcol" not in graph.code
        assert_same(graph(torch.tensor([4, 2])), X[[4, 2]])

    on_mesh(rank)


def _look_up_a_bad_token():
    mesh = dtensor.init_device_mesh("cpu", (2,))
    tokens = place(torch.tensor([0, 1, 2, 7]), mesh, S0)
    with pytest.raises(IndexError, match="out of range"):
        F.embedding(tokens, X)
    return F.embedding(tokens % 5, X).tolist()


def test_real_processes_raise_together_and_carry_on(on_ranks):
    assert on_ranks(_look_up_a_bad_token) == [X[[0, 1, 2, 2]].tolist()] * 2
