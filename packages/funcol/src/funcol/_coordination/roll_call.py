"""Finding out whether a group's other members have come to the same kind of point, or will not.

Unlike a collective, a roll call may stay unanswered: one rank alone may read a replicated value.
One key of the store holds the round and how the last one ended, so all members see the same end.
"""

import time
from collections.abc import Sequence

from funcol._check import stamps_agree
from funcol._torch import Store

SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.01
_ENDS = {"agreed": True, "differed": False, "missed": None}


def roll_call(store: Store, name: str, ranks: Sequence[int], rank: int, stamp: int) -> bool | None:
    """Whether all members' stamps agree; None unless all have come within `SECONDS`."""
    key = f"funcol/roll-call/{name}"
    slots = [f"{key}/{member}" for member in ranks]
    start, pause = time.monotonic(), _FIRST_PAUSE
    state = began = store.compare_set(key, "", "0 missed").decode()
    number = int(began.split()[0])
    store.set(slots[rank], f"{number} {stamp}")
    while state == began:
        posts = [post.split() for post in store.multi_get(slots)] if store.check(slots) else []
        if posts and all(int(given) == number for given, _ in posts):
            end = "agreed" if stamps_agree([int(each) for _, each in posts]) else "differed"
        elif time.monotonic() - start > SECONDS:
            end = "missed"
        else:
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
            state = store.get(key).decode()
            continue
        state = store.compare_set(key, began, f"{number + 1} {end}").decode()
    later, end = state.split()
    return _ENDS[end] if int(later) == number + 1 else None
