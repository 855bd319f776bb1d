"""Comparing DTensors with plain tensors. Parts are cut here, with none of the package's code.

A test module that sets `pytestmark = on_every_device` runs once a device. There `sample` and
`on_mesh` use the device under test, and `here` moves other tensors to it. `place` and the checks
move their tensors to the mesh's device, so they also serve on real ranks.
"""

import contextlib
import functools
import itertools
import os
import random
from typing import NamedTuple

import pytest
import torch
from repeats import difference_from_plain, later_difference, state_of
from torch import Tensor
from torch.utils._pytree import tree_leaves

import dtensor
import funcol
from dtensor import DTensor, Partial, Replicate, Shard
from dtensor.debug import CommDebugMode

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)

on_every_device = pytest.mark.usefixtures("on_device")
_devices = ["cpu"]
_REPEAT_EVERY = 16  # A repeated case costs as much as several others.


@contextlib.contextmanager
def using(device):
    """Make `device` the one under test, for all threads."""
    _devices.append(device)
    try:
        yield
    finally:
        _devices.pop()


def device_type():
    return _devices[-1]


def only_on_cpu(reason):
    if device_type() != "cpu":
        pytest.skip(reason)


def here(value, device=None):
    """A module or tensor on the device under test. A leaf stays one."""
    device = device or device_type()
    if isinstance(value, Tensor) and value.is_leaf and value.device.type != device:
        return value.detach().to(device).requires_grad_(value.requires_grad)
    return value.to(device)


class Arrangement(NamedTuple):
    """Placements, and the order in which the mesh dimensions split.

    Where one is expected, a list of placements will do, or one placement on a 1-D mesh.
    """

    placements: tuple
    order: tuple | None = None

    @classmethod
    def of(cls, given):
        if isinstance(given, cls):
            return given
        return cls(tuple(given) if isinstance(given, list | tuple) else (given,))


def sample(*shape, dtype=torch.float64):
    """Distinct multiples of 1/4 (or integers) in a random order, so that sums are exact."""
    count = torch.Size(shape).numel()
    values = here((torch.randperm(count) - count // 2).reshape(shape))
    if dtype.is_complex:
        return torch.complex(sample(*shape), sample(*shape)).to(dtype)
    if dtype == torch.bool:
        return values % 2 == 0
    return values.to(dtype) / 4 if dtype.is_floating_point else values.to(dtype)


def shards_of(dim, length):
    """Splits of one dimension: plain, all on the first rank, by unit, by period, by sections."""
    shards = [Shard(dim)]
    if length > 1:
        shards.append(Shard(dim, unit=length))
    if divisors := [size for size in range(2, length) if length % size == 0]:
        shards += [Shard(dim, unit=divisors[0]), Shard(dim, period=divisors[-1])]
    if length > 4:
        shards.append(Shard(dim, unit=(2, 1), period=(4, length - 4)))
    return shards


def arrangements(shape, mesh_shape, reductions=("sum",)):
    """Every way worth trying to place `shape`. Shapes such as (5, 6) and (1, 4) give uneven and
    empty shards. Splits of one tensor dimension come in each order."""
    options = [R, *map(Partial, reductions)]
    options += [shard for dim, length in enumerate(shape) for shard in shards_of(dim, length)]
    found = []
    for placements in itertools.product(options, repeat=len(mesh_shape)):
        if len({p for p in placements if p.is_partial()}) > 1:
            continue
        nestings = {}
        for order in itertools.permutations(range(len(mesh_shape))):
            nesting = tuple(
                tuple(m for m in order if placements[m].is_shard(dim)) for dim in range(len(shape))
            )
            nestings.setdefault(nesting, order)
        found += [Arrangement(placements, order) for order in nestings.values()]
    return found


def positions(shard, length, ways, index):
    """The positions that rank `index` holds, dealt out as the docstring of `Shard` says."""
    periods = shard.period or length
    periods = periods if isinstance(periods, tuple) else (periods,)
    units = shard.unit if isinstance(shard.unit, tuple) else (shard.unit,)
    held, start = [], 0
    sections = itertools.cycle(zip(periods, units, strict=True))
    while start < length:
        period, unit = next(sections)
        blocks = torch.arange(start, start + period).split(unit)
        chunks = torch.arange(len(blocks)).chunk(ways)
        for block in chunks[index].tolist() if index < len(chunks) else ():
            held += blocks[block].tolist()
        start += period
    return [position for position in held if position < length]


def term(tensor, reduction, ways, index):
    """One of `ways` different terms that reduce to `tensor`."""
    if ways == 1:
        return tensor
    place = torch.arange(tensor.numel(), device=tensor.device).reshape(tensor.shape)
    owns = (place + 1) % ways == index
    if tensor.dtype == torch.bool:
        return torch.where(owns, tensor, reduction in ("min", "product", "band"))
    noise = (place % 3 + 1).to(tensor.dtype)
    if reduction in ("sum", "avg"):
        offset = noise * (index or -ways * (ways - 1) // 2)
        return offset + tensor if reduction == "avg" or index == 0 else offset
    if reduction in ("min", "max"):
        return torch.where(owns, tensor, tensor + noise if reduction == "min" else tensor - noise)
    if reduction == "product":
        return torch.where(owns, tensor * (-1) ** (ways - 1), -torch.ones_like(tensor))
    return torch.where(owns, tensor, -1 if reduction == "band" else 0)


def part(tensor, mesh, arrangement):
    """What the caller holds of `tensor`, in new memory."""
    placements, order = Arrangement.of(arrangement)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return tensor.new_empty(0)
    for m in order or range(mesh.ndim):
        placement, ways, index = placements[m], mesh.shape[m], coordinate[m]
        if placement.is_shard():
            held = positions(placement, tensor.size(placement.dim), ways, index)
            held = torch.tensor(held, dtype=torch.long, device=tensor.device)
            tensor = tensor.index_select(placement.dim, held)
        elif placement.is_partial():
            tensor = term(tensor, placement.reduce_op, ways, index)
    return tensor.clone(memory_format=torch.contiguous_format)


def place(tensor, mesh, arrangement):
    """A contiguous leaf with the values of `tensor`; a plain one if `arrangement` is None."""
    tensor = tensor if tensor.is_meta else here(tensor, mesh.device_type)
    if arrangement is None:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    placements, order = Arrangement.of(arrangement)
    local = part(tensor.detach(), mesh, arrangement)
    placed = DTensor.from_local(local, mesh, placements, shape=tensor.shape, order=order)
    return placed.requires_grad_(tensor.requires_grad)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(actual, expected, *, exact=False):
    """`actual` has the global shape, dtype and values of `expected`, and this rank its part.

    An `expected` on the CPU serves for any device.
    """
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, exact=exact)
        return
    if not isinstance(expected, Tensor):
        assert actual == expected
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.is_cpu:
        expected = expected.detach().to(actual.device)
    pairs = [(actual, expected)]
    with torch.no_grad():
        if isinstance(actual, DTensor):
            mesh, pairs = actual.device_mesh, [(actual.full_tensor(), expected)]
            assert actual.to_local().device.type == mesh.device_type
            if mesh.get_coordinate() is None:
                pairs = [(actual.to_local(), expected.new_empty(0))]
            elif not any(placement.is_partial() for placement in actual.placements):
                arrangement = Arrangement(actual.placements, actual.split_order)
                pairs.append((actual.to_local(), part(expected, mesh, arrangement)))
        for got, wanted in pairs:
            if not (got.dtype == wanted.dtype and torch.equal(got, wanted)):
                tolerances = {"rtol": 0, "atol": 0} if exact else {}
                torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)


def on_mesh(fn, mesh_shape=(2,), names=None):
    """The results of `fn(mesh)` on each simulated rank."""

    def rank():
        return fn(dtensor.init_device_mesh(device_type(), mesh_shape, mesh_dim_names=names))

    return funcol.simulate(rank, torch.Size(mesh_shape).numel())


def collectives(fn):
    """The result of `fn()`, and how often it ran each collective."""
    with CommDebugMode() as mode:
        result = fn()
    return result, dict(mode.get_comm_counts())


def check(fn, *tensors, mesh_shape=(2,), placements, strict=False, grad=True):
    """Assert on every rank that `fn` gives the values, dtypes, writes and gradients that it gives
    on plain tensors. Returns the placements of its results.

    It is then repeated, also without gradients, and each run must be like the first; see `repeats`.

    Args:
        placements: One arrangement for each tensor; None leaves that tensor plain.
        strict: Refuse communication, forward and backward. "forward" refuses it only there.
        grad: Differentiate by the inexact tensors. Turn it off where `fn` writes to them.
    """
    options = {"placements": placements, "strict": strict, "grad": grad}
    found = on_mesh(lambda mesh: check_on(mesh, fn, *tensors, **options), mesh_shape)
    assert all(other == found[0] for other in found)
    return found[0]


def check_all(fn, *tensors, mesh_shape=(2,), reductions=("sum",), limit=60, **options):
    """`check`, for the combinations of the tensors' `arrangements`, or `limit` random ones.

    They are `thinned`, and one in `_REPEAT_EVERY` is repeated.
    """
    choices = [arrangements(tensor.shape, mesh_shape, reductions) for tensor in tensors]
    cases = thinned(seeded_product(choices, limit))
    if device_type() != "cpu":  # Plans are alike on all devices, and each comparison waits for it.
        cases = cases[:: -(len(cases) // -10)]

    repeated = random.Random(len(cases)).sample(cases, -(len(cases) // -_REPEAT_EVERY))

    def rank(mesh):
        for case in cases:
            check_on(mesh, fn, *tensors, placements=case, repeat=case in repeated, **options)

    on_mesh(rank, mesh_shape)


def thinned(cases):
    """A seeded third of the cases of a long sweep, unless SHARDWISE_EXHAUSTIVE=1 asks for all."""
    if len(cases) <= 12 or _is_exhaustive():
        return cases
    # A stride would keep in step with the choices of a product.
    return random.Random(len(cases)).sample(cases, max(12, len(cases) // 3))


def _is_exhaustive():
    return os.environ.get("SHARDWISE_EXHAUSTIVE") == "1"


def seeded_product(choices, limit):
    """All combinations of one item of each list, or `limit` random ones if there are more."""
    if torch.Size(map(len, choices)).numel() <= limit:
        return list(itertools.product(*choices))
    picks = [torch.randint(len(items), (limit,)).tolist() for items in choices]
    columns = ([items[i] for i in pick] for items, pick in zip(choices, picks, strict=True))
    return list(zip(*columns, strict=True))


def check_on(mesh, fn, *tensors, placements, strict=False, grad=True, repeat=True):
    """One rank's side of `check`, for a test that starts the ranks itself."""
    with noting(f"With the placements {placements} on {mesh}."):
        checked = functools.partial(_check_runs, mesh, fn, tensors, placements, strict)
        found = checked(grad, repeat, uncached=True)
        if repeat and (grad or _is_exhaustive()):
            with noting("Under no_grad."), torch.no_grad():
                checked(False, repeat, uncached=_is_exhaustive())
    return found[0] if len(found) == 1 else found


def _check_runs(mesh, fn, tensors, placements, strict, grad, repeat, uncached):
    plain = [tensor.detach().to(mesh.device_type, copy=True) for tensor in tensors]
    plain = [tensor.requires_grad_(grad and _is_inexact(tensor)) for tensor in plain]
    originals = [place(t, mesh, where) for t, where in zip(plain, placements, strict=True)]
    expected = _as_list(fn(*plain))
    tracked = [i for i, y in enumerate(expected) if getattr(y, "requires_grad", False)]
    tracked = tracked if torch.is_grad_enabled() else []
    weights, seeds = [_weights(expected[i]) for i in tracked], []
    if tracked:
        torch.autograd.backward([expected[i] for i in tracked], weights)

    def run():
        placed = [*map(_copy_of, originals)] if repeat else originals
        with _refusing(strict):
            actual = _as_list(fn(*placed))
        if tracked:
            if not seeds:
                seeds.extend(_like(w, actual[i]) for w, i in zip(weights, tracked, strict=True))
            given = [*map(_copy_of, seeds)] if repeat else seeds
            with _refusing(strict is True):
                torch.autograd.backward([actual[i] for i in tracked], given)
        return placed, actual

    def state(operands, results):
        named = {f"operand {i}": x for i, x in enumerate(operands)}
        named |= {f"result {i}": y for i, y in enumerate(tree_leaves(results))}
        leaves = enumerate(operands if tracked else ())
        return state_of(named | {f"gradient {i}": x.grad for i, x in leaves})

    placed, actual = run()
    first = state(placed, actual) if repeat else None
    assert_same(actual, expected)
    assert _devices_of(actual) == _devices_of(expected)
    assert_same(placed, plain)
    for leaf, reference in zip(placed, plain, strict=True) if tracked else ():
        assert isinstance(leaf, DTensor) or not isinstance(leaf.grad, DTensor)
        assert_same(leaf.grad, reference.grad)
    if repeat:
        found = later_difference(first, lambda: state(*run()), uncached=uncached)
        alike = all(tensor.is_contiguous() for tensor in tensors)  # As the placed ones are.
        found = found or difference_from_plain(first, state(plain, expected), aliases=alike)
        assert not found, found
    return [y.placements if isinstance(y, DTensor) else None for y in actual]


def _copy_of(leaf):
    """Like `leaf`, in new memory, made with no operator on a DTensor."""
    if not isinstance(leaf, DTensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    with torch.no_grad():
        local = leaf.to_local().detach().clone()
    geometry = {"shape": leaf.shape, "order": leaf.split_order}
    copy = DTensor.from_local(local, leaf.device_mesh, leaf.placements, **geometry)
    return copy.requires_grad_(leaf.requires_grad)


@contextlib.contextmanager
def noting(text):
    """Say which case of a loop has failed."""
    try:
        yield
    except BaseException as error:
        error.add_note(text)
        raise


def _as_list(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def _devices_of(results):
    return [result.device for result in results if isinstance(result, Tensor)]


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _refusing(strict):
    return dtensor.strict() if strict else contextlib.nullcontext()


def _weights(result):
    weights = (torch.arange(result.numel()) * 5 % 11 - 4).reshape(result.shape)
    return weights.to(result.device, result.dtype)


def _like(gradient, result):
    """`gradient`, lying as that of `result` would in a model."""
    if not isinstance(result, DTensor):
        return gradient
    placements = tuple(R if p.is_partial() else p for p in result.placements)
    return place(gradient, result.device_mesh, Arrangement(placements, result.split_order))
