"""Loading safetensors files straight into a model's shards."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtensor._api.module_names import numberless
from dtensor._errors import CheckpointError
from dtensor.checkpoint import _meta, _quantized, _sources, _transformers
from dtensor.checkpoint._checksums import saved_in
from dtensor.checkpoint._errors import UNCHANGED, listed
from dtensor.checkpoint._filling import Filling, reads_from
from dtensor.checkpoint._lazy import Lazy
from dtensor.checkpoint._safetensors import Stored
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import split_state
from dtensor.checkpoint._torch import uncompiled


class UnmatchedKeys(NamedTuple):
    """The model's tensors that the files lack, and the reverse."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_safetensors(
    model: nn.Module,
    source: str | os.PathLike[str],
    *,
    strict: bool = True,
    revision: str | None = None,
    verify: bool = True,
    process_group: Any = None,
    no_dist: bool = False,
) -> UnmatchedKeys:
    """Give `model` the weights of safetensors files, in place. Each rank reads only its part.

    Tensors keep their placements, dtypes and ties. Those on the meta device get memory, and
    buffers that no file holds, such as rotary frequencies, are computed again. A Transformers
    model's tensors are renamed, merged and split as `from_pretrained` does. Float8 weights are
    multiplied by their scales, unless the model has those too.

    Args:
        model: Sharded or not.
        source: A file, an index, a folder with either, or the name of a model on the hub.
        strict: With False, tensors that only the model or only the files have are no error. The
            model's stay as they are, which may be on the meta device.
        revision: A branch, tag or commit on the hub.
        verify: With False, checksums are not compared, and the files may be of several saves.
        process_group: The ranks that call, as any group of `funcol`; by default all.
        no_dist: The caller loads alone.

    Returns:
        A named tuple of two lists: `missing_keys`, which only the model has, and
        `unexpected_keys`, which only the files have.

    Raises:
        TypeError: `model` is not a module.
        CheckpointError: On every rank, if a file is missing or damaged, or does not fit the model;
            if a value would overflow its dtype; or if weights are quantized in another way. That
            is found before the model changes.
    """
    team = Team(process_group, no_dist)
    return load_files(model, source, team, strict=strict, revision=revision, verify=verify)


def load_files(
    model: nn.Module,
    source: str | os.PathLike[str],
    team: Team,
    *,
    strict: bool,
    revision: str | None = None,
    verify: bool = True,
    skips_misfits: bool = False,
) -> UnmatchedKeys:
    """With `skips_misfits`, a tensor that the files have in another shape counts as missing."""
    model = uncompiled(model)
    tensors, others = split_state(model)
    activity = f"load {source}"
    with team.together(activity, UNCHANGED):
        files = _sources.find(source, revision)
        loads, unmatched = _matched(model, tensors, files, skips_misfits)
        # Files leave out what the model can compute, such as a table of positions.
        absent = {n: tensors[n] for n in unmatched.missing_keys if strict or tensors[n].is_meta}
        constants = _meta.constants(model, _transformers.optional(model, absent))
        unmatched.missing_keys[:] = [n for n in unmatched.missing_keys if n not in constants]
        states = {n: v for h in files.headers for n, v in h.extra_states(verify).items()}
        unmatched.unexpected_keys.extend(n for n in states if n not in others)
        if strict:
            _require_match(model, tensors, unmatched, files.listing)
        if verify:
            files.require_one_save()
        filling, fresh, device = Filling(), _meta.rebuilt_buffers(model), _meta.device_of(model)
        for name, value in constants.items():
            (fresh if tensors[name].is_meta else filling.copies).append((tensors[name], value))
        for tensor, sources in loads:
            if tensor.is_meta:
                fresh.append((tensor, tensor := filling.new(tensor, device=device)))
            filling.add(tensor, partial(reads_from, sources))
    filling.run(verify, team, activity)
    _meta.materialize(model, fresh)
    # A hook may have put a computed tensor into the state dict, which only the model can take back.
    held = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    wanted = (name for name in tensors if name not in unmatched.missing_keys)
    computed = {
        n: tensors[n] for n in wanted if id(tensors[n]) not in held and not tensors[n].is_meta
    }
    computed |= {name: value for name, value in states.items() if name in others}
    if computed:
        model.load_state_dict(computed, strict=False)
    if strict and unmatched.unexpected_keys and team.rank == 0:
        unused = listed(unmatched.unexpected_keys)
        message = f"{files.listing} also has {unused}, which the model does not use."
        warnings.warn(message, stacklevel=3)
    return unmatched


def _matched(
    model: nn.Module, tensors: dict[str, Tensor], files: _sources.Source, skips_misfits: bool
) -> tuple[list[tuple[Tensor, list[Lazy]]], UnmatchedKeys]:
    """Each tensor that the files have, with what they have under each of its names."""
    naming = _transformers.Naming(model, tensors, files.tensors)
    entries = naming.converted(_quantized.dequantized(files.tensors, naming.is_used, files.config))
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(name)
    ties = _transformers.declared_ties(model)
    loads, missing = [], []
    for names in aliases.values():
        found = [entries[name] for name in names if name in entries]
        # `to_empty()` unties weights, of which files still hold only one.
        found = found or [entries[ties[name]] for name in names if ties.get(name) in entries][:1]
        if found and not (skips_misfits and found[0].shape != tuple(tensors[names[0]].shape)):
            loads.append((tensors[names[0]], found))
        else:
            missing += names
    read = {s.name: s.dtype for _, found in loads for lazy in found for s in saved_in(lazy)}
    unread = dict.fromkeys(name for name in files.tensors if name not in read)
    _quantized.require_scales_kept(read, unread, files.listing)
    if missing:
        _quantized.require_unpacked(unread, files.listing)
    for tensor, found in loads:
        for lazy in found:
            _require_fit(tensor, lazy)
    known = {*tensors, *(name for name, _ in model.named_buffers(remove_duplicate=False))}
    extra = [n for n in entries if n not in known and not _transformers.is_dispensable(model, n)]
    return loads, UnmatchedKeys(missing, extra)


def _require_fit(tensor: Tensor, lazy: Lazy) -> None:
    parts = saved_in(lazy)
    names = [part.name for part in parts]
    if lazy.shape != tuple(tensor.shape):
        verb = "has the shape" if isinstance(lazy, Stored) else "gives the shape"
        raise CheckpointError(
            f"{listed(names)} {verb} {list(lazy.shape)} in {parts[0].file}, but the model has "
            f"{list(tensor.shape)}. Build it with the saved configuration."
        )
    kinds = [(dtype.is_floating_point, dtype.is_complex) for dtype in (lazy.dtype, tensor.dtype)]
    is_other = kinds[0] != kinds[1] and (isinstance(tensor, nn.Parameter) or lazy.dtype.is_complex)
    if is_other or (_quantized.is_float8(tensor.dtype) and _quantized.has_scales(names)):
        raise CheckpointError(
            f"{listed(names)} is {parts[0].dtype} in {parts[0].file}, but {tensor.dtype} in the "
            "model. Quantized weights need a model that is quantized in the same way, with their "
            "scales."
        )


def _require_match(
    model: nn.Module, tensors: dict[str, Tensor], unmatched: UnmatchedKeys, listing: Path
) -> None:
    missing, extra = unmatched
    if _transformers.is_pretrained(model) and not missing:
        # Published files often hold the head of another task, but never a layer too many.
        layered = {numberless(name) for name in tensors}
        extra = [name for name in extra if numberless(name) in layered]
    faults = [f"has no {listed(missing)}"] if missing else []
    faults += [f"has {listed(extra)}, which the model lacks"] if extra else []
    if faults:
        raise CheckpointError(
            f"{listing} {'; and it '.join(faults)}. Build the model that was saved, or pass "
            "strict=False to load what matches."
        )
