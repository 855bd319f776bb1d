"""Indexing, gathering and scattering, with the indices or the indexed dimension sharded."""

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, P, R, check, check_all, here, on_every_device, on_mesh, place, sample

pytestmark = on_every_device

aten = torch.ops.aten
NAN = float("nan")
ROWS, SIGNED = torch.tensor([4, 0, 2, 0]), torch.tensor([-1, 0, 2, -5])
UNIQUE = torch.tensor([4, 0, 1, 3])
GRID = torch.tensor([[4, 0, 2], [1, 0, 3], [3, 4, 2], [0, 0, 1]])
PERMUTED = torch.tensor([[4, 0, 2], [1, 1, 3], [3, 4, 0], [0, 2, 1]])
MASK = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 0]]).bool()
X, V = (5, 3), (4, 3)
LIMIT = 6


def assigned(x, key, values):
    x = x.clone()
    x[key] = values
    return x


READS = {
    "index": (lambda x, i: x[i], X, SIGNED),
    "index_select": (lambda x, i: x.index_select(0, i), X, ROWS),
    "gather": (lambda x, i: x.gather(0, i), X, GRID),
}
WRITES = {
    "index_put": (lambda x, i, v: x.index_put((i,), v), X, UNIQUE, V),
    "index_copy": (lambda x, i, v: x.index_copy(0, i, v), X, UNIQUE, V),
    "scatter": (lambda x, i, v: x.scatter(0, i, v), X, PERMUTED, V),
}
SUMS = {
    "accumulate": (lambda x, i, v: x.index_put((i,), v, accumulate=True), X, SIGNED, V),
    "index_add": (lambda x, i, v: x.index_add(0, i, v, alpha=2), X, ROWS, V),
    "scatter_add": (lambda x, i, v: x.scatter_add(0, i, v), X, GRID, V),
}
OTHERS = {
    "two indices": (lambda x, i, j: x[:, i[:, None], j], (2, 5, 3), SIGNED, torch.tensor([2, -3])),
    "apart": (lambda x, i: x[i, :, i % 3], (5, 2, 3), ROWS),
    "put apart": (lambda x, i, v: assigned(x, (i, slice(None), i % 3), v), (5, 2, 3), UNIQUE, (2,)),
    "add in place": (lambda x, i, v: x.clone().index_put_((i,), v, True), X, ROWS, (3,)),
    "masked put": (lambda x, m: assigned(x, m, 2.5), X, MASK),
    "masked rows": (lambda x, m, v: assigned(x, m, v), X, MASK[:, 0], (2, 3)),
    "corner": (lambda x, i: x.gather(0, i), X, GRID[:, :1]),
    "last": (lambda x, i: x.index_select(-1, i), (3, 5), ROWS),
    "scalar index": (lambda x, i: x.index_select(0, i), X, torch.tensor(3)),
    "larger source": (lambda x, i, v: x.scatter_add(0, i, v.detach()), X, GRID[:3], V),
    "scatter value": (lambda x, i: x.scatter(0, i, 1.5), X, GRID),
    "mean": (lambda x, i, v: x.scatter_reduce(0, i, v, "mean", include_self=False), X, GRID, V),
    "amax": (lambda x, i, v: x.scatter_reduce(0, i, v, "amax"), X, GRID, V),
    "index_reduce": (lambda x, i, v: x.index_reduce(0, i, v, "prod"), X, ROWS, V),
    "index_fill": (lambda x, i, v: x.index_fill(0, i, v), X, torch.tensor([4, 1]), ()),
    "fill from the end": (lambda x, i: x.index_fill(0, i, 2), X, torch.tensor([-1, 1])),
    "take": (lambda x, i: x.take(i * 3 + 1), X, SIGNED),
    "put": (lambda x, i, v: x.put(i * 3 - 4, v, accumulate=True), X, ROWS, (4,)),
    "masked_fill": (lambda x, m, v: x.masked_fill(m, v), X, MASK[:, :1], ()),
    "masked_scatter": (lambda x, m, v: x.masked_scatter(m, v), X, MASK, V),
    "masked_select": (lambda x, m: x.masked_select(m), X, MASK),
    "masked index": (lambda x, m, i: aten._unsafe_masked_index(x, m, [i], 7), X, MASK[:4], ROWS),
    "unsafe": (lambda x, i, v: aten._unsafe_index_put(x, [i], v, True), X, ROWS, V),
    "select_scatter": (lambda x, v: x.select_scatter(v, 0, -2), X, (3,)),
    "slice_scatter": (lambda x, v: x.slice_scatter(v, 0, 1), X, V),
    "diagonal_scatter": (lambda x, v: x.diagonal_scatter(v, 1, 0, 2), (3, 5, 3), (5, 2)),
    "one_hot": (lambda i: F.one_hot(i, 6), GRID),
    "isin": (lambda x, i: (torch.isin(x, i), torch.isin(x, i, invert=True)), GRID, ROWS),
    "bucketize": (lambda x: torch.bucketize(x, here(torch.tensor([-1.0, 0, 1]))), X),
    "searchsorted": (lambda x, v: torch.searchsorted(x.sort().values, v), X, (5, 2)),
}
CASES = READS | WRITES | SUMS | OTHERS


def made(case):
    fn, *operands = case
    return fn, *(sample(*x) if isinstance(x, tuple) else x for x in operands)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)], ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.sampled
def test_any_placements_give_the_plain_result(case, mesh_shape):
    check_all(*made(case), mesh_shape=mesh_shape, limit=LIMIT)


@pytest.mark.parametrize(("placements", "result"), [([S0, R], P), ([R, S0], S0), ([S1, R], S1)])
@pytest.mark.parametrize("case", READS.values(), ids=READS)
def test_reading_without_communication(case, placements, result):
    assert check(*made(case), placements=placements, strict=True) == (result,)


@pytest.mark.parametrize(("placements", "result"), [([S0, R, R], S0), ([S1, R, S1], S1)])
@pytest.mark.parametrize("case", (WRITES | SUMS).values(), ids=WRITES | SUMS)
def test_writing_without_communication(case, placements, result):
    assert check(*made(case), placements=placements, strict=True) == (result,)


@pytest.mark.parametrize("case", SUMS.values(), ids=SUMS)
def test_sharded_additions_are_left_pending(case):
    assert check(*made(case), placements=[R, S0, S0], strict=True) == (P,)


@pytest.mark.parametrize("case", READS.values(), ids=READS)
def test_reading_at_plain_indices_without_communication(case):
    assert check(*made(case), placements=[S1, None], strict=True) == (S1,)


def test_masked_scatter_without_communication():
    options = {"placements": [S0, R, R], "strict": True}
    assert check(*made(OTHERS["masked_scatter"]), **options) == (S0,)


def test_a_sharded_read_keeps_signed_zeros_and_leaks_no_nan():
    x = torch.tensor([NAN, -0.0, NAN, 0.0])
    found = on_mesh(lambda mesh: place(x, mesh, S0)[[1, 3]].full_tensor())
    assert all(y.tolist() == [0, 0] and y.signbit().tolist() == [True, False] for y in found)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.cfloat], ids=str)
def test_other_dtypes(dtype):
    def read_and_write(x):
        return x[ROWS], x.gather(0, here(GRID)), x.index_put((UNIQUE,), x[ROWS])

    check(read_and_write, sample(*X, dtype=dtype), placements=[S0], mesh_shape=(4,), grad=False)


def bags(mode, **options):
    def pool(tokens, weight, *scales):
        scaled = {"per_sample_weights": scales[0]} if scales else {}
        offsets = here(torch.tensor([0, 1, 1]))
        return F.embedding_bag(tokens, weight, offsets, mode=mode, **options, **scaled)

    return pool


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2, "include_last_offset": False}], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode, options, grad):
    tensors = [ROWS, sample(*X).float(), *([sample(4).float()] if mode == "sum" else [])]
    check_all(bags(mode, **options), *tensors, mesh_shape=(4,), limit=LIMIT, grad=grad)
    for weight in [S1] if mode == "max" else [S0, S1]:
        placements = [R, weight, R][: len(tensors)]
        check(bags(mode, **options), *tensors, placements=placements, strict=True, grad=grad)


@pytest.mark.parametrize("weight", [R, S0, S1], ids=str)
def test_embedding_bags_in_half_precision(weight):
    table = sample(*X, dtype=torch.bfloat16)
    check(bags("sum"), ROWS, table, placements=[S0, weight])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x > 0],
        lambda x: x[[0, 2]],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x.detach().round().unique(return_inverse=True, return_counts=True),
        lambda x: x.detach().sign().unique_consecutive(),
        lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, dim=0),
        lambda x: x.abs().long().flatten().bincount(),
        lambda x: x.chunk(2, 1)[0],
    ],
)
def test_shapes_that_depend_on_values_and_plain_indices(fn):
    check_all(fn, sample(*X), mesh_shape=(4,))


@pytest.mark.parametrize("placement", [S0, S1, P], ids=str)
def test_index_add_in_place_keeps_the_size(placement):
    def add(x, index, values):
        return x.index_add_(0, index, values)

    for others in ([None, None], [S0, S0]):
        check(add, sample(*X), ROWS, sample(*V), placements=[placement, *others], grad=False)
