"""Saving and loading. `torch.distributed.checkpoint` is imported late, since it takes a second."""

import os
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dtensor._tensor import DTensor
from dtensor.checkpoint._errors import HALF_LOADED, UNCHANGED
from dtensor.checkpoint._folder import as_path
from dtensor.checkpoint._matching import Match, is_stateful
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._torch import uncompiled
from funcol._internals import begin_errand


def save(
    state_dict: Mapping[str, Any],
    checkpoint_id: str | os.PathLike[str],
    *,
    process_group: Any = None,
    no_dist: bool = False,
) -> Any:
    """Write a checkpoint in the format of `torch.distributed.checkpoint`, and return its metadata.

    All ranks call, and each writes its own part. An earlier checkpoint in the folder stays loadable
    until the new one is complete, and the folder's other files are left alone.

    Args:
        state_dict: Tensors; objects with `state_dict` and `load_state_dict`, such as a model or an
            optimizer; generators; other values that pickle; and dicts and lists of all these. Of
            what is not a DTensor, the first rank's value is saved.
        checkpoint_id: A folder that all ranks see.
        process_group: The ranks that call, as any group of `funcol`; by default all.
        no_dist: The caller saves alone.

    Raises:
        TypeError: `state_dict` is not a dict.
        CheckpointError: On every rank, if any of them failed: as when the ranks name different
            folders, hold only a part of a tensor, or have one on the meta device, or the disk is
            full.

    Example:
        Two ranks save, and one process loads:

        >>> import torch, dtensor, funcol
        >>> from dtensor.checkpoint import load, save
        >>> def rank():
        ...     mesh = dtensor.init_device_mesh("cpu", (2,))
        ...     x = dtensor.distribute_tensor(torch.arange(5.0), mesh, [dtensor.Shard(0)])
        ...     save({"x": x, "step": 7}, "run")
        >>> _ = funcol.simulate(rank, 2)
        >>> state = {"x": torch.zeros(5), "step": 0}
        >>> load(state, "run")
        >>> state
        {'x': tensor([0., 1., 2., 3., 4.]), 'step': 7}
    """
    writing, folder = _planned(state_dict, checkpoint_id, team := Team(process_group, no_dist))
    return writing.run(folder, team)


def async_save(
    state_dict: Mapping[str, Any],
    checkpoint_id: str | os.PathLike[str],
    *,
    process_group: Any = None,
    no_dist: bool = False,
) -> Future[Any]:
    """Copy the state, and write the checkpoint that `save` would while the program goes on.

    A rank has one save in flight: its next save or load waits for that, and so does its end.
    Those raise a failure that nobody has asked the future for. Simulated ranks run one at a time,
    so they write before they return.

    Args:
        state_dict: As for `save`. All of it may change as soon as the call returns.
        checkpoint_id: A folder that all ranks see.
        process_group: The ranks that call, as any group of `funcol`; by default all. The writing
            threads have a group of their own.
        no_dist: The caller saves alone.

    Returns:
        A future of the metadata, which is done once the checkpoint is in place. If any rank fails
        to write, `result()` raises `CheckpointError` on all; if one dies, `funcol.CollectiveError`.

    Raises:
        TypeError: `state_dict` is not a dict.
        CheckpointError: On every rank, if the state cannot be saved, or if an earlier save has
            failed unseen.

    Example:
        >>> import torch
        >>> from dtensor.checkpoint import async_save, load
        >>> state = {"x": torch.ones(2)}
        >>> saving = async_save(state, "later")
        >>> state["x"] += 1
        >>> _ = saving.result()
        >>> load(state, "later")
        >>> state
        {'x': tensor([1., 1.])}
    """
    writing, folder = _planned(state_dict, checkpoint_id, team := Team(process_group, no_dist))
    aside = Team(team.ranks, team.size == 1, tag="async_save")
    # The working directory may change before the threads are done.
    given, absolute = zip(*aside.gather((folder, folder.absolute())), strict=True)
    folder = absolute[0] if len(set(given)) == 1 else folder
    writing.copy(team)
    return begin_errand(f"async_save to {checkpoint_id}", partial(writing.run, folder, aside))


def _planned(state_dict: Mapping[str, Any], checkpoint_id: Any, team: Team) -> tuple[Any, Path]:
    from dtensor.checkpoint._writer import Writing

    _require_mapping(state_dict, Mapping)
    with team.together(activity := f"save to {checkpoint_id}"):
        folder, state = as_path(checkpoint_id, "checkpoint_id"), _expanded(state_dict)
    return Writing(state, team, activity), folder


def load(
    state_dict: MutableMapping[str, Any],
    checkpoint_id: str | os.PathLike[str],
    *,
    verify: bool = True,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Give `state_dict` the values of a checkpoint, in place, whatever mesh that was saved on.

    Tensors keep their placements. Models, optimizers and other objects with `load_state_dict` are
    restored, also an optimizer that has made no step. Other values are replaced in their dict.
    The format holds pickles, so load only what you trust.

    Args:
        state_dict: What to restore, under the keys that `save` was given. Keys may be left out.
        checkpoint_id: The folder, which all ranks see.
        verify: With False, checksums are not compared.
        process_group: The ranks that call, as any group of `funcol`; by default all.
        no_dist: The caller loads alone.

    Raises:
        TypeError: `state_dict` is not a dict.
        CheckpointError: On every rank, if a file is missing, damaged or from another save, or a
            value is missing, does not fit or would overflow its dtype. That is found before
            anything changes.
    """
    from dtensor.checkpoint._reader import Checkpoint

    _require_mapping(state_dict, MutableMapping)
    team, activity = Team(process_group, no_dist), f"load {checkpoint_id}"
    with team.together(activity, UNCHANGED):
        checkpoint = Checkpoint(as_path(checkpoint_id, "checkpoint_id"), verify)
        match = Match(checkpoint, state_dict)
    match.filling.run(verify, team, activity)
    with team.together(activity, HALF_LOADED):
        for update in match.updates:
            update()


def _require_mapping(state_dict: Any, kind: type) -> None:
    if not isinstance(state_dict, kind):
        raise TypeError(
            f"state_dict must be a dict, not a {type(state_dict).__name__}. Pass, for example, "
            '{"model": model, "optimizer": optimizer}.'
        )


def _expanded(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, torch.optim.Optimizer):
        return _expanded(_own_state(value))
    if is_stateful(value):
        return _expanded(uncompiled(value).state_dict())
    if isinstance(value, Mapping):
        return {key: _expanded(item) for key, item in value.items()}
    # The format looks into lists, but pickles a tuple whole.
    if type(value) is list or (isinstance(value, list | tuple) and _must_be_opened(value)):
        return [_expanded(item) for item in value]
    return value


def _own_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A rank outside a parameter's mesh cannot update plain moments, so others save them."""
    saved = optimizer.state_dict()
    keys = (key for group in saved.get("param_groups", ()) for key in group.get("params", ()))
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    state = dict(saved.get("state", {}))
    for key, parameter in zip(keys, parameters, strict=False):
        is_apart = isinstance(parameter, DTensor) and parameter.device_mesh.get_coordinate() is None
        if is_apart and key in state:
            fields = state[key].items()
            state[key] = {n: x for n, x in fields if type(x) is not torch.Tensor or n == "step"}
    return {**saved, "state": state} if state else saved


def _must_be_opened(value: Any) -> bool:
    """Whether a pickle would hold only one rank's part, or load as a copy of an object."""
    if isinstance(value, DTensor | torch.Generator) or is_stateful(value):
        return True
    items = value.values() if isinstance(value, Mapping) else value
    return isinstance(value, Mapping | list | tuple) and any(map(_must_be_opened, items))
