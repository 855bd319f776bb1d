"""Making a view again, outside the graph that returned it.

Where an output is a view of an input or of another output, AOTAutograd throws it away and calls
`as_strided` on the real base. For a DTensor that would gather the base, and miss the offset, which
the flattened form lacks. So a traced view keeps its *chain*, the operators that led to it, and
these are run instead.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dtensor._errors import ShardingError
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.view_chains import FROM_INTERMEDIATE, ViewChain
from dtensor._torch import FunctionalTensor, is_fake
from dtensor._torch.frames import REMAKING_A_VIEW


def stored(tensor: Sharded) -> ViewChain | None:
    """The chain of a traced view."""
    chain: ViewChain | None = tensor._view_chain
    return chain if chain is not None and chain.steps and is_fake(tensor._local_tensor) else None


def restore(tensor: Sharded, chain: Any) -> None:
    """Give `tensor`, which was just unflattened, the chain that was `stored`."""
    if chain is not None:
        if type(tensor._local_tensor) is Tensor:  # It is an output, which may be made again next.
            REMAKING_A_VIEW.verify()
        tensor._view_chain = ViewChain(*chain)
    elif type(tensor._local_tensor) is FunctionalTensor:
        tensor._view_chain = ViewChain(True)


def follow(base: Tensor, output: Sharded) -> Tensor:
    """The view of `base` that the graph's `output` stands for."""
    chain, view = output._view_chain or FROM_INTERMEDIATE, base
    if not chain.starts_at_input and _geometry(base) == _geometry(output):
        return torch.ops.aten.alias.default(base)  # type: ignore[no-any-return]
    for name, args, kwargs, index in chain.steps:
        view = functools.reduce(getattr, name.split("."), torch.ops)(view, *args, **kwargs)  # type: ignore[operator]
        view = view if index is None else view[index]
    if view.shape != output.shape:
        raise ShardingError(
            f"A compiled function returns a view of shape {list(output.shape)}, which cannot be "
            f"made again from its base of shape {list(base.shape)}. Return a clone() of it."
        )
    return view


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
