"""Writing a sharded model as safetensors files, one gathered tensor at a time."""

import json
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import funcol
from dtensor._layout.mesh import DeviceMesh
from dtensor._tensor import DTensor
from dtensor.checkpoint import _folder, _transformers
from dtensor.checkpoint._errors import CheckpointError
from dtensor.checkpoint._safetensors import header
from dtensor.checkpoint._sources import INDEX, SINGLE
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import as_bytes, named_tensors
from dtensor.checkpoint._torch import uncompiled

_WEIGHT_FILES = r"model(-v\d+)?(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_UNITS |= {"KI": 2**10, "MI": 2**20, "GI": 2**30, "TI": 2**40}


def save_safetensors(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "50GB",
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Write the weights, and a Transformers model's configuration, for `from_pretrained` to open.

    All ranks call, and the first one writes. No rank holds more than one whole tensor at a time.
    Earlier weights in the folder stay loadable until the new ones are complete, and its other
    files, such as a tokenizer's, are left alone.

    Args:
        model: Sharded or not. Tied weights are written once.
        folder: It is made if need be.
        max_shard_size: In bytes, or such as "5GB". A larger model becomes an indexed set of files.
        process_group: The ranks that call, as any group of `funcol`; by default all.
        no_dist: The caller saves alone.

    Raises:
        TypeError: `model` is not a module.
        CheckpointError: On every rank, if any of them failed: as when `max_shard_size` is no size,
            or a tensor is on the meta device or of a dtype that the format lacks.

    Example:
        >>> import os, torch, dtensor, funcol
        >>> from dtensor.checkpoint import load_safetensors, save_safetensors
        >>> from dtensor.parallel import ColwiseParallel, parallelize_module
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     layer = parallelize_module(torch.nn.Linear(2, 3), mesh, ColwiseParallel())
        ...     torch.nn.init.ones_(layer.bias)
        ...     save_safetensors(layer, "weights")
        >>> _ = funcol.simulate(rank, 2)
        >>> os.listdir("weights")
        ['model.safetensors']
        >>> layer = torch.nn.Linear(2, 3, device="meta")
        >>> load_safetensors(layer, "weights")
        UnmatchedKeys(missing_keys=[], unexpected_keys=[])
        >>> layer.bias.tolist()
        [1.0, 1.0, 1.0]
    """
    model = uncompiled(model)
    tensors = _distinct(model)
    team, activity = Team(process_group, no_dist), f"save to {folder}"
    with team.together(activity):
        path, groups = _folder.as_path(folder, "folder"), _grouped(tensors, max_shard_size)
        _require_values(tensors, team)
    meshes = {name: t.device_mesh for name, t in tensors.items() if isinstance(t, DTensor)}
    everyone = team.gather((list(tensors), meshes))
    if any(names != list(tensors) for names, _ in everyone):
        raise CheckpointError(f"Cannot {activity}: the ranks' models have different tensors.")
    tag = team.first(activity, lambda: _folder.unused_tag(path, lambda t: _names(len(groups), t)))
    files = dict(zip(_names(len(groups), tag) or [SINGLE], groups, strict=True))
    with _folder.staging(path, team) as staging:
        for file, group in files.items():
            with team.together(activity):
                if team.rank == 0:
                    _append(staging / file, header(group))
            for name, tensor in group.items():
                whole = _at_writer(tensor, everyone[0][1].get(name), team.ranks[0])
                with team.together(f"write {name!r} to {path / file}"):
                    if team.rank == 0 and whole.numel():
                        whole = whole.resolve_conj().resolve_neg().cpu().contiguous()
                        _append(staging / file, as_bytes(whole))
                del whole
        team.first(activity, lambda: _finish(model, files, staging, path))


def _distinct(model: nn.Module) -> dict[str, Tensor]:
    """Without the later names of tied tensors, and with wide dtypes first to keep all aligned."""
    tensors, ties = named_tensors(model), _transformers.declared_ties(model)
    if _transformers.is_pretrained(model):
        # `from_pretrained` restores only the ties that the model declares.
        kept = [name for name in tensors if tensors.get(ties.get(name, "")) is not tensors[name]]
    else:
        kept = list({id(tensors[name]): name for name in reversed(tensors)}.values())[::-1]
    return {name: tensors[name] for name in sorted(kept, key=lambda n: -tensors[n].itemsize)}


def _require_values(tensors: dict[str, Tensor], team: Team) -> None:
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise CheckpointError(f"{name!r} is on the meta device, and has no values to save.")
        if isinstance(tensor, DTensor) and not set(tensor.device_mesh.ranks) <= set(team.ranks):
            raise CheckpointError(
                f"The ranks that are saving hold only a part of {name!r}. Call save_safetensors "
                "on every rank of its mesh."
            )


def _grouped(tensors: dict[str, Tensor], max_shard_size: int | str) -> list[dict[str, Tensor]]:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]I?|)B?", str(max_shard_size).upper())
    if size is None or not float(size[1]):
        raise CheckpointError(
            f'max_shard_size is {max_shard_size!r}. Give bytes, or such as "5GB".'
        )
    limit, used = float(size[1]) * _UNITS[size[2]], 0
    groups: list[dict[str, Tensor]] = [{}]
    for name, tensor in tensors.items():
        if groups[-1] and used + _size(tensor) > limit:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += _size(tensor)
    return groups


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def _names(count: int, tag: str) -> list[str]:
    """The files of an indexed set. A single file needs no tag, since one rename replaces it."""
    stem, numbers = f"model-{tag}" if tag else "model", range(1, count + 1) if count > 1 else ()
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in numbers]


def _at_writer(tensor: Tensor, mesh: DeviceMesh | None, writer: int) -> Tensor:
    """The whole tensor on the rank `writer`, whose own copy of it lies on `mesh`."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor) or mesh is None:
        return tensor
    if funcol.get_rank() not in (writer, *mesh.ranks):
        return tensor
    if writer in mesh.ranks:
        return tensor.full_tensor()
    return tensor.redistribute(DeviceMesh(mesh.device_type, [writer])).to_local()


def _append(file: Path, data: bytes | memoryview) -> None:
    with file.open("ab") as stream:
        stream.write(data)


def _finish(
    model: nn.Module, files: dict[str, dict[str, Tensor]], staging: Path, folder: Path
) -> None:
    _transformers.write_configuration(model, staging)
    if len(files) > 1:
        total = sum(_size(tensor) for group in files.values() for tensor in group.values())
        places = {name: file for file, group in files.items() for name in group}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (staging / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    _folder.publish(staging, folder, INDEX if len(files) > 1 else SINGLE, _WEIGHT_FILES)
