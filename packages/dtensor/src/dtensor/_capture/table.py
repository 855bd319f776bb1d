"""One rank's programs of a captured function, and when another trace is worth its time."""

from collections import Counter
from collections.abc import Hashable
from typing import final

from dtensor._capture.program import Program
from funcol._internals import Ledger

# A trace takes as long as dozens of calls. So a function gets a few, and earns more by replays.
_FREE_TRACES, _REPLAYS_A_TRACE = 8, 32
# Past those, a signature is traced at its 64th eager call, its 128th, and so on.
_FIRST_RETRY = 64
_MOST_COUNTED = 4096


@final
class Table:
    """A key may have several programs, for other training flags or other values that they read.

    Attributes:
        is_sharded: Whether a trace has met a DTensor.
    """

    def __init__(self, ledger: Ledger | None, most: int) -> None:
        self.ledger, self._most = ledger, most
        self.traces = self.replays = self.eager_calls = 0
        self.is_sharded = False
        self.clear()

    def clear(self) -> None:
        self.programs: dict[Hashable, list[Program]] = {}
        self._used: dict[Program, Hashable] = {}  # The latest is last.
        self._credit = float(_FREE_TRACES)
        # By the hash of a key, which itself may keep objects alive.
        self._misses: Counter[int] = Counter()
        self._refusals: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._used)

    def add(self, key: Hashable, program: Program) -> None:
        self._refusals.pop(hash(key), None)
        self.programs.setdefault(key, []).insert(0, program)
        self._used[program] = key
        if len(self._used) > self._most:
            self.drop(next(iter(self._used)))

    def drop(self, program: Program) -> None:
        if (key := self._used.pop(program, None)) is not None:
            self.programs[key] = [each for each in self.programs[key] if each is not program]
            if not self.programs[key]:
                del self.programs[key]

    def drop_stale(self) -> None:
        for program in list(self._used):
            if (miss := program.staleness()) is not None and miss.is_stale:
                self.drop(program)

    def note_replay(self, program: Program) -> None:
        self.replays += 1
        self._credit = min(self._credit + 1 / _REPLAYS_A_TRACE, _FREE_TRACES)
        if (key := self._used.pop(program, None)) is not None:
            self._used[program] = key

    def note_refusal(self, key: Hashable, may_pass: bool) -> bool:
        """Whether it counts: what `may_pass` gets one more try."""
        self._refusals[hash(key)] += 1 if may_pass else 2
        return self.is_refused(key)

    def is_refused(self, key: Hashable) -> bool:
        return self._refusals[hash(key)] > 1

    def may_trace(self, key: Hashable) -> bool:
        """Ask once for each call that no program has taken."""
        if self._credit >= 1 and not self.is_refused(key):
            self._credit -= 1
            return True
        if len(self._misses) >= _MOST_COUNTED:
            self._misses.clear()
            self._refusals.clear()
        self._misses[hash(key)] += 1
        count = self._misses[hash(key)]
        return count >= _FIRST_RETRY and count.bit_count() == 1
