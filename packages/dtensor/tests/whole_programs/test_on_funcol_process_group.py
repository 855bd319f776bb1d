"""DTensors in a job whose default process group has the back end "funcol"."""

import torch
import torch.distributed as dist

import dtensor
import funcol
from dtensor.debug import CommDebugMode


def _counts():
    x, twice, group = torch.ones(2), torch.ones(4), dist.group.WORLD
    with CommDebugMode() as mode:
        dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).wait()
        dist.all_gather(list(twice.chunk(2)), x)
        dist.all_to_all_single(x.clone(), x)
        dist.barrier()
        funcol.wait_tensor(funcol.all_reduce(x, "sum", group))
        functional = torch.ops._c10d_functional
        functional.wait_tensor(functional.all_gather_into_tensor(x, 2, group.group_name))
    return dict(mode.get_comm_counts())


def _gram_matrix(path, whole):
    rank, size = dist.get_rank(), dist.get_world_size()
    on_gloo = _counts()
    dist.destroy_process_group()
    dist.init_process_group("funcol", init_method=f"file://{path}", rank=rank, world_size=size)
    assert _counts() == on_gloo
    assert sum(on_gloo.values()) == 7
    mesh = dtensor.init_device_mesh("cpu", (size,))
    x = dtensor.distribute_tensor(whole, mesh, [dtensor.Shard(0)])
    by_hand = x.to_local().T @ x.to_local()
    dist.all_reduce(by_hand, group=mesh.get_group())
    return (x.T @ x).full_tensor(), by_hand


def test_dtensors_and_torch_distributed_share_a_funcol_group(tmp_path):
    whole = torch.arange(15.0).view(5, 3)
    for results in funcol.spawn(_gram_matrix, 2, args=(str(tmp_path / "store"), whole), timeout=90):
        torch.testing.assert_close(results, (whole.T @ whole,) * 2)
