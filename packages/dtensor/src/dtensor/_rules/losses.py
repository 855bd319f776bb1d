"""Losses. Their sum or mean over a sharded batch is `Partial`."""

import math
from typing import Any

import torch
from torch import Tensor

from dtensor._layout.meshes import fits
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.metadata import like_second
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import Dims, Signature, Term
from dtensor._rules.dims import leading, numbered
from dtensor._rules.reductions import summation_dtype

aten = torch.ops.aten

_NONE, _MEAN = 0, 1
_SKIPPED = -100
_BAD_TARGET = ValueCheck("target")


def _weighted_by_share(share: Share, *args: Any, **kwargs: Any) -> Any:
    """A mean, or its gradient: this rank's own, times its fraction of the terms."""
    fraction = math.prod(share.length(factor) / share.size(factor) for factor in share.divided)
    result = share.op(*args, **kwargs)
    if isinstance(result, Tensor):
        return result * fraction
    return result[0] * fraction, *result[1:]


def _loss(call: Call, inputs: Any, outputs: list[Dims]) -> Signature:
    """The signature of a loss whose terms all count the same, or of its backward operator."""
    linear = ["grad_output"] if call.get("grad_output") is not None else []
    local = _weighted_by_share if call["reduction"] == _MEAN else None
    return Signature(inputs, outputs, linear=linear, local=local)


@rule([aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss])
@rule([aten.mse_loss_backward, aten.smooth_l1_loss_backward, aten.huber_loss_backward])
@rule(aten.binary_cross_entropy, value_check=ValueCheck("self target"))
@rule(aten.binary_cross_entropy_with_logits)
@rule([aten.binary_cross_entropy_backward, aten.soft_margin_loss_backward])
def _by_element(call: Call) -> Signature:
    return _loss(call, ["..."] * len(call.operands), ["..."])


@rule([aten.multi_margin_loss, aten.multilabel_margin_loss_forward], value_check=_BAD_TARGET)
@rule([aten.multi_margin_loss_backward, aten.multilabel_margin_loss_backward], meta=like_second)
def _by_sample(call: Call) -> Signature | None:
    if call["self"].ndim != 2 or call["target"].shape[:1] != call["self"].shape[:1]:
        return None
    inputs = [
        leading(operand.ndim, 0 if slot.name == "weight" else 1)
        for slot, operand in zip(call.slots, call.operands, strict=True)
    ]
    return _loss(call, inputs, [leading(result.ndim, 1) for result in call.results])


def _scores(call: Call) -> list[Term] | None:
    """The dimensions of the scores: those of the target, with the classes "c" among them."""
    shape, weight = call["self"].shape, call["weight"]
    place = min(len(shape) - 1, 1)
    if call["target"].shape != shape[:place] + shape[place + 1 :]:
        return None
    if weight is not None and weight.shape != (shape[place],):
        return None
    batch = numbered(len(shape) - 1)
    return [*batch[:place], "c", *batch[place:]]


def _anchor(call: Call, scores: list[Term]) -> str | None:
    """Scores with sharded classes never move, even where they are small enough to be cheap."""
    tensor = call["self"]
    is_final = fits(tensor.mesh, call.mesh)
    is_final &= not any(p.is_partial() for p in tensor.placements)
    return "self" if is_final and tensor.splits_of(scores.index("c")) else None


def _own_classes(share: Share, target: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Targets among this rank's classes, with `_SKIPPED` for all others; and which are which."""
    target = target.long()
    classes, held = share.locate("c", target)
    held = held & (target != ignored)
    return classes.masked_fill(~held, _SKIPPED), held


def _sample_weights(share: Share, given: dict[str, Any]) -> Tensor:
    """What each target counts for. It raises PyTorch's error for one that is no class."""
    target = given["target"]
    if not target.is_cpu:  # CUDA's kernel would make the scores below dense, with all classes.
        table, ignored = given["weight"], target == given["ignore_index"]
        table = given["self"].new_ones(1).expand(share.size("c")) if table is None else table
        classes = target.long().masked_fill(ignored, 0).reshape(-1)
        looked_up: Tensor = table.index_select(0, classes).view(target.shape)
        return looked_up.masked_fill(ignored, 0)
    scores = given["self"].new_full((), -1).expand(target.numel(), share.size("c"))
    weights, _ = aten.nll_loss_forward(
        scores, target.reshape(-1), given["weight"], _NONE, given["ignore_index"]
    )
    found: Tensor = weights.view(target.shape)
    return found


@rule([aten.nll_loss_forward, aten.nll_loss2d_forward], value_check=_BAD_TARGET)
def _likelihood(call: Call) -> Signature | None:
    if (scores := _scores(call)) is None:
        return None
    reduction, dtype = call["reduction"], call["self"].dtype
    batch, wide = range(call["target"].ndim), summation_dtype(dtype)
    # A rank that has all the targets can count them without asking the others.
    sees_all = not call["target"].splits
    counts_together = reduction == _MEAN and not sees_all

    def likelihood(share: Share, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        given = call.named(args, kwargs)
        tensor, target, weights = given["self"], given["target"], _sample_weights(share, given)
        count = weights.sum(dtype=wide)
        for dim in batch:
            if sees_all and share.is_divided(dim):
                own = share.indices(dim, target.device)
                target, weights = target.index_select(dim, own), weights.index_select(dim, own)
        classes, held = _own_classes(share, target, given["ignore_index"])
        if tensor.numel() == 0:
            losses = torch.zeros_like(weights)
        else:
            losses = share.op(tensor, classes, None, _NONE, _SKIPPED)[0] * weights
        if reduction == _MEAN:
            count = share.all_reduce(count, "sum", *batch) if counts_together else count
            return (losses.sum(dtype=wide) / count).to(dtype), count.to(dtype)
        if reduction == _NONE and batch:
            return losses, losses.new_zeros(())
        return losses.sum(), (weights * held).sum()

    target = leading(len(batch), 0 if sees_all else len(batch))
    return Signature(
        {"self": scores, "target": target, "weight": "_"},
        [batch if reduction == _NONE else (), ()],
        reduce=("sum", None if reduction == _MEAN else "sum"),
        local=likelihood,
        when=["c", *batch],
        communicates=counts_together,
        anchor=_anchor(call, scores),
    )


@rule([aten.nll_loss_backward, aten.nll_loss2d_backward])
def _likelihood_backward(call: Call) -> Signature | None:
    if (scores := _scores(call)) is None:
        return None

    def backward(share: Share, *args: Any, **kwargs: Any) -> Any:
        given = call.named(args, kwargs)
        if given["self"].numel() == 0:
            return given["self"].new_empty(share.shape)
        classes, _ = _own_classes(share, given["target"], given["ignore_index"])
        return share.op(**given | {"target": classes, "ignore_index": _SKIPPED})

    batch = range(call["target"].ndim)
    inputs: dict[str, Dims] = {"self": scores, "target": batch, "weight": "c", "total_weight": ()}
    inputs["grad_output"] = batch if call["reduction"] == _NONE else ()
    unread = ["self"] if call["reduction"] == _MEAN else ["self", "total_weight"]
    return Signature(
        inputs,
        [scores],
        linear="grad_output",
        unread=unread,
        anchor=_anchor(call, scores),
        local=backward,
        when="c",
    )


def _alignment_results(
    scores: Tensor, targets: Tensor, _: Any, lengths: Any, *__: Any
) -> tuple[Tensor, Tensor]:
    """The losses, and a table for the backward pass that has room for the longest target."""
    steps, batch, _ = scores.shape
    longest = targets.size(1) if isinstance(lengths, Tensor) else max(lengths)
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * longest + 1)


_BAD_SEQUENCES = ValueCheck("targets input_lengths target_lengths")


@rule(aten._ctc_loss, meta=_alignment_results, value_check=_BAD_SEQUENCES)
@rule(aten._ctc_loss_backward, meta=like_second)
def _alignment(call: Call) -> Signature | None:
    batch, names = call["log_probs"].shape[1], ("input_lengths", "target_lengths")
    listed = [name for name in names if isinstance(call[name], list | tuple)]
    shapes = [(len(call[name]),) if name in listed else call[name].shape for name in names]
    # Targets that are joined into one vector cannot be cut without reading their lengths.
    if any(shape != (batch,) for shape in (*shapes, call["targets"].shape[:-1])):
        return None

    def own_lengths(share: Share) -> dict[str, list[int]]:
        runs = share.positions("b")
        assert isinstance(runs, tuple) or not listed, "a list has fixed the size of the batch"
        return {name: [n for a, b in runs for n in call[name][a:b]] for name in listed}  # type: ignore[union-attr]

    def padded(share: Share, *args: Any) -> tuple[Tensor, Tensor]:
        losses, table = share.op(*args)
        room = call.results[1].shape[2] - table.size(2)
        return losses, torch.constant_pad_nd(table, [0, room], -math.inf)

    inputs = dict.fromkeys(("grad", "neg_log_likelihood", *names), "b")
    inputs |= {"log_probs": "_ b _", "targets": "b _", "log_alpha": "b _ _"}
    if call.op.overloadpacket is aten._ctc_loss:
        return Signature(inputs, ["b", "b _ _"], arguments=own_lengths, local=padded)
    return Signature(inputs, ["_ b _"], linear="grad", arguments=own_lengths)
