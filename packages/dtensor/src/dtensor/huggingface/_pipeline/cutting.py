"""Where a model can be cut between its blocks, read off one run on fake tensors.

A cut is sound if all that follows it needs only one tensor of the blocks before it. What the
model computes outside its blocks from the inputs alone, such as masks and positions, every stage
computes for itself.
"""

import bisect
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.record import record_of
from dtensor.huggingface._plans import lists_of_blocks
from dtensor.parallel._infer.graph import ModuleCall, Trace, Value
from dtensor.parallel._infer.tracing import UntraceableError, trace

_ROWS, _LENGTH = 2, 3
_FIX = "Give the ranks of 'pp' to another dimension."

RECORDINGS = ("output_hidden_states", "output_attentions")
"""The switches that make a model collect something from every block."""


class Handover(NamedTuple):
    """What a block returns. Only its first tensor goes on to the next."""

    form: Any
    """The result, with True for that tensor and None for all else."""
    features: tuple[int, ...]
    """The tensor's shape after its rows and tokens."""
    dtype: torch.dtype | None
    """None for the model's own."""


class Cut(NamedTuple):
    path: str
    """That of the list of blocks."""
    blocks: list[range]
    """Each stage's."""
    handovers: list[Handover]
    """Each block's."""
    owners: dict[str, tuple[int, ...]]
    """By the name of a parameter, a block or another module: the stages that need it."""
    shifts_labels: bool
    takes_count: bool
    """Whether the loss is a sum over `num_items_in_batch`, where that is given."""
    output_class: Any

    def owners_of(self, name: str) -> tuple[int, ...]:
        """Also for a parameter that has come later, such as an adapter's."""
        while name and name not in self.owners:
            name = name.rpartition(".")[0]
        return self.owners.get(name, tuple(range(len(self.blocks))))


class _Origin(NamedTuple):
    """What a tensor is made from: the earliest block, and what it takes of those in no block."""

    block: float = math.inf
    leaves: frozenset[Value] = frozenset()


def cut(model: Any, stages: int) -> Cut:
    name = type(model).__name__
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ShardingError(
            f"A pipeline takes a model of tokens with one list of blocks, not {name}. {_FIX}"
        )
    found, output_class = _traced(model)
    path, calls = _blocks(model, found)
    if stages > len(calls):
        raise ShardingError(
            f"{name} has {len(calls)} blocks, so it cannot be cut into {stages} stages. Give 'pp' "
            f"at most {len(calls)} ranks, and the others to 'dp' or 'tp'."
        )
    flow = _Flow(found, calls)
    starts = _balanced(_costs(model, calls, flow), flow.sound, stages)
    if starts is None:
        raise ShardingError(
            f"{name} cannot be cut into {stages} stages: its blocks pass on more than one tensor "
            f"of rows by tokens, at all but {len(flow.sound)} of their borders. Make 'pp' at most "
            f"{len(flow.sound) + 1}, and give the other ranks to 'dp' or 'tp'."
        )
    blocks = list(itertools.starmap(range, itertools.pairwise([*starts, len(calls)])))
    owners: dict[str, set[int]] = {}
    for full, parameter in model.named_parameters(remove_duplicate=False):
        users = flow.users.get(id(parameter), [0])
        owners[full] = {bisect.bisect(starts, user) - 1 for user in users}
        if not full.startswith(f"{path}.") and "." in full:
            owners.setdefault(full.rpartition(".")[0], set()).update(owners[full])
    owners |= {f"{path}.{at}": {stage} for stage, own in enumerate(blocks) for at in own}
    return Cut(
        path,
        blocks,
        [_handover(call, model.dtype) for call in calls],
        {full: tuple(sorted(each)) for full, each in owners.items()},
        *flow.loss_terms(),
        output_class,
    )


def _traced(model: Any) -> tuple[Trace, Any]:
    tokens = torch.ones(_ROWS, _LENGTH, dtype=torch.long, device="cpu")
    inputs: dict[str, Any] = {"input_ids": tokens}
    known = inspect.signature(model.forward).parameters
    is_open = any(each.kind is each.VAR_KEYWORD for each in known.values())
    if model.can_generate() and "labels" in known:
        inputs["labels"] = tokens.clone()
        if is_open:
            inputs["num_items_in_batch"] = torch.tensor(1, device="cpu")
    for switch in (*RECORDINGS, "output_router_logits", "use_cache"):
        if switch in known or (is_open and hasattr(model.config.get_text_config(), switch)):
            inputs[switch] = False
    classes: list[type] = []
    try:
        with (
            model.register_forward_hook(lambda _, __, output: classes.append(type(output))),
            torch.device("cpu"),
        ):
            found = trace(model, (), inputs | {"return_dict": True})
    except UntraceableError as error:
        cause = str(error).partition(": ")[2].partition("\n")[0]
        raise ShardingError(
            f"To be cut into stages, {type(model).__name__} must run on tensors without values, "
            f"but {cause}. {_FIX}"
        ) from error
    if not classes:
        raise ShardingError(
            f"To be cut into stages, {type(model).__name__} must run on tensors without values, "
            f"but it raised {found.failure!r}. {_FIX}"
        )
    return found, classes[0]


def _blocks(model: nn.Module, found: Trace) -> tuple[str, list[ModuleCall]]:
    """The largest list whose modules are called once each, in their order."""
    lists = sorted(lists_of_blocks(model, ""), key=lambda item: -_size(item[1]))
    for path, blocks in lists:
        members = set(blocks)
        calls = [call for call in found.calls if call.module in members]
        if calls and [call.module for call in calls] == list(blocks) and len(members) == len(calls):
            return path, calls
    raise ShardingError(
        f"{type(model).__name__} has no list of blocks that it calls one after the other, so it "
        f"cannot be cut into stages. {_FIX}"
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _passed_on(call: ModuleCall) -> Value | None:
    return next((x for x in flattened(call.result) if isinstance(x, Value)), None)


def _handover(call: ModuleCall, dtype: torch.dtype) -> Handover:
    value = _passed_on(call)
    form = map_nested(lambda x: x is value or None, call.result)
    if value is None:
        return Handover(form, (), None)
    return Handover(form, value.shape[2:], None if value.dtype == dtype else value.dtype)


class _Flow:
    """A *section* is a block with what runs between it and the one before. The last is the rest."""

    def __init__(self, found: Trace, calls: list[ModuleCall]) -> None:
        self._trace, self._origins = found, dict[Value, _Origin]()
        ends, passed = [call.end for call in calls], list(map(_passed_on, calls))
        places = {call: at for at, call in enumerate(calls)}
        self.sound = {
            at + 1
            for at, value in enumerate(passed[:-1])
            if value and value.shape[:2] == (_ROWS, _LENGTH) and value.dtype.is_floating_point
        }
        """The blocks that a stage may start with."""
        self.users: dict[int, set[int]] = {}
        """By the `id` of a parameter, the sections that need it."""
        for at, call in enumerate(calls):
            for parameter in call.module.parameters():
                self.users.setdefault(id(parameter), set()).add(at)
        inner = {key: set(blocks) for key, blocks in self.users.items()}
        for node in found.nodes:
            section = bisect.bisect(ends, node.number)
            block = next((places[call] for call in node.call.outwards() if call in places), None)
            origins = []
            for operand in () if record_of(node.op).is_blank else node.operands:
                origins.append(origin := self._origin(operand, node.number))
                is_near = operand.source and bisect.bisect(ends, operand.source.number) == section
                if is_near or (section and operand is passed[section - 1]):
                    continue
                self._keep_together(origin.block, section)
                for weight in _parameters(origin):
                    homes = inner.get(id(weight), {section})
                    self._keep_together(min(homes, key=lambda at: abs(at - section)), section)
                    self.users.setdefault(id(weight), set()).add(section)
            made = _joined(origins) if block is None else _Origin(block)
            self._origins |= dict.fromkeys(node.outputs, made)

    def _origin(self, value: Value, now: float) -> _Origin:
        """With that of the writes to its memory since it was made."""
        made = -1 if value.source is None else value.source.number
        later = (x for node in value.writes if made < node.number < now for x in node.outputs)
        own = self._origins.get(value, _Origin(leaves=frozenset([value])))
        return _joined([own, *(self._origins[x] for x in later)])

    def _keep_together(self, one: float, other: int) -> None:
        if one != math.inf:
            self.sound -= set(range(int(min(one, other)) + 1, int(max(one, other)) + 1))

    def loss_terms(self) -> tuple[bool, bool]:
        """Whether the first label of a row is left out, and whether the loss takes a count."""
        _, labels, count = [*self._trace.arguments, None, None][:3]
        shifts = any(
            node.op is torch.ops.aten.slice.Tensor
            and node.args[2:3] == (1,)
            and labels in self._origin(node.operands[0], math.inf).leaves
            for node in self._trace.nodes
        )
        loss = self._trace.calls[0].result.get("loss")
        return shifts, loss is not None and count in self._origin(loss, math.inf).leaves


def _joined(origins: list[_Origin]) -> _Origin:
    block = min((origin.block for origin in origins), default=math.inf)
    return _Origin(block, frozenset().union(*(origin.leaves for origin in origins)))


def _parameters(origin: _Origin) -> Iterator[Tensor]:
    return (leaf.parameter for leaf in origin.leaves if leaf.parameter is not None)


def _costs(model: Any, calls: list[ModuleCall], flow: _Flow) -> list[float]:
    """The weights that a token is multiplied by in each block. The last has the head's too."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or math.inf

    def used(weight: Tensor) -> float:
        is_stack = weight.ndim == 3 and isinstance(chosen, int | float)
        return weight.numel() * (min(1, chosen / len(weight)) if is_stack else 1)

    costs = [sum(map(used, call.module.parameters()), 0.0) for call in calls]
    head = (p for p in model.parameters() if len(calls) in flow.users.get(id(p), ()))
    costs[-1] += sum(map(used, head))
    return costs


def _balanced(costs: list[float], sound: set[int], stages: int) -> list[int] | None:
    """The first block of each stage. Their costs have the least sum of squares."""
    before = [0.0, *itertools.accumulate(costs)]
    # By where the next stage would start.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for _ in range(stages):
        ways: dict[int, list[tuple[float, list[int]]]] = {}
        for (start, (total, starts)), end in itertools.product(best.items(), [*sound, len(costs)]):
            if start < end:
                way = total + (before[end] - before[start]) ** 2, [*starts, start]
                ways.setdefault(end, []).append(way)
        best = {end: min(each) for end, each in ways.items()}
    return best[len(costs)][1] if len(costs) in best else None
