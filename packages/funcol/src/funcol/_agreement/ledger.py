"""A rank's claims that values are equal on some ranks, kept until a collective compares them."""

import ctypes
import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any, final

import torch
from torch import Tensor

from funcol._agreement import summaries
from funcol._agreement.labels import Label, pack, unpack
from funcol._agreement.places import Place, present_place
from funcol._agreement.summaries import of_number, of_tensor
from funcol._check import user_lines
from funcol._extension import engine
from subclass_core._internals import unrecorded

KEPT = 4096
"""How many claims an account keeps singly. Older ones count only in its total."""
_PLACED = 1024  # Finding the user's line takes many times as long as a small summary.

Ranks = tuple[int, ...]
Claim = tuple[str, Label, bytes | None, Place | None]
"""What takes the value, the label beside it, its summary, and where that was. A claim with no
summary is about the label."""


def weight_of(claim: Claim) -> int:
    """A hash of what must be the same on all ranks, as long as their last bits are."""
    return int.from_bytes(claim[2] or claim[1][:8], "little") % (2**32 - 5)


@final
class Account(ctypes.Structure):
    """The claims about one set of ranks. Each group within that set compares them.

    Attributes:
        count: How many claims it has had.
        total: The sum of their weights.
        coarse_until: The count at which the latest claim about 16-bit floats is old.
        confirmed: The ledger's clock when all the members last agreed.
    """

    # The engine changes these in place.
    _fields_ = [(name, ctypes.c_uint64) for name in ("count", "total", "coarse_until", "confirmed")]

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.members = ranks, frozenset(ranks)
        self.claims: deque[Claim] = deque(maxlen=KEPT)
        # Once all members agree on them they go, and the next ones reuse memory that is cached.
        self.append, self.clear = self.claims.append, self.claims.clear
        # The count and the total when all members last compared, and when smaller groups did later.
        self.mark = (0, 0)
        self.marks: dict[object, tuple[int, int]] = {}
        # The ledger's clock when a flight last took the claims along, and that flight's group.
        self.in_flight, self.carrier = 0, ranks
        self.is_sampled = True  # Whether an accelerator's tensors are summarized at present.
        self.unfinished: deque[tuple[Claim, Tensor, Any]] = deque()
        self.overdue = 0  # How many of those were there at the latest look.

    def add(self, claim: Claim) -> None:
        self.append(claim)
        self.count += 1
        self.total += weight_of(claim)
        if claim[2] is not None and summaries.bits_of(claim[2]) == 16:
            self.coarse_until = self.count + KEPT

    def is_ready(self, count: int | None = None) -> bool:
        """Whether `finish` would return at once."""
        return all(event.query() for _, _, event in list(self.unfinished)[:count])

    def finish(self, count: int | None = None) -> None:
        """Add the claims, or the first `count`, whose summaries an accelerator was making."""
        self.overdue = 0
        for _ in range(len(self.unfinished) if count is None else count):
            (what, beside, _, place), words, event = self.unfinished.popleft()
            event.synchronize()
            self.add((what, beside, summaries.finished(words), place))


@final
class Ledger(ctypes.Structure):
    """One rank's. Its `clock` counts the claims."""

    _fields_ = [("clock", ctypes.c_uint64)]
    clock: int
    is_on = True

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.accounts: dict[Ranks, Account] = {}
        # What comparing has shown: last bits that differ, and floats of 16 bits.
        self.is_noisy = self.is_coarse = False
        # Captured calls label in ways of their own: how many are being traced at present, and a
        # hash of those that have run eagerly.
        self.traces = self.detours = 0
        # By set of ranks: how often they have differed by more than their last bits.
        self.drifts: Counter[frozenset[int]] = Counter()
        # By line: how many reads to let pass after the next unanswered roll call, and at present.
        self.lone_lines: dict[str, tuple[int, int]] = {}
        self._births: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)
        terms = self, self.accounts, self.expect_equal, summaries.EXCHANGE, Tensor, _PLACED, KEPT
        self.claim = (engine and engine.claimer(*terms)) or self.expect_equal
        """`expect_equal` of four arguments, which `engine/ledger.cpp` speeds up."""

    def new_label(self, kind: Hashable, salt: int) -> Label:
        """For a tensor that comes from no other. `salt` is a hash of what all ranks know of it."""
        births, place = self._births, hash((torch.is_grad_enabled(), *user_lines()))
        by_order = hash((salt, next(births[kind])))
        by_place = hash((salt, place, next(births[kind, place])))
        return pack(by_order % 2**32, 0, by_place % 2**32, 0, 0)

    def expect_equal(
        self, value: Tensor | float, ranks: Ranks, what: str, beside: Label, is_whole: bool = True
    ) -> Label:
        """Claim that `ranks` give `what` this plain tensor or number, beside the label `beside`.

        It returns that label with the value in it. Unless `is_whole`, the value's bits stay out,
        as they must if the label goes to more ranks, or if some rank may not make this claim.
        """
        by_order, content, by_place, is_opaque, latest = unpack(beside)
        account = self.accounts.get(ranks) or self._open(ranks)
        self.clock = clock = self.clock + 1
        place = present_place() if clock <= _PLACED else None
        if isinstance(value, float):
            summary = of_number(value)
        elif is_at_hand(value):
            summary = of_tensor(value)
            latest = clock
        else:
            is_taken = _begin(account, value, (what, beside, None, place))
            return pack(by_order, content, by_place, is_opaque, clock) if is_taken else beside
        account.add(claim := (what, beside, summary, place))
        content = (content * 0x9E3779B1 + weight_of(claim)) % 2**32 if is_whole else content
        return pack(by_order, content, by_place, is_opaque, latest)

    def expect_same(self, label: Label, ranks: Ranks, what: str) -> None:
        """Claim that those of `ranks` which have something called `what` have this very tensor."""
        (self.accounts.get(ranks) or self._open(ranks)).add((what, label, None, None))

    def now(self) -> Label:
        """A label for what may come from any claim so far."""
        return pack(0, 0, 0, 0, self.clock)

    def _open(self, ranks: Ranks) -> Account:
        return self.accounts.setdefault(ranks, Account(ranks))


is_at_hand = Tensor.is_cpu.__get__  # type: ignore[attr-defined]
"""Whether the host can read a tensor without waiting."""


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _begin(account: Account, tensor: Tensor, claim: Claim) -> bool:
    has_room = account.is_sampled and len(account.unfinished) < KEPT
    if not has_room or tensor.is_meta or is_capturing(tensor):
        return False
    with unrecorded():
        words = summaries.begun(tensor).to("cpu", non_blocking=True)
    event = torch.get_device_module(tensor.device).Event()
    event.record(torch.get_device_module(tensor.device).current_stream(tensor.device))
    account.unfinished.append((claim, words, event))
    return True


@final
class _Here(threading.local):
    ledger: Ledger | None = None
    """This thread's rank's. The class has that of the process, once it has joined a job."""
    subject: tuple[Label, Ranks] | None = None
    """The label of what this thread's collectives carry, and the ranks that all have it."""


here = _Here()
