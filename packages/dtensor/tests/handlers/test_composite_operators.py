"""Calls in which PyTorch takes another way for a tensor subclass, or reads raw memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, P, R, assert_same, check, check_all, on_mesh, place, sample
from torch import nn
from torch.nn.utils import rnn

from subclass_core import WrapperTensor

CLASSES = torch.tensor([[1, 0, 3], [2, 2, 0]])
MATRICES = torch.stack([torch.eye(3), torch.ones(3, 3), torch.zeros(3, 3)])

in_both_modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


@pytest.mark.parametrize("count", [-1, 4, 6])
def test_one_hot(count):
    check_all(lambda x: F.one_hot(x, count), CLASSES)


def test_one_hot_of_given_classes_sends_nothing():
    assert check(lambda x: F.one_hot(x, 4), CLASSES, placements=[S1], strict=True) == (S1,)


@in_both_modes
@pytest.mark.parametrize(("shift", "count"), [(0, 3), (-1, 4), (-1, -1), (-9, -1), (0, 0), (0, -2)])
def test_one_hot_refuses_a_class_out_of_range_on_every_rank(shift, count, mode):
    with pytest.raises(RuntimeError):
        F.one_hot(CLASSES + shift, count)

    def rank(mesh):
        for placement in (S0, S0, S1, P, R):
            with mode(), pytest.raises(RuntimeError, match="out of bounds"):
                F.one_hot(place(CLASSES + shift, mesh, placement), count)

    on_mesh(rank, (3,))


@in_both_modes
@pytest.mark.parametrize("length", [3, 0])
@pytest.mark.parametrize(
    "options", [{}, {"tol": 2.0}, {"tol": torch.tensor(2.0)}, {"atol": torch.tensor(2.0)}], ids=str
)
@pytest.mark.sampled
def test_matrix_rank_writes_its_output(options, length, mode):
    def rank_into(matrices, out):
        assert torch.linalg.matrix_rank(matrices, **options, out=out) is out
        return out

    for placements in ([S0, S0], [S0, S0], [S1, R], [S0, None], [None, S0]):
        with_mode = mode()(rank_into)
        check(with_mode, MATRICES, torch.full((length,), 7), placements=placements, grad=False)


@in_both_modes
@pytest.mark.parametrize("at", [torch.tensor([1, 2, 4]), torch.tensor(2)], ids=["at", "into"])
def test_tensor_split_reads_a_dtensor(at, mode):
    def split(x, at):
        with mode():
            return *torch.tensor_split(x, at, 1), *x.tensor_split(at)

    for placements in ([S0, S0 if at.ndim else R], [S1, P], [None, P]):
        check(split, sample(5, 6), at, placements=placements, grad=False)


@pytest.mark.parametrize("fn", [torch.quantile, torch.nanquantile])
def test_quantiles_are_checked_on_every_rank(fn):
    x = sample(5)
    check(fn, x, torch.tensor([0, 0.3, 1]).double(), placements=[S0, S0])

    def rank(mesh):
        for bad in (-0.1, 1.01, torch.nan):
            q, out = torch.tensor([0.5, bad]).double(), torch.empty(2).double()
            for operands in ((place(x, mesh, S0), q), (x, place(q, mesh, S0)), (x, q)):
                for options in ({}, {"out": out}):
                    with pytest.raises(RuntimeError, match="in the range"):
                        fn(*operands, **options)

    on_mesh(rank)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_packed_sequences(kind):
    network = kind(3, 2).double().requires_grad_(False)

    def run(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return rnn.pad_packed_sequence(copy.deepcopy(network)(packed)[0])

    for placements in ([S1, S0], [S0, None]):
        check(run, sample(4, 3, 3), torch.tensor([2, 4, 1]), placements=placements)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64], ids=str
)
def test_a_tensor_from_a_list_of_numbers(dtype):
    def listed(x):
        return torch.tensor([[x.sum().to(dtype), x[2]], [x[0], x[1]]])

    for placement in (S0, S0, R):
        check(listed, sample(3, dtype=dtype), placements=[placement], grad=False)


class Tagged(WrapperTensor, fallback="unwrap"):
    elem: torch.Tensor


@in_both_modes
def test_other_subclasses_go_their_usual_way(mode):
    with mode():
        assert_same(F.one_hot(Tagged(CLASSES), 4), F.one_hot(CLASSES, 4))
