"""Accelerate for a sharded model. The ranks act as one process, whose batch is a DTensor."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

import funcol
from dtensor import checkpoint
from dtensor._api.replicas import share_generators
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import root_of
from dtensor._tensor import DTensor
from dtensor.huggingface._libraries import require
from dtensor.huggingface._meshes import DATA_DIMS, MESH, dealt, rows_of, sequence_of, whole_tensor
from dtensor.huggingface._sharding import found_in

accelerate = require("accelerate")
_Base: Any = accelerate.Accelerator
_Loader: Any = accelerate.data_loader.DataLoaderShard
_apply = accelerate.utils.recursively_apply


class Meshes(NamedTuple):
    """That of all of a model's ranks, and those that split a batch's rows and its tokens."""

    everyone: DeviceMesh | None = None
    rows: DeviceMesh | None = None
    sequence: DeviceMesh | None = None


def meshes_of(model: nn.Module) -> Meshes:
    sharded: list[Any] = [x for x in model.parameters() if isinstance(x, DTensor)]
    size = funcol.get_world_size() if funcol.is_initialized() else 1
    loaded_on = found_in(model, MESH)
    whole = loaded_on or (root_of(sharded[0].device_mesh) if sharded else None)
    if (whole.size() if whole else 1) != size:
        raise ShardingError(
            f"The job has {size} ranks, but the model lies on {whole or 'each by itself'}. Load it "
            "with dtensor.huggingface.from_pretrained, on a mesh of all ranks."
        )
    if size > 1 and funcol.is_simulating():
        raise ShardingError(
            "Accelerate keeps one state in a process, which simulated ranks would share. Start "
            "the ranks with torchrun or funcol.spawn."
        )
    if loaded_on is not None:
        return Meshes(whole, rows_of(loaded_on), sequence_of(loaded_on))
    names = [name for name in DATA_DIMS if whole and name in (whole.mesh_dim_names or ())]
    units = (x._data_mesh for x in sharded if x._data_mesh is not None)
    return Meshes(whole, whole[names] if whole and names else next(units, None))


def whole(values: Any) -> Any:
    return _apply(whole_tensor, values)


class _DealingLoader(_Loader):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        return (dealt(batch, *self.batch_meshes) for batch in super().__iter__())


class Accelerator(_Base):  # type: ignore[misc]
    """Accelerate's `Accelerator`, for a loop that trains a sharded model as one process would.

    Prepare the model before the data loaders, or in the same call. It is not wrapped in DDP. A
    loader's batch size counts for each data-parallel replica: every rank loads the batch of all of
    them, and keeps its rows of it as a DTensor. So losses are those of the whole batch, and
    `gather`, `gather_for_metrics` and `reduce` only make DTensors whole.

    Args:
        *args: Accelerate's.
        **kwargs: Accelerate's.

    Raises:
        ImportError: Accelerate is missing or too old.
        ShardingError: In `prepare`, if the model does not lie on all ranks, or they are simulated.
    """

    _meshes: Meshes | None = None
    _deals = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # With no accelerator and no `cpu`, every rank would take itself for the main one.
        if not torch.accelerator.is_available():
            kwargs.setdefault("cpu", True)
        super().__init__(*args, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's, for objects in any order.

        Args:
            *args: Models, optimizers, data loaders and schedulers.
            **kwargs: Accelerate's.
        """
        for model in (arg for arg in args if isinstance(arg, nn.Module)):
            self._meshes = meshes_of(model)
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Give a model mixed precision, and leave it where it lies.

        Args:
            model: A sharded model, or in one process any.
            device_placement: Whether to move a model that is not sharded.
            evaluation_mode: It changes nothing.
        """
        self._meshes = meshes_of(model)
        moves = device_placement if self._meshes.everyone is None else False
        return super().prepare_model(model, moves, evaluation_mode=True)

    def prepare_data_loader(
        self,
        data_loader: Any,
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
    ) -> Any:
        """Make a loader give the batches of all replicas together.

        Args:
            data_loader: The same on every rank.
            device_placement: Whether to move its batches to the device.
            slice_fn_for_dispatch: It changes nothing.

        Raises:
            ShardingError: No model has been prepared, or the loader has no batch size to multiply.
        """
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)
        if self._meshes is None:
            raise ShardingError("A loader needs its model's mesh. Prepare the model first.")
        everyone, data, _ = self._meshes
        if everyone is not None:
            share_generators(everyone)  # They shuffle.
        settings = self.dataloader_config
        prepared = accelerate.data_loader.prepare_data_loader(
            _widened(data_loader, 1 if data is None or self.split_batches else data.size()),
            self.device,
            num_processes=1,
            process_index=0,
            put_on_device=self.device_placement if device_placement is None else device_placement,
            dispatch_batches=False,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
            use_stateful_dataloader=settings.use_stateful_dataloader,
        )
        prepared._is_accelerate_prepared = True
        self._dataloaders.append(prepared)
        return self._dealing(prepared)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A loader that begins later, for resuming.

        Args:
            dataloader: A prepared loader.
            num_batches: How many to leave out.
        """
        return self._dealing(super().skip_first_batches(dataloader, num_batches))

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Make a scheduler step once with its optimizer, as in one process.

        Args:
            scheduler: One of a prepared optimizer.
        """
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # Otherwise it steps once for each rank.
        return prepared

    def gather(self, tensor: Any) -> Any:
        """The values with each DTensor whole. A plain tensor is the whole batch's already.

        Args:
            tensor: Tensors, in any nesting.
        """
        return whole(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, cut to the samples of an epoch's last batch.

        Args:
            input_data: Tensors, in any nesting; or other objects, which are returned as they are.
            use_gather_object: It changes nothing.
        """
        try:
            _apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            return whole(input_data)
        return super().gather_for_metrics(input_data)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """As `gather`: the ranks' rows have one length.

        Args:
            tensor: Tensors, in any nesting.
            *args: They change nothing.
            **kwargs: Nor do these.
        """
        return whole(tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """As `gather`: a value that comes from a batch is the whole batch's.

        Args:
            tensor: Tensors, in any nesting.
            reduction: It changes nothing.
            scale: A factor.
        """
        return _apply(lambda x: x * scale, whole(tensor))

    def save_state(self, output_dir: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Save all that has been prepared or registered, and the generators. All ranks call.

        Args:
            output_dir: The folder. It loads on any mesh.
            **kwargs: They change nothing.
        """
        checkpoint.save(self._state(), output_dir)
        return output_dir

    def load_state(self, input_dir: str | os.PathLike[str], **kwargs: Any) -> None:
        """Restore what `save_state` has saved.

        Args:
            input_dir: The folder.
            **kwargs: They change nothing.
        """
        checkpoint.load(state := self._state(), input_dir)
        self.step = state["step"]
        for loader, epoch in zip(self._dataloaders, state["epochs"].values(), strict=True):
            loader.set_epoch(epoch)

    def _state(self) -> dict[str, Any]:
        generators = {"cpu": torch.default_generator}
        if self.device.type == "cuda":
            generators["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        return {
            "models": self._models,
            "optimizers": [each.optimizer for each in self._optimizers],
            "others": [*self._schedulers, *self._custom_objects, *filter(None, [self.scaler])],
            "epochs": {str(at): each.iteration for at, each in enumerate(self._dataloaders)},
            "generators": generators,
            "step": self.step,
        }

    def _dealing(self, loader: Any) -> Any:
        if self._deals and self._meshes is not None:
            # A loader answers for `__class__` itself.
            object.__dict__["__class__"].__set__(loader, _DealingLoader)
            loader.batch_meshes = self._meshes.rows, self._meshes.sequence
        return loader


def _widened(loader: "DataLoader[Any]", replicas: int) -> "DataLoader[Any]":
    """A copy of `loader` whose batches are that many times as large."""
    if replicas == 1:
        return loader
    if not isinstance(batches := loader.batch_sampler, BatchSampler):
        raise ShardingError(
            "The loader makes batches in a way of its own, so their size cannot count for each "
            "replica. Give it batch_size=, or set split_batches to split its batches as they are."
        )
    wide, size = copy.copy(loader), batches.batch_size * replicas
    fields: Mapping[str, Any] = {"batch_sampler": copy.copy(batches), "batch_size": size}
    fields["batch_sampler"].batch_size = size
    vars(wide).update(fields)  # A loader refuses to have these set.
    return wide
