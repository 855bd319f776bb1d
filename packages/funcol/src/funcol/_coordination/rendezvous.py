"""How the members of a group talk before they have a transport: through the default store."""

import contextlib
import hashlib
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, cast, final

from torch.distributed import DistNetworkError

from funcol._arguments import check_rank
from funcol._coordination.deadline import Deadline, peer_lost_error
from funcol._torch import PrefixStore, Store, has_hung_up

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02
_PROBE_EVERY_SECONDS = 0.25
_SECONDS_TO_PEEK = 0.2


def departure_key(rank: int) -> str:
    """Return the key that is set once a rank will make no more calls."""
    return f"funcol/departed/{rank}"


def fresh_store(store: Store, rank: int, world_size: int) -> Store:
    """Wait for all ranks, and return a part of `store` that nothing has used before.

    `torchrun` keeps its store when it restarts the ranks. A process group that is made on it can
    then read the addresses of dead ranks. One that is made on the result cannot.

    Args:
        store: A `torch.distributed` store that all ranks reach. Its timeout applies.
        rank: The caller's rank.
        world_size: The number of ranks.

    Raises:
        ValueError: `world_size` is not from 1 to 1,048,576, or `rank` is not one of its ranks.
        CollectiveTimeoutError: A rank did not make the call in time.

    Example:
        >>> import torch.distributed as dist, funcol
        >>> store = dist.HashStore()
        >>> funcol.fresh_store(store, 0, 1).set("address", "old")
        >>> funcol.fresh_store(store, 0, 1).check(["address"])
        False
    """
    check_rank(rank, world_size)
    return fresh_part(store, tuple(range(world_size)), rank, cast(Any, store).timeout)


def fresh_part(store: Store, ranks: tuple[int, ...], rank: int, timeout: timedelta) -> Store:
    """Do that for a group, where `rank` is a position."""
    deadline = Deadline(timeout.total_seconds())
    return PrefixStore(meet(store, "store", ranks, rank, deadline).key, store)


def meet(
    store: Store, name: str, ranks: tuple[int, ...], rank: int, deadline: Deadline
) -> "Rendezvous":
    """Wait for a group's members, and return a meeting whose keys nothing has used before."""
    meeting = Rendezvous(store, f"funcol/{name}", ranks, rank, deadline)
    meeting._renew_key()
    return meeting


@final
class Rendezvous:
    """One meeting of a group's members. No other rank takes part, and no other group matters."""

    def __init__(
        self, store: Store, key: str, ranks: tuple[int, ...], rank: int, deadline: Deadline
    ) -> None:
        self.key = key
        self.ranks = ranks
        self.rank = rank
        self.deadline = deadline
        self._store = store
        self._round = 0
        self._peeker: threading.Thread | None = None
        self._activity = f"the set-up of group {list(ranks)}"

    def among(self, members: Sequence[int], purpose: str) -> "Rendezvous":
        """Return the one meeting for `purpose` of the members at these positions, with this one."""
        ranks = tuple(self.ranks[member] for member in members)
        key, rank = f"{self.key}/{purpose}/{members[0]}", members.index(self.rank)
        return Rendezvous(self._store, key, ranks, rank, self.deadline)

    def aside(self, purpose: str) -> "Rendezvous":
        """Return the one meeting of all members for `purpose`, with exchanges of its own."""
        return self.among(range(len(self.ranks)), purpose)

    def exchange(self, value: Any) -> list[Any]:
        """Return every member's value, in group order. Values travel as JSON."""
        keys = self._coming_keys()
        missing = dict(zip(self.ranks, keys, strict=True))
        with self._naming_the_dead():
            self.post(value)
            self._wait(lambda: self._drop_present(missing))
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

    def _renew_key(self) -> None:
        """Move to a key that all members derive from a random token of each.

        The store may hold anything that earlier processes left, as `torchrun`'s does after a
        restart, and nothing tells its age: the launchers' counts of restarts differ between hosts.
        So a member signs the key of the tokens that it sees, and a key counts once all have signed
        it. None signs a key that lacks its own, fresh token.
        """
        store, places = self._store, range(len(self.ranks))
        slots = [f"{self.key}/token/{place}" for place in places]
        empty, unsigned = dict(enumerate(slots)), dict[int, str]()

        def find_missing() -> list[int]:
            self._drop_present(empty)
            tokens = store.multi_get([slots[place] for place in places if place not in empty])
            # Asked second: once all have signed, a member may give its token to the next meeting.
            if unsigned and not self._drop_present(unsigned):
                return []
            key = f"funcol/{hashlib.sha256(b'/'.join(tokens)).hexdigest()[:32]}"
            if key != self.key:
                self.key = key
                signatures = [f"{key}/signed/{place}" for place in places]
                store.set(signatures[self.rank], "")
                unsigned.update(zip(self.ranks, signatures, strict=True))
            return self._drop_present(unsigned)

        with self._naming_the_dead():
            store.set(slots[self.rank], secrets.token_hex(16))
            self._wait(find_missing)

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

    def _drop_present(self, keys: dict[int, str]) -> list[int]:
        """Drop the ranks whose key is set, and return the others."""
        if keys and self._store.check(list(keys.values())):
            keys.clear()
        for rank in [rank for rank, key in keys.items() if self._store.check([key])]:
            del keys[rank]
        return sorted(keys)

    def _has_departed(self, rank: int) -> bool:
        return self._store.check([departure_key(rank)]) or has_hung_up(rank)

    def _wait(self, find_missing: Callable[[], list[int]]) -> None:
        # The store's own wait ignores Ctrl-C and cannot say who is missing.
        start, pause = time.monotonic(), _FIRST_PAUSE
        probed, missing = start, list[int]()
        while True:
            # Asked first: a rank that posted its value and then departed is not lost.
            departed = []
            if time.monotonic() - probed >= _PROBE_EVERY_SECONDS:
                probed = time.monotonic()
                departed = [rank for rank in missing if self._has_departed(rank)]
            missing = find_missing()
            if not missing:
                return
            if lost := [rank for rank in departed if rank in missing]:
                raise peer_lost_error(lost, self._activity)
            self.deadline.check(time.monotonic() - start, missing, self._activity)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
