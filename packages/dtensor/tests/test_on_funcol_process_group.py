"""DTensors in a job whose default process group has the back end "funcol"."""

import torch
import torch.distributed as dist

import dtensor
import funcol


def _gram_matrix(path, whole):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group("funcol", init_method=f"file://{path}", rank=rank, world_size=size)
    mesh = dtensor.init_device_mesh("cpu", (size,))
    x = dtensor.distribute_tensor(whole, mesh, [dtensor.Shard(0)])
    by_hand = x.to_local().T @ x.to_local()
    dist.all_reduce(by_hand, group=mesh.get_group())
    return (x.T @ x).full_tensor(), by_hand


def test_dtensors_and_torch_distributed_share_a_funcol_group(tmp_path):
    whole = torch.arange(15.0).view(5, 3)
    for results in funcol.spawn(_gram_matrix, 2, args=(str(tmp_path / "store"), whole), timeout=90):
        torch.testing.assert_close(results, (whole.T @ whole,) * 2)
