"""The operators that led to a traced view, with which `_compile/view_chains.py` makes it again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dtensor._runtime.sharded import Sharded
from dtensor._torch import FunctionalTensor, Operator


class ViewChain(NamedTuple):
    starts_at_input: bool
    steps: Sequence[Any] = ()
    """For each operator: its name, its arguments after the base, and which result is taken."""


FROM_INTERMEDIATE = ViewChain(False)


def record(op: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Extend the chains of the views that `op` has made, if AOTAutograd is tracing."""
    base = args[0]
    if not isinstance(base, Sharded) or type(base._local_tensor) is not FunctionalTensor:
        return result
    chain = base._view_chain or FROM_INTERMEDIATE

    def mark(view: Sharded, index: int | None) -> Sharded:
        step = (str(op), list(args[1:]), kwargs, index)
        view._view_chain = chain._replace(steps=(*chain.steps, step))
        return view

    if isinstance(result, Sharded):
        return mark(result, None)
    views = result if chain.starts_at_input else map(_with_own_storage, result)
    return [mark(view, index) for index, view in enumerate(views)]


def recording(handler: Callable[..., Any]) -> Callable[..., Any]:
    """`record` for the handler of a view operator that has no plan."""
    return lambda op, args, kwargs: record(op, args, kwargs, handler(op, args, kwargs))


def _with_own_storage(view: Sharded) -> Sharded:
    """AOTAutograd refuses to return several views of one intermediate subclass.

    It hides the aliasing of a plain tensor's `split` in the same way. That is safe, since autograd
    allows no write to such views.
    """
    apart = view._wrap(view._local_tensor, view._layout)
    apart._memory, apart._mirror = view._memory, view._mirror
    return apart
