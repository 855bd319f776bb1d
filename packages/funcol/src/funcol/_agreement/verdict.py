"""What it means that the stamps of a collective differ. All ranks judge the same reports alike."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, final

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

GRADIENT = "a backward pass"
"""The `what` of a claim about a gradient. Where last bits differ, a ReLU may open on one rank."""
_ELEMENTS = 4  # So a gradient may then differ by about this many of its elements' size.
_HISTORY = 32  # After so many claims with the same bits, rounding is an unlikely cause.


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
    by_clock: bool = True
    """Whether the number of a tensor's latest claim then stands in for its content."""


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
    clock: int
    is_noisy: bool
    is_coarse: bool
    is_contended: bool
    traces: int
    """Where it differs, the subjects cannot be compared."""
    detours: int
    """Where it differs, no later ones can either."""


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


_Lists = dict[int, list[tuple[int, Entry]]]
"""By position in the group, some entries with their indices."""


def judge(reports: Sequence[Report], manner: Manner) -> Verdict:
    if any(report.is_contended for report in reports):
        return Verdict(manner, fault=Fault.THREADS)
    subjects = [report.subject for report in reports if report.subject is not None]
    is_alike = len(subjects) == len(reports) and len({report.traces for report in reports}) == 1
    subjects = subjects if is_alike else []
    is_comparable = len({report.detours for report in reports}) == 1
    basis = _basis_for(subjects, manner.basis) if is_comparable else Basis.NONE
    subjects = [] if basis is Basis.NONE else subjects
    has_other_content = len({subject.content for subject in subjects}) > 1
    uses = list(_matched(reports, by_labels=basis is not Basis.NONE))
    values = _Values(reports)
    counts, totals = zip(*(report.lost for report in reports), strict=True)
    # Where one rank has lost more claims than another, the rest cannot be paired.
    for lists in uses if len(set(counts)) == 1 else ():
        if _first(lists).summary is not None:
            values.compare(lists)
    # A number is the rank's own affair until what comes from it is sent, as far as that shows.
    for lists, position, odd in values.unequal:
        if not _is_number(_first(lists)) or has_other_content or values.is_noisy:
            return _blaming(manner, Fault.VALUES, lists, position, odd)
    if len(set(counts)) == 1 and len(set(totals)) > 1 and not values.is_noisy:
        return Verdict(manner, fault=Fault.VALUES)
    is_timed = values.is_noisy and manner.by_clock and len({s.latest for s in subjects}) > 1
    if is_timed and len({report.clock for report in reports}) == 1:
        return Verdict(manner, fault=Fault.TENSORS)
    if basis is None or (has_other_content and not values.is_noisy):
        return Verdict(manner, fault=Fault.TENSORS)
    for lists in (lists for lists in uses if _first(lists).summary is None):
        labels = [entries[0][1].beside for entries in lists.values()]
        found = _basis_for(labels, basis)
        is_same = values.is_noisy or found is Basis.NONE or len({s.content for s in labels}) == 1
        if found is None or not is_same:
            return _blaming(manner, Fault.TENSORS, lists, 0, (0, 0))
    precision = values.precision if values.is_noisy else None
    return Verdict(Manner(basis, precision, manner.by_clock and not is_timed), values.has_drifted)


@final
class _Values:
    """What the claims about values show, use by use."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self.precision = COARSE if any(report.is_coarse for report in reports) else FINE
        self.is_noisy, self.has_drifted = any(report.is_noisy for report in reports), False
        self.unequal: list[tuple[_Lists, int, tuple[int, int]]] = []
        self._has_history = all(r.clock - len(r.entries) >= _HISTORY for r in reports)

    def compare(self, lists: _Lists) -> None:
        """Entries of the longest list that are passed over are from that rank's own work."""
        longest = max(lists, key=lambda place: len(lists[place]))
        for place, found in lists.items():
            spare, others = len(lists[longest]) - len(found), iter(lists[longest])
            for position, (_, entry) in enumerate(found):
                while spare >= 0 and not self._are_near(entry, next(others)[1]):
                    spare -= 1
                if spare < 0:
                    self.unequal.append((lists, position, (longest, place)))
                    return

    def _are_near(self, one: Entry, other: Entry) -> bool:
        first, second, precision = one.summary, other.summary, self.precision
        assert first is not None, "the claim is about a value"
        assert second is not None, "the claim is about a value"
        distance, norm = first.distance(second), max(first.norm, second.norm)
        share = precision.tolerated / (4 if self._has_history and not self.is_noisy else 1)
        if self.is_noisy and one.what == GRADIENT:
            share = max(share, min(_ELEMENTS / math.sqrt(first.length or 1), 0.5))
        floor = 0 if first.is_number else max(one.peak, other.peak) * precision.of_peak
        if distance > max(share * norm, floor):
            return False
        self.is_noisy |= distance > 0
        self.has_drifted |= distance > norm * precision.unnoticed / 4
        return True


def _basis_for(labels: Sequence[Fields], present: Basis) -> Basis | None:
    """The basis by which `labels` agree, if there is one."""
    if present is Basis.NONE or len({label.is_opaque for label in labels}) > 1:
        return Basis.NONE
    agree = (b for b in (present, Basis.ORDER, Basis.PLACE) if len(_values(labels, b)) <= 1)
    return next(agree, None)


def _values(labels: Sequence[Fields], basis: Basis) -> set[int]:
    return {getattr(label, basis.value) for label in labels}


def _matched(reports: Sequence[Report], by_labels: bool) -> Iterator[_Lists]:
    """For each use, the entries of the ranks that have made it. Place pairs them, or else order."""
    left = [(p, i, entry) for p, r in enumerate(reports) for i, entry in enumerate(r.entries)]
    for basis in (Basis.PLACE, Basis.ORDER):
        uses: dict[Any, _Lists] = defaultdict(lambda: defaultdict(list))
        for place, index, entry in left:
            beside = by_labels and entry.summary and getattr(entry.beside, basis.value)
            uses[entry.ranks, entry.what, beside][place].append((index, entry))
        paired = [lists for lists in uses.values() if len(lists) > 1]
        yield from paired
        # A rank that is alone at its line is compared with the others, who may be at one line.
        everywhere = {
            (place, index)
            for lists in paired
            if len(lists) == len(reports)
            for place, found in lists.items()
            for index, _ in found
        }
        left = [item for item in left if item[:2] not in everywhere]


def _first(lists: _Lists) -> Entry:
    return next(iter(lists.values()))[0][1]


def _is_number(entry: Entry) -> bool:
    return entry.summary is not None and entry.summary.is_number


def _blaming(
    manner: Manner, fault: Fault, lists: _Lists, position: int, odd: tuple[int, int]
) -> Verdict:
    culprits = {place: found[min(position, len(found) - 1)][0] for place, found in lists.items()}
    return Verdict(manner, fault=fault, culprits=culprits, odd=odd)
