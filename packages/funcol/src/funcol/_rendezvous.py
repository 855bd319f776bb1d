"""How the members of a group talk before they have a transport: through the default store."""

import json
import time
from typing import Any, final

from funcol._patience import Patience, peer_lost_error
from funcol._torch import Store

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02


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
        prefix = f"funcol/{name}/{'_'.join(map(str, ranks))}"
        # The count lives in the store, which may outlast this process group and keep its keys.
        self.key = f"{prefix}/{store.add(f'{prefix}/meetings/{rank}', 1)}"

    def exchange(self, value: Any) -> list[Any]:
        """Return every member's value, in group order. Values travel as JSON."""
        self._round += 1
        keys = [f"{self.key}/{self._round}/{index}" for index in range(len(self.ranks))]
        self._store.set(keys[self.rank], json.dumps(value))
        self._wait(dict(zip(self.ranks, keys, strict=True)))
        return [json.loads(self._store.get(key)) for key in keys]

    def _wait(self, missing: dict[int, str]) -> None:
        # The store's own wait ignores Ctrl-C and cannot say who is missing.
        activity = f"the set-up of group {list(self.ranks)} at its first collective"
        start, pause = time.monotonic(), _FIRST_PAUSE
        while True:
            # Asked first: a rank that posted its value and then departed is not lost.
            departed = [rank for rank in missing if self._store.check([departure_key(rank)])]
            missing = {rank: key for rank, key in missing.items() if not self._store.check([key])}
            if not missing:
                return
            if lost := [rank for rank in departed if rank in missing]:
                raise peer_lost_error(lost, activity)
            self.patience.check(time.monotonic() - start, list(missing), activity)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
