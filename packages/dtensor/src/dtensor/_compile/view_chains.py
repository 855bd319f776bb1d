"""Making a view again, outside the graph that returned it.

Where an output is a view of an input or of another output, AOTAutograd throws it away and calls
`as_strided` on the real base. For a DTensor that would gather the base, and miss the offset, which
the flattened form lacks. So a traced view keeps its *chain*, the operators that led to it, and
these are run instead. Symbolic arguments leave the graph as the sizes of an empty inner tensor.
"""

import functools
from typing import Any

import torch
from torch import SymInt, Tensor

from dtensor._compile.symbolic import carrying
from dtensor._errors import ShardingError
from dtensor._planning.call import flattened, map_nested
from dtensor._runtime.sharded import Sharded
from dtensor._runtime.view_chains import FROM_INTERMEDIATE, ViewChain
from dtensor._torch import FunctionalTensor, is_fake

_SYMBOL = "<symbol>"


def stored(tensor: Sharded) -> ViewChain | None:
    """The chain of a traced view, with a mark for each symbol."""
    chain: ViewChain | None = tensor._view_chain
    if chain is None or not chain.steps or not is_fake(tensor._local_tensor):
        return None
    steps = map_nested(lambda arg: _SYMBOL if isinstance(arg, SymInt) else arg, chain.steps)
    return chain._replace(steps=steps)


def symbols(tensor: Sharded) -> list[SymInt]:
    steps = () if tensor._view_chain is None else tensor._view_chain.steps
    return [arg for arg in flattened(steps) if isinstance(arg, SymInt)]


def carrier(tensor: Sharded) -> Tensor:
    """Each symbol as the difference of two sizes, because it may be negative."""
    sizes = [torch.sym_max(sign * n, 0) for n in symbols(tensor) for sign in (1, -1)]
    return carrying(tensor, sizes)


def restore(tensor: Sharded, chain: ViewChain | None, numbers: Tensor | None) -> None:
    """Give `tensor`, which was just unflattened, the chain that `stored` and `carrier` hold."""
    if chain is None:
        if type(tensor._local_tensor) is FunctionalTensor:
            tensor._view_chain = ViewChain(True)
        return
    if numbers is not None:
        sizes = iter(numbers.shape[1:])

        def filled(arg: Any) -> Any:
            return next(sizes) - next(sizes) if arg == _SYMBOL else arg

        chain = chain._replace(steps=map_nested(filled, chain.steps))
    tensor._view_chain = chain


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
