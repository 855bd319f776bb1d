"""The `forward` of a model in stages. To its caller it is one model's, on every rank.

A schedule interleaves the forward and backward passes, so a call with labels runs both, and the
loss's `backward` only hands the gradients over.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, final

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import funcol
from dtensor._api.replicas import has_peers
from dtensor._conversion import boundary
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._moves.control import Control, digest
from dtensor._moves.runs import Run, refuse_capture
from dtensor._rng.generators import fresh_seed
from dtensor._tensor import DTensor
from dtensor.huggingface._pipeline.balancing import SWITCH, Balance, balance_of
from dtensor.huggingface._pipeline.batches import Batch, check_count, keywords
from dtensor.huggingface._pipeline.cutting import cut
from dtensor.huggingface._pipeline.line import Line
from dtensor.huggingface._pipeline.parameters import Held, Parameters
from dtensor.huggingface._pipeline.passes import Job
from dtensor.huggingface._pipeline.stage import Stage, refuse_a_part, state_of
from subclass_core import skip_dynamo

_Gradients = list[DTensor | None]


@final
class Pipeline:
    """Making one cuts the model. Then shard `stage` on `mesh`, and call `install`."""

    def __init__(
        self, model: Any, mesh: DeviceMesh, microbatches: int | None, dtype: torch.dtype | None
    ) -> None:
        check_count(microbatches)
        self.model, self.microbatches = model, microbatches
        self._dtype, self._everyone = dtype, mesh
        names, index = mesh.mesh_dim_names or (), mesh.get_local_rank("pp")
        others = [dim for dim, name in enumerate(names) if name != "pp"]
        line = mesh["pp"]
        stages = [mesh.ranks_along(mesh.coordinate_of(rank) or (), others) for rank in line.ranks]
        shape, kept = tuple(mesh.shape[m] for m in others), tuple(names[m] for m in others)
        # A sub-mesh would not do: its tensors count as replicated along "pp".
        self.mesh = rebuild_mesh(mesh.device_type, stages[index], shape or (1,), kept or ("dp",))
        self.stage = Stage(model, cut(model, len(stages)), index, mesh.device_type)
        self._parameters = Parameters(model, self.stage.cut, stages, self.mesh)
        self._line = Line(line, self.stage, self._parameters)

    def install(self) -> None:
        self._parameters.settle()
        self.__signature__ = inspect.signature(self.model.forward)  # `Trainer` reads it.
        self.model.forward = self
        blocks = self.model.get_submodule(self.stage.cut.path)
        inside = {self.model, *blocks.modules()} - set(blocks)
        for module in self.model.modules():
            if module not in inside and any(True for _ in module.parameters()):
                module.register_forward_pre_hook(refuse_a_part, prepend=True)

    @skip_dynamo
    def __call__(self, *args: Any, microbatches: int | None = None, **kwargs: Any) -> Any:
        refuse_capture("It runs a pipeline.")
        held, as_dict = self._parameters.settle(), kwargs.pop("return_dict", None)
        trained = [each.tensor for each in held if each.tensor.requires_grad]
        trains = bool(trained) and torch.is_grad_enabled()
        job = self._job(args, kwargs, microbatches, trains)
        is_eager, balance = trains and "labels" in job.microbatches[0].inputs, job.balance
        if is_eager and balance is not None:
            with torch.no_grad():
                routing: Any = self._line.run(job._replace(has_outputs=False), held).routing
            job = job._replace(slopes=balance.coefficient * balance.slopes(routing))
        with torch.set_grad_enabled(is_eager):
            outputs, grads, routing, has_drawn = self._line.run(job, held)
        for generator in self.stage.generators() if has_drawn else ():
            fresh_seed(generator)
        if balance is not None:
            job = job._replace(slopes=(slopes := balance.slopes(routing)))
            outputs["aux_loss"] = (slopes * routing[1]).sum()
            if "loss" in outputs:
                outputs["loss"] = outputs["loss"] + balance.coefficient * outputs["aux_loss"]
        if trains:
            finish = _scaling(grads) if is_eager else functools.partial(self._again, job, held)
            outputs = dict(zip(outputs, _Linked.apply(outputs, finish, *trained), strict=True))
        output = self.stage.cut.output_class(**outputs)
        as_dict = self.model.config.return_dict if as_dict is None else as_dict
        return output if as_dict else output.to_tuple()

    @functools.cached_property
    def _balance(self) -> Balance:
        return balance_of(self.model)

    def _job(self, args: Any, kwargs: Any, wanted: int | None, trains: bool) -> Job:
        """Divide the batch. What is wrong with it on any rank raises on all."""
        is_real, kind = has_peers(self._everyone), self.mesh.device_type
        if is_real and funcol.is_simulating():
            raise ShardingError(
                "PyTorch's schedules need a process group, which simulated ranks lack. Start the "
                "ranks of a pipeline with torchrun or funcol.spawn."
            )
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        problem, count, balance, dtype = "", 0, None, self._dtype or self.model.dtype
        try:
            inputs = keywords(self.model, args, kwargs)
            if trains and "labels" in inputs and torch.float16 in (autocast, dtype):
                raise ShardingError(
                    "A pipeline's backward pass runs before the loss can be scaled, so float16 "
                    "would lose small gradients. Compute in bfloat16."
                )
            if inputs.get(SWITCH, getattr(self.model.config.get_text_config(), SWITCH, False)):
                inputs[SWITCH], balance = False, self._balance
            batch = Batch.of(inputs, self.mesh)
            wanted = self.microbatches if wanted is None else wanted
            count = batch.parts(wanted, self._line.mesh.size(), trains)
        except ShardingError as error:
            problem = str(error)
        run = Run.REAL if is_real else Run.PREDICTED
        everyone = Control("starting a pipeline", self._everyone.ranks, run)
        failed, most, least = everyone.most(bool(problem), count, -count)
        if failed:
            raise ShardingError(
                next(filter(None, everyone.values(problem))) if is_real else problem
            )
        if most != -least:
            raise ShardingError(
                f"The ranks' batches give from {-least} to {most} micro-batches. Give them equally "
                "many rows, pass microbatches=, or make them one with distribute_batch."
            )
        seed = self._agree(everyone, batch, trains) if is_real else 0
        return Job(batch.divided(count, self.stage.cut), seed, dtype, autocast, balance)

    def _agree(self, everyone: Control, batch: Batch, trains: bool) -> int:
        """The first stage's seed. Nothing is drawn for it, since the model may draw nothing."""
        tensors = {name: x for name, x in sorted(batch.inputs.items()) if isinstance(x, Tensor)}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        exact = (x for x in tensors.values() if not x.is_floating_point())
        seed = state_of(self.stage.generators())
        line = Control("comparing the stages' batches", self._line.mesh.ranks)
        rows = line.rows(digest((shapes, trains), exact), seed)
        if everyone.most(any(row[0] != rows[0][0] for row in rows)) != [0]:
            raise ShardingError(
                "The stages of a pipeline have got different batches, or only some want gradients. "
                "Give the ranks along 'pp' the same call: a sampler must deal along 'dp' only."
            )
        return rows[0][1]

    def _again(self, job: Job, held: list[Held], given: dict[str, Tensor]) -> _Gradients:
        """A loss of the caller's is known only now, so the forward pass is repeated."""
        slopes = None if job.slopes is None else job.slopes * given.get("aux_loss", 0)
        with torch.enable_grad():
            return self._line.run(job._replace(slopes=slopes, cotangents=given), held).grads


def _scaling(grads: _Gradients) -> Callable[[dict[str, Tensor]], _Gradients]:
    def finish(given: dict[str, Tensor]) -> _Gradients:
        if not grads or given.keys() != {"loss"}:
            raise ShardingError(
                "With labels, a pipeline has the gradients of its loss alone, and hands them over "
                "once. Call backward once, or pass no labels and compute the loss yourself."
            )
        found, grads[:] = list(grads), []
        if parts := [x._local_tensor for x in found if x is not None and x._local_tensor.numel()]:
            torch._foreach_mul_(parts, given["loss"])
        return found

    return finish


class _Linked(torch.autograd.Function):
    """The outputs, as results of the parameters. `finish` has the gradients for theirs."""

    apply: ClassVar[Callable[..., Any]]

    @staticmethod
    def forward(ctx: Any, outputs: dict[str, Tensor], finish: Any, *parameters: Tensor) -> Any:
        ctx.names, ctx.finish = list(outputs), finish
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parameters)
        return tuple(outputs.values())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # It raises if one has changed since.
        pairs = zip(ctx.names, grads, strict=True)
        return None, None, *ctx.finish({n: boundary.as_plain(x) for n, x in pairs if x is not None})
