"""The choice between one device's numbers and counter-based ones."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, final

import torch
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling

from dtensor._errors import ShardingError
from dtensor._layout.launch import get_rank
from dtensor._rng.generators import default_generator, reseeded
from dtensor._rng.library import define
from dtensor._torch import changed_thread_state, get_thread_state, in_backward_pass, unrecorded
from subclass_core import skip_dynamo, wrap_compiled_graph

_COUNTER_BASED = "dtensor.counter_based"
_REMEMBERED = 2**15

# The choice that the latest draws made, by a hash of the rank and the generator's state.
_choices: OrderedDict[int, bool] = OrderedDict()


@final
class _Open(threading.local):
    # The blocks that a running graph has entered, innermost last.
    blocks: tuple[contextlib.ExitStack, ...] = ()


_open = _Open()


@contextlib.contextmanager
@skip_dynamo
def counter_based_rng(seed: int | None = None) -> Iterator[None]:
    """A context, or decorator, in which each rank computes only its own random numbers.

    An element's value follows from its global index and from a key that each call draws from the
    generator. So values are the same on every mesh and placement, but not those of a plain tensor.

    Args:
        seed: Run the block as if after `torch.manual_seed(seed)`, and then put the default
            generators back. Without it, the block goes on from their state.

    Raises:
        ShardingError: `seed` is not an integer.

    Example:
        >>> import torch, funcol, dtensor
        >>> def main(ranks):
        ...     mesh = dtensor.init_device_mesh("cpu", (ranks,))
        ...     with dtensor.counter_based_rng(seed=0):
        ...         x = dtensor.rand(6, device_mesh=mesh, placements=[dtensor.Shard(0)])
        ...     return x.full_tensor()
        >>> on_two, on_three = (funcol.simulate(main, n, args=[n])[0] for n in (2, 3))
        >>> torch.equal(on_two, on_three)
        True
    """
    if seed is not None and (not isinstance(seed, int) or isinstance(seed, bool)):
        raise ShardingError(f"seed is {seed!r}. Give an integer, or leave it out.")
    if not is_dynamo_compiling():
        with _entered(seed):
            yield
        return
    _ENTER(seed)
    try:
        yield
    finally:
        _LEAVE()


def _entered(seed: int | None) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        if seed is not None:
            stack.enter_context(reseeded(torch.default_generator, seed))
            if torch.cuda.is_available():
                stack.enter_context(reseeded(default_generator(torch.device("cuda")), seed))
        stack.enter_context(changed_thread_state(_COUNTER_BASED, lambda _: True))
        return stack.pop_all()


def _enter(seed: int | None, after: Tensor | None = None) -> Tensor:
    _open.blocks += (_entered(seed),)
    return _nothing()


def _leave(after: Tensor | None = None) -> Tensor:
    innermost, _open.blocks = _open.blocks[-1], _open.blocks[:-1]
    innermost.close()
    return _nothing()


def _nothing(*_: object) -> Tensor:
    return torch.empty(0, device="cpu")


def _trace_entering(*_: object) -> Tensor:
    wrap_compiled_graph(_leaving_on_errors)
    return _nothing()


def _leaving_on_errors(module: Any, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has no `finally`."""

    def run(*inputs: Any) -> Any:
        depth = len(_open.blocks)
        try:
            return compiled(*inputs)
        finally:
            while len(_open.blocks) > depth:
                _leave()

    return run


_ENTER = define("enter_counter_based", ["SymInt? seed"], _enter, _trace_entering)
_LEAVE = define("leave_counter_based", [], _leave, _nothing)


def is_counter_based(generator: Generator | None) -> bool:
    """Whether the next draw from `generator` is. None stands for a draw that is only traced.

    Activation checkpointing repeats a draw in the backward pass, perhaps on the other side of the
    `with` block. It restores only the generator, so the state must tell which kind the draw was.
    """
    asked = bool(get_thread_state(_COUNTER_BASED))
    if generator is None:
        return asked
    with unrecorded():
        state = generator.get_state()
        words = state.view(torch.int64) if len(state) % 8 == 0 else state
        mark = hash((get_rank(), *words.tolist()))
    if in_backward_pass():
        return _choices.get(mark, asked)
    _choices.pop(mark, None)
    _choices[mark] = asked
    if len(_choices) > _REMEMBERED:
        _choices.popitem(last=False)
    return asked
