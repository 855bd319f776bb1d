"""All ranks of a job as threads of one process, taking turns.

A rank runs until it needs a peer, then hands the turn on. The last rank to reach a collective
computes it for all. Only the rank whose turn it is touches the state here, so it needs no lock.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Generic, TypeVar, final

import torch
from torch import Tensor

from funcol._arguments import check_world_size
from funcol._backend import Backend, switch
from funcol._calls import Call, Operand, all_reduce
from funcol._check import StampsDiffer, calls_agree, mismatch_error, report, stamps_agree
from funcol._coordination.deadline import name_collective, name_ranks, peer_lost_error
from funcol._errors import BackendError, CollectiveError, CollectiveMismatchError
from funcol._launch.stalls import LOOK_EVERY_SECONDS, StallWatch
from funcol._launch.thread_world import ThreadWorld
from funcol._torch import prepare_for_short_lived_threads, save_mode_flags
from funcol._transports.arithmetic import evaluate
from funcol._transports.interface import Transport
from funcol._world import context, errands
from funcol._world.groups import Group
from subclass_core._internals import unrecorded, without_transforms

T = TypeVar("T")

# Each rank holds a list of its group's ranks, so time and memory grow with the square of this.
_MOST_THREADS = 4096
_SECONDS_TO_END = 5.0
_ROLL_CALL = "roll call"


class _UnansweredError(Exception):
    """Some members will not come to a roll call."""


def simulate(fn: Callable[..., T], world_size: int, *, args: Sequence[Any] = ()) -> list[T]:
    """Run `fn(*args)` as every rank of a job, in this process, and return the ranks' results.

    The ranks are threads, of which one runs at a time, in a repeatable order. Each has its own
    state of the default generators and its own choice of back end, both copied from the caller's.
    Other globals are shared, so autocast's cache of casts, which has one lock, is off by default.
    There is no `torch.distributed` process group. If ranks raise, the first exception is raised
    here, with a note that names its rank.

    Args:
        fn: What each rank runs. It may be a lambda or a closure.
        world_size: The number of ranks.
        args: The arguments of `fn`. All ranks get the same objects.

    Returns:
        The result of each rank, in rank order.

    Raises:
        ValueError: `world_size` is not an integer from 1 to 4,096.
        CollectiveMismatchError: The ranks' calls differ, or they wait in different groups.
        PeerLostError: A rank returned while another waited for it.
        CollectiveError: A rank waits for a lock that another holds in a collective, or the system
            has too few threads.

    Example:
        >>> import torch, funcol
        >>> def main(scale):
        ...     x = torch.tensor(scale * funcol.get_rank())
        ...     return funcol.all_gather_tensor(x, 0, range(3)).tolist()
        >>> funcol.simulate(main, 3, args=(10,))
        [[0, 10, 20], [0, 10, 20], [0, 10, 20]]
    """
    check_world_size(world_size, _MOST_THREADS, "funcol.simulate, which starts a thread for each")
    prepare_for_short_lived_threads()
    return _Simulation(lambda: fn(*args), world_size).run()


@final
class _Globals:
    """The process-wide state of which each rank has its own copy."""

    def __init__(self) -> None:
        self._generator = torch.default_generator.clone_state()
        self._gpus = [each.get_state() for each in torch.cuda.default_generators]
        self._backend = switch.chosen
        self._restore_mode_flags = save_mode_flags()

    def restore(self) -> None:
        torch.default_generator.set_state(self._generator.get_state())
        for index, generator in enumerate(torch.cuda.default_generators):
            if self._gpus:
                generator.set_state(self._gpus[index])
            else:  # CUDA has been initialised since. `torch.manual_seed` seeds all devices alike.
                generator.manual_seed(self._generator.initial_seed())
        switch.chosen = self._backend
        self._restore_mode_flags()


def _evaluate(calls: Sequence[Call], inputs: Sequence[Tensor]) -> list[Tensor]:
    # Another rank's input may require grad, whatever this rank's does.
    inputs = [x.detach() if x.requires_grad else x for x in inputs]
    devices = [x.device for x in inputs]
    if len(set(devices)) == 1:
        return evaluate(calls, inputs)
    if len({device.type for device in devices}) > 1:
        raise BackendError(
            f"The ranks have brought tensors on {', '.join(map(str, devices))} to {calls[0]}. "
            "Give every rank the same kind of device."
        )
    results = evaluate(calls, [x.to(devices[0]) for x in inputs])
    return [result.to(device) for result, device in zip(results, devices, strict=True)]


def is_simulating() -> bool:
    """Tell whether this thread is a rank of `simulate`, and so shares its process with the rest."""
    return isinstance(context.thread.world, _Rank)


@final
class _Rank(ThreadWorld):
    def __init__(self, simulation: "_Simulation[Any]", rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.simulation = simulation
        self.globals = _Globals()
        self.thread = threading.Thread(
            target=simulation.main, args=(self,), name=f"rank {rank}", daemon=True
        )
        self.finished = False
        # Held while it is not this rank's turn.
        self.turn = threading.Lock()
        self.turn.acquire()
        # The collective that this rank waits in; and how the last one ended.
        self.waiting: tuple[Group, Call, Tensor] | None = None
        self.outcome: Tensor | Exception | None = None

    def connect(self, group: Group, backend: Backend, on_cpu: bool) -> Transport:
        return _SimulatedTransport(self, group)

    def roll_call(self, group: Group, stamp: int) -> bool | None:
        """A collective of a group of its own, which ends once no other rank can get there."""
        call = all_reduce(Operand(torch.float32, (0,), group.rank, group.size), "sum")
        call.stamp, aside = stamp, self.find(group.ranks, _ROLL_CALL)
        try:
            with unrecorded(), without_transforms():
                self.simulation.meet(self, aside, call, torch.empty(0, device="cpu").float())
        except StampsDiffer:
            return False
        except _UnansweredError:
            return None
        return True

    def report(self) -> str:
        assert self.waiting is not None, "only a waiting rank has a call to report"
        return report(self.waiting[1], sys._current_frames()[self.thread.ident or 0])

    def wake(self, outcome: Tensor | Exception) -> None:
        self.waiting, self.outcome = None, outcome


@final
class _SimulatedTransport(Transport):
    def __init__(self, rank: _Rank, group: Group) -> None:
        self._rank = rank
        self._group = group

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        return self._rank.simulation.meet(self._rank, self._group, call, tensor)


@final
class _Simulation(Generic[T]):
    def __init__(self, fn: Callable[[], T], size: int) -> None:
        self._fn = fn
        self._ranks = [_Rank(self, rank, size) for rank in range(size)]
        self._results: dict[int, T] = {}
        self._errors: list[tuple[int, BaseException]] = []
        # By group name: how many ranks wait in its next collective, and how many it has had.
        self._arrived: defaultdict[str, int] = defaultdict(int)
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._running = self._ranks[0]
        # Whether the ranks end at their next collective; and whether they no longer take turns.
        self._cancelled = self._dissolved = False

    def run(self) -> list[T]:
        caller = _Globals()
        self._start()
        try:
            self._running.turn.release()
            self._join()
        except BaseException:
            # A thread cannot be killed. Each rank ends at its next collective instead.
            self._cancelled = True
            raise
        finally:
            caller.restore()
        if self._errors:
            rank, error = self._errors[0]
            error.add_note(f"Raised on simulated rank {rank} of {len(self._ranks)}.")
            raise error
        return [self._results[rank.rank] for rank in self._ranks]

    def _start(self) -> None:
        try:
            for rank in self._ranks:
                rank.thread.start()
        except BaseException as error:
            self._dissolve(self._ranks)
            if not isinstance(error, RuntimeError):
                raise
            raise CollectiveError(
                f"The system has no thread for simulated rank {rank.rank} of {len(self._ranks)}. "
                "Simulate fewer ranks, or raise the limits on processes and memory."
            ) from error

    def _join(self) -> None:
        watch = StallWatch()
        for rank in self._ranks:
            while rank.thread.is_alive():
                rank.thread.join(LOOK_EVERY_SECONDS)
                if rank.thread.is_alive() and (frame := watch.look(self._running.thread)):
                    self._refuse_deadlock(frame)

    def _refuse_deadlock(self, frame: FrameType) -> None:
        stuck = self._running
        others = [rank for rank in self._ranks if rank is not stuck and not rank.finished]
        # A rank that has not begun holds no lock.
        if not (holders := [rank for rank in others if rank.waiting or rank.outcome is not None]):
            return
        error = CollectiveError(
            f"Simulated rank {stuck.rank} waits for a lock at {frame.f_code.co_filename}:"
            f"{frame.f_lineno}, while {name_ranks([rank.rank for rank in holders])} cannot leave "
            "a collective. Simulated ranks share the locks of one process, so none may hold one "
            "during a collective. Call item() or full_tensor() before logging or locking, give "
            "torch.autocast cache_enabled=False, or use funcol.spawn."
        )
        self._dissolve(others)
        stuck.thread.join(_SECONDS_TO_END)
        raise error

    def _dissolve(self, ranks: Sequence[_Rank]) -> None:
        """End these ranks, of which none has the turn."""
        self._cancelled = self._dissolved = True
        for rank in ranks:
            rank.turn.release()
        deadline = time.monotonic() + _SECONDS_TO_END
        for rank in ranks:
            if rank.thread.is_alive():
                rank.thread.join(max(deadline - time.monotonic(), 0))

    def meet(self, rank: _Rank, group: Group, call: Call, tensor: Tensor) -> Tensor:
        if self._cancelled:
            raise KeyboardInterrupt
        rank.waiting = (group, call, tensor)
        self._arrived[group.name] += 1
        if self._arrived[group.name] == group.size:
            self._complete(group)
        elif (successor := self._next(rank)) is not rank and successor is not None:
            rank.globals = _Globals()
            successor.turn.release()
            self._await_turn(rank)
        outcome, rank.outcome = rank.outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome is not None, "a rank gets its turn back only with an outcome"
        return outcome

    def main(self, rank: _Rank) -> None:
        # PyTorch holds the cache's lock during a cast, and a subclass's cast may communicate.
        torch.set_autocast_cache_enabled(False)
        # Until PyTorch is asked, a new thread has MKL's own number of threads, and other last bits.
        torch.get_num_threads()
        try:
            self._await_turn(rank)
            with context.being(rank):
                self._results[rank.rank] = self._fn()
                errands.finish(rank)
        except BaseException as error:
            self._errors.append((rank.rank, error))
        finally:
            rank.finished = True
            rank.close()
            if not self._dissolved and (successor := self._next(rank)) is not None:
                successor.turn.release()

    def _await_turn(self, rank: _Rank) -> None:
        rank.turn.acquire()
        self._running = rank
        if self._cancelled:
            raise KeyboardInterrupt
        rank.globals.restore()

    def _complete(self, group: Group) -> None:
        self._arrived[group.name] = 0
        self._counts[group.name] += 1
        members = [self._ranks[rank] for rank in group.ranks]
        views, calls, inputs = zip(*(rank.waiting for rank in members if rank.waiting), strict=True)
        outcomes: Sequence[Tensor | Exception]
        if any(view.backend != group.backend for view in views):
            lines = "".join(f"  rank {view.world.rank}: {view.backend}\n" for view in views)
            message = (
                f"The ranks of group {list(group.ranks)} chose different back ends.\n{lines}"
                "Call use_backend on every rank at the same point."
            )
            outcomes = [BackendError(message) for _ in members]
        elif not calls_agree([call.digest for call in calls], [call.balance for call in calls]):
            reports = [rank.report() for rank in members]
            number = self._counts[group.name]
            outcomes = [mismatch_error(number, group.ranks, reports) for _ in members]
        elif not stamps_agree([call.stamp for call in calls]):
            outcomes = [StampsDiffer() for _ in members]
        else:
            try:
                outcomes = _evaluate(calls, inputs)
            except Exception as error:
                outcomes = [error] * group.size
        for index, rank in enumerate(members):
            rank.wake(outcomes[index])

    def _next(self, current: _Rank) -> _Rank | None:
        """Return the next rank that can run, or None when all have finished."""
        size = len(self._ranks)
        for distance in range(1, size + 1):
            rank = self._ranks[(current.rank + distance) % size]
            if not rank.finished and rank.waiting is None:
                return rank
        stuck = [rank for rank in self._ranks if not rank.finished]
        if not stuck:
            return None
        for rank in stuck:
            if rank.waiting and rank.waiting[0].name.endswith(f"#{_ROLL_CALL}"):
                self._arrived[rank.waiting[0].name] -= 1
                rank.wake(_UnansweredError())
                return rank
        errors = [self._why_stuck(rank, stuck) for rank in stuck]
        self._arrived.clear()
        for rank, error in zip(stuck, errors, strict=True):
            rank.wake(error)
        return stuck[0]

    def _why_stuck(self, rank: _Rank, stuck: list[_Rank]) -> CollectiveError:
        assert rank.waiting is not None, "a rank that can run is not stuck"
        group, call, _ = rank.waiting
        if lost := [peer for peer in group.ranks if self._ranks[peer].finished]:
            number = self._counts[group.name] + 1
            return peer_lost_error(lost, name_collective(number, group.ranks, call))
        lines = [
            f"  rank {peer.rank} in group {list(peer.waiting[0].ranks)}: {peer.report()}\n"
            for peer in stuck
            if peer.waiting
        ]
        return CollectiveMismatchError(
            f"The ranks wait for each other in different groups.\n{''.join(lines)}"
            "Every rank must call the same collectives in the same order."
        )
