"""Transformers' `Trainer`, on the `Accelerator` that makes the ranks act as one process."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtensor import checkpoint
from dtensor._errors import ShardingError
from dtensor.huggingface._accelerator import Accelerator, meshes_of, whole
from dtensor.huggingface._libraries import require
from dtensor.huggingface._meshes import dealt
from dtensor.huggingface._pipeline.batches import require_division, tokens_of
from dtensor.huggingface._saving import has_adapters, save_pretrained
from dtensor.huggingface._sharding import PIPELINE, found_in

transformers = require("transformers")
_Base: Any = transformers.Trainer

_STATE = "sharded_state"  # The folder, in a checkpoint, of the optimizer and the scheduler.
_BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_OTHER_SHARDING = ("fsdp", "deepspeed", "parallelism_config")


class Trainer(_Base):  # type: ignore[misc]
    """Transformers' `Trainer` for a sharded model, with or without PEFT's adapters.

    It gives the losses, metrics and weights of one process whose batch is `per_device_*_batch_size`
    times the number of data-parallel replicas, which are the ranks along "dp" and "ep". A
    checkpoint resumes on any mesh. All ranks call `train`, `evaluate`, `predict` and `save_model`.

    Args:
        model: From `from_pretrained`, or sharded in another way over all ranks.
        args: Transformers' `TrainingArguments`.
        *others: Transformers'.
        **options: Transformers'.

    Raises:
        ImportError: Transformers or Accelerate is missing or too old.
        ShardingError: There is no model, it does not lie on all ranks, they are simulated,
            `args` asks for sharding of another kind, or a pipeline cannot divide the batch.
    """

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **options: Any) -> None:
        if model is None:
            raise ShardingError("Trainer needs the mesh of a model. Pass model=, not model_init=.")
        self._meshes = everyone, *_ = meshes_of(model)
        self._pipeline = found_in(model, PIPELINE)
        args = args or transformers.TrainingArguments(output_dir="tmp_trainer")
        for name in _OTHER_SHARDING:
            if getattr(args, name, None):
                raise ShardingError(f"The model's mesh says how it is sharded. Leave out {name}=.")
        if everyone and getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
            raise ShardingError(
                "'batch_rebalance' gives each rank a batch of its own, but the ranks act as one "
                "process. Set train_sampling_strategy='group_by_length'."
            )
        if everyone is not None and everyone.device_type == "cpu" and not args.use_cpu:
            # Otherwise every rank would take itself for the main one.
            args.use_cpu, args.dataloader_pin_memory = True, False
            vars(args).pop("_setup_devices", None)
            _ = args.device
        args.average_tokens_across_devices = False  # Each rank counts those of the whole batch.
        super().__init__(model, args, *others, **options)
        if self._pipeline is not None and self._pipeline.microbatches:
            rows = args.per_device_train_batch_size * self._replicas()
            require_division(rows, self._pipeline.microbatches)

    def create_accelerator_and_postprocess(self) -> None:
        """Make the accelerator one of ours."""
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        accelerator.__class__ = Accelerator
        accelerator._meshes, accelerator._deals = self._meshes, False
        self.gather_function = accelerator.gather_for_metrics

    def get_total_train_batch_size(self, args: Any) -> int:
        """The samples of one step of the optimizer, over all replicas.

        Args:
            args: The `TrainingArguments`.
        """
        return int(self._train_batch_size * args.gradient_accumulation_steps * self._replicas())

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, **options: Any
    ) -> Any:
        """Transformers' loss of the whole batch, as a plain tensor.

        Args:
            model: The model.
            inputs: The batch.
            return_outputs: Whether to return the model's outputs too, which may be DTensors.
            **options: Transformers'.
        """
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        return (whole(loss), outputs) if return_outputs else whole(loss)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Transformers' step. Its loss is plain, whatever a subclass's `compute_loss` returns.

        Args:
            *args: Transformers'.
            **kwargs: Transformers'.
        """
        return whole(super().training_step(*args, **kwargs))

    def floating_point_ops(self, inputs: Any) -> float:
        """This rank's share of a batch's operations, since the ranks' are added up.

        Args:
            inputs: The batch.
        """
        return float(super().floating_point_ops(inputs) / self.args.world_size)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the model, or its adapters, and its tokenizer as Transformers does. All ranks call.

        Args:
            output_dir: The folder; by default that of the `TrainingArguments`.
            _internal_call: Transformers sets it for a checkpoint, which it pushes by itself.
        """
        folder = Path(output_dir or self.args.output_dir)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        save_pretrained(model, None, folder)
        if self.args.should_save:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            torch.save(self.args, folder / transformers.trainer.TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Transformers' loop, which weighs a batch's loss by the samples of all replicas.

        Args:
            *args: Transformers'.
            **kwargs: Transformers'.
        """
        with self._whole_batches():
            return super().evaluation_loop(*args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._whole_batches():
            return super()._get_train_sampler(*args, **kwargs)

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._whole_batches():
            return super()._get_eval_sampler(*args, **kwargs)

    @contextlib.contextmanager
    def _whole_batches(self) -> Iterator[None]:
        settings: Any = vars(self.args)
        sizes = {name: settings[name] for name in _BATCH_SIZES}
        settings.update({name: size * self._replicas() for name, size in sizes.items()})
        try:
            yield
        finally:
            settings.update(sizes)

    def _replicas(self) -> int:
        data = self._meshes.rows
        return 1 if data is None or self.accelerator.split_batches else data.size()

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = dealt(super()._prepare_inputs(inputs), self._meshes.rows, self._meshes.sequence)
        wanted = self._pipeline and self._pipeline.microbatches
        if wanted and (tokens := tokens_of(inputs)) is not None and len(tokens) % wanted:
            inputs["microbatches"] = math.gcd(len(tokens), wanted)  # The last batch of an epoch.
        return inputs

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        inner = loader.base_dataloader
        if isinstance(seed := inner.worker_init_fn, functools.partial):
            inner.worker_init_fn = functools.partial(seed, rank=0)  # All ranks load one batch.
        return loader

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if has_adapters(self.model):  # They are small, so PEFT may read them whole.
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            checkpoint.load_safetensors(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()  # A rank may be about to resume from it.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoint.save(self._training_state(), os.path.join(output_dir, _STATE))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is not None and os.path.isdir(state := os.path.join(folder, _STATE)):
            checkpoint.load(self._training_state(), state)
        else:  # Transformers' own, whose whole moments are cut at the next step.
            super()._load_optimizer_and_scheduler(folder)

    def _training_state(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.optimizer, "scheduler": self.lr_scheduler}

    def _load_rng_state(self, folder: str | None) -> None:
        """The ranks' generators are in one state, so the first one's serves on any mesh."""
        files = [] if folder is None else sorted(Path(folder).glob("rng_state*.pth"))
        if not files:
            return
        with transformers.trainer_pt_utils.safe_globals():
            states = torch.load(files[0], weights_only=True)
        transformers.trainer.random.setstate(states["python"])
        transformers.trainer.np.random.set_state(states["numpy"])
        torch.set_rng_state(states["cpu"])
        if "cuda" in states and self.args.device.type == "cuda":
            own = states["cuda"]
            torch.cuda.set_rng_state(own[0] if isinstance(own, list) else own)
