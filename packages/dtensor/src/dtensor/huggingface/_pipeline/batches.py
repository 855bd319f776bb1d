"""A call's arguments as micro-batches, whose losses add up to the whole batch's."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtensor._conversion.own import is_own
from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._planning.call import flattened
from dtensor.huggingface._meshes import TOKENS, dealt, rows_of, sequence_of, whole_tensor
from dtensor.huggingface._pipeline.cutting import RECORDINGS, Cut

_BY_ROW = (*TOKENS, "attention_mask", "position_ids", "token_type_ids", "labels", "shift_labels")
_COUNT = "num_items_in_batch"
_IGNORED = -100
_MOST_FOR_A_STAGE = 4  # Micro-batches, by default. A stage then idles for less than a fifth.


def keywords(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, without those that are None. It refuses what no stage could do."""
    known = inspect.signature(type(model).forward).parameters
    given = dict(zip(list(known)[1:], args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if value is not None}
    config = model.config.get_text_config()
    for switch in RECORDINGS:
        if given.get(switch, getattr(config, switch, False)):
            raise ShardingError(
                f"{switch} is on, but each stage of a pipeline sees only its own blocks. Pass "
                f"{switch}=False, or use a mesh without 'pp'."
            )
    for name, value in given.items():
        if hasattr(value, "get_seq_length"):
            raise ShardingError(
                "A pipeline keeps no cache. Pass use_cache=False, or use a mesh without 'pp'."
            )
        tensors = [x for x in flattened(value) if isinstance(x, Tensor)]
        if tensors and (name not in (*_BY_ROW, _COUNT) or not isinstance(value, Tensor)):
            raise ShardingError(
                f"A pipeline cannot divide {name} into micro-batches. It takes the tensors "
                f"{', '.join(_BY_ROW)}. Leave it out, or use a mesh without 'pp'."
            )
        if tensors and value.requires_grad and torch.is_grad_enabled():
            raise ShardingError(
                f"A pipeline gives no gradient to {name}. Detach it, or use a mesh without 'pp'."
            )
    if (tokens := tokens_of(given)) is None or tokens.ndim != 2 + ("input_ids" not in given):
        raise ShardingError("A pipeline needs rows of tokens. Pass input_ids or inputs_embeds.")
    is_open = any(each.kind is each.VAR_KEYWORD for each in known.values())
    if "use_cache" in known or (is_open and hasattr(config, "use_cache")):
        given["use_cache"] = False
    return given


def tokens_of(inputs: dict[str, Any]) -> Any:
    return next((inputs[name] for name in TOKENS if name in inputs), None)


def check_count(microbatches: Any) -> None:
    if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
        raise ShardingError(f"microbatches is {microbatches!r}. Give 1 or more, or leave it out.")


def require_division(rows: int, microbatches: int) -> None:
    if rows % microbatches:
        divisors = [count for count in range(1, rows + 1) if rows % count == 0]
        nearest = min(divisors or [1], key=lambda count: abs(count - microbatches))
        raise ShardingError(
            f"A batch of {rows} rows cannot be divided into {microbatches} micro-batches. Give it "
            f"a multiple of {microbatches} rows, or pass microbatches={nearest}."
        )


class Microbatch(NamedTuple):
    inputs: dict[str, Any]
    rows: slice
    share: Tensor | None
    """The weight of its loss; None if the model weighs it, or if there are no labels."""


class Batch(NamedTuple):
    inputs: dict[str, Any]
    """Its tensors are whole."""
    rows: DeviceMesh | None
    """The ranks that share its rows. With plain tensors each has a batch of its own."""
    sequence: DeviceMesh | None

    @staticmethod
    def of(inputs: dict[str, Any], stage: DeviceMesh) -> "Batch":
        rows = rows_of(stage)
        if rows is not None and is_own(tokens_of(inputs), rows):
            rows = None
        plain = {name: whole_tensor(value) for name, value in inputs.items()}
        moved = {n: x.to(stage.device_type) for n, x in plain.items() if isinstance(x, Tensor)}
        return Batch(plain | moved, rows, sequence_of(stage))

    def parts(self, wanted: int | None, stages: int, trains: bool) -> int:
        """How many micro-batches to make."""
        check_count(wanted)
        if not (rows := len(tokens_of(self.inputs))):
            raise ShardingError("The batch has no rows. Give a pipeline at least one.")
        if wanted is None:
            ways = 1 if self.rows is None else self.rows.size()
            counts = range(1, _MOST_FOR_A_STAGE * stages + 1)
            return max((count for count in counts if rows % (count * ways) == 0), default=1)
        if trains:
            require_division(rows, wanted)
        return math.gcd(rows, wanted)

    def divided(self, count: int, cut: Cut) -> list[Microbatch]:
        inputs, total = dict(self.inputs), len(tokens_of(self.inputs))
        counted = _counted(inputs, cut)
        if counted is not None and cut.takes_count:
            inputs.setdefault(_COUNT, counted.sum())
            counted = None
        # A tensor with one row, such as the positions, stands for all.
        names = [name for name in _BY_ROW if name in inputs and len(inputs[name]) == total]
        found = []
        for start in range(0, total, total // count):
            rows = slice(start, start + total // count)
            own = dealt({name: inputs[name][rows] for name in names}, self.rows, self.sequence)
            share = None if counted is None else counted[rows].sum() / counted.sum()
            found.append(Microbatch(inputs | own, rows, share))
        return found


def _counted(inputs: dict[str, Any], cut: Cut) -> Tensor | None:
    """Which labels the model's loss is the mean over."""
    if (labels := inputs.get("labels")) is None:
        return None
    if cut.takes_count and "shift_labels" in inputs:
        labels = inputs["shift_labels"]
    elif cut.shifts_labels:
        labels = labels[:, 1:]
    counted: Tensor = labels != _IGNORED
    return counted
