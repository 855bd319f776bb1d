"""Making a flat program shorter, and putting its checks before anything that it changes."""

import math
from collections import Counter, defaultdict
from typing import Any

import torch

from proxy_trace._errors import TraceError
from proxy_trace._flat.program import Buffer, Effect, Flat, Step, View, tensor_of, with_views

_LARGEST_FOLDED = 2**18  # Elements. A program keeps its constants for as long as it lives.


def simplify(flat: Flat) -> None:
    drop_repeats(flat)
    drop_unused(flat)
    fold_constants(flat)
    hoist_checks(flat)


def drop_repeats(flat: Flat) -> None:
    """Of equal calls on equal values, keep the first."""
    changing, kept = flat.changing(), []
    versions: Counter[Buffer | None] = Counter()
    firsts: dict[Any, Step] = {}
    others: dict[Buffer, Buffer] = {}
    for step in flat.steps:
        step.redirect(others)
        is_free = step.effect is not Effect.ANY and not step.writes and step.check is None
        if is_free and not any(b in changing or b.is_shared for b in step.made):
            key = step.op, tuple(step.kwargs), _key((step.args, *step.kwargs.values()), versions)
            if (first := firsts.setdefault(key, step)) is not step:
                others.update(zip(step.made, first.made, strict=True))
                continue
        versions.update(step.written_memories)
        kept.append(step)
    flat.steps = kept


def _key(value: Any, versions: Counter[Buffer | None]) -> Any:
    if type(value) is View:
        # The stride of a single element says nothing.
        steps = tuple([s if n > 1 else 0 for n, s in zip(value.size, value.stride, strict=True)])
        return value.buffer, value.offset, value.size, steps, versions[value.buffer.memory]
    if isinstance(value, list | tuple):
        return tuple([_key(item, versions) for item in value])
    return repr(value) if isinstance(value, int | float | complex) else value


def drop_unused(flat: Flat) -> None:
    needed, kept = {view.buffer for view in flat.outputs}, []
    for step in reversed(flat.steps):
        touched = (*step.made, *(view.buffer for view in step.writes))
        is_seen = any(buffer in needed for buffer in touched)
        is_seen = is_seen or any(view.buffer.is_shared for view in step.writes)
        if is_seen or step.may_raise or step.effect is not Effect.NONE or step.check is not None:
            needed.update(view.buffer for view in step.reads)
            kept.append(step)
    flat.steps = kept[::-1]


def fold_constants(flat: Flat) -> None:
    """Run what depends on literals alone. A parameter is none: it can change with no sign."""
    changing, kept = flat.changing(), []
    for step in flat.steps:
        is_free = step.effect is Effect.NONE and not step.writes and step.check is None
        is_free = is_free and bool(step.made)
        is_known = all(v.buffer.value is not None and not v.buffer.is_shared for v in step.reads)
        if not (is_free and is_known and all(_may_be_kept(b, changing) for b in step.made)):
            kept.append(step)
            continue
        kwargs = {name: with_views(value, tensor_of) for name, value in step.kwargs.items()}
        values = step.op(*with_views(step.args, tensor_of), **kwargs)
        results = step.results if isinstance(step.results, list) else [step.results]
        values = [values] if isinstance(values, torch.Tensor) else values
        for buffer, value in zip(results, values, strict=True):
            if buffer is not None:
                buffer.value = laid_out(value, buffer)
    flat.steps = kept


def _may_be_kept(buffer: Buffer, changing: set[Buffer]) -> bool:
    is_small = math.prod(buffer.size) <= _LARGEST_FOLDED
    return is_small and buffer not in changing and not buffer.is_shared


def laid_out(tensor: torch.Tensor, buffer: Buffer) -> torch.Tensor:
    """`tensor`, with the strides on which the views of `buffer` count."""
    steps = zip(buffer.size, buffer.stride, tensor.stride(), strict=False)
    if tensor.shape != buffer.size or all(n < 2 or one == other for n, one, other in steps):
        return tensor
    return tensor.new_empty_strided(buffer.size, buffer.stride).copy_(tensor)


def hoist_checks(flat: Flat) -> None:
    """Start with the checks and what they need, so that a run which fails one has done nothing.

    Raises:
        TraceError: A check needs a step that has an effect, such as a collective or a write.
    """
    if not any(step.check for step in flat.steps):
        return
    earlier, hoisted = _dependencies(flat.steps), set()
    for check, checking in ((step.check, step) for step in flat.steps if step.check):
        pending = [checking]
        while pending:
            if (step := pending.pop()) in hoisted:
                continue
            if step.effect is not Effect.NONE or any(v.buffer.is_shared for v in step.writes):
                raise TraceError(
                    f"It reads a value or a shape that depends on {step.op.__name__}, which "
                    f"cannot be run just to check it.\n  at {check.where}\n"
                    "Keep it in a tensor, with torch.where in place of a branch."
                )
            hoisted.add(step)
            pending += earlier[step]
    flat.steps.sort(key=lambda step: step not in hoisted)


def _dependencies(steps: list[Step]) -> dict[Step, list[Step]]:
    """For each step, those that it must come after."""
    writer: dict[Buffer | None, Step] = {}
    maker: dict[Buffer, Step] = {}
    readers: dict[Buffer | None, list[Step]] = defaultdict(list)
    earlier: dict[Step, list[Step]] = {}
    for step in steps:
        buffers = [view.buffer for view in step.reads]
        earlier[step] = [maker[buffer] for buffer in buffers if buffer in maker]
        earlier[step] += [writer[buffer.memory] for buffer in buffers if buffer.memory in writer]
        for memory in step.written_memories:
            earlier[step] += readers.pop(memory, ())
            writer[memory] = step
        for buffer in buffers:
            readers[buffer.memory].append(step)
        maker.update(dict.fromkeys(step.made, step))
    return earlier
