"""Writing a sharded model as safetensors files, one gathered tensor at a time."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import funcol
from dtensor._conversion.boxes import local_part
from dtensor._conversion.checkpoint_hooks import require_values
from dtensor._errors import CheckpointError
from dtensor._layout.mesh import DeviceMesh
from dtensor._tensor import DTensor
from dtensor.checkpoint import _folder, _meta, _transformers
from dtensor.checkpoint._errors import only_a_part
from dtensor.checkpoint._lazy import Held, Lazy, leaves, values_of
from dtensor.checkpoint._safetensors import size_of
from dtensor.checkpoint._safetensors_writer import Writer
from dtensor.checkpoint._sources import INDEX, SINGLE
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import split_state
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

    All ranks call, and the first one writes. They gather only what one tensor of the file is made
    from at a time. Names and shapes are those that `save_pretrained` writes. Earlier weights in
    the folder stay loadable until the new ones are complete, and its other files, such as a
    tokenizer's, are left alone.

    Args:
        model: Sharded or not. Tied weights are written once.
        folder: It is made if need be.
        max_shard_size: In bytes, or such as "5GB". A larger model becomes an indexed set of files.
        process_group: The ranks that call, as any group of `funcol`; by default all.
        no_dist: The caller saves alone.

    Raises:
        TypeError: `model` is not a module.
        CheckpointError: On every rank, if any of them failed: as when `max_shard_size` is no size,
            the disk is full, a tensor is on the meta device or of a dtype that the format lacks,
            or a module's extra state is neither a tensor nor what JSON holds.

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
    tensors, others = split_state(model)
    meshes = {name: t.device_mesh for name, t in tensors.items() if isinstance(t, DTensor)}
    team, activity = Team(process_group, no_dist), f"save to {folder}"
    with team.together(activity):
        path = _folder.as_path(folder, "folder")
        for name, tensor in tensors.items():
            require_values(name, tensor)
            if name in meshes and not set(meshes[name].ranks) <= set(team.ranks):
                raise only_a_part(name, "save_safetensors")
        implied = _implied(model, tensors)
    team.confirm(tensors)
    everyone = team.gather((list(tensors), meshes, implied))
    if any(names != list(tensors) for names, _, _ in everyone):
        raise CheckpointError(f"Cannot {activity}: the ranks' models have different tensors.")
    implied = implied.intersection(*(theirs for _, _, theirs in everyone))
    with team.together(activity):
        held = {n: Held(tensors[n]) for n in _distinct(model, tensors) if n not in implied}
        groups = _grouped(_transformers.as_published(model, held), max_shard_size)
        writers = [Writer(groups[0], _as_json(others)), *(Writer(g, None) for g in groups[1:])]
    with _folder.staging(path, team, partial(_names, len(groups))) as (staging, tag):
        files = dict(zip(_names(len(groups), tag) or [SINGLE], writers, strict=True))
        with team.together(activity):
            for file, writer in files.items() if team.rank == 0 else ():
                writer.begin(staging / file)
        # The writing rank has a tensor of the model while it writes what is made from it.
        names, at_hand = {leaf: name for name, leaf in held.items()}, set[Held]()
        for writer in writers:
            for name, lazy in writer.tensors.items():
                needed = {leaf: names[leaf] for leaf, _ in leaves(lazy) if isinstance(leaf, Held)}
                for leaf in at_hand - needed.keys():
                    leaf.values = None
                for leaf, own in needed.items():
                    if leaf not in at_hand:
                        mesh = everyone[0][1].get(own)
                        leaf.values = at_writer(tensors[own], mesh, team.ranks[0])
                at_hand = set(needed)
                with team.together(activity):
                    if team.rank == 0:
                        writer.append(name, values_of(lazy).to(lazy.dtype))
        team.first(activity, lambda: _finish(model, files, staging, path))


def _distinct(model: nn.Module, tensors: dict[str, Tensor]) -> list[str]:
    """The names, without the later ones of tied tensors."""
    if not _transformers.is_pretrained(model):
        return list({id(tensors[name]): name for name in reversed(tensors)}.values())[::-1]
    # `from_pretrained` restores only the ties that the model declares.
    ties = _transformers.declared_ties(model)
    return [name for name in tensors if tensors.get(ties.get(name, "")) is not tensors[name]]


def _implied(model: nn.Module, tensors: dict[str, Tensor]) -> set[str]:
    """What Transformers leaves out of files, if this rank's part is still what a load computes."""
    unsaved = {name: tensors[name] for name in _transformers.unsaved(model) if name in tensors}
    values = _meta.constants(model, unsaved)
    return {name for name in values if local_part(values[name]).equal(local_part(tensors[name]))}


def _as_json(extra_state: dict[str, Any]) -> str | None:
    for name, value in extra_state.items():
        try:
            survives = json.loads(json.dumps(value)) == value
        except (TypeError, ValueError):
            survives = False
        if not survives:
            raise CheckpointError(
                f"{name!r} is neither a tensor nor what JSON holds: numbers, text, lists, and "
                "dicts with text as keys. Return one of those from get_extra_state, or use save."
            )
    return json.dumps(extra_state) if extra_state else None


def _grouped(tensors: dict[str, Lazy], max_shard_size: int | str) -> list[dict[str, Lazy]]:
    """The tensors of each file, with wide dtypes first to keep all aligned."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]I?|)B?", str(max_shard_size).upper())
    if size is None or not float(size[1]):
        raise CheckpointError(
            f'max_shard_size is {max_shard_size!r}. Give bytes, or such as "5GB".'
        )
    limit, used = float(size[1]) * _UNITS[size[2]], 0
    groups: list[dict[str, Lazy]] = [{}]
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if groups[-1] and used + size_of(tensor) > limit:
            groups.append({})
            used = 0
        groups[-1][name] = tensor
        used += size_of(tensor)
    return groups


def _names(count: int, tag: str) -> list[str]:
    """The files of an indexed set. A single file needs no tag, since one rename replaces it."""
    stem, numbers = f"model-{tag}" if tag else "model", range(1, count + 1) if count > 1 else ()
    return [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in numbers]


def at_writer(tensor: Tensor, mesh: DeviceMesh | None, writer: int) -> Tensor:
    """The whole tensor on the rank `writer`, whose own copy of it lies on `mesh`."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor) or mesh is None:
        return tensor
    if funcol.get_rank() not in (writer, *mesh.ranks):
        return tensor
    if writer in mesh.ranks:
        return tensor.full_tensor()
    return tensor.redistribute(DeviceMesh(mesh.device_type, [writer])).to_local()


def _finish(model: nn.Module, files: dict[str, Writer], staging: Path, folder: Path) -> None:
    Writer.finish(list(files.values()))
    settings = _transformers.write_configuration(model, staging)
    if len(files) > 1:
        total = sum(size_of(t) for writer in files.values() for t in writer.tensors.values())
        places = {name: file for file, writer in files.items() for name in writer.tensors}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (staging / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    _folder.publish(staging, folder, INDEX if len(files) > 1 else SINGLE, _WEIGHT_FILES, settings)
