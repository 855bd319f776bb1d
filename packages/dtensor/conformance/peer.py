"""The counted cases on PyTorch's DTensor, with two real processes over gloo."""

import functools
import os
import sys

import torch.distributed as dist
from torch.distributed import tensor as theirs

from conformance import placing
from conformance.cases import run
from conformance.selection import Selection
from conformance.verdicts import Fault, compare, is_sparse, judge
from conformance.workers import Lost, Team

_PATIENCE = 30


class Peer:
    """A pair of ranks, which is replaced whenever a case leaves them hung, dead or out of step."""

    def __init__(self, options):
        self._team = Team(functools.partial(_join, options), 2)

    def try_case(self, name, label):
        """Whether PyTorch's DTensor is right, and whether it needed no collective."""
        try:
            # Once a rank has failed the verdict stands, so its partner gets little more time.
            answers = self._team.ask((name, label), _PATIENCE, hurry=lambda answer: not answer[0])
        except Lost:
            return False, False
        right, free, collectives = zip(*answers, strict=True)
        if len(set(collectives)) > 1:
            self._team.close()
        return all(right), all(free)

    def close(self):
        self._team.close()


def _join(options, rank, folder):
    # Its warnings and aborts are outcomes here, not news.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = theirs.init_device_mesh("cpu", (2,))

    @functools.lru_cache(maxsize=1)
    def cases_of(name):
        return {case.label: case for case in Selection(name, options).counted()}

    return lambda name, label: _on_rank(cases_of(name)[label], mesh, rank)


def _on_rank(case, mesh, rank):
    # The process group numbers its collectives, whichever layer asks for them.
    so_far, used = mesh.get_group()._get_sequence_number_for_group, []

    def place(values, arrangement):
        local = placing.part(values, (2,), (rank,), arrangement)
        placements = [_translated(p) for p in arrangement.placements]
        return theirs.DTensor.from_local(
            local, mesh, placements, shape=values.shape, stride=values.stride()
        )

    def watch(function, args, kwargs):
        before = so_far()
        result = function(*args, **kwargs)
        used.append(so_far() - before)
        return result

    def find_fault(tried):
        expected, actual = run(tried), run(tried, place, watch)
        if is_sparse(tried, expected) or expected.error is not None:
            return Fault("not comparable")
        try:
            for values in (actual.results, actual.operands):
                values[:] = [_whole(x) for x in values]
            fault = compare(tried, actual, expected)
        except Exception as error:
            fault = Fault(str(error))
        # The ranks must agree on whether to try again in double precision.
        faults = [fault, fault]
        if actual.error is None:
            dist.all_gather_object(faults, fault)
        return min(filter(None, faults), key=lambda fault: fault.may_be_rounding, default=None)

    failure, _ = judge(case, find_fault)
    return failure is None, not any(used), so_far()


def _translated(placement):
    if placement.is_shard():
        return theirs.Shard(placement.dim)
    return theirs.Partial() if placement.is_partial() else theirs.Replicate()


def _whole(value):
    if not isinstance(value, theirs.DTensor):
        return value
    whole = value.full_tensor()
    return whole.wait() if hasattr(whole, "wait") else whole
