"""Softmax along sharded dimensions, and losses over sharded batches and classes."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    S0,
    S1,
    P,
    R,
    check,
    check_all,
    here,
    on_every_device,
    on_mesh,
    only_on_cpu,
    place,
    sample,
)
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor import DTensor

pytestmark = on_every_device

REDUCTIONS = ["none", "mean", "sum"]
LABELS = torch.tensor([2, 5, 0, -100, -100])  # The second of two ranks holds only padding.
WEIGHT = torch.tensor([1, 0.5, 2, 3, 0.25, 4], dtype=torch.float64)


class Traffic(TorchDispatchMode):
    """The number of elements that each collective is given."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace.startswith("funcol") and "wait" not in func.name():
            self.sizes.append(args[0].numel())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("fn", [torch.softmax, torch.log_softmax])
def test_softmax(fn):
    along_rows = functools.partial(fn, dim=-1)
    assert check(along_rows, sample(5, 6), placements=[S0], strict=True) == (S0,)
    assert check(along_rows, sample(5, 6) * 500, placements=[S1]) == (S1,)
    check(along_rows, sample(5, 6, dtype=torch.bfloat16), placements=[S1], grad=False)
    check_all(along_rows, sample(5, 6), mesh_shape=(2, 2), limit=15)


@pytest.mark.parametrize("fn", [torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax])
def test_softmax_of_infinities(fn):
    x = torch.tensor(
        [[-math.inf] * 3, [-math.inf, -math.inf, 1], [0, 1, math.inf], [math.nan, 0, 1]]
    )
    check(lambda x: fn(x, 1), x, placements=[S1], mesh_shape=(4,), grad=False)


BY_ELEMENT = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth_l1": functools.partial(F.smooth_l1_loss, beta=0.3),
    "huber": functools.partial(F.huber_loss, delta=0.3),
    "bce": lambda x, y, **kw: F.binary_cross_entropy(x, y, here(WEIGHT), **kw),
    "logits": lambda x, y, **kw: F.binary_cross_entropy_with_logits(
        x, y, here(WEIGHT), pos_weight=here(WEIGHT), **kw
    ),
    "soft_margin": lambda x, y, **kw: F.soft_margin_loss(x, y.detach(), **kw),
    "kl_div": lambda x, y, reduction: F.kl_div(
        x, y, reduction=reduction.replace("mean", "batchmean")
    ),
}


@pytest.mark.parametrize("name", BY_ELEMENT)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.sampled
def test_losses_by_element(name, reduction):
    fn = functools.partial(BY_ELEMENT[name], reduction=reduction)
    tensors = torch.rand(2, 5, 6, dtype=torch.float64)
    found = check(fn, *tensors, placements=[S0, S0], mesh_shape=(4,), strict=True)
    assert found == (S0 if reduction == "none" else P,)
    check_all(fn, *tensors, mesh_shape=(2, 2), limit=2)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_margin_losses(reduction):
    labels = torch.tensor([[1, 3, -1, 0, 0, 0], [0, -1, 0, 0, 0, 0], [5, 4, 2, -1, 0, 0]])

    def losses(x, labels):
        single = F.multi_margin_loss(x, labels[:, 0], weight=here(WEIGHT), reduction=reduction)
        return single, F.multilabel_margin_loss(x, labels, reduction=reduction)

    check(losses, sample(3, 6), labels, placements=[S0, S0], mesh_shape=(4,), strict=True)
    check(losses, sample(3, 6), labels, placements=[S1, S1])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.sampled
def test_cross_entropy_in_any_placement(reduction, weight, smoothing):
    weight = weight if weight is None else here(weight)
    fn = functools.partial(
        F.cross_entropy, weight=weight, reduction=reduction, label_smoothing=smoothing
    )
    check(fn, sample(5, 6), LABELS, placements=[S0, S0])
    check(fn, sample(5, 6), LABELS, placements=[S1, None], mesh_shape=(4,))
    check_all(fn, sample(5, 6), LABELS, mesh_shape=(2, 2), limit=3)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(6,), (3, 6, 2, 5), (3, 6, 2)], ids=str)
def test_likelihood_of_other_shapes(reduction, shape):
    def loss(x, labels):
        return F.nll_loss(x, labels, here(WEIGHT), ignore_index=1, reduction=reduction)

    labels = torch.randint(6, shape[:1] + shape[2:]) if len(shape) > 1 else torch.tensor(4)
    check_all(loss, sample(*shape), labels, mesh_shape=(3,), limit=6)


@pytest.mark.parametrize(("reduction", "labels"), [("none", S0), ("sum", S0), ("mean", R)])
def test_cross_entropy_by_batch_without_communication(reduction, labels):
    fn = functools.partial(F.cross_entropy, weight=here(WEIGHT), reduction=reduction)
    check(fn, sample(5, 6), LABELS, placements=[S0, labels], strict=True)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_sharded_vocabulary_sends_only_numbers_a_row(reduction, smoothing):
    logits, weight = sample(5, 41).requires_grad_(), here(torch.rand(41, dtype=torch.float64))

    def rank(mesh):
        x = place(logits, mesh, S1)
        with Traffic() as traffic:
            loss = F.cross_entropy(
                x, here(LABELS), weight, reduction=reduction, label_smoothing=smoothing
            )
            loss.sum().backward()
        assert x.grad.placements == (S1,)
        assert max(traffic.sizes) == len(LABELS)

    on_mesh(rank)


@pytest.mark.parametrize("placement", [S0, S1])
@pytest.mark.parametrize("label", [6, -1])
def test_a_label_that_is_no_class_raises_on_every_rank(placement, label):
    only_on_cpu("CUDA's kernel asserts, which ends the process's use of the GPU.")
    x = sample(2, 6)

    def rank(mesh):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            F.cross_entropy(place(x, mesh, placement), torch.tensor([0, label]))

    on_mesh(rank)


@pytest.mark.parametrize("container", [list, torch.tensor])
def test_connectionist_temporal_classification(container):
    def loss(x, labels):
        return F.ctc_loss(x.log_softmax(2), labels, container([7, 5, 6]), container([3, 1, 2]))

    tensors = sample(7, 3, 5) / 8, torch.randint(1, 5, (3, 4))
    assert check(loss, *tensors, placements=[S1, S0], mesh_shape=(4,), strict=True) == (P,)
    check_all(loss, *tensors, mesh_shape=(2, 2), limit=4)
