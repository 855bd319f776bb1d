"""Many groups under a limit on open files."""

import os
import resource
import warnings

import pytest
import torch
from unsupervised_ranks import start

import funcol


def count_open_files():
    return len(os.listdir("/proc/self/fd"))


def leave_room_for(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count_open_files() + count, limits[1]))


def total(tag, group=(0, 1, 2)):
    return funcol.all_reduce(torch.tensor(1), "sum", group, str(tag)).item()


def use_more_groups_than_files():
    total("first")
    before = count_open_files()
    leave_room_for(24)
    groups = [(tag, group) for tag in range(15) for group in [(0, 1, 2), (1, 2, 0), (2, 1, 0)]]
    yield {total(*group) for group in groups * 2}, count_open_files() - before


def test_a_group_on_one_host_holds_no_file():
    with start("aaa", use_more_groups_than_files) as job:
        assert job.hear_all() == [({3}, 0)] * 3


def use_up_the_files(backend):
    funcol.use_backend(backend)
    if funcol.get_rank() == 1:
        leave_room_for(40)
    # Between hosts, a group first tries to fall back to the process group.
    warnings.simplefilter("ignore", funcol.CollectiveWarning)
    with pytest.raises(funcol.CollectiveError) as caught:
        list(map(total, range(40)))
    yield str(caught.value), total(0)


@pytest.mark.parametrize(("hosts", "backend"), [("aaa", "legacy"), ("abb", "native")])
def test_a_group_with_connections_is_refused_on_every_rank_in_good_time(hosts, backend):
    with start(hosts, use_up_the_files, backend) as job:
        ((message, still_works),) = set(job.hear_all())
    assert "rank 1: group [0, 1, 2] needs room for" in message
    assert "ulimit -n" in message
    assert still_works == 3
