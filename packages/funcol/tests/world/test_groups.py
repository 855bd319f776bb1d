"""The ways to name a group, and how groups are set up."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import funcol


def members(group, tag=""):
    return funcol.all_gather_tensor(torch.tensor(funcol.get_rank()), 0, group, tag).tolist()


def identity():
    return funcol.is_initialized(), funcol.get_rank(), funcol.get_world_size()


def test_a_rank_knows_who_it_is(run):
    assert run(3, identity) == [(True, rank, 3) for rank in range(3)]


def overlapping_groups():
    groups = [(4, 1), (0, 1, 2), (2, 4, 0), (3,), (1, 4)]
    return [members(group) for group in groups if funcol.get_rank() in group]


def test_overlapping_groups_are_set_up_by_their_members_alone(run):
    assert run(5, overlapping_groups) == [
        [[0, 1, 2], [2, 4, 0]],
        [[4, 1], [0, 1, 2], [1, 4]],
        [[0, 1, 2], [2, 4, 0]],
        [[3]],
        [[4, 1], [2, 4, 0], [1, 4]],
    ]


def every_spelling():
    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))
    made = dist.new_group([0, 1])
    spellings = [[0, 1], range(2), dist.group.WORLD, made, made.group_name, line, (grid, 1)]
    return [members(group) for group in spellings], members((grid, 0)), members([[1], [0]])


def test_every_way_to_name_a_group(run_processes):
    assert run_processes(2, every_spelling) == [([[0, 1]] * 7, [rank], [rank]) for rank in (0, 1)]


def use_a_process_group():
    rank, gathered = funcol.get_rank(), torch.zeros(2, dtype=torch.int64)
    if rank != 1:
        group = funcol.process_group((2, 0))
        assert group is funcol.process_group([2, 0])
        assert members(group) == [2, 0]
        dist.all_gather(list(gathered.split(1)), torch.tensor([rank]), group)
    # PyTorch's own groups must still meet, although rank 1 has made one group fewer.
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group([0, 1, 2]))
    return gathered.tolist(), total.item()


def test_process_group_keeps_the_order_and_needs_only_members(run_processes):
    assert run_processes(3, use_a_process_group) == [([2, 0], 3), ([0, 0], 3), ([2, 0], 3)]


def a_group_for_each_thread():
    def total(index):
        x = torch.tensor(index + 1)
        return sum(funcol.all_reduce(x, "sum", (0, 1), f"thread {index}").item() for _ in range(50))

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(total, range(3)))


def test_threads_use_tagged_groups_at_once(run_processes):
    assert run_processes(2, a_group_for_each_thread) == [[100, 200, 300]] * 2
