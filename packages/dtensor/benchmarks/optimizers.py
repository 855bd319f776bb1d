"""An AdamW step over 300 sharded parameters, beside the same step on their local tensors.

Half of the parameters are square matrices and half are vectors, all split over two ranks. A step
does not communicate, so one process stands for the first rank.
"""

import itertools
import sys
from pathlib import Path

import torch

from dtensor import DTensor, Shard
from dtensor.debug import pretended_mesh

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import in_turns, report

WIDTHS = (256, 512)
KINDS = {"the default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def parameters(width, wrap):
    generator = torch.Generator().manual_seed(0)
    made = []
    for shape in [(width // 2, width), (width // 2,)] * 150:
        value, grad = (wrap(torch.randn(shape, generator=generator)) for _ in range(2))
        made.append(torch.nn.Parameter(value))
        made[-1].grad = grad
    return made


def compare(mesh, width, kind):
    sharded = parameters(width, lambda local: DTensor.from_local(local, mesh, [Shard(0)]))
    local = parameters(width, lambda local: local)
    steps = {
        "sharded": torch.optim.AdamW(sharded, **KINDS[kind]).step,
        "local": torch.optim.AdamW(local, **KINDS[kind]).step,
    }
    in_turns(steps, 2, 1)
    times = in_turns(steps, 9, 1)
    torch.testing.assert_close([p.to_local() for p in sharded], local, rtol=0, atol=0)
    work = f"AdamW over 150 matrices of {width} x {width} and 150 vectors, {kind}"
    report("Models", work, "the local tensors", times["sharded"], times["local"], 1 / 1.3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with pretended_mesh("cpu", (2,)) as mesh:
        for width, kind in itertools.product(WIDTHS, KINDS):
            compare(mesh, width, kind)
