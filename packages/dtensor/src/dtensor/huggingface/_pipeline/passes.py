"""One pass of a batch through the stages, under a schedule of PyTorch's.

Only a rank's own part of the hidden states travels, to the rank at its place in the next stage.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor, nn

from dtensor._conversion import boundary
from dtensor._layout.layout import Layout
from dtensor._tensor import DTensor
from dtensor.huggingface._pipeline.balancing import Balance, WithTerm
from dtensor.huggingface._pipeline.batches import Microbatch, tokens_of
from dtensor.huggingface._pipeline.cutting import Handover
from dtensor.huggingface._pipeline.stage import Stage


class Job(NamedTuple):
    """What a pass is to do. With gradients on, it differentiates the model's loss."""

    microbatches: list[Microbatch]
    seed: int
    dtype: torch.dtype
    autocast: torch.dtype | None
    balance: Balance | None
    slopes: Tensor | None = None
    """Those of the auxiliary loss, which is then differentiated too."""
    cotangents: Mapping[str, Tensor] | None = None
    """Those of the outputs, to differentiate in the place of the model's loss."""
    has_outputs: bool = True


@final
class Pass(nn.Module):
    """What the schedule calls for each micro-batch, in their order."""

    stage: Stage

    def __init__(self, stage: Stage, job: Job, device: torch.device) -> None:
        super().__init__()
        vars(self)["stage"] = stage  # As a child, the schedule would look for its parameters.
        self.job, self.device, self.trains = job, device, torch.is_grad_enabled()
        self.routing: list[Tensor] = []
        """The sums for the auxiliary loss, of each micro-batch."""
        self._outputs: list[dict[str, Tensor]] = []
        self._tokens, self._called = tokens_of(job.microbatches[0].inputs), 0

    def run(self, group: Any) -> None:
        from torch.distributed import pipelining  # It takes a second.

        index, stages = self.stage.index, len(self.stage.cut.blocks)
        count, given, made = len(self.job.microbatches), self._blank(index), self._blank(index + 1)
        stage = pipelining.PipelineStage(self, index, stages, self.device, given, made, group=group)
        can_alternate = self.trains and count >= stages
        kind = pipelining.Schedule1F1B if can_alternate else pipelining.ScheduleGPipe
        schedule = kind(stage, count, _its_own_loss if self.trains else None, scale_grads=False)
        # The schedule wants tensors to divide, but each stage has the batch already.
        nothing = torch.zeros(count, device=self.device)
        # The backward passes run in here too.
        with torch.autocast(self.device.type, enabled=False), _unwrapping():
            schedule.step(*([] if index else [nothing]), target=nothing, return_outputs=False)

    def rehearse(self) -> None:
        """For a prediction, which has no peers: hold as many micro-batches at once as 1F1B does."""
        index, waiting = self.stage.index, collections.deque[Tensor]()
        most = len(self.stage.cut.blocks) - index
        # The schedule has a buffer for each message that it will receive.
        received = [self._blank(index) for _ in self.job.microbatches]
        grads = [self._blank(index + 1).detach() for _ in received if self.trains]
        with torch.autocast(self.device.type, enabled=False):
            for given in received:
                waiting.append(self(given))
                while waiting and (len(waiting) == most or given is received[-1]):
                    if (result := waiting.popleft()).requires_grad:
                        result.backward(grads[0])
                    for each in received:
                        each.grad = None

    def forward(self, given: Tensor) -> Tensor:
        job, index, number = self.job, self.stage.index, self._called
        microbatch, self._called = job.microbatches[number], number + 1
        received = given.clone() if index else None  # The model may write to it.
        if received is not None and (layout := self._layout(index)) is not None:
            received = boundary.from_local(received, layout)
        seed, kind = hash((job.seed, number)), self.device.type
        with torch.autocast(kind, job.autocast, job.autocast is not None, cache_enabled=False):
            result, routers = self.stage(received, seed, microbatch.inputs, job.balance is not None)
        sent = self._objective(result, microbatch) if self.stage.is_last else self._part_of(result)
        if job.balance is not None and routers:
            sums = job.balance.sums(routers, microbatch.inputs.get("attention_mask"))
            self.routing.append(sums.detach())
            if job.slopes is not None:
                sent = WithTerm.apply(sent, job.slopes @ sums[1])
        return sent

    def _part_of(self, hidden: Tensor) -> Any:
        following = self.stage.index + 1
        hidden = hidden.to(self._dtype(following))
        if (layout := self._layout(following)) is None:
            return boundary.as_plain(hidden)
        return boundary.copy_to_local(boundary.as_sharded(hidden, layout), layout)

    def _objective(self, output: Any, microbatch: Microbatch) -> Tensor:
        tensors = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        total = torch.zeros((), device=self.device)
        if self.job.cotangents is not None:
            for name, value in tensors.items():
                given = self.job.cotangents.get(name)
                weights = 0 if given is None else given[microbatch.rows]
                total = total + (boundary.as_plain(value) * weights).sum()
        elif self.job.has_outputs:
            kept = {
                n: boundary.as_plain(tensors[n]) for n in (["loss"] if self.trains else tensors)
            }
            if (share := microbatch.share) is not None:  # The mean over no label is NaN.
                weighted = kept["loss"] * share.to(kept["loss"].dtype)
                kept["loss"] = torch.where(share == 0, 0, weighted)
            self._outputs.append({name: value.detach() for name, value in kept.items()})
            total = total + kept.get("loss", 0)
        return total

    def merged(self) -> dict[str, Tensor]:
        """The whole batch's outputs, which the last stage has."""
        outputs, self._outputs = self._outputs, []
        columns = {name: [each[name] for each in outputs] for name in next(iter(outputs), ())}
        return {
            name: torch.stack(parts).sum(0) if name == "loss" else torch.cat(parts)
            for name, parts in columns.items()
        }

    def _handover(self, stage: int) -> Handover:
        return self.stage.cut.handovers[self.stage.cut.blocks[stage][0] - 1]

    def _dtype(self, stage: int) -> torch.dtype:
        return self._handover(stage).dtype or self.job.dtype

    def _shape(self, stage: int) -> Sequence[int]:
        return (*self._tokens.shape[:2], *self._handover(stage).features)

    def _layout(self, stage: int) -> Layout | None:
        """How the hidden states lie as they enter a stage: as the tokens do."""
        if not isinstance(self._tokens, DTensor):
            return None
        like, shape, dtype = self._tokens._layout, self._shape(stage), self._dtype(stage)
        return Layout.of(like.mesh, like.placements, shape, dtype, order=like.order)

    def _blank(self, stage: int) -> Tensor:
        """A tensor like that which enters a stage, or after the last one like the loss."""
        if stage in (0, len(self.stage.cut.blocks)):
            return torch.zeros([] if stage else [1], device=self.device)
        layout, dtype = self._layout(stage), self._dtype(stage)
        shape = layout.local_shape(layout.mesh._own_coordinate()) if layout else self._shape(stage)
        return torch.empty(shape, dtype=dtype, device=self.device, requires_grad=self.trains)


def _its_own_loss(loss: Tensor, target: Tensor) -> Tensor:
    return loss.clone()  # The schedule detaches the stage's result in place.


@contextlib.contextmanager
def _unwrapping() -> Iterator[None]:
    """PyTorch hides a stage's error behind a `RuntimeError` that lists its arguments."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is RuntimeError and error.__cause__ and "ailed to run" in str(error):
            raise error.__cause__ from error.__cause__.__cause__
        raise
