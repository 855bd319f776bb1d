"""Finding a container's quota of processor time, and waiting without using it up."""

import math
from unittest import mock

import pytest
import torch

import funcol
from funcol._extension import engine
from funcol._transports import shared_memory
from funcol._transports.cores import Cores, cpu_quota, judge_cores

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


def v1(folder, quota, period=100000):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": period}


# The lines of /proc/self/cgroup; each mount's root, place and kind; the files; the quota.
SYSTEMS = {
    "v2, own namespace": ("0::/", [("/", "m", V2)], {"m/cpu.max": "150000 100000"}, 1.5),
    "v2, none": ("0::/", [("/", "m", V2)], {"m/cpu.max": "max 100000"}, math.inf),
    "v2, on the pod": (
        "0::/pod/box",
        [("/", "m", V2)],
        {"m/pod/cpu.max": "25000 50000", "m/pod/box/cpu.max": "400000 100000"},
        0.5,
    ),
    "v2, on another group": ("0::/a", [("/", "m", V2)], {"m/b/cpu.max": "1 100"}, math.inf),
    "v1, part mounted": ("3:cpu,cpuacct:/docker/1", [("/docker/1", "m", V1)], v1("m", 50000), 0.5),
    "v1, none": ("3:cpu,cpuacct:/", [("/", "m", V1)], v1("m", -1), math.inf),
    "v1, other part mounted": ("3:cpu,cpuacct:/a", [("/b", "m", V1)], v1("m", 1), math.inf),
    "both": (
        "4:cpuset:/set\n3:cpu,cpuacct:/job:1\n0::/",
        [("/", "set", "cgroup cgroup rw,cpuset"), ("/", r"c\040pu", V1), ("/", "unified", V2)],
        v1("c pu", -1) | v1("c pu/job:1", 200000),
        2,
    ),
    "not mounted": ("0::/", [("/", "m", "ext4 /dev/sda rw")], {"m/cpu.max": "1 100"}, math.inf),
    "garbled": ("0::/", [("/", "m", V2)], {"m/cpu.max": "?"}, math.inf),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_quota_is_the_least_of_the_groups_above_the_process(system, tmp_path):
    groups, mounts, files, quota = SYSTEMS[system]
    lines = [f"9 1 0:2 {root} {tmp_path}/{at} rw shared:4 - {kind}" for root, at, kind in mounts]
    for name, text in (files | {"cgroup": groups, "mountinfo": "\n".join(lines)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == quota


def test_no_proc_is_no_quota(tmp_path):
    assert cpu_quota(tmp_path) == math.inf


@pytest.mark.parametrize(
    ("local_ranks", "threads", "allowed", "quota", "cores"),
    [
        (2, 1, 64, math.inf, Cores.OWN),
        (2, 1, 64, 2, Cores.OWN),
        (2, 1, 64, 1.5, Cores.RATIONED),
        (8, 1, 64, 4, Cores.RATIONED),
        (2, 4, 64, 4, Cores.RATIONED),
        (8, 1, 4, math.inf, Cores.SHARED),
        (8, 1, 4, 4, Cores.SHARED),
    ],
)
def test_a_quota_counts_if_the_hosts_ranks_can_exceed_it(
    monkeypatch, local_ranks, threads, allowed, quota, cores
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert judge_cores(2, allowed, quota) is cores


def add_under_a_quota():
    with (
        mock.patch.object(shared_memory, "cpu_quota", return_value=0.5),
        mock.patch.object(engine, "Channel", side_effect=engine.Channel) as channel,
    ):
        totals = [funcol.all_reduce(torch.tensor(n), "sum", range(3), "quota") for n in range(200)]
    return channel.call_args.args[-1], torch.stack(totals).tolist()


def test_the_engine_hears_of_a_quota_and_is_right_under_it(run_native):
    assert run_native(3, add_under_a_quota) == [(Cores.RATIONED, list(range(0, 600, 3)))] * 3
