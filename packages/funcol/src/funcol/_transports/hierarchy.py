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
from funcol._transports.arithmetic import ACCUMULATORS, as_bytes, concatenate, divide, reduce_into
from funcol._transports.bridge import ONE_TRIP_BYTES, Bridge
from funcol._transports.failure_detector import FailureDetector
from funcol._transports.heartbeats import HeartbeatError
from funcol._transports.hosts import Hosts
from funcol._transports.interface import Transport
from funcol._transports.results import result_memory
from funcol._transports.segment import SegmentError
from funcol._transports.shared_memory import SharedMemoryTransport


@final
class HierarchicalTransport(Transport):
    can_overlap = True

    def __init__(self, meeting: Rendezvous, hosts: Hosts) -> None:
        self._ranks, self._rank, self._hosts = meeting.ranks, meeting.rank, hosts
        self._host = next(index for index, host in enumerate(hosts) if self._rank in host)
        self._near = hosts[self._host]
        self._by_host = [member for host in hosts for member in host]
        self._is_in_order = self._by_host == sorted(self._by_host)
        leaders = [host[0] for host in hosts]
        require_files(meeting, len(self._ranks) + 2 * len(leaders), HeartbeatError)
        self._detector = FailureDetector(meeting, leaders)
        self._local: Transport | None = None
        self._bridge: Bridge | None = None
        self._turn = threading.RLock()
        self._in_step, self._is_closed = True, False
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
        self.run_into(call, tensor, result := result_memory.allocate(tensor, call.result_shape))
        return result

    def run_into(self, call: Call, tensor: Tensor, out: Tensor) -> None:
        with self._turn:
            if not self._in_step:
                raise out_of_step_error(self._ranks, call)
            self._in_step = False
            try:
                self._detector.begin(call)
                agreed, are_near, layouts = self._compare(call)
                self._detector.compared = True
                if agreed and are_near:
                    self._carry_out(call, tensor.detach(), _vector(out.data), layouts)
                elif not agreed:
                    reports = self._gather(encode_report(call), [REPORT_BYTES] * len(self._ranks))
                self._detector.finish()
            except BaseException as error:
                self._detector.give_up(error)
                raise
            self._in_step = not self._is_closed
            if agreed and not are_near:
                raise StampsDiffer
            if agreed:
                return
            texts = decode_reports(torch.cat(reports))
            raise mismatch_error(self._detector.number, self._ranks, texts)

    def close(self) -> None:
        self._in_step, self._is_closed = False, True
        if self._local is not None:
            self._local.close()
        self._detector.close()
        # A collective in another thread must stay a leader's, or it would hand out unfilled memory.
        if self._turn.acquire(blocking=False):
            self._bridge = None
            self._turn.release()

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

    def _carry_out(self, call: Call, tensor: Tensor, out: Tensor, layouts: Tensor) -> None:
        """`out` is the result, as a vector."""
        if call.kind is Kind.ALL_REDUCE:
            if call.result_bytes:  # Or else it is only compared.
                self._all_reduce(call, _vector(tensor), out)
        elif call.kind is Kind.REDUCE_SCATTER:
            self._reduce_scatter(call, tensor, out)
        elif call.kind is Kind.ALL_TO_ALL:
            self._all_to_all(call, tensor, as_bytes(out), layouts)
        elif call.kind is Kind.BROADCAST:
            sizes = [tensor.nbytes * (peer == call.source) for peer in range(len(self._ranks))]
            self._gather_by_host(as_bytes(tensor)[: sizes[self._rank]], sizes, as_bytes(out))
        else:
            shapes = [with_length(call.result_shape, call.dim, n) for n in call.received]
            sizes = [math.prod(shape) * tensor.element_size() for shape in shapes]
            if self._is_in_order and math.prod(call.result_shape[: call.dim]) == 1:
                self._gather_by_host(as_bytes(tensor), sizes, as_bytes(out))
                return
            places = out.view(call.result_shape).split_with_sizes(call.received, call.dim)
            for place, part in zip(places, self._gather(as_bytes(tensor), sizes), strict=True):
                if place.numel():
                    place.copy_(part.view(out.dtype).view(place.shape))

    def _gather(self, data: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Return every member's bytes, in group order."""
        self._gather_by_host(data, sizes, whole := _scratch(data, sum(sizes)))
        parts = whole.split_with_sizes([sizes[peer] for peer in self._by_host])
        placed = dict(zip(self._by_host, parts, strict=True))
        return [placed[peer] for peer in range(len(sizes))]

    def _gather_by_host(self, data: Tensor, sizes: Sequence[int], whole: Tensor) -> None:
        totals = [sum(sizes[peer] for peer in host) for host in self._hosts]
        blocks, near = whole.split_with_sizes(totals), tuple(sizes[peer] for peer in self._near)
        own = self._locally(_calls.all_gather, data, 0, near, out=blocks[self._host])
        if self._bridge:
            self._bridge.trade([own] * len(blocks), blocks, len(whole))
        self._locally(_calls.broadcast, whole, 0, out=whole)

    def _all_reduce(self, call: Call, tensor: Tensor, out: Tensor) -> None:
        partial, count = self._reduce_host(call, tensor), len(self._hosts)
        if self._bridge and (count == 2 or partial.nbytes <= ONE_TRIP_BYTES):
            self._reduce_hosts(self._bridge, call, [partial] * count, out)
        elif self._bridge:
            slices = out.tensor_split(count)
            self._reduce_hosts(self._bridge, call, partial.tensor_split(count), slices[self._host])
            self._bridge.trade([slices[self._host]] * count, slices, out.nbytes)
        self._locally(_calls.broadcast, out, 0, out=out)

    def _reduce_scatter(self, call: Call, tensor: Tensor, out: Tensor) -> None:
        partial, total = self._reduce_host(call, tensor), out[:0]
        pieces = partial.split_with_sizes(call.sent, call.dim)
        sizes = [pieces[peer].numel() for peer in self._near]
        if self._bridge:
            bundles = [_joined([pieces[peer] for peer in host]) for host in self._hosts]
            total = out if len(sizes) == 1 else _scratch(out, sum(sizes))
            self._reduce_hosts(self._bridge, call, bundles, total)
        self._hand_out(total, sizes, out)

    def _all_to_all(self, call: Call, tensor: Tensor, out: Tensor, layouts: Tensor) -> None:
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
        self._hand_out(data, [sum(row) for row in received], out)

    def _reduce_host(self, call: Call, tensor: Tensor) -> Tensor:
        """Half types stay wide, and averages undivided, until every host's part is in."""
        if len(self._hosts) == len(self._ranks):  # No host has a sum to keep wide.
            return tensor
        wide = tensor.to(ACCUMULATORS.get(tensor.dtype, tensor.dtype))
        return self._locally(_calls.all_reduce, wide, _undivided(call.reduction))

    def _reduce_hosts(
        self, bridge: Bridge, call: Call, pieces: Sequence[Tensor], out: Tensor
    ) -> None:
        own, count = pieces[self._host], len(pieces)
        parts = list(_scratch(own, count - 1, len(own)))
        parts.insert(self._host, own)
        bridge.trade(pieces, parts, math.prod(call.operand.shape) * own.element_size())
        if count == len(self._ranks):
            reduce_into(out, parts, call.reduction)
            return
        total = out if own.dtype == out.dtype else _scratch(own, len(own))
        reduce_into(total, parts, _undivided(call.reduction))
        if call.reduction == "avg":
            divide(total, len(self._ranks))
        out.copy_(total)

    def _collect(self, data: Tensor, sizes: Sequence[int]) -> Tensor:
        """Bring the vectors of this host's ranks to its leader."""
        nothing = (0,) * len(sizes)
        received = tuple(sizes) if self._bridge else nothing
        return self._locally(_calls.all_to_all, data, received, (len(data), *nothing[1:]))

    def _hand_out(self, data: Tensor, sizes: Sequence[int], out: Tensor) -> None:
        """Split the leader's vector among this host's ranks."""
        nothing = (0,) * len(sizes)
        received = (sizes[self._near.index(self._rank)], *nothing[1:])
        sent = tuple(sizes) if self._bridge else nothing
        self._locally(_calls.all_to_all, data, received, sent, out=out)

    def _locally(
        self,
        describe: Callable[..., Call],
        tensor: Tensor,
        *arguments: Any,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return the result, which for a rank alone on its host may be `tensor` itself."""
        if self._local is None:
            return (
                tensor if out is None or out.data_ptr() == tensor.data_ptr() else out.copy_(tensor)
            )
        place = self._near.index(self._rank)
        operand = Operand(tensor.dtype, tuple(tensor.shape), place, len(self._near))
        call = _described(describe, operand, *arguments)
        if out is None:
            return self._local.run(call, tensor)
        self._local.run_into(call, tensor, out)
        return out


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


def _vector(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    vectors = [_vector(piece.contiguous()) for piece in pieces]
    return vectors[0] if len(vectors) == 1 else concatenate(vectors)


def _scratch(like: Tensor, *shape: int) -> Tensor:
    return result_memory.allocate(like, shape)
