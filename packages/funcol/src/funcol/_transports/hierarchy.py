"""Collectives of a group that spans hosts: shared memory within each, leaders between them.

A collective compares the calls, brings each host's data to its leader, swaps it between the
leaders, and hands it out. `hosts` lists positions in the group, in any interleaving.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor

from funcol import _calls
from funcol._arguments import with_length
from funcol._calls import Call, Kind, Operand
from funcol._check import (
    REPORT_BYTES,
    StampsDiffer,
    calls_agree,
    decode_reports,
    encode_report,
    mismatch_error,
    stamps_agree,
)
from funcol._coordination.deadline import out_of_step_error
from funcol._coordination.open_files import require_files
from funcol._coordination.rendezvous import Rendezvous
from funcol._transports.arithmetic import ACCUMULATORS, as_bytes, concatenate, divide, reduce
from funcol._transports.bridge import Bridge
from funcol._transports.failure_detector import FailureDetector
from funcol._transports.heartbeats import HeartbeatError
from funcol._transports.hosts import Hosts
from funcol._transports.interface import Transport
from funcol._transports.segment import SegmentError
from funcol._transports.shared_memory import SharedMemoryTransport
from funcol._transports.solo import SoloTransport

# Up to here a second trip between hosts costs more than sending every host the whole message.
_ONE_SHOT_BYTES = 64 * 1024


@final
class HierarchicalTransport(Transport):
    can_overlap = True

    def __init__(self, meeting: Rendezvous, hosts: Hosts) -> None:
        self._ranks, self._rank, self._hosts = meeting.ranks, meeting.rank, hosts
        self._host = next(index for index, host in enumerate(hosts) if self._rank in host)
        self._near = hosts[self._host]
        self._by_host = [member for host in hosts for member in host]
        leaders = [host[0] for host in hosts]
        require_files(meeting, len(self._ranks) + len(leaders), HeartbeatError)
        self._detector = FailureDetector(meeting, leaders)
        self._local: Transport = SoloTransport()
        self._bridge: Bridge | None = None
        self._turn = threading.RLock()
        self._in_step = True
        try:
            problem = ""
            try:
                if len(self._near) > 1:
                    watch = functools.partial(_watch_host, self._detector, self._near)
                    self._local = SharedMemoryTransport(meeting.among(self._near, "host"), watch)
            except SegmentError as error:
                problem = f"on its host, {error}"
            meeting.raise_any(meeting.exchange(problem), SegmentError)
            if self._rank in leaders:
                self._bridge = Bridge(meeting, leaders, self._detector)
        except BaseException:
            self.close()
            raise

    def run(self, call: Call, tensor: Tensor) -> Tensor:
        with self._turn:
            if not self._in_step:
                raise out_of_step_error(self._ranks, call)
            self._in_step = False
            try:
                self._detector.begin(call)
                agreed, are_near, layouts = self._compare(call)
                self._detector.compared = True
                if agreed and are_near:
                    result = self._carry_out(call, tensor.detach(), layouts)
                elif not agreed:
                    reports = self._gather(encode_report(call), [REPORT_BYTES] * len(self._ranks))
                self._detector.finish()
            except BaseException as error:
                self._detector.give_up(error)
                raise
            self._in_step = True
            if agreed and not are_near:
                raise StampsDiffer
            if agreed:
                return result
            texts = decode_reports(torch.cat(reports))
            raise mismatch_error(self._detector.number, self._ranks, texts)

    def close(self) -> None:
        self._in_step = False
        self._local.close()
        self._detector.close()
        self._bridge = None

    def _compare(self, call: Call) -> tuple[bool, bool, Tensor]:
        """Return whether all calls and all stamps fit, and what this host's ranks send and get."""
        size = len(self._ranks)
        words = call.signed_words()
        words += [*call.sent, *call.received] if call.kind is Kind.ALL_TO_ALL else [0] * 2 * size
        rows = self._locally(_calls.all_gather, torch.tensor([words], device="cpu"), 0, None)
        verdict = rows.new_zeros(2)
        if self._bridge:
            own = rows[:, :3].flatten()
            parts = self._bridge.swap([own] * len(self._hosts), [3 * len(h) for h in self._hosts])
            digests, balances, stamps = torch.cat(list(parts)).view(size, 3).T.tolist()
            verdict = rows.new_tensor([calls_agree(digests, balances), stamps_agree(stamps)])
        agreed, are_near = self._locally(_calls.broadcast, verdict, 0).tolist()
        return bool(agreed), bool(are_near), rows[:, 3:]

    def _carry_out(self, call: Call, tensor: Tensor, layouts: Tensor) -> Tensor:
        if call.kind is Kind.ALL_REDUCE and not call.result_bytes:  # It is only compared.
            flat = tensor
        elif call.kind is Kind.ALL_REDUCE:
            flat = self._all_reduce(call, tensor)
        elif call.kind is Kind.REDUCE_SCATTER:
            flat = self._reduce_scatter(call, tensor)
        elif call.kind is Kind.ALL_TO_ALL:
            flat = self._all_to_all(call, tensor, layouts)
        elif call.kind is Kind.BROADCAST:
            sizes = [tensor.nbytes * (peer == call.source) for peer in range(len(self._ranks))]
            flat = self._gather(as_bytes(tensor)[: sizes[self._rank]], sizes)[call.source]
        else:
            shapes = [with_length(call.result_shape, call.dim, n) for n in call.received]
            sizes = [math.prod(shape) * tensor.element_size() for shape in shapes]
            parts = zip(self._gather(as_bytes(tensor), sizes), shapes, strict=True)
            return concatenate([_filled(tensor, shape, part) for part, shape in parts], call.dim)
        return _filled(tensor, call.result_shape, flat)

    def _gather(self, data: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Return every member's bytes, in group order."""
        own = self._locally(_calls.all_gather, data, 0, tuple(sizes[peer] for peer in self._near))
        if self._bridge:
            totals = [sum(sizes[peer] for peer in host) for host in self._hosts]
            whole = torch.cat(list(self._bridge.swap([own] * len(totals), totals)))
        else:
            whole = data.new_empty(sum(sizes))
        whole = self._locally(_calls.broadcast, whole, 0)
        parts = whole.split_with_sizes([sizes[peer] for peer in self._by_host])
        placed = dict(zip(self._by_host, parts, strict=True))
        return [placed[peer] for peer in range(len(sizes))]

    def _all_reduce(self, call: Call, tensor: Tensor) -> Tensor:
        partial, count = self._reduce_host(call, tensor).view(-1), len(self._hosts)
        if not self._bridge:
            total = tensor.new_empty(len(partial))
        elif count == 2 or partial.nbytes <= _ONE_SHOT_BYTES:
            total = self._reduce_hosts(self._bridge, call, [partial] * count)
        else:
            slices = partial.tensor_split(count)
            own = self._reduce_hosts(self._bridge, call, slices)
            total = concatenate(self._bridge.swap([own] * count, [len(s) for s in slices]))
        return self._locally(_calls.broadcast, total, 0)

    def _reduce_scatter(self, call: Call, tensor: Tensor) -> Tensor:
        pieces = self._reduce_host(call, tensor).split_with_sizes(call.sent, call.dim)
        total = tensor.new_empty(0)
        if self._bridge:
            bundles = [torch.cat([pieces[peer].flatten() for peer in host]) for host in self._hosts]
            total = self._reduce_hosts(self._bridge, call, bundles)
        return self._hand_out(total, [pieces[peer].numel() for peer in self._near])

    def _all_to_all(self, call: Call, tensor: Tensor, layouts: Tensor) -> Tensor:
        size, near = len(self._ranks), range(len(self._near))
        rows = (layouts * (math.prod(tensor.shape[1:]) * tensor.element_size())).tolist()
        sent, received = [row[:size] for row in rows], [row[size:] for row in rows]
        data = self._collect(as_bytes(tensor), [sum(row) for row in sent])
        if self._bridge:
            # Between hosts, blocks go in the order of their senders and then of their receivers.
            blocks = data.split_with_sizes([length for row in sent for length in row])
            bundles = [
                torch.cat([blocks[i * size + peer] for i in near for peer in host])
                for host in self._hosts
            ]
            lengths = [[received[i][peer] for peer in host for i in near] for host in self._hosts]
            arrived = self._bridge.swap(bundles, [sum(row) for row in lengths])
            inbox: dict[tuple[int, int], Tensor] = {}
            for host, bundle, row in zip(self._hosts, arrived, lengths, strict=True):
                keys = [(i, peer) for peer in host for i in near]
                inbox.update(zip(keys, bundle.split_with_sizes(row), strict=True))
            data = torch.cat([inbox[key] for key in sorted(inbox)])
        return self._hand_out(data, [sum(row) for row in received])

    def _reduce_host(self, call: Call, tensor: Tensor) -> Tensor:
        """Half types stay wide, and averages undivided, until every host's part is in."""
        wide = tensor.to(ACCUMULATORS.get(tensor.dtype, tensor.dtype))
        return self._locally(_calls.all_reduce, wide, _undivided(call.reduction))

    def _reduce_hosts(self, bridge: Bridge, call: Call, pieces: Sequence[Tensor]) -> Tensor:
        parts = bridge.swap(pieces, [len(pieces[self._host])] * len(pieces))
        total = reduce(parts, _undivided(call.reduction))
        if call.reduction == "avg":
            divide(total, len(self._ranks))
        return total.to(call.operand.dtype)

    def _collect(self, data: Tensor, sizes: Sequence[int]) -> Tensor:
        """Bring the vectors of this host's ranks to its leader."""
        nothing = (0,) * len(sizes)
        received = tuple(sizes) if self._bridge else nothing
        return self._locally(_calls.all_to_all, data, received, (len(data), *nothing[1:]))

    def _hand_out(self, data: Tensor, sizes: Sequence[int]) -> Tensor:
        """Split the leader's vector among this host's ranks."""
        nothing = (0,) * len(sizes)
        received = (sizes[self._near.index(self._rank)], *nothing[1:])
        sent = tuple(sizes) if self._bridge else nothing
        return self._locally(_calls.all_to_all, data, received, sent)

    def _locally(self, describe: Callable[..., Call], tensor: Tensor, *arguments: Any) -> Tensor:
        place = self._near.index(self._rank)
        operand = Operand(tensor.dtype, tuple(tensor.shape), place, len(self._near))
        return self._local.run(_described(describe, operand, *arguments), tensor)


@functools.lru_cache(maxsize=4096)
def _described(describe: Callable[..., Call], *arguments: Any) -> Call:
    return describe(*arguments)


def _watch_host(
    detector: FailureDetector,
    near: Sequence[int],
    waited: float,
    late: Callable[[], Sequence[int]],
    absent: Sequence[int],
) -> None:
    detector.watch(waited, lambda: [near[i] for i in late()], [near[i] for i in absent])


def _undivided(reduction: str) -> str:
    return "sum" if reduction == "avg" else reduction


def _filled(like: Tensor, shape: Sequence[int], data: Tensor) -> Tensor:
    """A result must own its memory: a view would forbid writes and keep its base alive."""
    result = like.new_empty(shape)
    as_bytes(result).copy_(as_bytes(data))
    return result
