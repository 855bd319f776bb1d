"""What only a real GPU has: streams that run ahead of the host, and graphs."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from resident_ranks import TIME_LIMIT

import funcol

pytestmark = [
    pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True),
    pytest.mark.real_gpu("streams that run ahead of the host, and graphs"),
]

GROUP = (0, 1, 2)


def step(x, tag):
    total = funcol.all_reduce(x * 2, "sum", GROUP, tag)
    piece = funcol.reduce_scatter_tensor(total, "max", 0, GROUP, tag)
    whole = funcol.all_gather_tensor(piece + 1, 0, GROUP, tag)
    return funcol.broadcast(funcol.all_to_all_single(whole, None, None, GROUP, tag), 1, GROUP, tag)


def run_ahead(machine):
    x = torch.ones(6, device="cuda")
    step(x, "ahead").cpu()
    if funcol.get_rank() != 0:
        dist.barrier()
    # A rank that waited here for the GPU or for its peers would never reach the barrier.
    result = step(x, "ahead")
    if funcol.get_rank() == 0:
        assert not torch.cuda.current_stream().query()
        dist.barrier()
    return result.tolist()


def test_calls_return_before_the_peers_arrive(run_on_gpus):
    assert run_on_gpus(3, run_ahead) == [[7] * 6] * 3


def on_several_streams(machine):
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    step(torch.ones(3, device="cuda"), "streams")
    for index in range(12):
        with torch.cuda.stream(streams[(index + funcol.get_rank()) % 3]):
            torch.cuda._sleep(10**6 * (index % 4))
            results.append(step(torch.full((90_000,), index, device="cuda"), "streams"))
    torch.cuda.synchronize()
    return [result.unique().tolist() for result in results]


def test_calls_follow_the_current_stream_and_keep_their_order(run_on_gpus):
    assert run_on_gpus(3, on_several_streams) == [[[6 * index + 1] for index in range(12)]] * 3


def replay(machine, length):
    x, graph, seen = torch.zeros(length, device="cuda"), torch.cuda.CUDAGraph(), []
    step(x, "graph")
    with torch.cuda.graph(graph):
        result = step(x, "graph")
    for index in range(5):
        x.fill_(index + funcol.get_rank())
        graph.replay()
        # An odd number of steps in between, so that replays begin with either lane.
        between = funcol.all_reduce(x[:1], "max", GROUP, "graph")
        seen.append((result.unique().tolist(), between.item()))
    return seen


@pytest.mark.parametrize("length", [6, 300_000])
def test_a_graph_replays(run_on_gpus, length):
    expected = [([6 * index + 7], index + 2) for index in range(5)]
    assert run_on_gpus(3, replay, length) == [expected] * 3


def capture_first(machine):
    x = torch.zeros(6, device="cuda")
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(funcol.CollectiveError, match="before the capture"),
    ):
        step(x, "unprepared")
    return step(x, "unprepared").tolist()


def test_a_group_cannot_be_set_up_in_a_capture(run_on_gpus):
    assert run_on_gpus(3, capture_first) == [[1] * 6] * 3


ENDING = """
import sys, time, torch, funcol, torch.distributed as dist

folder, rank, ending = sys.argv[1], int(sys.argv[2]), sys.argv[3]
dist.init_process_group("funcol", f"file://{folder}/store", rank=rank, world_size=2)
x = torch.ones(2**23, device="cuda:0")
funcol.all_reduce(x, "sum", (0, 1)).cpu()
if rank == 1 and ending == "raise":
    try:
        dist.barrier()
    except funcol.PeerLostError:
        print("lost")
    sys.exit()
time.sleep(rank)
total = funcol.all_reduce(x, "sum", (0, 1))
if ending == "raise":
    raise KeyError
if rank == 1:
    print(total.unique().item())
"""


@pytest.mark.parametrize(("ending", "output"), [("return", "2.0"), ("raise", "lost")])
def test_a_process_waits_for_its_kernels_at_exit_unless_it_failed(device, tmp_path, ending, output):
    commands = [[sys.executable, "-c", ENDING, tmp_path, str(rank), ending] for rank in range(2)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(c, stdout=subprocess.PIPE, text=True, env=environment) for c in commands
    ]
    try:
        assert [rank.communicate(timeout=TIME_LIMIT)[0].strip() for rank in ranks] == ["", output]
        assert [rank.returncode for rank in ranks] == [ending == "raise", 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
