"""Comparing a group's claims, and what its collectives carry, at no cost in messages.

Each collective has a *stamp*: one word, made of the label of its tensor and of the claims since the
last one. The call check compares it. Only if the stamps differ do the ranks exchange the claims
themselves, and either raise or make the collective again.
"""

import itertools
import math
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, final

import torch
from torch import Tensor

from funcol import _calls
from funcol._agreement.labels import ANONYMOUS, Label, derive, fields_of
from funcol._agreement.ledger import (
    KEPT,
    Account,
    Claim,
    Ledger,
    here,
    is_at_hand,
    is_capturing,
    weight_of,
)
from funcol._agreement.places import present_place
from funcol._agreement.summaries import Summary
from funcol._agreement.verdict import Basis, Entry, Fault, Manner, Report, Verdict, judge
from funcol._calls import WORD, Call, Operand
from funcol._check import LEEWAY, StampsDiffer, report
from funcol._errors import CollectiveError, CollectiveMismatchError, ReplicaMismatchError
from funcol._transports.interface import Transport
from subclass_core._internals import unrecorded, without_transforms

_T = TypeVar("_T")

# An accelerator's collectives have no stamp. The hosts compare at each power of two up to `WHOLLY`,
# and then once in `PERIOD`; from there on, only the claims before `SAMPLED` collectives of each.
WHOLLY, PERIOD, SAMPLED = 1024, 251, 8

_SPREAD = 0x9E3779B97F4A7C15
# The bytes of a label that go into a stamp, by the basis and by whether the last bits count.
_PARTS = {
    (Basis.ORDER, True): slice(0, 8),
    (Basis.ORDER, False): slice(0, 4),
    (Basis.PLACE, True): slice(4, 12),
    (Basis.PLACE, False): slice(8, 12),
}
_CAUSES = (
    "The usual causes are ranks with different seeds, a sampler that deals batches by rank, and a "
    "batch or a step that only some ranks skip. To find the exact place, run the program under "
    "`with dtensor.debug.check_replicas():`."
)


class _Open(NamedTuple):
    """An account's claims that the group has yet to compare."""

    account: Account
    since: tuple[int, int]
    until: tuple[int, int]
    claims: list[Claim]
    """The latest of them, which may not be all."""


_Snapshot = list[_Open]


class _Moment(NamedTuple):
    """What a comparison needs to know of the program, which a flight lets go on."""

    number: int
    clock: int
    is_autocast: bool
    ways: tuple[int, int]


class Members(Protocol):
    ranks: tuple[int, ...]
    rank: int
    begun: int

    def between_hosts(self) -> Transport: ...


@final
class Audit:
    """One group's. It is safe to use from several threads, and refuses those that overlap."""

    def __init__(self, group: Members, ledger: Ledger) -> None:
        self._group, self._ledger, self._members = group, ledger, frozenset(group.ranks)
        self._manner, self._part = Manner(), _PARTS[Basis.ORDER, True]
        self._accounts: list[Account] = []
        self._opened = 0  # How many accounts the ledger had when those were chosen.
        self._is_within: dict[tuple[int, ...], bool] = {}
        self._peaks: dict[tuple[str, int], float] = {}
        self.turn = threading.RLock()
        # An accelerator's collectives: their count, and one label for those not yet compared.
        self._launched, self._carried = 0, ANONYMOUS
        self._traced = 0  # A hash of which of those were made by the trace of a captured call.
        self.usual = self._describe_usual()

    def run(self, step: Callable[[Call, Tensor], _T], call: Call, tensor: Tensor) -> _T:
        """`step(call, tensor)`, which begins a collective."""
        label = self._subject()
        if is_at_hand(tensor):
            return self._stamped(step, call, tensor, label)
        if self._ledger.is_on and not is_capturing(tensor):
            self._sample(label)
        return step(call, tensor)

    def confirm(self, roll_call: Callable[[int], bool | None]) -> bool:
        """Compare the claims, if all members are about to. Returns whether they were.

        `roll_call` gets a stamp, and tells whether all agree; None if some are not there.
        """
        with self.turn:
            for account in self._present_accounts():
                account.finish()
            clock, snapshot = self._ledger.clock, self._snapshot()
            if (agreed := roll_call(self._stamp(None, snapshot))) is False:
                self._settle("a read", None, snapshot)
            for account, *_ in snapshot if agreed else ():
                if len(account.members) == len(self._members):
                    account.confirmed = clock
            return agreed is not None

    def settle(self, call: Call) -> None:
        """For a call that the engine has stamped."""
        with self.turn:
            self._settle(call, self._subject(), self._snapshot())

    def defer(
        self, step: Callable[[], None], call: Call
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """For a flight: return a job that does `step`, and what to call once that has ended well.

        The claims are taken now. The stamp is made when the job runs, since it depends on how the
        group's earlier collectives were settled.
        """
        with self.turn:
            label, snapshot, moment = self._subject(), self._snapshot(), self._moment()
            self._mark(snapshot, is_agreed=False)
        whole = [each.account for each in snapshot if each.account.members == self._members]
        for account in whole:
            account.in_flight, account.carrier = moment.clock, self._group.ranks
        has_drifted = False

        def job() -> None:
            nonlocal has_drifted
            call.stamp = self._stamp(label, snapshot)
            try:
                return step()
            except StampsDiffer:
                pass
            finally:
                call.stamp = 0
            has_drifted = self._compare(call, label, snapshot, moment)
            return step()

        def on_arrival() -> None:
            if has_drifted:
                self._ledger.drifts[self._members] += 1
            for account in whole:
                if not account.unfinished:
                    account.confirmed = max(account.confirmed, moment.clock)

        return job, on_arrival

    def _subject(self) -> Label | None:
        if (subject := here.subject) is None:
            return None
        if (is_within := self._is_within.get(subject[1])) is None:
            is_within = self._is_within[subject[1]] = self._members.issubset(subject[1])
        return subject[0] if is_within else None

    def _describe_usual(self) -> tuple[Any, ...] | None:
        """What `engine/ledger.cpp` needs, if stamps are exact and only our own account counts."""
        part, accounts = self._part, self._accounts
        if part.stop - (part.start or 0) != 8 or len(accounts) > 1:
            return None
        if accounts and accounts[0].members != self._members:
            return None
        own, ledger = accounts[0] if accounts else None, self._ledger
        return here, ledger, ledger.accounts, self._opened, own, self._group.ranks, part.start

    def _stamped(
        self, step: Callable[[Call, Tensor], _T], call: Call, tensor: Tensor, label: Label | None
    ) -> _T:
        is_contended = not self.turn.acquire(False) and self.turn.acquire()
        try:
            stamp = self._stamp(label, snapshot := self._snapshot())
            is_contended = is_contended and label is not None
            call.stamp = (stamp + _SPREAD * (self._group.rank + 1) * is_contended) % WORD
            try:
                result = step(call, tensor)
            except StampsDiffer:
                pass
            else:
                self._mark(snapshot)
                return result
            finally:
                call.stamp = 0
            self._settle(call, label, snapshot, is_contended)
            return step(call, tensor)
        finally:
            self.turn.release()

    def _present_accounts(self) -> list[Account]:
        if self._opened != len(accounts := self._ledger.accounts):
            self._opened = len(accounts)
            self._accounts = [a for a in list(accounts.values()) if self._members <= a.members]
            self.usual = self._describe_usual()
        return self._accounts

    def _snapshot(self) -> _Snapshot:
        snapshot = []
        for account in self._present_accounts():
            since, until = account.marks.get(self) or account.mark, (account.count, account.total)
            if since[0] != until[0]:
                snapshot.append(_Open(account, since, until, _latest(account, until[0] - since[0])))
        return snapshot

    def _moment(self) -> _Moment:
        is_autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        ways = self._traced + self._ledger.traces, self._ledger.detours
        return _Moment(self._group.begun, self._ledger.clock, is_autocast, ways)

    def _stamp(self, label: Label | None, snapshot: _Snapshot) -> int:
        exact, near = int.from_bytes(label[self._part], "little") if label else 0, 0
        if label and self._manner.precision is not None and self._manner.by_clock:
            exact += fields_of(label).latest << 32
        for _, since, until, claims in snapshot:
            if self._manner.precision is None:
                exact += until[1] - since[1]
            else:
                near += sum(map(self._lanes, claims))
        return (exact * _SPREAD + near) % WORD

    def _lanes(self, claim: Claim) -> int:
        """A word whose four parts move by `LEEWAY` if the value moves by the unnoticed share."""
        what, beside, packed, _ = claim
        if packed is None:
            return int.from_bytes(beside[:8]) * _SPREAD
        exact, _, _, norm, sums = summary = Summary.of(packed)
        if not norm or self._manner.precision is None:
            return exact * _SPREAD
        self._peak(what, summary)
        scale = LEEWAY / self._manner.precision.unnoticed
        lanes = (math.log(norm), *(each / norm for each in sums))
        return exact * _SPREAD + sum(round(x * scale) << 16 * at for at, x in enumerate(lanes))

    def _peak(self, what: str, summary: Summary) -> float:
        if len(self._peaks) >= KEPT:
            self._peaks.clear()
        key = what, summary.exact
        self._peaks[key] = peak = max(self._peaks.get(key, 0), summary.norm)
        return peak

    def _mark(self, snapshot: _Snapshot, is_agreed: bool = True) -> None:
        for account, _, mark, _ in snapshot:
            if len(account.members) > len(self._members):
                account.marks[self] = mark
            else:
                account.mark, account.marks = mark, {}
                if mark[0] == account.count:
                    account.clear()
                    if is_agreed and not account.unfinished:
                        account.confirmed = self._ledger.clock

    def _sample(self, label: Label | None) -> None:
        self._launched = count = self._launched + 1
        self._carried = derive(0, self._carried, label or ANONYMOUS)
        if self._ledger.traces:
            self._traced = hash((self._traced, count))
        for account in (accounts := self._present_accounts()):
            account.is_sampled = count < WHOLLY or count % PERIOD < SAMPLED
        if count & (count - 1) if count <= WHOLLY else count % PERIOD:
            return
        # The host must not wait for the accelerator, so what that has yet to do is left for later.
        own = [
            all(each.is_ready(each.overdue if late else None) for each in accounts)
            for late in (0, 1)
        ]
        has_all, has_overdue = map(all, zip(*self._exchange(own), strict=True))
        for account in accounts if has_overdue else ():
            account.finish(None if has_all else account.overdue)
            account.overdue = len(account.unfinished)
        carried, self._carried = self._carried, ANONYMOUS
        with unrecorded(), without_transforms():
            nothing = torch.empty(0, device="cpu")
            call = _calls.all_reduce(self._operand(nothing), "sum")
            try:
                self._stamped(self._group.between_hosts().run, call, nothing, carried)
            finally:
                self._traced = 0

    def _settle(
        self, call: object, label: Label | None, snapshot: _Snapshot, is_contended: bool = False
    ) -> None:
        """Exchange the claims, and raise unless they differ harmlessly."""
        try:
            if self._compare(call, label, snapshot, self._moment(), is_contended):
                self._ledger.drifts[self._members] += 1
        finally:
            self._mark(snapshot)

    def _compare(
        self,
        call: object,
        label: Label | None,
        snapshot: _Snapshot,
        moment: _Moment,
        is_contended: bool = False,
    ) -> bool:
        """The part of `_settle` that any thread may do. Returns whether the ranks have drifted."""
        ledger, claims, entries, lost = self._ledger, [], [], [0, 0]
        for account, (before, earlier), (count, total), kept in snapshot:
            claims += kept
            entries += [self._entry(account, claim) for claim in kept]
            lost[0] += count - before - len(kept)
            lost[1] += total - earlier - sum(map(weight_of, kept))
            ledger.is_coarse |= not ledger.is_noisy and count < account.coarse_until
        ledger.is_coarse |= moment.is_autocast
        ledger.is_coarse |= any(e.summary is not None and e.summary.bits == 16 for e in entries)
        subject = None if label is None else fields_of(label)
        flags = moment.clock, ledger.is_noisy, ledger.is_coarse, is_contended, *moment.ways
        reports = self._exchange(
            Report(report(call), subject, entries, (lost[0], lost[1] % WORD), *flags)
        )
        verdict = judge(reports, self._manner)
        if verdict.fault is not None:
            raise self._error(verdict, reports, claims, moment.number)
        self._manner = manner = verdict.manner
        self._part = _PARTS.get((manner.basis, manner.precision is None), slice(0))
        self.usual = self._describe_usual()
        ledger.is_noisy |= manner.precision is not None
        return verdict.has_drifted

    def _entry(self, account: Account, claim: Claim) -> Entry:
        what, beside, packed, _ = claim
        summary = None if packed is None else Summary.of(packed)
        peak = 0 if summary is None else self._peak(what, summary)
        return Entry(account.ranks, what, fields_of(beside), summary, peak)

    def _operand(self, tensor: Tensor) -> Operand:
        return Operand(tensor.dtype, tuple(tensor.shape), self._group.rank, len(self._members))

    def _exchange(self, value: _T) -> list[_T]:
        transport, data = self._group.between_hosts(), bytearray(pickle.dumps(value))

        def gather(own: Tensor, sizes: Sequence[int] | None) -> Any:
            return transport.run(_calls.all_gather(self._operand(own), 0, sizes), own)

        with unrecorded(), without_transforms():
            sizes = gather(torch.tensor([len(data)], device="cpu"), None).tolist()
            parts = gather(torch.frombuffer(data, dtype=torch.uint8), sizes).split(sizes)
            return [pickle.loads(bytes(part.tolist())) for part in parts]

    def _error(
        self, verdict: Verdict, reports: list[Report], claims: list[Claim], number: int
    ) -> CollectiveError:
        ranks, culprits = self._group.ranks, verdict.culprits or {}
        calls = "".join(
            f"  rank {r}: {each.call}\n" for r, each in zip(ranks, reports, strict=True)
        )
        if verdict.fault is Fault.THREADS:
            return CollectiveMismatchError(
                f"Two threads of one rank make collectives of group {list(ranks)} at the same "
                f"time, so the ranks may pair them differently.\n{calls}Use a sharded model from "
                "one thread at a time, in the same order on every rank."
            )
        entry = next((reports[place].entries[index] for place, index in culprits.items()), None)
        if verdict.fault is Fault.TENSORS:
            subject = f"in {entry.what}" if entry else f"to collective {number}"
            return CollectiveMismatchError(
                f"The ranks of group {list(ranks)} have brought different tensors {subject}, or "
                f"have computed one in different ways.\n{calls}Every rank must make the same calls "
                "on the same tensors, and uneven parts need from_local(..., shape=). "
                f"{_CAUSES}"
            )
        if entry is None or entry.summary is None:
            found = f"The ranks {list(ranks)} differ in a value that counts as replicated."
        else:
            kind = "number" if entry.summary.is_number else "plain tensor"
            first, second = sorted(ranks[place] for place in verdict.odd)
            found = (
                f"Ranks {first} and {second} have given {entry.what} a different {kind}, which "
                "counts as replicated and so must be equal on all ranks."
            )
        own = culprits.get(self._group.rank)
        used = "" if own is None or claims[own][3] is None else f"  used at {claims[own][3]}\n"
        return ReplicaMismatchError(f"{found}\n{used}  found at {present_place()}\n{_CAUSES}")


def _latest(account: Account, count: int) -> list[Claim]:
    return list(itertools.islice(reversed(account.claims), count))[::-1]
