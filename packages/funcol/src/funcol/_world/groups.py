"""A rank's view of its job (`World`) and of each group that it belongs to (`Group`)."""

import abc
import functools
import operator
import reprlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar, final

import torch
import torch.distributed as dist
from torch import Tensor

from funcol._agreement.audit import Audit
from funcol._agreement.ledger import Ledger
from funcol._arguments import one_per_rank
from funcol._backend import Backend, current_backend
from funcol._calls import Call, Operand
from funcol._profiling import profiled, profiled_wait
from funcol._torch import profiler_state
from funcol._transports.gpu.side_stream import SideStream
from funcol._transports.gpu.watch import raise_faults, watches
from funcol._transports.interface import Finish, Repeater, Transport
from funcol._transports.solo import SoloTransport
from funcol._world.flights import Deferred, Flight, FlightQueue
from funcol._world.repeating import conditions_for, never_repeat
from subclass_core._internals import unrecorded

_T = TypeVar("_T")


class Mesh(Protocol):
    @property
    def get_group(self) -> Callable[..., Any]: ...


GroupLike = (
    dist.ProcessGroup
    | Sequence[int]
    | Sequence[Sequence[int]]
    | str
    | Mesh
    | tuple[Mesh, int | str]
)
"""The ways to name the ranks of a collective.

- A sequence of global ranks, in any order. Its members alone set it up, at its first collective.
- A sequence of such sequences, of which each rank takes the first that holds it.
- A `torch.distributed` process group, or its `group_name`.
- A 1-D mesh, or `(mesh, dim)` with a dimension's index or name. A mesh is anything with a method
  `get_group`.
"""

# A function of `_calls`, followed by its arguments after the operand.
Request = tuple[Any, ...]

# A group of ranks is named "ranks:2,0", or "ranks:2,0#tag", so that a graph which holds the name
# runs in any process.
_RANKS = "ranks:"
_MAX_CACHED_CALLS = 4096
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


@final
class Group:
    """The ranks of a collective, and the transports to them, each opened at its first use."""

    def __init__(self, world: "World", name: str, ranks: tuple[int, ...]) -> None:
        self.world = world
        self.name = name
        self.ranks = ranks
        self.size = len(ranks)
        self.rank = ranks.index(world.rank)
        # The back end of the latest collective, and how many have begun on either.
        self.backend: Backend | None = None
        self.begun = 0
        # Tried before `run`. The engine counts in `begun` and reads `_calls`, as `run` does.
        self.repeat: Repeater = never_repeat
        self._repeater: Repeater = never_repeat
        self.flights = FlightQueue(ranks)
        self._has_flights = False
        # Raises if its owner knows that a wait cannot end.
        self.on_long_wait: Callable[[], None] | None = None
        self._side_stream = SideStream()
        self._calls: dict[Hashable, Call] = {}
        # Keyed by the back end, and by whether the tensor is on the CPU.
        self._transports: dict[tuple[Backend, bool], Transport] = {}
        self._connecting = threading.Lock()
        # A tag, or a process group of the user's, may serve a thread that runs beside the others.
        is_audited = self.size > 1 and name.startswith(_RANKS) and "#" not in name
        self.audit = Audit(self, world.ledger) if is_audited and world.has_peers else None

    def run(self, request: Request, tensor: Tensor) -> Tensor:
        """Carry out a collective on the native back end."""
        if watches:
            raise_faults()
        if self._has_flights:
            self.land()
        key = (request, tensor.dtype, tensor.shape, tensor.layout)
        call = self._calls.get(key) or self._describe(key)
        transport = self._transports.get(("native", tensor.is_cpu))
        if transport is None or self.backend != "native":
            transport = self.transport("native", tensor.is_cpu)
        self.begun += 1
        if profiler_state._is_profiler_enabled:
            return profiled(functools.partial(self._begin, transport.run), call, tensor, self.name)
        if self.audit is None:  # `_begin`, written out.
            return transport.run(call, tensor.contiguous())
        return self.audit.run(transport.run, call, tensor.contiguous())

    def start(self, request: Request, tensor: Tensor) -> tuple[Call, Finish]:
        """Begin a collective on the legacy back end."""
        self.land()
        call, transport = self._count(request, tensor, "legacy")
        begin = functools.partial(self._begin, transport.start)
        if profiler_state._is_profiler_enabled:
            return call, functools.partial(profiled_wait, profiled(begin, call, tensor, self.name))
        return call, begin(call, tensor.contiguous())

    def run_into(self, request: Request, tensor: Tensor, out: Tensor) -> None:
        """`run`, with a place for the result: see `Transport.run_into`."""
        self.land()
        call, transport = self._count(request, tensor, "native")
        step = functools.partial(self._begin, functools.partial(_into, transport, out))
        if profiler_state._is_profiler_enabled:
            profiled(step, call, tensor, self.name)
        else:
            step(call, tensor)

    def launch(self, request: Request, tensor: Tensor, out: Tensor) -> Flight:
        """Begin `run_into` on either back end. It goes on in the background if it can."""
        tensor, out = tensor.detach(), out.detach()
        if current_backend() == "legacy":
            return Deferred.begun_by(functools.partial(self._launch_legacy, request, tensor, out))
        whole = functools.partial(self.run_into, request, tensor, out)
        if tensor.is_cuda:
            return Deferred.begun_by(functools.partial(self._side_stream.start, whole, tensor, out))
        if not self.transport("native", True).can_overlap:
            return Deferred.begun_by(whole)
        call, transport = self._count(request, tensor, "native")
        self.repeat, self._has_flights = never_repeat, True

        def begin(call: Call, tensor: Tensor) -> Flight:
            step = functools.partial(transport.run_into, call, tensor, out)
            steps = self.audit.defer(step, call) if self.audit else (step, lambda: None)
            return self.flights.submit(*steps)

        if profiler_state._is_profiler_enabled:
            return profiled(begin, call, tensor, self.name)
        return begin(call, tensor)

    def land(self) -> None:
        """Wait for the flights, as all else that uses the transports or the audit must."""
        if self._has_flights:
            self.flights.land()
            self.repeat, self._has_flights = self._repeater, False

    def _launch_legacy(self, request: Request, tensor: Tensor, out: Tensor) -> Callable[[], None]:
        _, finish = self.start(request, tensor)

        def deliver() -> None:
            with unrecorded():
                out.data.copy_(finish())

        return deliver

    def _count(self, request: Request, tensor: Tensor, backend: Backend) -> tuple[Call, Transport]:
        if watches:
            raise_faults()
        key = (request, tensor.dtype, tensor.shape, tensor.layout)
        call = self._calls.get(key) or self._describe(key)
        transport = self.transport(backend, tensor.is_cpu)
        self.begun += 1
        return call, transport

    def _begin(self, step: Callable[[Call, Tensor], _T], call: Call, tensor: Tensor) -> _T:
        return step(call, tensor) if self.audit is None else self.audit.run(step, call, tensor)

    def between_hosts(self) -> Transport:
        """The transport for CPU tensors."""
        return self.transport(self.backend or current_backend(), True)

    def settle(self, call: Call, tensor: Tensor) -> Tensor:
        """Go on with a call that the engine was repeating, when the ranks' stamps differed."""
        assert self.audit is not None, "only an audit makes stamps"
        self.audit.settle(call)
        return self.between_hosts().run(call, tensor)

    def transport(self, backend: Backend, on_cpu: bool) -> Transport:
        """Change to a back end and open its transport, as far as needed, with all members."""
        route, solo = (backend, on_cpu), self.size == 1
        with self._connecting:
            if backend != self.backend and self._transports and not solo:
                self.world.agree_on_backend(self, backend)
            self.backend = backend
            if route not in self._transports:
                transport = SoloTransport() if solo else self.world.connect(self, *route)
                self._transports[route] = transport
                repeater = transport.repeater(self, self._calls, conditions_for(self))
                self.repeat = self._repeater = repeater or self._repeater
            return self._transports[route]

    def close(self) -> None:
        self.flights.close()
        # The garbage collector cannot see what the engine holds.
        self.repeat = self._repeater = never_repeat
        while self._transports:
            self._transports.popitem()[1].close()

    def _describe(self, key: tuple[Request, torch.dtype, torch.Size, torch.layout]) -> Call:
        (describe, *arguments), dtype, shape, layout = key
        if layout != torch.strided or dtype in _QUANTIZED:
            raise TypeError(
                f"Collectives take dense, unquantized tensors, not {layout} of {dtype}. "
                "Call to_dense() or dequantize() first."
            )
        call: Call = describe(Operand(dtype, tuple(shape), self.rank, self.size), *arguments)
        if len(self._calls) >= _MAX_CACHED_CALLS:
            self._calls.clear()
        self._calls[key] = call
        return call


def _into(transport: Transport, out: Tensor, call: Call, tensor: Tensor) -> None:
    transport.run_into(call, tensor, out)


class World(abc.ABC):
    """One rank's job: real processes, or simulated ones."""

    has_peers = True

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.ledger = Ledger(rank)
        # Keyed by name, and by tuple of ranks.
        self.groups: dict[Any, Group] = {}
        # By the `id` of a live process group, which is slow to tell its name.
        self.by_identity: dict[int, tuple[Group, weakref.ref[dist.ProcessGroup]]] = {}
        # Weak references to those that compiled code has asked for. Dynamo would copy a dict once.
        self.in_graphs = SimpleNamespace()

    @abc.abstractmethod
    def connect(self, group: Group, backend: Backend, on_cpu: bool) -> Transport:
        """Open a transport. All members of the group call this, and no other rank."""

    @abc.abstractmethod
    def agree_on_backend(self, group: Group, backend: Backend) -> None:
        """Raise, now or in the coming collective, unless all members make the same change."""

    @abc.abstractmethod
    def process_group(self, group: Group) -> dist.ProcessGroup:
        """Return a process group with the group's ranks, in the group's order."""

    @abc.abstractmethod
    def adopt(self, name: str) -> Group:
        """Return the group for the process group of that name."""

    @abc.abstractmethod
    def roll_call(self, group: Group, stamp: int) -> bool | None:
        """Tell whether the members' stamps agree; None if some are not making a roll call."""

    def confirm(self, ranks: tuple[int, ...]) -> bool:
        """Compare the claims about `ranks` if they are all about to. Returns whether they were."""
        group = self.find(ranks)
        group.land()
        return group.audit is None or group.audit.confirm(functools.partial(self.roll_call, group))

    def close(self) -> None:
        self.by_identity.clear()
        while self.groups:
            self.groups.popitem()[1].close()

    def find(self, group: Any, tag: str = "") -> Group:
        """Return the group that a user's argument stands for."""
        if isinstance(group, dist.ProcessGroup):
            return self._find_process_group(group)
        group = getattr(group, "group_name", group)  # That of a simulated process group.
        if isinstance(group, str):
            return self.groups.get(group) or self._find_name(group)
        if hasattr(group, "get_group"):
            if getattr(group, "ndim", 1) != 1:
                raise ValueError(
                    f"A mesh of {group.ndim} dimensions is not one group. Pass (mesh, dim)."
                )
            return self.find(group.get_group(), tag)
        if not isinstance(group, Sequence):
            raise TypeError(
                f"{group!r} is not a group. Pass a process group that this rank belongs to, its "
                "name, a list of ranks, a 1-D mesh or (mesh, dim)."
            )
        if isinstance(group, range):  # It may be too long to have a `len`.
            return self._find_ranks(group, tag)
        if len(group) == 2 and hasattr(group[0], "get_group"):
            return self.find(group[0].get_group(group[1]), tag)
        if group and all(isinstance(ranks, Sequence) for ranks in group):
            group = next((ranks for ranks in group if self.rank in ranks), group[0])
        return self._find_ranks(group, tag)

    def _find_process_group(self, process_group: dist.ProcessGroup) -> Group:
        known, identity = self.by_identity, id(process_group)
        entry = known.get(identity)
        if entry is None:
            alive = weakref.ref(process_group, lambda _: known.pop(identity, None))
            entry = known[identity] = (self.find(process_group.group_name), alive)
        return entry[0]

    def _find_name(self, name: str) -> Group:
        if not name.startswith(_RANKS):
            return self.groups.setdefault(name, self.adopt(name))
        ranks, _, tag = name.removeprefix(_RANKS).partition("#")
        try:
            members = [int(rank) for rank in ranks.split(",")]
        except ValueError:
            raise ValueError(
                f'{name!r} does not name a group. Write its ranks as in "{_RANKS}2,0".'
            ) from None
        return self._find_ranks(members, tag)

    def _find_ranks(self, members: Sequence[Any], tag: str) -> Group:
        try:
            ranks = tuple(map(operator.index, one_per_rank("The group", members)))
        except TypeError:
            raise TypeError(f"{members!r} is not a list of ranks. Pass integers.") from None
        name = _RANKS + ",".join(map(str, ranks)) + (f"#{tag}" if tag else "")
        if name in self.groups:
            return self.groups[name]
        if len(set(ranks)) != len(ranks) or not all(0 <= rank < self.size for rank in ranks):
            raise ValueError(
                f"{reprlib.repr(list(ranks))} is not a group of a job of {self.size}. "
                f"List ranks from 0 to {self.size - 1}, each at most once."
            )
        if self.rank not in ranks:
            raise ValueError(
                f"rank {self.rank} is not in group {list(ranks)}. "
                "Call a group's collectives on its members only."
            )
        group = self.groups.setdefault(name, Group(self, name, ranks))
        if not tag:
            self.groups[ranks] = group
        return group
