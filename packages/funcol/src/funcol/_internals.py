"""What dtensor uses beyond the public interface: the check of agreement, flights and errands."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from funcol._agreement.labels import ANONYMOUS as ANONYMOUS
from funcol._agreement.labels import OPAQUE as OPAQUE
from funcol._agreement.labels import Label as Label
from funcol._agreement.labels import derive as derive
from funcol._agreement.labels import unpack
from funcol._agreement.ledger import Ledger as Ledger
from funcol._agreement.ledger import Ranks
from funcol._agreement.ledger import here as here
from funcol._agreement.summaries import Summary, of_tensor
from funcol._agreement.verdict import COARSE, FINE
from funcol._agreement.verdict import GRADIENT as GRADIENT
from funcol._chain import CHAIN_TAG as CHAIN_TAG
from funcol._chain import chained as chained
from funcol._check import user_line as user_line
from funcol._operators.ordering import drawing_once as drawing_once
from funcol._replicas import expect_equal
from funcol._starting import start_all_gather as start_all_gather
from funcol._starting import start_all_reduce as start_all_reduce
from funcol._starting import start_all_to_all as start_all_to_all
from funcol._starting import start_reduce_scatter as start_reduce_scatter
from funcol._transports.results import SMALLEST_KEPT_BYTES as SMALLEST_KEPT_BYTES
from funcol._transports.results import Pool as Pool
from funcol._world import errands
from funcol._world.context import current_world, is_initialized, thread
from funcol._world.flights import Flight as Flight

expect_equal_in_graph = expect_equal


def confirm(ranks: Ranks, label: Label | None = None) -> None:
    """Compare the claims about `ranks`, or some of them, on which `label` rests; by default all.

    A rank that is alone here goes on, since it has what one device would make of its own values.
    """
    world = current_world()
    ledger, members = world.ledger, set(ranks)
    for account in sorted(ledger.accounts.values(), key=lambda a: (-len(a.ranks), a.ranks)):
        is_open = account.unfinished or account.mark[0] != account.count
        is_needed = label is None or unpack(label)[-1] > account.confirmed
        if not (is_needed and account.members <= members):
            continue
        if account.in_flight > account.confirmed:
            world.find(account.carrier).land()
        if not is_open:
            continue
        pause, left = ledger.lone_lines.pop(line := user_line(), (0, 0))
        if left:
            ledger.lone_lines[line] = pause, left - 1
        elif not world.confirm(account.ranks):  # The others may only have been late.
            ledger.lone_lines[line] = 16 * pause + 16, pause


def begin_errand(name: str, work: Callable[[], Any]) -> Future[Any]:
    """Run `work` beside this rank. Its collectives need a group with a tag, which is open already.

    Simulated ranks run one at a time, and an interpreter that is ending waits for no new thread.
    There the work is done at once.
    """
    world = current_world() if is_initialized() else None
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def as_the_rank() -> Any:
        thread.world = world  # The default process group may be destroyed meanwhile.
        with torch.cuda.device(gpu):
            return work()

    errand = errands.Errand(name, thread.world)
    if thread.world is None and threading.main_thread().is_alive():
        beside = threading.Thread(target=errand.run, args=[as_the_rank], name=name, daemon=False)
        beside.start()
        errand.thread = beside
    else:
        errand.run(work)
    return errand


def join_errands() -> None:
    errands.join(thread.world)


def take_unseen_failure() -> BaseException | None:
    return errands.take_failure(thread.world)


def summary_of(tensor: Tensor) -> Summary:
    return Summary.of(of_tensor(tensor))


def are_near(one: Summary, other: Summary) -> bool:
    """Whether two tensors differ by no more than rounding."""
    return one.distance(other) <= one.norm * (COARSE if one.bits == 16 else FINE).tolerated
