"""An AdamW step over 300 sharded parameters, beside the same step on their local tensors.

Half of the parameters are 256 x 256 matrices and half are vectors of 256, all split over two
ranks. A step does not communicate, so one process stands for the first rank.
"""

import sys
from pathlib import Path

import torch

from dtensor import DTensor, Shard
from dtensor.debug import pretended_mesh

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import in_turns, report

LOCAL_SHAPES = [(128, 256), (128,)] * 150
KINDS = {"the default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def parameters(wrap):
    generator = torch.Generator().manual_seed(0)
    made = []
    for shape in LOCAL_SHAPES:
        value, grad = (wrap(torch.randn(shape, generator=generator)) for _ in range(2))
        made.append(torch.nn.Parameter(value))
        made[-1].grad = grad
    return made


def compare(mesh, kind):
    sharded = parameters(lambda local: DTensor.from_local(local, mesh, [Shard(0)]))
    local = parameters(lambda local: local)
    steps = {
        "sharded": torch.optim.AdamW(sharded, **KINDS[kind]).step,
        "local": torch.optim.AdamW(local, **KINDS[kind]).step,
    }
    in_turns(steps, 3, 1)
    times = in_turns(steps, 21, 1)
    assert all(torch.equal(a.to_local(), b) for a, b in zip(sharded, local, strict=True))
    work = f"AdamW over 150 matrices of 256 x 256 and 150 vectors, {kind}"
    report("Models", work, "the local tensors", times["sharded"], times["local"], 1 / 1.3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with pretended_mesh("cpu", (2,)) as mesh:
        for kind in KINDS:
            compare(mesh, kind)
