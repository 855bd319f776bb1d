"""The bytes that a rank holds after two AdamW steps under `fully_shard`, against one process's.

Bytes are those of the distinct storages behind the tensors, so padding and shared buffers count.
"Other" is every further tensor that Python can reach. The losses are compared too.
"""

import argparse
import gc
import sys

import blocks
import torch

import dtensor
import funcol
from dtensor import DTensor, Shard
from dtensor.parallel import fully_shard

KINDS = ("parameters", "gradients", "optimizer", "other")


def storages(tensors):
    local = (t.detach().to_local() if isinstance(t, DTensor) else t for t in tensors)
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in local}


def measure(sharded):
    """The last loss, and the bytes of each kind."""
    torch.set_num_threads(1)
    model = blocks.build()
    batch = torch.randn(4, 16, blocks.WIDTH)
    if sharded:
        mesh = dtensor.init_device_mesh("cpu", (funcol.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        batch = dtensor.distribute_tensor(batch, mesh, [Shard(0)])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(batch)[0].square().mean()
        loss.backward()
        optimizer.step()
    groups = [
        storages(model.parameters()),
        storages(parameter.grad for parameter in model.parameters()),
        storages(tensor for state in optimizer.state.values() for tensor in state.values()),
    ]
    plain = (torch.Tensor, torch.nn.Parameter)
    alive = storages(t for t in gc.get_objects() if type(t) in plain and not t.is_meta)
    groups.append({key: n for key, n in alive.items() if not any(key in g for g in groups)})
    return loss.item(), [sum(group.values()) for group in groups]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    ranks = parser.parse_args().ranks
    results = funcol.spawn(measure, ranks, args=(True,))
    expected, whole = measure(False)
    for loss, _ in results:
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    largest = [max(column) for column in zip(*(sizes for _, sizes in results), strict=True)]
    ratios = [held / (alone / ranks) for held, alone in zip(largest[:3], whole, strict=False)]
    print(f"{'MiB':<12}{'one process':>12}{'largest rank':>14}{f'against 1/{ranks}':>14}")
    for index, kind in enumerate(KINDS):
        ratio = f"{ratios[index]:>14.3f}" if index < len(ratios) else ""
        print(f"{kind:<12}{whole[index] / 2**20:>12.2f}{largest[index] / 2**20:>14.2f}{ratio}")
    if max(ratios) > 1.1:
        sys.exit("A rank holds over 10% more than its share.")


if __name__ == "__main__":
    main()
