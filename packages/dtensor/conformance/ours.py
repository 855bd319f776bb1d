"""Cases on our DTensor, with simulated ranks."""

import functools
import itertools
import math
import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import oracle
import torch
from repeats import bits, difference, difference_from_plain, later_difference

import funcol
from conformance import placing
from conformance.cases import run, spellings
from conformance.devices import BrokenDevice, synchronize
from conformance.operators import HIDDEN_VIEWS, UNCOUNTED, UNREPEATABLE, has_values
from conformance.selection import Selection
from conformance.verdicts import Fault, compare, described, is_sparse, judge
from dtensor import DTensor, ShardingError, init_device_mesh
from dtensor.debug import CommDebugMode


@dataclass
class Findings:
    """What the cases of one operator showed."""

    cases: Counter = field(default_factory=Counter)
    """By variant."""
    notes: Counter = field(default_factory=Counter)
    """How many cases were rounding, were sparse, or raised on plain tensors."""
    failures: list = field(default_factory=list)
    counted: dict = field(default_factory=dict)
    """By label: whether it was right, whether it needed no collective, and the case in words."""
    broke_device: bool = False
    """The operator's other cases were not run, and its process must be replaced."""


def check_operator(name, options, count):
    findings = Findings()
    try:
        try:
            _check_all(Selection(name, options), findings, count)
        finally:
            synchronize(options.device)
    except BrokenDevice:
        findings.broke_device = True
    except Exception as error:
        findings.failures.append(f"{name}\n    the sweep raised {described(error)}{_origin(error)}")
    return findings


def _check_all(selection, findings, count):
    for case in selection.counted() if count else ():
        collectives, expected = [], run(case)
        right = _check(case, findings, collectives)
        if expected.error is None:
            right = right and not is_sparse(case, expected)
            findings.counted[case.label] = (right, not any(collectives), str(case))
    for case in selection.checked():
        _check(case, findings)


def _check(case, findings, collectives=None):
    def find_fault(tried):
        expected = run(tried)
        synchronize(case.device)  # What the plain call breaks is no fault of ours.
        if tried is case:
            findings.notes["raise"] += expected.error is not None
            findings.notes["sparse"] += is_sparse(case, expected)
        elif expected.error is not None:
            return Fault("has no double precision")
        arguments = (tried, expected, _Reference.of(tried, expected), collectives)
        try:
            faults = funcol.simulate(_on_rank, math.prod(case.mesh_shape), args=arguments)
        except Exception as error:
            faults = [Fault(f"reading the outcome raised {described(error)}{_origin(error)}")]
        try:
            synchronize(case.device)
        except BrokenDevice as error:
            findings.failures.append(f"{tried}\n    broke the GPU: {error}")
            raise
        return min(filter(None, faults), key=lambda fault: fault.may_be_rounding, default=None)

    failure, is_rounding = judge(case, find_fault)
    findings.cases[case.variant] += 1
    findings.notes["rounding"] += is_rounding
    if failure is not None:
        findings.failures.append(f"{case}\n    {failure}")
    return failure is None


class _Reference(NamedTuple):
    """What the plain run tells about the runs on DTensors."""

    has_values: bool
    state: dict
    spellings: list
    """Those that give plain tensors the same outcome."""

    @classmethod
    def of(cls, case, expected):
        operands = [x.values for x in case.operands]
        values = expected.error is None and has_values(case.name, operands, expected.results)
        values &= not (case.name in UNREPEATABLE and "gelsy" in case.leaves)
        state = expected.state(values)
        others = [] if expected.error else spellings(case)
        alike = [f for f in others if not difference(run(case, function=f).state(values), state)]
        return cls(values, state, alike)


def _on_rank(case, expected, reference, collectives):
    mesh, parts = init_device_mesh(case.device, case.mesh_shape), {}

    def place(count, values, arrangement):
        if arrangement is None:
            return placing.copy_of(values)
        # Every run places the same tensors in the same order, and cutting one is slow.
        if (key := (next(count), values.shape, values.dtype)) not in parts:
            parts[key] = placing.part(values, mesh.shape, mesh.get_coordinate(), arrangement)
        geometry = {"shape": values.shape, "stride": values.stride(), "order": arrangement.order}
        local = placing.copy_of(parts[key])
        return DTensor.from_local(local, mesh, arrangement.placements, **geometry)

    def once(**options):
        return run(case, functools.partial(place, itertools.count()), **options)

    def state_as(function):
        return once(function=function).state(reference.has_values)

    def watch(function, args, kwargs):
        with CommDebugMode() as mode:
            result = function(*args, **kwargs)
        collectives.append(mode.get_total_counts())
        return result

    actual = once(watch=None if collectives is None else watch)
    if isinstance(actual.error, funcol.CollectiveError):
        return Fault(f"the ranks parted ways: {described(actual.error)}")
    if collectives is not None:  # It is there to be counted; other cases repeat the operator.
        return _against_plain(case, actual, expected)
    first = actual.state(reference.has_values)
    others = {f.__name__: functools.partial(state_as, f) for f in reference.spellings}
    later = later_difference(
        first, functools.partial(state_as, None), others, uncached=case.uncached
    )
    fault = _against_plain(case, actual, expected)
    if fault is not None and not fault.may_be_rounding:
        return fault
    if later is None and actual.error is None:
        aliases = case.name not in HIDDEN_VIEWS
        writes = not (case.name in UNCOUNTED and case.variant == "out")
        later = difference_from_plain(first, reference.state, aliases=aliases, writes=writes)
    return fault if later is None else Fault(later)


def _against_plain(case, actual, expected):
    if is_sparse(case, expected):
        if isinstance(actual.error, ShardingError) and "sparse" in str(actual.error):
            return None
        if expected.error is None:
            return Fault(f"gave {described(actual.error)}, not a ShardingError about sparsity")
    misplaced = []
    if actual.error is None:
        for values in (actual.results, actual.operands, actual.gradients):
            values[:] = [_whole(x, misplaced) for x in values]
    fault = compare(case, actual, expected)
    if fault is not None and actual.error is not None:
        return Fault(fault.text + _origin(actual.error))
    if misplaced and (fault is None or fault.may_be_rounding):
        return Fault(f"a local tensor is not its rank's part under {misplaced[0]}")
    return fault


def _whole(value, misplaced):
    if not isinstance(value, DTensor):
        return value
    with torch.no_grad():
        whole, local = value.full_tensor(), value.to_local()
    if whole.shape != value.shape or whole.dtype != value.dtype:
        misplaced.append(value.placements)
    elif not any(p.is_partial() for p in value.placements) and not whole.is_meta:
        where, mesh = oracle.Arrangement(value.placements, value.split_order), value.device_mesh
        wanted = placing.part(whole, mesh.shape, mesh.get_coordinate(), where)
        if local.shape != wanted.shape or not torch.equal(bits(local.cpu()), bits(wanted.cpu())):
            misplaced.append(value.placements)
    return whole


def _origin(error):
    frames = reversed(traceback.extract_tb(error.__traceback__)[-5:])
    return " at " + " < ".join(f"{f.filename.rpartition('/')[2]}:{f.lineno}" for f in frames)
