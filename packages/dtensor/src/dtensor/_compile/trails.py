"""Making a view again, outside the graph that returned it.

Where an output is a view of an input or of another output, AOTAutograd throws it away and calls
`as_strided` on the real base. For a DTensor that would gather the base, and miss the offset, which
the flattened form lacks. So a traced view keeps its *trail*, the operators that led to it, and
these are run instead. Symbolic arguments leave the graph as the sizes of an empty inner tensor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from dtensor._compile.symbolic import carrying
from dtensor._errors import ShardingError
from dtensor._planning.call import flattened, map_nested
from dtensor._runtime.sharded import Sharded
from dtensor._torch import FunctionalTensor, Operator, is_fake


class Trail(NamedTuple):
    starts_at_input: bool
    steps: Sequence[Any] = ()
    """For each operator: its name, its arguments after the base, and which result is taken."""


_FROM_INTERMEDIATE = Trail(False)
_SYMBOL = "<symbol>"


def record(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Extend the trails of the views that `op` has made, if AOTAutograd is tracing."""
    base = args[0]
    if not isinstance(base, Sharded) or type(base._local_tensor) is not FunctionalTensor:
        return result
    trail = base._trail or _FROM_INTERMEDIATE

    def mark(view: Sharded, index: int | None) -> Sharded:
        step = (str(op), list(args[1:]), kwargs, index)
        view._trail = trail._replace(steps=(*trail.steps, step))
        return view

    if isinstance(result, Sharded):
        return mark(result, None)
    views = result if trail.starts_at_input else map(_with_own_storage, result)
    return [mark(view, index) for index, view in enumerate(views)]


def recording(handler: Callable[..., Any]) -> Callable[..., Any]:
    """`record` for the handler of a view operator that has no plan."""
    return lambda cls, op, args, kwargs: record(op, args, kwargs, handler(cls, op, args, kwargs))


def _with_own_storage(view: Sharded) -> Sharded:
    """AOTAutograd refuses to return several views of one intermediate subclass.

    It hides the aliasing of a plain tensor's `split` in the same way. That is safe, since autograd
    allows no write to such views.
    """
    apart = view._wrap(view._local_tensor, view._layout)
    apart._memory, apart._mirror = view._memory, view._mirror
    return apart


def stored(tensor: Sharded) -> Trail | None:
    """The trail of a traced view, with a mark for each symbol."""
    trail: Trail | None = tensor._trail
    if trail is None or not trail.steps or not is_fake(tensor._local_tensor):
        return None
    steps = map_nested(lambda arg: _SYMBOL if isinstance(arg, SymInt) else arg, trail.steps)
    return trail._replace(steps=steps)


def symbols(tensor: Sharded) -> list[SymInt]:
    steps = () if tensor._trail is None else tensor._trail.steps
    return [arg for arg in flattened(steps) if isinstance(arg, SymInt)]


def carrier(tensor: Sharded) -> Tensor:
    """Each symbol as the difference of two sizes, because it may be negative."""
    sizes = [torch.sym_max(sign * n, 0) for n in symbols(tensor) for sign in (1, -1)]
    return carrying(tensor, sizes)


def restore(tensor: Sharded, trail: Trail | None, numbers: Tensor | None) -> None:
    """Give `tensor`, which was just unflattened, the trail that `stored` and `carrier` hold."""
    if trail is None:
        if type(tensor._local_tensor) is FunctionalTensor:
            tensor._trail = Trail(True)
        return
    if numbers is not None:
        sizes = iter(numbers.shape[1:])

        def filled(arg: Any) -> Any:
            return next(sizes) - next(sizes) if arg == _SYMBOL else arg

        trail = trail._replace(steps=map_nested(filled, trail.steps))
    tensor._trail = trail


def follow(base: Tensor, output: Sharded) -> Tensor:
    """The view of `base` that the graph's `output` stands for."""
    trail, view = output._trail or _FROM_INTERMEDIATE, base
    if not trail.starts_at_input and _geometry(base) == _geometry(output):
        return torch.ops.aten.alias.default(base)  # type: ignore[no-any-return]
    for name, args, kwargs, index in trail.steps:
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
