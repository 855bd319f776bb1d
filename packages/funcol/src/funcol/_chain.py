"""Messages between neighbours in a line of ranks, as the stages of a pipeline send them.

A message is a flight of two ranks, so it has a collective's checks, routes and deadline. Only a
neighbour would notice a rank that dies or stalls, so the whole line also keeps heartbeats.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, final

import torch
import torch.distributed as dist
from torch import Tensor

from funcol import _torch
from funcol._backend import current_backend
from funcol._errors import CollectiveError, CollectiveTimeoutError, PeerLostError
from funcol._starting import start_broadcast
from funcol._transports.failure_detector import FailureDetector
from funcol._transports.heartbeats import HeartbeatError
from funcol._world.context import current_world
from funcol._world.flights import Flight
from funcol._world.process import ProcessWorld

CHAIN_TAG = "chain"
"""That of the collectives of a whole line which are watched as its messages are."""

_ACTIVITY = "a pass through the pipeline whose stages these ranks hold"


@contextlib.contextmanager
def chained(ranks: Sequence[int], device: torch.device) -> Iterator[dist.ProcessGroup]:
    """A process group for `send` and `recv` between neighbours. All of `ranks` enter.

    If one raises inside, dies or stalls, the others' waits raise an error that names it.
    """
    world, key = current_world(), (tuple(ranks), device.type)
    assert isinstance(world, ProcessWorld), "threads have no process group"
    if key not in world.chains:
        world.chains[key] = _Chain(world, *key)
    chain: _Chain = world.chains[key]
    chain.begin()
    try:
        yield chain
    except BaseException as error:
        try:
            chain.explain(error)
        finally:
            world.chains.pop(key).close()  # The next use starts in step.
        raise
    chain.finish()


@final
class _Message:
    """What `isend` and `irecv` return."""

    def __init__(self, chain: "_Chain", start: Callable[[], Flight]) -> None:
        self._chain, self._start = chain, start
        self._flight: Flight | None = None

    def start(self) -> Flight:
        if self._flight is None:
            with self._chain.blaming_the_silent():
                self._flight = self._start().checked()
        return self._flight

    def wait(self) -> bool:
        self._chain.release()
        with self._chain.blaming_the_silent():
            self.start().wait()
        return True


@final
class _Chain(dist.ProcessGroup):
    """On some routes a message blocks as it starts, until the peer starts it too.

    So of two that cross, both ranks start the one to the later rank first: one to the earlier rank
    is held until the next call.
    """

    def __init__(self, world: ProcessWorld, ranks: tuple[int, ...], device_type: str) -> None:
        self._place = place = ranks.index(world.rank)
        super().__init__(place, len(ranks))  # type: ignore[call-arg]
        self._world, self._others = world, [peer for peer in range(len(ranks)) if peer != place]
        self._held: _Message | None = None
        self._lock = threading.RLock()  # Flights ask from threads of their own.
        self._is_over = False
        self._line = line = world.find(ranks, CHAIN_TAG)
        try:
            self._detector = FailureDetector(world.meet(line, "chain"), range(len(ranks)))
        except HeartbeatError as error:
            raise CollectiveError(
                f"The stages on ranks {list(ranks)} cannot all connect to each other ({error}). "
                "Set GLOO_SOCKET_IFNAME to the interface between the hosts."
            ) from error
        pairs = [pair for pair in pairwise(range(len(ranks))) if place in pair]
        self._links = {
            way: world.find([ranks[end] for end in way], f"{CHAIN_TAG} link")
            for pair in pairs
            for way in (pair, pair[::-1])
        }
        line.transport(current_backend(), True)
        for link in self._links.values():
            link.transport(current_backend(), device_type == "cpu")
        for group in (line, *self._links.values()):
            group.on_long_wait = self._watch
        self._name = f"{line.name}/{device_type}"
        _torch.publish_process_group(self, self._name, ranks)
        _torch.name_backend(self, "funcol")

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        message = self._message(tensors[0].contiguous(), self._place, peer)
        self.release()
        if peer < self._place:
            self._held = message
        else:
            message.start()
        return message

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        message = self._message(tensors[0], peer, self._place)
        if peer < self._place:
            message.start()
        self.release()
        message.start()
        return message

    def release(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.start()

    def _message(self, tensor: Tensor, source: int, target: int) -> _Message:
        name = self._links[source, target].name
        return _Message(self, lambda: start_broadcast(tensor.detach(), 0, name))

    def begin(self) -> None:
        with self._lock:
            self._detector.begin(_ACTIVITY)
            self._detector.compared = True  # A rank that has finished may end.

    def finish(self) -> None:
        with self._lock:
            self._detector.finish()

    def _watch(self, waited: float = 0.0) -> None:
        with self._lock:
            if self._is_over:
                raise CollectiveError(f"{self._detector.activity}, has failed.")
            self._detector.watch(waited, lambda: self._others)

    @contextlib.contextmanager
    def blaming_the_silent(self) -> Iterator[None]:
        """A neighbour that is late may itself be waiting."""
        try:
            yield
        except CollectiveTimeoutError:
            self._watch(math.inf)
            raise

    def explain(self, error: BaseException) -> None:
        """Tell the others why the pass ends. If the cause is one of them, raise that."""
        with self._lock:
            self._is_over = True
            try:
                if type(error) in (CollectiveError, PeerLostError):
                    self._detector.explain()
            except CollectiveError as cause:
                self._detector.give_up(cause)
                raise cause from None
            if type(error) not in (CollectiveError, PeerLostError, CollectiveTimeoutError):
                error = PeerLostError(
                    f"rank {self._world.rank} left {self._detector.activity}, at stage "
                    f"{self._place}, with {type(error).__name__}: {error}"
                )
            self._detector.give_up(error)

    def close(self) -> None:
        self._is_over = True
        for group in (self._line, *self._links.values()):
            self._world.forget(group)
        self._detector.close()
        _torch.withdraw_process_group(self, self._name)
