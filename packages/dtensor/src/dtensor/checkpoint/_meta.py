"""Giving memory and values to a model that was built on the meta device."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._tensor import DTensor
from dtensor.checkpoint._boxes import boxes, cut, local_part
from dtensor.checkpoint._errors import CheckpointError
from dtensor.checkpoint._tensors import allocated
from dtensor.checkpoint._torch import meta_double, unsaved_buffers


def device_of(model: nn.Module) -> str:
    """Where the plain tensors of `model` belong: with its sharded ones, or else its real ones."""
    parameters: list[Tensor] = list(model.parameters())
    sharded = [p.device_mesh.device_type for p in parameters if isinstance(p, DTensor)]
    return next(iter(sharded or [str(p.device) for p in parameters if not p.is_meta]), "cpu")


def materialize(model: nn.Module, values: list[tuple[Tensor, Tensor]]) -> None:
    """Turn each meta tensor into its partner. Ties, and an optimizer's references, stay good."""
    for old, new in values:
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        own = {"_memory", "_mirror", "_owner", "_trail", "_reduced", *vars(new)}
        vars(new).update({key: value for key, value in vars(old).items() if key not in own})
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:
            # A view or a weak reference pins the old tensor, so its owners get the new one.
            for named in (model.named_parameters, model.named_buffers):
                for path in [path for path, held in named(remove_duplicate=False) if held is old]:
                    owner, _, name = path.rpartition(".")
                    setattr(model.get_submodule(owner), name, new)


def rebuilt_buffers(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """The meta buffers that no file holds, such as rotary frequencies, each with its value."""
    found: dict[int, tuple[Tensor, Tensor]] = {}
    device = device_of(model)
    for path, module, initialize in _initializers(model, "", None):
        lost = {name: buffer for name, buffer in unsaved_buffers(module).items() if buffer.is_meta}
        if not lost:
            continue
        # What the initializer leaves unwritten differs between the two runs.
        first, second = (_initialized(module, lost, initialize, fill) for fill in (0, 1))
        for name, buffer in lost.items():
            whole = first[name]
            if whole.is_meta or whole.shape != buffer.shape or not whole.equal(second[name]):
                raise CheckpointError(
                    f"The buffer {path + name!r} is on the meta device, no file holds it "
                    "(persistent=False), and the module's reset_parameters() does not compute it. "
                    "Assign its real value before loading."
                )
            value = allocated(buffer, device=device)
            for offsets, box in boxes(value).items() if value.numel() else ():
                part = cut(local_part(value), box.local_offsets, box.sizes)
                part.copy_(cut(whole, offsets, box.sizes))
            found[id(buffer)] = (buffer, value)
    return list(found.values())


def _initializers(
    module: nn.Module, path: str, initialize: Any
) -> Iterator[tuple[str, nn.Module, Callable[[nn.Module], Any] | None]]:
    """Each module, with the method by which the nearest Transformers model initializes it."""
    initialize = getattr(module, "_init_weights", initialize)
    yield path, module, initialize
    for name, child in module.named_children():
        yield from _initializers(child, f"{path}{name}.", initialize)


def _initialized(
    module: nn.Module, lost: dict[str, Tensor], initialize: Any, fill: int
) -> dict[str, Any]:
    double = meta_double(module)
    for name, buffer in lost.items():
        setattr(double, name, torch.full(buffer.shape, fill, dtype=buffer.dtype, device="cpu"))
    with torch.no_grad(), torch.device("cpu"):
        if hasattr(double, "reset_parameters"):
            double.reset_parameters()  # type: ignore[operator]
        if initialize is not None:
            initialize(double)
    return {name: getattr(double, name) for name in lost}
