"""How the members of a group talk before they have a transport: through the default store."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, final

from torch.distributed import DistNetworkError

from funcol._torch import Store, has_hung_up
from funcol._world.patience import Patience, peer_lost_error

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02
_PROBE_EVERY_SECONDS = 0.25
_SECONDS_TO_PEEK = 0.2


def departure_key(rank: int) -> str:
    """Return the key that is set once a rank will make no more calls."""
    return f"funcol/departed/{rank}"


@final
class Rendezvous:
    """One meeting of a group's members. No other rank takes part, and no other group matters."""

    def __init__(
        self, store: Store, name: str, ranks: tuple[int, ...], rank: int, patience: Patience
    ) -> None:
        self.ranks = ranks
        self.rank = rank
        self.patience = patience
        self._store = store
        self._round = 0
        self._peeker: threading.Thread | None = None
        self._activity = f"the set-up of group {list(ranks)} at its first collective"
        prefix = f"funcol/{name}/{'_'.join(map(str, ranks))}"
        # The count lives in the store, which may outlast this process group and keep its keys.
        with self._naming_the_dead():
            self.key = f"{prefix}/{store.add(f'{prefix}/meetings/{rank}', 1)}"

    def among(self, members: Sequence[int]) -> "Rendezvous":
        """Return a meeting of the members at these positions, this one among them."""
        ranks = tuple(self.ranks[member] for member in members)
        return Rendezvous(self._store, self.key, ranks, members.index(self.rank), self.patience)

    def exchange(self, value: Any) -> list[Any]:
        """Return every member's value, in group order. Values travel as JSON."""
        keys = self._coming_keys()
        with self._naming_the_dead():
            self.post(value)
            self._wait(dict(zip(self.ranks, keys, strict=True)))
            return [json.loads(self._store.get(key)) for key in keys]

    def raise_any(self, problems: Sequence[str], error: type[Exception]) -> None:
        """Raise for the first member that has given a problem, so that all raise the same."""
        for rank, problem in zip(self.ranks, problems, strict=True):
            if problem:
                raise error(f"rank {rank}: {problem}")

    def post(self, value: Any) -> None:
        """Give this member's value to an exchange, and do not wait for the others'."""
        self._store.set(self._coming_keys()[self.rank], json.dumps(value))
        self._round += 1

    def peek(self) -> list[Any]:
        """Return what members have given to the coming exchange, and None for the rest."""
        store, keys = self._store, self._coming_keys()
        values: list[Any] = [None] * len(keys)

        def read() -> None:
            with contextlib.suppress(RuntimeError):
                values[:] = [json.loads(store.get(k)) if store.check([k]) else None for k in keys]

        # The store may live in the very rank that has died or stalls, which must still be named.
        if self._peeker is None or not self._peeker.is_alive():
            self._peeker = threading.Thread(target=read, daemon=True)
            # Python starts no thread while it shuts down.
            with contextlib.suppress(RuntimeError):
                self._peeker.start()
                self._peeker.join(_SECONDS_TO_PEEK)
        return values.copy()

    @contextlib.contextmanager
    def _naming_the_dead(self) -> Iterator[None]:
        try:
            yield
        except DistNetworkError as error:
            # Without a launcher's agent, the store lives in rank 0 and dies with it.
            time.sleep(_PROBE_EVERY_SECONDS)
            if self.ranks[self.rank] != 0 and has_hung_up(0):
                raise peer_lost_error([0], self._activity) from error
            raise

    def _coming_keys(self) -> list[str]:
        return [f"{self.key}/{self._round + 1}/{index}" for index in range(len(self.ranks))]

    def _wait(self, missing: dict[int, str]) -> None:
        # The store's own wait ignores Ctrl-C and cannot say who is missing.
        start, pause = time.monotonic(), _FIRST_PAUSE
        probed = start
        while True:
            # Asked first: a rank that posted its value and then departed is not lost.
            departed = [rank for rank in missing if self._store.check([departure_key(rank)])]
            if time.monotonic() - probed >= _PROBE_EVERY_SECONDS:
                probed = time.monotonic()
                peers = missing.keys() - {self.ranks[self.rank], *departed}
                departed += filter(has_hung_up, sorted(peers))
            missing = {rank: key for rank, key in missing.items() if not self._store.check([key])}
            if not missing:
                return
            if lost := [rank for rank in departed if rank in missing]:
                raise peer_lost_error(lost, self._activity)
            self.patience.check(time.monotonic() - start, list(missing), self._activity)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
