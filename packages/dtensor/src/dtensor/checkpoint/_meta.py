"""Giving memory and values to a model that was built on the meta device."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._conversion.boxes import cut
from dtensor._errors import CheckpointError
from dtensor._tensor import DTensor
from dtensor._torch import accumulation_hooks, gradient_hooks, set_hook_tables
from dtensor.checkpoint._tensors import allocated, parts
from dtensor.checkpoint._torch import meta_double, unsaved_buffers


def device_of(model: nn.Module) -> str:
    """Where the plain tensors of `model` belong: with its sharded ones, or else its real ones."""
    parameters: list[Tensor] = list(model.parameters())
    sharded = [p.device_mesh.device_type for p in parameters if isinstance(p, DTensor)]
    return next(iter(sharded or [str(p.device) for p in parameters if not p.is_meta]), "cpu")


def materialize(model: nn.Module, values: list[tuple[Tensor, Tensor]]) -> None:
    """Turn each meta tensor into its partner. Ties, hooks and an optimizer's references stay."""
    for old, new in values:
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        own = {"_memory", "_mirror", "_view_chain", "_reduced", *vars(new)}
        vars(new).update({key: value for key, value in vars(old).items() if key not in own})
        try:
            torch.utils.swap_tensors(old, new)
        except RuntimeError:
            # A view or a weak reference pins the old tensor, so its owners get the new one.
            for named in (model.named_parameters, model.named_buffers):
                for path in [path for path, held in named(remove_duplicate=False) if held is old]:
                    owner, _, name = path.rpartition(".")
                    setattr(model.get_submodule(owner), name, new)
        else:
            new = old
        # Even after a swap, autograd would run the hooks only for the former content.
        set_hook_tables(new, gradient_hooks(old), accumulation_hooks(old))


def rebuilt_buffers(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """The meta buffers that no file holds, such as rotary frequencies, each with its value."""
    lost = {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in model.named_modules()
        for name, buffer in unsaved_buffers(module).items()
        if buffer.is_meta
    }
    values = constants(model, lost)
    for name in lost:
        if name not in values:
            raise CheckpointError(
                f"The buffer {name!r} is on the meta device, no file holds it "
                "(persistent=False), and the module's reset_parameters() does not compute it. "
                "Assign its real value before loading."
            )
    return list({id(lost[name]): (lost[name], value) for name, value in values.items()}.values())


def constants(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The values, split as `tensors` are, of those that an initializer computes with no chance."""
    found: dict[str, Tensor] = {}
    device = device_of(model)
    # Inner modules first. An outer one may initialize a tensor of theirs.
    for path, module, initialize in reversed(list(_initializers(model, "", None))):
        under = (name for name in tensors if name.startswith(path) and name not in found)
        if not (lost := {name.removeprefix(path): tensors[name] for name in under}):
            continue
        # What the initializer draws, or leaves unwritten, differs between the two runs.
        with torch.random.fork_rng(devices=[]):
            first, second = (_initialized(module, lost, initialize, fill) for fill in (0, 1))
        for name, tensor in lost.items():
            whole = first[name]
            if not whole.is_meta and whole.shape == tensor.shape and whole.equal(second[name]):
                found[path + name] = value = allocated(tensor, device=device)
                for region, memory in parts(value):
                    memory.copy_(cut(whole.detach(), region))
    return found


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
    for name, tensor in lost.items():
        full = torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")
        owner, _, own = name.rpartition(".")
        value = nn.Parameter(full, False) if isinstance(tensor, nn.Parameter) else full
        setattr(double.get_submodule(owner), own, value)
    with torch.no_grad(), torch.device("cpu"):
        if hasattr(double, "reset_parameters"):
            double.reset_parameters()  # type: ignore[operator]
        if initialize is not None:
            initialize(double)
    return {name: attrgetter(name)(double) for name in lost}
