"""Loading safetensors files straight into a model's shards."""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtensor._module_names import numberless
from dtensor.checkpoint import _meta, _sources, _transformers
from dtensor.checkpoint._boxes import local_part
from dtensor.checkpoint._errors import CheckpointError, listed
from dtensor.checkpoint._safetensors import Stored, read_into
from dtensor.checkpoint._team import Team
from dtensor.checkpoint._tensors import allocated, as_bytes, named_tensors, overwriting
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
    process_group: Any = None,
    no_dist: bool = False,
) -> UnmatchedKeys:
    """Give `model` the weights of safetensors files, in place. Each rank reads only its part.

    Tensors keep their placements, dtypes and ties. Those on the meta device get memory, and
    buffers that no file holds, such as rotary frequencies, are computed again.

    Args:
        model: Sharded or not.
        source: A file, an index, a folder with either, or the name of a model on the hub.
        strict: With False, tensors that only the model or only the files have are no error. The
            model's stay as they are, which may be on the meta device.
        revision: A branch, tag or commit on the hub.
        process_group: The ranks that call, as any group of `funcol`; by default all.
        no_dist: The caller loads alone.

    Returns:
        A named tuple of two lists: `missing_keys`, which only the model has, and
        `unexpected_keys`, which only the files have.

    Raises:
        TypeError: `model` is not a module.
        CheckpointError: On every rank, if a file is missing or damaged, or does not fit the model.
            That is found before the model changes.
    """
    model = uncompiled(model)
    tensors = named_tensors(model)
    team, activity = Team(process_group, no_dist), f"load {source}"
    with team.together(activity):
        listing, stored = _sources.find(source, revision)
        pairs, unmatched = _paired(model, tensors, stored)
        if strict:
            _require_match(model, tensors, unmatched, listing)
        fresh, device = _meta.rebuilt_buffers(model), _meta.device_of(model)
        for index, (tensor, entry) in enumerate(pairs):
            if tensor.is_meta:
                pairs[index] = (allocated(tensor, device=device), entry)
                fresh.append((tensor, pairs[index][0]))
    with ExitStack() as writes:
        targets = [(writes.enter_context(overwriting(tensor)), entry) for tensor, entry in pairs]
        with team.together(activity):
            for target, entry in targets:
                read_into(target, entry)
    _meta.materialize(model, fresh)
    # A hook may have put a computed tensor into the state dict, which only the model can take back.
    held = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    wanted = (name for name in tensors if name not in unmatched.missing_keys)
    computed = {
        n: tensors[n] for n in wanted if id(tensors[n]) not in held and not tensors[n].is_meta
    }
    if computed:
        model.load_state_dict(computed, strict=False)
    if strict and unmatched.unexpected_keys and team.rank == 0:
        unused = listed(unmatched.unexpected_keys)
        warnings.warn(f"{listing} also has {unused}, which the model does not use.", stacklevel=2)
    return unmatched


def _paired(
    model: nn.Module, tensors: dict[str, Tensor], stored: dict[str, Stored]
) -> tuple[list[tuple[Tensor, Stored]], UnmatchedKeys]:
    translate = _transformers.name_in_model(model, tensors)
    # Where two names in the files lead to one, the model's own spelling wins.
    entries = {translate(n): stored[n] for n in sorted(stored, key=lambda name: name in tensors)}
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(name)
    ties = _transformers.declared_ties(model)
    pairs, missing = [], []
    for names in aliases.values():
        found = [entries[name] for name in names if name in entries]
        # `to_empty()` unties weights, of which files still hold only one.
        found = found or [entries[ties[name]] for name in names if ties.get(name) in entries][:1]
        if found:
            _require_fit(tensors[names[0]], found)
            pairs.append((tensors[names[0]], found[0]))
        else:
            missing += names
    known = {*tensors, *(name for name, _ in model.named_buffers(remove_duplicate=False))}
    extra = [n for n in entries if n not in known and not _transformers.is_dispensable(model, n)]
    return pairs, UnmatchedKeys(missing, extra)


def _require_fit(tensor: Tensor, entries: list[Stored]) -> None:
    for entry in entries:
        if entry.shape != tuple(tensor.shape):
            raise CheckpointError(
                f"{entry.name!r} has the shape {list(entry.shape)} in {entry.file}, but "
                f"{list(tensor.shape)} in the model. Build it with the saved configuration."
            )
        kinds = [
            (dtype.is_floating_point, dtype.is_complex) for dtype in (entry.dtype, tensor.dtype)
        ]
        if kinds[0] != kinds[1] and (isinstance(tensor, nn.Parameter) or entry.dtype.is_complex):
            raise CheckpointError(
                f"{entry.name!r} is {entry.dtype} in {entry.file}, but {tensor.dtype} in the "
                "model. Quantized weights need a model that is quantized in the same way."
            )
    first, *others = entries
    for other in others:
        parts = [allocated(tensor), allocated(tensor)]
        for part, entry in zip(parts, (first, other), strict=True):
            read_into(part, entry)
        one, two = (local_part(part).cpu().contiguous() for part in parts)
        # Bytes settle it where a weight holds NaN.
        if not one.equal(two) and as_bytes(one) != as_bytes(two):
            raise CheckpointError(
                f"The model ties {first.name!r} and {other.name!r}, but they differ in "
                f"{other.file}. Build it untied, for example with tie_word_embeddings=False."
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
