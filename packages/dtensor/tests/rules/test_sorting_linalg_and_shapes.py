"""Operators that need some dimensions whole, and let the others stay sharded."""

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    S2,
    R,
    check,
    check_all,
    collectives,
    here,
    on_every_device,
    on_mesh,
    place,
    sample,
)
from torch import fft, linalg

from dtensor import Shard

pytestmark = on_every_device

LIMIT = 4


def definite(x):
    return x @ x.mT + torch.eye(3, dtype=x.dtype, device=x.device)


# Each takes a batch of 3 x 3 matrices, and needs no communication if the batch is sharded.
BATCHED = {
    "sort": lambda x: (*x.sort(1, descending=True), *x.round().sort(stable=True), x.argsort()),
    "topk": lambda x: x.topk(2, 1),
    "kthvalue": lambda x: x.kthvalue(2),
    "median": lambda x: (*x.median(1), *x.nanmedian(2, keepdim=True), *x.round().mode()),
    "cumsum": lambda x: (x.cumsum(1), x.logcumsumexp(2)),
    "cumprod": lambda x: x.cumprod(2),
    "cummax": lambda x: (*x.cummax(1), *x.cummin(2)),
    "cholesky": lambda x: linalg.cholesky(definite(x)),
    "cholesky_solve": lambda x: x.cholesky_solve(definite(x).tril()),
    "cholesky_inverse": lambda x: definite(x).tril().cholesky_inverse(),
    "inv": lambda x: linalg.inv(definite(x)),
    "det": lambda x: linalg.det(definite(x)),
    "slogdet": lambda x: linalg.slogdet(definite(x)),
    "solve": lambda x: (linalg.solve(definite(x), x), linalg.solve(definite(x), x[..., 0])),
    "solve_triangular": lambda x: linalg.solve_triangular(definite(x), x, upper=True, left=False),
    "lu": lambda x: linalg.lu(definite(x)),
    "lu_solve": lambda x: linalg.lu_solve(*linalg.lu_factor(definite(x)), x),
    "qr": lambda x: linalg.qr(definite(x)),
    "eigh": lambda x: linalg.eigvalsh(definite(x)),
    "svd": lambda x: (linalg.svdvals(x), linalg.svdvals(x.detach())),
    "pinv": lambda x: linalg.pinv(definite(x)),
    "cross": lambda x: linalg.cross(x, x * x),
    "fft": lambda x: fft.ifft(fft.fft(torch.complex(x, x * x), dim=1)),
    "rfft": lambda x: (fft.irfft(torch.complex(x, x * x), 3), fft.rfft2(x.detach())),
    "flip": lambda x: (x.flip(1), x.roll(1, 2), x.rot90(1, (1, 2))),
    "repeat": lambda x: x.repeat(2, 1, 2, 1),
    "triangles": lambda x: (x.tril(), x.triu(1)),
    "diagonals": lambda x: (x.diag_embed(1), x.diagonal(0, 1, 2), x.unfold(2, 2, 1)),
    "pad": lambda x: (F.pad(x, (1, -1)), F.pad(x, (0, 0, 1, 2), value=2)),
    "reflect": lambda x: (F.pad(x, (1, 2), "reflect"), F.pad(x, (0, 0, 1, 2), "replicate")),
    "copies": lambda x: (
        *(torch.permute_copy(x, (2, 0, 1)), torch.unsqueeze_copy(x, 0)),
        # Older releases have no derivative for it, on plain tensors either.
        (x if torch.__version__ >= (2, 13) else x.detach()).narrow_copy(1, 1, 2),
        *(*torch.split_copy(x, 2, 1), *torch.unbind_copy(x, 2), torch.slice_copy(x, 2, 1)),
        *(torch.expand_copy(x, (2, -1, 3, 3)), torch.view_copy(x, (-1, 9))),
    ),
    "pointwise": lambda x: (x.sin() * x).masked_fill(x > 0, 0).clamp(-1, 1),
    "views": lambda x: x.transpose(1, 2).reshape(-1, 9)[:, 1:].unsqueeze(0),
    "factories": lambda x: x * torch.ones_like(x) + torch.full_like(x, 2) + torch.zeros_like(x),
}


@pytest.mark.parametrize("fn", BATCHED.values(), ids=BATCHED)
def test_a_sharded_batch_needs_no_communication(fn):
    check(fn, sample(3, 3, 3), placements=[S0], strict=True)


@pytest.mark.parametrize("fn", BATCHED.values(), ids=BATCHED)
def test_any_placements_give_the_plain_result(fn):
    check_all(fn, sample(2, 3, 3), mesh_shape=(3,), limit=LIMIT)


@pytest.mark.parametrize(
    ("fn", "placement", "result"),
    [
        (lambda x: x.tril(1), S2, S2),
        (lambda x: x.triu(-1), Shard(3, period=2), Shard(3, period=2)),
        (lambda x: x.repeat(1, 1, 1, 2), Shard(3), Shard(3, period=4)),
        (lambda x: F.pixel_shuffle(x, 2), S1, S1),
        (lambda x: F.pixel_unshuffle(x, 2), Shard(3), Shard(3)),
        (lambda x: F.channel_shuffle(x, 2), S2, S2),
    ],
)
def test_rearranging_a_sharded_dimension_without_communication(fn, placement, result):
    assert check(fn, sample(1, 8, 2, 4), placements=[placement], strict=True) == (result,)
    check_all(fn, sample(1, 8, 2, 4), mesh_shape=(2, 2), limit=LIMIT)


def test_the_gradient_of_a_one_sided_transform():
    # PyTorch's formula copies the gradient into a plain tensor, which takes a gather.
    check(fft.rfft2, sample(3, 3, 3), placements=[S0], strict="forward")


def test_a_copy_of_a_view_shares_no_memory():
    def write(x):
        for copy in (*torch.split_copy(x, 2, 1), torch.squeeze_copy(x), torch.alias_copy(x)):
            copy.zero_()
        return x

    check(write, sample(4, 3), placements=[S0], strict=True, grad=False)


@pytest.mark.parametrize("placement", [R, S0, S1], ids=str)
def test_kernels_that_conjugate_on_their_way(placement):
    def solve(x):
        driver = "gelss" if x.is_cpu else "gels"
        return linalg.pinv(x), *linalg.lstsq(x, x * x, driver=driver)[:2]

    check(solve, sample(2, 4, 3, dtype=torch.cdouble), placements=[placement])


def test_right_hand_sides_broadcast_and_are_not_taken_for_vectors():
    def solve(x, b):
        return linalg.solve(definite(x), b), linalg.solve(definite(x)[0], b)

    check(solve, sample(5, 3, 3), sample(3, 3), placements=[S0, None])
    check_all(solve, sample(2, 3, 3), sample(2, 1, 3, 2), mesh_shape=(3,), limit=LIMIT)


@pytest.mark.parametrize("dtype", [torch.double, torch.bool, torch.int8, torch.half], ids=str)
def test_running_sums_along_a_sharded_dimension(dtype):
    x = sample(6, dtype=dtype)
    assert check(lambda x: x.cumsum(0), x, placements=[S0], mesh_shape=(4,)) == (S0,)
    check_all(lambda x: x.cumsum(0), x, mesh_shape=(2, 2), limit=30)


ROWS = {
    "distinct": lambda: sample(2, 48),
    "ties": lambda: sample(2, 48, dtype=torch.long) // 24,
    "nan": lambda: sample(2, 48).index_fill(1, here(torch.tensor([3, 40])), float("nan")),
    "infinite": lambda: sample(2, 48).clamp(max=0).log(),
}


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("make", ROWS.values(), ids=ROWS)
def test_topk_of_long_rows(make, mesh_shape):
    def both_ends(x):
        return *x.topk(2), *x.topk(1, largest=False)

    for shard in (S1, Shard(1, unit=48), Shard(1, period=4)):
        check(both_ends, make(), mesh_shape=mesh_shape, placements=[[shard] * len(mesh_shape)])


@pytest.mark.parametrize(("name", "whole_rows"), [("distinct", 0), ("ties", 1)])
def test_topk_sends_whole_rows_only_for_ties(name, whole_rows):
    x = ROWS[name]()

    def rank(mesh):
        placed = place(x, mesh, S1)
        return collectives(lambda: placed.topk(3))[1]

    for counts in on_mesh(rank):
        assert (counts["all_gather_into_tensor"], counts.get("all_reduce", 0)) == (2, whole_rows)
