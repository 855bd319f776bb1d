"""Defining operators that read or change a generator, and so must run in the program's order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import funcol

LIBRARY = torch.library.Library("shardwise", "FRAGMENT")

# As for funcol's collectives: no pass may run one on constants, and no CUDA graph may hold one.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)


def define(
    name: str, arguments: Sequence[str], kernel: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> Any:
    """`torch.ops.shardwise.<name>`. Both functions also get the argument `after`, to ignore."""
    LIBRARY.define(f"{name}({', '.join([*arguments, 'Tensor? after=None'])}) -> Tensor", tags=_TAGS)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.shardwise, name).default
    torch.library.register_fake(op, fake, lib=LIBRARY)
    funcol.keep_in_order(op, lib=LIBRARY)
    return op
