"""Jobs on one host and on two whose ranks die, stall or lack memory. A letter is a rank's host."""

import contextlib
import ctypes
import errno
import os
import signal
import stat
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from resident_ranks import TIME_LIMIT
from unsupervised_ranks import mount_own_shm, segments, start, why_no_mounts

import funcol
from funcol._transports import segment
from funcol._transports.hierarchy import HierarchicalTransport

NOBODY = 65534


def total(value=1, length=1):
    x = torch.full((length,), value)
    (result,) = funcol.all_reduce(x, "sum", range(funcol.get_world_size())).unique().tolist()
    return result


def fail(length=1):
    """Run collectives until one raises. The monotonic clock is the same in all processes."""
    try:
        while True:
            total(length=length)
    except (funcol.CollectiveError, KeyboardInterrupt) as error:
        return type(error), str(error), time.monotonic()


def lose_a_peer(length):
    yield total()
    yield fail(length)


def assert_named_in_time(job, victim, survivors):
    job.processes[victim].kill()
    killed = time.monotonic()
    for rank in survivors:
        kind, message, raised = job.hear(rank)
        assert kind is funcol.PeerLostError, message
        assert message.startswith(f"rank {victim} ended")
        assert raised - killed < 2


@pytest.mark.parametrize("busy", [False, True], ids=["before its call", "amid calls"])
@pytest.mark.parametrize(("hosts", "victim"), [("aaa", 0), ("abab", 1), ("abab", 2), ("aab", 2)])
def test_a_killed_peer_is_named_on_all_others_within_2_s(hosts, victim, busy):
    others = [rank for rank in range(len(hosts)) if rank != victim]
    with start(hosts, lose_a_peer, 2**19 if busy else 1) as job:
        job.hear_all()
        job.resume(*others, *[victim] * busy)
        time.sleep(0.2)
        assert_named_in_time(job, victim, others)


def move_the_store_into_rank_0():
    """That is where `init_process_group` puts it when no launcher has one."""
    rank, size, port = funcol.get_rank(), funcol.get_world_size(), [0]
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        port = [store.port]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    if rank != 0:
        store = dist.TCPStore("127.0.0.1", *port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def lose_a_peer_before_any_call(store_in_rank_0):
    if store_in_rank_0:
        move_the_store_into_rank_0()
    yield
    yield fail()


@pytest.mark.parametrize("store_in_rank_0", [False, True])
def test_a_peer_killed_before_the_first_collective_is_named_within_2_s(store_in_rank_0):
    with start("aab", lose_a_peer_before_any_call, store_in_rank_0) as job:
        job.hear_all()
        job.resume(1, 2)
        assert_named_in_time(job, 0, [1, 2])


def mix_with_the_process_group():
    time.sleep(0.6 * funcol.get_rank())
    x = torch.tensor(total())
    dist.all_reduce(x)
    dist.send(x, 0) if funcol.get_rank() else dist.recv(x, 1)
    dist.barrier()
    dist.destroy_process_group()
    yield x.item()


def test_looking_for_a_late_peer_leaves_the_process_group_working():
    with start("aa", mix_with_the_process_group) as job:
        assert job.hear_all() == [4, 4]


def switch_alone():
    total()
    if funcol.get_rank() == 3:
        funcol.use_backend("legacy")
    yield fail()[0]


def test_a_change_of_back_end_on_one_rank_raises_on_all_hosts():
    with start("aabb", switch_alone) as job:
        assert job.hear_all() == [funcol.BackendError] * 4


def fork_a_worker_then_lose_a_peer():
    total()
    # Python warns of forking beside threads, which data loaders do all the same.
    with warnings.catch_warnings(action="ignore"):
        worker = os.fork()
    if not worker:
        time.sleep(TIME_LIMIT)
        os._exit(0)
    # A worker's leaving is not its rank's, so a late rank is still waited for.
    time.sleep(0.3 * (funcol.get_rank() == 2))
    total()
    yield worker
    yield fail()


@pytest.mark.parametrize("hosts", ["aabb", "aaaa"])
def test_a_death_is_seen_although_its_host_is_busy_and_its_child_lives(hosts):
    with start(hosts, fork_a_worker_then_lose_a_peer) as job, contextlib.ExitStack() as stack:
        for rank in range(4):
            stack.callback(os.kill, job.hear(rank), signal.SIGKILL)
        job.resume(0, 1)
        assert_named_in_time(job, 3, [0, 1])


def finish_late():
    """Rank 3 pauses before its last step, so rank 0 waits while the other hosts' ranks end."""
    total()
    hand_out = HierarchicalTransport._hand_out

    def slowly(*arguments):
        time.sleep(0.5 * (funcol.get_rank() == 3))
        return hand_out(*arguments)

    with mock.patch.object(HierarchicalTransport, "_hand_out", slowly):
        piece = funcol.reduce_scatter_tensor(torch.ones(5), "sum", 0, range(5))
    if funcol.get_rank() != 0:
        os._exit(0)
    yield piece.item()


def test_a_peer_that_ends_after_its_last_call_is_not_lost():
    with start("abcab", finish_late) as job:
        assert job.hear(0) == 5


def outwait_a_peer():
    move_the_store_into_rank_0()
    with mock.patch.dict(os.environ, FUNCOL_TIMEOUT="2"):
        dist.barrier()
        funcol.all_reduce(torch.ones(1), "sum", range(4), "brief")
    yield
    before = time.process_time()
    with (
        pytest.warns(funcol.CollectiveWarning) as warned,
        pytest.raises(funcol.CollectiveTimeoutError) as caught,
    ):
        funcol.all_reduce(torch.ones(1), "sum", range(4), "brief")
    yield str(warned[0].message), str(caught.value), time.process_time() - before


@pytest.mark.parametrize(("hosts", "victim"), [("aaaa", 0), ("aabb", 3)])
def test_a_stalled_peer_is_named_on_all_others_who_use_almost_no_cpu(hosts, victim):
    others = [rank for rank in range(4) if rank != victim]
    with start(hosts, outwait_a_peer) as job:
        job.hear_all()
        os.kill(job.processes[victim].pid, signal.SIGSTOP)
        job.resume(*others)
        for rank in others:
            warning, error, cpu_seconds = job.hear(rank)
            assert f"for rank {victim} to reach collective 2 of group [0, 1, 2, 3]" in warning
            assert error.startswith(f"rank {victim} did not reach collective 2 of group")
            assert cpu_seconds < 0.2


def be_interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield total()
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    if funcol.get_rank() == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    first = fail()
    second = fail()
    dist.destroy_process_group()
    yield first[:2], second[1]


def test_ctrl_c_ends_a_wait_between_hosts():
    with start("aab", be_interrupted) as job:
        job.hear_all()
        job.resume(0, 1)
        (kind, _), refusal = job.hear(0)
        assert kind is KeyboardInterrupt
        assert "out of step" in refusal
        job.resume(2)
        for rank in (1, 2):
            (kind, message), _ = job.hear(rank)
            assert kind is funcol.PeerLostError
            assert message.startswith("rank 0 ended or left")


def overlap_in_threads():
    groups = [(0, 1, 2, 3), (3, 1, 0), (2, 0), (1, 2, 3)]
    mine = [group for group in groups if funcol.get_rank() in group]

    def work(group):
        for step in range(20):
            x = torch.tensor(funcol.get_rank() + 10 * step)
            gathered = funcol.all_gather_tensor(x, 0, group)
            assert gathered.tolist() == [rank + 10 * step for rank in group]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, mine))
        # Calls on one group take turns, and these are alike, so any order is right.
        yield set(threads.map(lambda _: total(length=2**16), range(12)))


@pytest.mark.parametrize("hosts", ["aaaa", "abab"])
def test_threads_use_overlapping_groups_and_share_one(hosts):
    with start(hosts, overlap_in_threads) as job:
        assert job.hear_all() == [{4}] * 4


def add_up(value):
    yield
    files, map_file = [], segment._map

    def note_and_map(descriptor, size):
        files.append(os.fstat(descriptor))
        return map_file(descriptor, size)

    with mock.patch.object(segment, "_map", note_and_map):
        yield {total(value) for _ in range(100)}
    yield files


def holders_of(inodes):
    pids = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if inodes & segments(path.name):
                pids.append(int(path.name))
    return sorted(pids)


def test_two_jobs_never_meet_and_sigkill_leaves_no_segment():
    with start("aa", add_up, 1) as first, start("aa", add_up, 100) as second:
        first.hear_all(), second.hear_all()
        first.resume(), second.resume()
        assert (first.hear_all(), second.hear_all()) == ([{2}] * 2, [{200}] * 2)
        for job in (first, second):
            pids = sorted(process.pid for process in job.processes)
            job.resume(0)
            (inode,), (status,) = segments(pids[0]), job.hear(0)
            assert status.st_ino == inode
            assert holders_of({inode}) == pids
            assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o600, os.geteuid())
            # With no name in any mount, a file lasts only while a process holds it.
            assert status.st_nlink == 0
            for process in job.processes:
                process.kill()
                process.join()
            assert holders_of({inode}) == []


def be_two_users():
    if funcol.get_rank() == 2:
        # The kernel shows peers the effective user. Files, the store's too, are opened as before.
        os.seteuid(NOBODY)
        ctypes.CDLL(None).setfsuid(0)
    yield total(), len(segments())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run a rank as another user")
def test_a_rank_of_another_user_gets_no_segment():
    with start("aaa", be_two_users) as job:
        assert job.hear_all() == [(3, 1), (3, 1), (3, 0)]


def use_a_mount(size, full, has_memfd):
    mount_own_shm(size)
    if full:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            Path("/dev/shm/filler").write_bytes(bytes(2**23))
    if not has_memfd:
        del os.memfd_create
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = total(length=2**20)
    yield result, len(segments()), ["No space left" in str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("size", "full", "has_memfd", "shares"),
    [
        ("64k", False, True, True),
        ("4m", True, True, True),
        ("4m", False, False, True),
        ("64k", False, False, False),
        ("4m", True, False, False),
    ],
)
def test_a_small_or_full_mount_never_gives_sigbus(size, full, has_memfd, shares):
    if reason := why_no_mounts():
        pytest.skip(reason)
    with start("aa", use_a_mount, size, full, has_memfd) as job:
        assert job.hear_all() == [(2, 1, []) if shares else (2, 0, [True])] * 2
