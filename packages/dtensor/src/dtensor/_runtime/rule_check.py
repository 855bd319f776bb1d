"""Trying a user's rule on made-up values, before a plan that rests on it is used.

Each rank simulates all ranks by itself, from fixed seeds. So all reach one verdict, none waits for
another, and no mode, compiler or generator of the caller's sees any of it.
"""

import contextlib
import math
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, final

import torch
from torch import Tensor

import funcol
from dtensor._caches import new_table, recall, remember
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import Coordinate
from dtensor._moves.moves import move
from dtensor._moves.pieces import blank
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.plan import Plan
from dtensor._planning.record import record_of
from dtensor._planning.samples import samples_of
from dtensor._runtime.kernel import bind_kernel
from dtensor._torch import DispatchMode, Operator, run_device_kernel


class _Values(NamedTuple):
    scale: float
    is_signed: bool


# Large values show a clamp or a curve, small ones an offset, and positive ones suit a logarithm.
_KINDS = (_Values(1, True), _Values(1, False), _Values(256, True), _Values(1 / 256, True))
_ROUNDS = 8
_FORGIVEN = 2  # A wrong result may come from a tie, or from a near cancellation.

_verdicts: dict[Any, tuple[str | None]] = new_table()


def check_rule(plan: Plan) -> None:
    """Raise if `plan` follows a user's rule to another result than the operator's."""
    if plan.signature is None or not plan.call.record.is_checked:
        return
    if all(target.is_replicated for target in plan.targets) and plan.signature.local is None:
        return
    device, wrong = _device_of(plan), None
    with warnings.catch_warnings(action="ignore"), _keeping_other_generators():
        # A rule may hold only for sizes like the real ones, so those have the last word.
        for sample in samples_of(plan):
            if (verdict := _verdict(sample, device)) == "":
                return
            wrong = wrong if verdict is None else (sample, verdict)
    if wrong is not None:
        sample, difference = wrong
        is_partial = any(p.is_partial() for target in plan.targets for p in target.placements)
        claim = "`linear`, `commutes` or `added`" if is_partial else "factors, `reduce` or `local`"
        raise ShardingError(
            f"The sharding rule of {plan.call.op} is wrong. On made-up operands {sample.targets} "
            f"it promises {sample.results}, but {difference}. Correct its {claim}, or its pair of "
            "placements. If the operator cannot take arbitrary values, register the rule with "
            "check=False."
        )


def _device_of(plan: Plan) -> torch.device:
    """With its index, which another thread would not know."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != plan.call.mesh.device_type:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


@contextlib.contextmanager
def _keeping_other_generators() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            stack.callback(numpy.set_state, numpy.get_state())
        yield


def _verdict(plan: Plan, device: torch.device) -> str | None:
    """What differs from one device's result; "" if nothing does, and None if no trial can tell."""
    call = plan.call
    key = (id(call.op), call.mesh, torch.get_default_dtype(), repr((call.args, call.kwargs)))
    if (found := recall(_verdicts, key)) is None:
        found = remember(_verdicts, key, (funcol.simulate(_trials, 1, args=(plan, device))[0],))
    return found[0]


def _trials(plan: Plan, device: torch.device) -> str | None:
    verdicts, size = [], max(plan.call.mesh.ranks) + 1
    # A few numbers may hide a difference by chance, and so get more rounds.
    elements = max(math.prod(target.shape) for target in plan.targets)
    with _on(device), _Contained(device, may_communicate=False):
        for trial in range(_ROUNDS * len(_KINDS)):
            with contextlib.suppress(Exception):  # These values may not suit the kernel.
                ranks = funcol.simulate(_as_rank, size, args=(plan, trial, device))
                verdicts.append(_judged(plan, [rank for rank in ranks if rank is not None]))
            if len(differences := [verdict for verdict in verdicts if verdict]) > _FORGIVEN:
                return differences[0]
            rounds, rest = divmod(trial + 1, len(_KINDS))
            if not (rest or differences) and rounds * elements >= _ROUNDS:
                break
    return "" if "" in verdicts else None


class _Outcome(NamedTuple):
    """What one rank has after a trial."""

    operands: list[Tensor]
    """Whole, as before the call."""
    results: list[Tensor]
    """Whole, and followed by the written operands."""
    parts: list[Tensor]
    """Its own parts of those."""


def _as_rank(plan: Plan, trial: int, device: torch.device) -> _Outcome | None:
    if (coordinate := plan.call.mesh.coordinate_of(funcol.get_rank())) is None:
        return None
    with _on(device):
        parts = [_made_up(plan, i, coordinate, trial, device) for i in range(len(plan.targets))]
        given = zip(parts, plan.targets, strict=True)
        operands = [move(part, layout, layout.replicated(), copy=True) for part, layout in given]
        with _Contained(device, may_communicate=True):
            pairs = _run(plan, bind_kernel(plan, coordinate), parts)
        results = [move(part, layout, layout.replicated()) for part, layout in pairs]
        return _Outcome(operands, results, [part for part, _ in pairs])


def _on(device: torch.device) -> Any:
    return torch.accelerator.device_index(device.index)  # It does nothing for None.


def _made_up(
    plan: Plan, operand: int, coordinate: Coordinate, trial: int, device: torch.device
) -> Tensor:
    layout, (scale, is_signed) = plan.targets[operand], _KINDS[trial % len(_KINDS)]
    # Replicas get one seed.
    own = [0 if p.is_replicate() else c for p, c in zip(layout.placements, coordinate, strict=True)]
    generator = torch.Generator().manual_seed(hash((trial, operand, *own)) % 2**31)
    shape, dtype = layout.local_shape(coordinate), layout.dtype
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        values = (torch.randn if is_signed else torch.rand)(shape, dtype=wide, generator=generator)
        values *= min(scale, torch.finfo(dtype).max ** 0.25)
    elif dtype is not torch.bool and any(p.is_partial() for p in layout.placements):
        low = -8 if is_signed and dtype.is_signed else 1
        values = torch.randint(low, 9, shape, generator=generator)
    else:
        stop = 2 if dtype is torch.bool else _index_limit(plan, device)
        low = int(stop > 2 and not is_signed)
        values = torch.randint(low, stop, shape, generator=generator)
    return blank(torch.empty(0, dtype=dtype, device=device), shape, layout.stride).copy_(values)


def _index_limit(plan: Plan, device: torch.device) -> int:
    """Integers may be indices, and one that is out of range ends all work on an accelerator."""
    if device.type != "cpu":
        return 1
    tensors = [x for x in (*plan.targets, *flattened(plan.results)) if isinstance(x, Layout)]
    return max(
        1, min([4, *(size for x in tensors if x.dtype.is_floating_point for size in x.shape)])
    )


def _run(plan: Plan, kernel: Any, operands: list[Tensor]) -> list[tuple[Tensor, Layout]]:
    """The results of `kernel`, and then the operands that it writes to, with their layouts."""
    call, given = plan.call, iter(operands)
    args, kwargs = map_nested(
        lambda arg: next(given) if isinstance(arg, Layout) else arg, (call.args, call.kwargs)
    )
    pairs = list(zip(flattened(kernel(*args, **kwargs)), flattened(plan.results), strict=True))
    if not call.schema.is_inplace:  # There the result counts, which `local` may return anew.
        written = [i for i, slot in enumerate(call.slots) if slot.name in call.schema.written]
        pairs += [(operands[index], plan.targets[index]) for index in written]
    return [pair for pair in pairs if isinstance(pair[0], Tensor)]


def _judged(plan: Plan, ranks: list[_Outcome]) -> str | None:
    first, again = (
        _run(plan, plan.call.op, [operand.clone() for operand in ranks[0].operands])
        for _ in range(2)
    )
    dtypes = [layout.dtype for layout in (*plan.targets, *(layout for _, layout in first))]
    inexact = [torch.finfo(d).eps for d in dtypes if d.is_floating_point or d.is_complex]
    # A kernel may compute with fewer bits than its tensors have.
    tolerance = max(1 / 128, 8 * max(inexact, default=0))
    verdict = None
    for index, ((whole, _), (repeated, _)) in enumerate(zip(first, again, strict=True)):
        expected, parts = _wide(whole), [_wide(rank.parts[index]) for rank in ranks]
        known = expected.isfinite()
        if not torch.equal(expected[known], _wide(repeated)[known]) or not known.any():
            continue  # It is uninitialised, or the kernel keeps a state.
        if whole.dtype.itemsize < 4 and any(part.isinf().any() for part in parts):
            continue  # A term may overflow where the total does not.
        largest = max(x[x.isfinite()].abs().max() for x in (expected, *parts) if x.isfinite().any())
        allowed = tolerance * largest if whole.is_floating_point() or whole.is_complex() else 0
        for rank in ranks:
            actual = _wide(rank.results[index])
            if actual.shape != expected.shape:
                return None  # The first call says more about that.
            if (wrong := known & ~((actual - expected).abs() <= allowed)).any():
                got, wanted = actual[wrong][0].item(), expected[wrong][0].item()
                return f"an element comes out as {got:.4g} where one device gives {wanted:.4g}"
        verdict = ""
    return verdict


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


@final
class _Contained(DispatchMode):
    """Stops a kernel before it draws a random number, or calls ranks that make no such trial."""

    only_counts = True  # It records nothing, so a plan's kernel goes the way that it does eagerly.

    def __init__(self, device: torch.device, may_communicate: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._may_communicate = device, may_communicate

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_simulated = func.namespace.startswith("funcol")
        draws = record_of(func).draws(args, kwargs)
        is_allowed = self._may_communicate if is_simulated else not draws
        if "c10d" in func.namespace or not is_allowed:
            raise NotImplementedError(f"{func} cannot be part of a trial.")
        if is_simulated or func.namespace == "aten":
            return func(*args, **kwargs)
        with self:  # What a custom kernel calls must come here too.
            return run_device_kernel(func, self._device, *args, **kwargs)
