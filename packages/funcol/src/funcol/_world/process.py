"""The world of a real process: `torch.distributed`'s default group, and the choice of transport."""

import os
import warnings
from datetime import timedelta
from typing import Any, final

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from funcol import _torch
from funcol._backend import Backend, environment_flag
from funcol._coordination.deadline import Deadline
from funcol._coordination.open_files import require_files
from funcol._coordination.rendezvous import Rendezvous, meet
from funcol._coordination.roll_call import roll_call
from funcol._errors import BackendError, CollectiveWarning
from funcol._transports.detour import Detour
from funcol._transports.fake import FakeTransport
from funcol._transports.gpu.routes import DeviceTransport
from funcol._transports.heartbeats import HeartbeatError, Heartbeats
from funcol._transports.hierarchy import HierarchicalTransport
from funcol._transports.hosts import find_hosts
from funcol._transports.interface import Transport
from funcol._transports.process_group import over, over_own_gloo
from funcol._transports.segment import SegmentError
from funcol._transports.shared_memory import SharedMemoryTransport
from funcol._world.groups import Group, World
from funcol._world.switching import Switching
from subclass_core import _internals


@final
class ProcessWorld(World):
    def __init__(self, default: dist.ProcessGroup) -> None:
        super().__init__(default.rank(), default.size())
        self.has_peers = dist.get_backend(default) != "fake"
        everyone = self.find(range(self.size))
        self.groups[default.group_name] = everyone
        self._default_name = default.group_name
        self._switching: dict[Group, Switching] = {}
        # From a group's name to its process group's. PyTorch owns the objects, and destroys them.
        self._process_groups: dict[str, str] = {everyone.name: default.group_name}
        self.chains: dict[Any, Any] = {}  # See `_chain.py`.

    def close(self) -> None:
        while self.chains:
            self.chains.popitem()[1].close()
        super().close()

    def forget(self, group: Group) -> None:
        """Close a group with a tag, so that the same ranks and tag can start afresh."""
        self._switching.pop(group, None)
        self.groups.pop(group.name, None)
        group.close()

    def adopt(self, name: str) -> Group:
        ranks = tuple(dist.get_process_group_ranks(_named(name)))
        self._forget_destroyed()
        self._process_groups[name] = name
        return Group(self, name, ranks)

    def process_group(self, group: Group) -> dist.ProcessGroup:
        if group.name not in self._process_groups:
            # Compiled graphs hold the name, so it is the same in every run.
            name = key = f"funcol/{group.name}"
            timeout = default_pg_timeout
            if self.has_peers:
                meeting = self.meet(group, "process-group")
                require_files(meeting, group.size if _torch.eager_gloo() else 0)
                key, timeout = meeting.key, timedelta(seconds=meeting.deadline.timeout)
            _torch.new_process_group(group.ranks, group.rank, name, key, timeout)
            self._process_groups[group.name] = name
            self.groups[name] = group
        return _named(self._process_groups[group.name])

    def connect(self, group: Group, backend: Backend, on_cpu: bool) -> Transport:
        if not self.has_peers:
            return FakeTransport()
        switching = self._switching.get(group)
        meeting = self.meet(group, "transport", switching)
        if switching is None:
            self._switching[group] = switching = Switching(group, meeting)
            meeting.deadline.detect_failure = switching.watch
        check_calls = backend == "native" or environment_flag("FUNCOL_CHECK_CALLS", "1")
        choice = f"{backend} for {'CPU' if on_cpu else 'device'} tensors"
        choices = meeting.exchange(f"{choice}, {'with' if check_calls else 'without'} call checks")
        if len(set(choices)) > 1:
            lines = [f"  rank {r}: {text}\n" for r, text in zip(group.ranks, choices, strict=True)]
            raise BackendError(
                f"The ranks of group {list(group.ranks)} chose different back ends.\n"
                f"{''.join(lines)}Give every rank the same installation, environment variables, "
                "calls of use_backend and kind of device."
            )
        require_files(meeting)
        if on_cpu:
            return self._between_cpus(group, meeting, backend, check_calls)
        return DeviceTransport(
            meeting,
            lambda: self.process_group(group),
            lambda: self._between_cpus(group, meeting, backend, check_calls),
            check_calls=check_calls,
            may_use_kernel=backend == "native",
        )

    def agree_on_backend(self, group: Group, backend: Backend) -> None:
        if self.has_peers:
            self._switching[group].agree(backend, self._timeout(group))

    def roll_call(self, group: Group, stamp: int) -> bool | None:
        if not self.has_peers:
            return None
        try:
            return roll_call(_internals.default_store(), group.name, group.ranks, group.rank, stamp)
        except dist.DistNetworkError:  # The store has ended with the rank that held it.
            return None

    def _between_cpus(
        self, group: Group, meeting: Rendezvous, backend: Backend, check_calls: bool
    ) -> Transport:
        """Open a transport for CPU tensors, which shares nothing with any other."""
        model = _torch.beneath(self._model(group))
        theirs = _torch.backend_name(model, torch.device("cpu"))
        try:
            if backend == "native":
                hosts = find_hosts(meeting)
                if len(hosts) == 1:
                    return SharedMemoryTransport(meeting)
                return HierarchicalTransport(meeting, hosts)
            if not theirs:  # Nothing has shown yet that gloo can reach the other hosts.
                Heartbeats(meeting).close()
        except HeartbeatError as error:
            warnings.warn(
                f"The ranks of group {list(group.ranks)} cannot all connect to each other "
                f"({error}), so it uses the slower process group, whose errors name no rank. "
                "Set GLOO_SOCKET_IFNAME to the interface between the hosts.",
                CollectiveWarning,
                stacklevel=2,
            )
            if not theirs:
                transport = over(self.process_group(group), meeting, None, check_calls=check_calls)
                return Detour(transport, torch.accelerator.current_accelerator() or "cpu")
        except SegmentError as error:
            warnings.warn(
                f"Group {list(group.ranks)} got no shared memory ({error}), so it uses the "
                "slower process group. Check the limits on memory and open files.",
                CollectiveWarning,
                stacklevel=2,
            )
        if theirs in ("gloo", ""):
            return over_own_gloo(meeting, check_calls=check_calls)
        return over(self.process_group(group), meeting, None, check_calls=check_calls)

    def _model(self, group: Group) -> dist.ProcessGroup:
        """The process group whose settings apply to `group`."""
        return _named(self._process_groups.get(group.name, self._default_name))

    def meet(self, group: Group, purpose: str, switching: Switching | None = None) -> Rendezvous:
        deadline = Deadline(self._timeout(group))
        if switching is not None:
            deadline.detect_failure = switching.watch
        name = f"{purpose}/{group.name}"
        return meet(_internals.default_store(), name, group.ranks, group.rank, deadline)

    def _timeout(self, group: Group) -> float:
        if text := os.environ.get("FUNCOL_TIMEOUT"):
            if not text.replace(".", "", 1).isdecimal() or float(text) == 0:
                raise ValueError(f"FUNCOL_TIMEOUT={text} is not a time. Set it to seconds, as 90.")
            return float(text)
        return _torch.timeout_of(self._model(group)).total_seconds()

    def _forget_destroyed(self) -> None:
        """Free the segments of adopted process groups that the user has since destroyed."""
        for name, process_group in list(self._process_groups.items()):
            if name == process_group and _torch.find_process_group(name) is None:
                del self._process_groups[name]
                self._switching.pop(self.groups[name], None)
                self.by_identity.clear()
                self.groups.pop(name).close()


def _named(name: str) -> dist.ProcessGroup:
    group = _torch.find_process_group(name)
    if group is None:
        raise ValueError(
            f"No process group is named {name!r}; it may have been destroyed. "
            "Pass the group_name of a live process group, or a list of ranks."
        )
    return group
