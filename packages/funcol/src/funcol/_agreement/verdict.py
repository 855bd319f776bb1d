"""What it means that the stamps of a collective differ. All ranks judge the same reports alike."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from funcol._agreement.labels import Fields
from funcol._agreement.summaries import Summary


class Precision(NamedTuple):
    """Bounds on the distance between two ranks' tensors, as shares of their norm."""

    unnoticed: float
    """Up to here the stamps agree."""
    tolerated: float
    of_peak: float
    """Of the largest norm in that place so far: a small difference of large values keeps their
    rounding errors, as the gradient of a loss that has converged does."""


FINE, COARSE = Precision(2**-14, 2**-9, 2**-16), Precision(2**-7, 2**-4, 2**-6)


class Basis(enum.Enum):
    """The field by which a group's ranks compare labels."""

    ORDER = "by_order"
    PLACE = "by_place"
    NONE = "is_opaque"


class Manner(NamedTuple):
    """How a group's ranks make their stamps. They change it together."""

    basis: Basis = Basis.ORDER
    precision: Precision | None = None
    """None while they have had the same bits."""


class Entry(NamedTuple):
    """A claim, as a report has it."""

    ranks: tuple[int, ...]
    what: str
    beside: Fields
    summary: Summary | None
    peak: float


class Report(NamedTuple):
    call: str
    subject: Fields | None
    entries: list[Entry]
    lost: tuple[int, int]
    """The count and the total of the claims that are too old to be among them."""
    is_noisy: bool
    is_coarse: bool
    is_contended: bool


class Fault(enum.Enum):
    THREADS = enum.auto()
    TENSORS = enum.auto()
    VALUES = enum.auto()


class Verdict(NamedTuple):
    manner: Manner
    has_drifted: bool = False
    fault: Fault | None = None
    culprits: dict[int, int] | None = None
    """By position in the group, the index of the entry that is at fault."""
    odd: tuple[int, int] = (0, 0)
    """Two positions whose entries differ."""


def judge(reports: Sequence[Report], manner: Manner) -> Verdict:
    if any(report.is_contended for report in reports):
        return Verdict(manner, fault=Fault.THREADS)
    subjects = [report.subject for report in reports if report.subject is not None]
    subjects = subjects if len(subjects) == len(reports) else []
    basis = _basis_for(subjects, manner.basis)
    has_other_content = basis is not Basis.NONE and len({s.content for s in subjects}) > 1
    precision = COARSE if any(report.is_coarse for report in reports) else FINE
    is_noisy, has_drifted = any(report.is_noisy for report in reports), False
    named = []
    for lists in _matched(reports, basis or manner.basis):
        longest = max(lists, key=lambda place: len(lists[place]))
        if lists[longest][0][1].summary is None:
            named.append(lists)
            continue
        for place in lists:
            shares = list(_shares(lists[longest], lists[place], precision))
            if shares and (failed := shares[-1])[0] > precision.tolerated:
                # A number is the rank's own affair until what comes from it is sent.
                if has_other_content or not _is_number(lists[place][failed[1]][1]):
                    return _blaming(manner, Fault.VALUES, lists, failed[1], (longest, place))
                shares.pop()
            is_noisy |= any(share for share, _ in shares)
            has_drifted |= any(share > precision.unnoticed / 4 for share, _ in shares)
    counts, totals = zip(*(report.lost for report in reports), strict=True)
    if len(set(totals)) > 1:
        if len(set(counts)) == 1 and not is_noisy:
            return Verdict(manner, fault=Fault.VALUES)
        is_noisy = True  # It cannot be ruled out.
    if basis is None or (has_other_content and not is_noisy):
        return Verdict(manner, fault=Fault.TENSORS)
    for lists in named:
        labels = [entries[0][1].beside for entries in lists.values()]
        found = _basis_for(labels, basis)
        is_same = is_noisy or found is Basis.NONE or len({s.content for s in labels}) == 1
        if found is None or not is_same:
            return _blaming(manner, Fault.TENSORS, lists, 0, (0, 0))
    return Verdict(Manner(basis, precision if is_noisy else None), has_drifted)


def _basis_for(labels: Sequence[Fields], present: Basis) -> Basis | None:
    """The basis by which `labels` agree, if there is one."""
    if present is Basis.NONE or len({label.is_opaque for label in labels}) > 1:
        return Basis.NONE
    agree = (b for b in (present, Basis.ORDER, Basis.PLACE) if len(_values(labels, b)) <= 1)
    return next(agree, None)


def _values(labels: Sequence[Fields], basis: Basis) -> set[int]:
    return {getattr(label, basis.value) for label in labels}


_Lists = dict[int, list[tuple[int, Entry]]]


def _matched(reports: Sequence[Report], basis: Basis) -> Iterator[_Lists]:
    """For each use, the entries of the ranks that have made it, with their indices."""
    uses: dict[Any, _Lists] = defaultdict(lambda: defaultdict(list))
    for place, report in enumerate(reports):
        for index, entry in enumerate(report.entries):
            beside = (
                entry.summary and basis is not Basis.NONE and getattr(entry.beside, basis.value)
            )
            uses[entry.ranks, entry.what, beside][place].append((index, entry))
    return (lists for lists in uses.values() if len(lists) > 1)


def _shares(
    longer: list[tuple[int, Entry]], shorter: list[tuple[int, Entry]], precision: Precision
) -> Iterator[tuple[float, int]]:
    """How far each of `shorter` is from its match, and its position; up to the first with none.

    The entries of `longer` that are passed over are from local work of that rank's own.
    """
    passed = 0
    for position, (_, entry) in enumerate(shorter):
        while (
            share := _share(entry, longer[position + passed][1], precision)
        ) > precision.tolerated:
            if passed == len(longer) - len(shorter):
                yield share, position
                return
            passed += 1
        yield share, position


def _share(one: Entry, other: Entry, precision: Precision) -> float:
    assert one.summary is not None and other.summary is not None, "they are about values"  # noqa: PT018
    distance = one.summary.distance(other.summary)
    peak = max(one.peak, other.peak) * precision.of_peak / precision.tolerated
    scale = max(one.summary.norm, other.summary.norm, 0 if one.summary.is_number else peak)
    return distance and (distance / scale if scale else math.inf)


def _is_number(entry: Entry) -> bool:
    return entry.summary is not None and entry.summary.is_number


def _blaming(
    manner: Manner, fault: Fault, lists: _Lists, position: int, odd: tuple[int, int]
) -> Verdict:
    culprits = {place: found[min(position, len(found) - 1)][0] for place, found in lists.items()}
    return Verdict(manner, fault=fault, culprits=culprits, odd=odd)
