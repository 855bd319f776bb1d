"""Writing PyTorch's checkpoint format, with its own planner and writer and our collectives."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, final

from torch import Tensor
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from dtensor._conversion.checkpoint_hooks import require_values, settled, write_items
from dtensor._conversion.pickling import saving_parts
from dtensor._errors import CheckpointError
from dtensor._moves.packed import unpacked
from dtensor._tensor import DTensor
from dtensor.checkpoint import _folder
from dtensor.checkpoint._checksums import File
from dtensor.checkpoint._errors import only_a_part
from dtensor.checkpoint._reader import is_whole
from dtensor.checkpoint._seal import KeyPath, Seal
from dtensor.checkpoint._team import Team

_PICKLED_DTENSOR = f"c{DTensor.__module__}\n{DTensor.__name__}\n".encode()
_DATA_FILES = r"__\d+_(v\d+_)?\d+\.distcp"


@final
class _Planner(DefaultSavePlanner):
    copies: dict[MetadataIndex, Tensor | io.BytesIO] | None = None

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, value in self.state_dict.items():
            require_values(name, value)
            if isinstance(value, DTensor):
                value._reduced = None
                items += write_items(name, value)
            else:
                items += create_default_local_save_plan({name: value}, self.is_coordinator).items
        return SavePlan(items, planner_data=self.mappings)

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        if self.copies is not None:
            return self.copies.pop(write_item.index)
        try:
            with saving_parts():  # One rank pickles a value, and a DTensor in it is refused below.
                data = super().resolve_data(write_item)
        except Exception as error:
            raise CheckpointError(f"Cannot save {write_item.index.fqn!r}: {error}") from error
        if isinstance(data, io.BytesIO) and _PICKLED_DTENSOR in data.getvalue():
            raise CheckpointError(
                f"{write_item.index.fqn!r} is an object with a DTensor inside, of which only one "
                "rank's part would be saved. Give it state_dict and load_state_dict, or use a dict."
            )
        return unpacked(data) if isinstance(data, Tensor) else data


@final
class Writing:
    """One save. Planning it reads the state, and so does `run`, unless `copy` comes between."""

    def __init__(self, state: dict[str, Any], team: Team, activity: str) -> None:
        self._activity, self._seal = activity, Seal({}, {}, [])
        self._planner = planner = _Planner(dedup_save_to_lowest_rank=True)
        with team.together(activity):
            planner.set_up_planner(state, is_coordinator=team.rank == 0)
            local_plan = planner.create_local_plan()
            _note_keys(state, (), self._seal)
        planner.state_dict = {name: settled(value) for name, value in planner.state_dict.items()}
        team.confirm(planner.state_dict)
        local_plans = team.gather(local_plan)
        with team.together(activity):
            self._plans, self._metadata = planner.create_global_plan(local_plans)
            for name, entry in self._metadata.state_dict_metadata.items():
                if not is_whole(entry):
                    raise only_a_part(name, "save")

    def copy(self, team: Team) -> None:
        """Take what this rank is to write into the host's memory, and let go of the state."""
        with team.together(self._activity):
            copies = {}
            for item in self._plans[team.rank].items:
                data = self._planner.resolve_data(item)
                is_tensor = isinstance(data, Tensor)
                copies[item.index] = data.detach().to("cpu", copy=True) if is_tensor else data  # type: ignore[union-attr]
        self._planner.copies, self._planner.state_dict = copies, {}

    def run(self, folder: Path, team: Team) -> Metadata:
        try:
            return self._run(folder, team)
        finally:
            self._planner.copies = None  # An error may keep this object for long.

    def _run(self, folder: Path, team: Team) -> Metadata:
        with _folder.staging(folder, team, partial(_names, team.size)) as (staging, tag):
            with team.together(self._activity):
                writer, written = self._write(staging, tag, team.rank)
            results, (seal, *others) = zip(*team.gather((written, self._seal)), strict=True)

            def finish() -> None:
                writer.finish(self._metadata, list(results))
                for other in others:
                    seal.checksums.update(other.checksums)
                    seal.keys.update(other.keys)
                    seal.empty.extend(set(other.empty) - set(seal.empty))
                seal.append_to(staging / ".metadata")
                _folder.publish(staging, folder, ".metadata", _DATA_FILES)

            team.first(self._activity, finish)
        return self._metadata

    def _write(self, staging: Path, tag: str, rank: int) -> tuple[FileSystemWriter, list[Any]]:
        if not staging.is_dir():
            raise CheckpointError(
                f"Cannot {self._activity}: not all ranks see the folder that the first one made. "
                "Save to a file system that all hosts share."
            )
        writer = FileSystemWriter(staging)
        if self._planner.copies is not None:
            writer.per_thread_copy_ahead = 0  # It would wait for the GPU, which is training.
        writer.set_up_storage_writer(rank == 0)
        plan = writer.prepare_global_plan(self._plans)[rank]
        named = replace(plan.storage_data, prefix=_prefix(rank, tag))
        written = writer.write_data(replace(plan, storage_data=named), self._planner).wait()
        for place in (result.storage_data for result in written):
            checksum = File.at(staging / place.relative_path).checksum(place.offset, place.length)
            self._seal.checksums[place.relative_path, place.offset] = checksum
        return writer, written


def _note_keys(value: Any, path: KeyPath, seal: Seal) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            _note_keys(item, (*path, index), seal)
    elif isinstance(value, Mapping):
        if not value:
            seal.empty.append(path)
        if len(set(map(str, value))) < len(value):
            raise CheckpointError(
                f"The dict {'.'.join(map(str, path))!r} has keys that are equal as text, such as 1 "
                "and '1', which the format cannot tell apart. Rename one."
            )
        for key, item in value.items():
            if not isinstance(key, str):
                seal.keys[*path, str(key)] = pickle.dumps(key)
            _note_keys(item, (*path, str(key)), seal)


def _prefix(rank: int, tag: str) -> str:
    return f"__{rank}_{tag}_" if tag else f"__{rank}_"


def _names(ranks: int, tag: str) -> list[str]:
    return [f"{_prefix(rank, tag)}0.distcp" for rank in range(ranks)]
