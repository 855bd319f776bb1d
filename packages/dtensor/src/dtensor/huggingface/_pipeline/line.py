"""Running a pass with the ranks at this one's place in the other stages."""

import contextlib
import functools
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

import funcol
from dtensor._api.replicas import has_peers
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._moves.control import Control
from dtensor._runtime.labels import born
from dtensor._tensor import DTensor
from dtensor.huggingface._pipeline.batches import tokens_of
from dtensor.huggingface._pipeline.parameters import Held, Parameters
from dtensor.huggingface._pipeline.passes import Job, Pass
from dtensor.huggingface._pipeline.stage import Stage
from funcol._internals import CHAIN_TAG, chained


class Outcome(NamedTuple):
    """It is the same on all stages."""

    outputs: dict[str, Tensor]
    grads: list[DTensor | None]
    """Of the parameters that need one."""
    routing: Tensor | None
    has_drawn: bool


@final
class Line:
    def __init__(self, mesh: DeviceMesh, stage: Stage, parameters: Parameters) -> None:
        self.mesh, self._stage, self._parameters = mesh, stage, parameters

    def run(self, job: Job, held: list[Held]) -> Outcome:
        device, ranks = torch.empty(0, device=self.mesh.device_type).device, self.mesh.ranks
        work, is_real = Pass(self._stage, job, device), has_peers(self.mesh)
        with (
            chained(ranks, device) if is_real else contextlib.nullcontext() as group,
            self._parameters.in_use(held, functools.partial(_zeros, job)) as used,
        ):
            with self._stage.entered():
                work.run(group) if is_real else work.rehearse()
            outputs, routing = work.merged(), None
            if job.balance is not None:
                routing = sum(work.routing, torch.zeros(2, job.balance.experts, device=device))
            forms = {name: (value.shape, value.dtype) for name, value in outputs.items()}
            reached = [x is not None and x.grad is not None for x in used]
            reports = [(forms, reached, self._stage.has_drawn)]
            if is_real:
                reports = Control("ending a pipeline", ranks, tag=CHAIN_TAG).values(reports[0])
                outputs = {
                    name: self._from_the_last(outputs.get(name), *form, device)
                    for name, form in reports[-1][0].items()
                }
                if routing is not None:
                    routing = funcol.wait_tensor(
                        funcol.all_reduce(routing, "sum", ranks, CHAIN_TAG)
                    )
        with torch.no_grad():
            grads = [
                self._parameters.gradient(each, used[at], ranks)
                if any(report[1][at] for report in reports)
                else None
                for at, each in enumerate(held)
                if each.tensor.requires_grad
            ]
        outputs = outputs if outputs or is_real else {"loss": torch.zeros((), device=device)}
        return Outcome(outputs, grads, routing, any(has_drawn for *_, has_drawn in reports))

    def _from_the_last(self, value: Tensor | None, shape: Any, dtype: Any, device: Any) -> Tensor:
        value = torch.empty(shape, dtype=dtype, device=device) if value is None else value
        ranks = self.mesh.ranks
        return funcol.wait_tensor(funcol.broadcast(value, len(ranks) - 1, ranks, CHAIN_TAG))


def _zeros(job: Job, parameter: Tensor) -> Tensor:
    """What stands for another stage's parameter outside the blocks. It takes no memory."""
    tokens = tokens_of(job.microbatches[0].inputs)
    dtype = job.dtype if parameter.is_floating_point() else parameter.dtype
    zeros = torch.zeros((), dtype=dtype, device=tokens.device).expand(parameter.shape)
    if not isinstance(tokens, DTensor):
        return zeros
    return born(DTensor._wrap(zeros, Layout.like(zeros, tokens.device_mesh)))
