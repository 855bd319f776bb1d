"""How a draw appears in a graph: as operators that do, when the graph runs, what eager code does.

They exchange the generator's state, so the compiler must keep them in order with the collectives.
It cannot look inside `draw`, and so cannot put its own numbers in the place of PyTorch's.
"""

import contextlib
import json
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, final

import torch
from torch import Generator, Tensor

from dtensor._layout.layout import Layout, rebuild_layout
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._planning.record import record_of
from dtensor._rng import counter, exact, fused
from dtensor._rng.distributions import Distribution
from dtensor._rng.generators import (
    Condition,
    adopt,
    default_generator,
    fresh_seed,
)
from dtensor._rng.library import LIBRARY, define
from dtensor._rng.mode import is_counter_based
from dtensor._torch.dynamo import in_compiler
from funcol._internals import drawing_once


@final
class _SetAside(threading.local):
    # The generator's state, while a kernel draws from the seed of this rank's shard.
    state: Tensor | None = None


_set_aside = _SetAside()


def fill_part(
    local: Tensor, layout: Layout, distribution: Distribution, counter_based: bool
) -> None:
    """Give `local` this rank's values, once the ranks' generators are in one state."""
    if (draw_part := record_of(distribution.op).draw_part) is not None:
        draw_part(local, layout, distribution, counter_based)
    else:
        (counter if counter_based else exact).fill(local, layout, distribution)


def drawn(
    local: Tensor, layout: Layout, distribution: Distribution, condition: Condition | None
) -> Tensor:
    """This rank's values for a tensor that lies as `layout` says."""
    mesh, spelled, shape, _, stride, _, order = layout.__reduce__()[1]
    # The compiler does not guard on the mode, so its graphs must read it when they run.
    counter_based = not in_compiler() and is_counter_based(None)
    sizes: list[torch.SymInt] = []

    def symbol(number: Any) -> Any:
        if not isinstance(number, torch.SymInt):
            return float(number)
        sizes.append(number)
        return {"size": len(sizes) - 1}

    holds, *terms = condition or (None,)
    what = [str(distribution.op), distribution.args, counter_based, *terms]
    where = [mesh.ranks, mesh.shape, spelled, shape, stride, order]
    recipe = json.dumps([what, where], default=symbol)
    return _DRAW(local.detach(), holds, recipe, sizes, distribution.generator)


@contextlib.contextmanager
def in_step(
    operand: Tensor, mesh: DeviceMesh, shard: int | None, generator: Generator | None
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Surround a kernel that draws for itself, with a seed of its own if `shard` is given.

    Only data orders a graph. So the kernel must read the copy of `operand` that this yields, and
    its results must be put in the list.
    """
    results: list[Tensor] = []
    copy = _BEGIN(operand, list(mesh.ranks), shard, generator)
    # The compiler would give a kernel that it runs again a generator of its own, in both passes.
    with drawing_once():
        yield copy, results
    _END(operand.new_empty(0), [result.detach() for result in results], generator)


def _draw(
    like: Tensor,
    holds: Tensor | None,
    recipe: str,
    sizes: Sequence[int],
    given: Generator | None,
    after: Tensor | None = None,
) -> Tensor:
    what, where = json.loads(recipe, object_hook=lambda symbol: sizes[symbol["size"]])
    name, args, counter_based, *terms = what
    ranks, grid, spelled, shape, stride, order = where
    mesh = rebuild_mesh(like.device.type, tuple(ranks), tuple(grid))
    layout = rebuild_layout(mesh, spelled, shape, like.dtype, stride, 0, order)
    generator = adopt(mesh, given, like, None if holds is None else Condition(holds, *terms))
    distribution = Distribution(operator.attrgetter(name)(torch.ops), tuple(args), given)
    result = like.new_empty(like.shape)
    if distribution.op is fused.TOSS:
        result.copy_(like)
    fill_part(result, layout, distribution, is_counter_based(generator) or counter_based)
    return result


def _begin(
    operand: Tensor,
    ranks: Sequence[int],
    shard: int | None,
    given: Generator | None,
    after: Tensor | None = None,
) -> Tensor:
    mesh = rebuild_mesh(operand.device.type, tuple(ranks), (len(ranks),))
    generator, _set_aside.state = adopt(mesh, given, operand), None
    if generator is not None and shard is not None:
        seed = fresh_seed(generator) + shard
        _set_aside.state = generator.get_state()
        generator.manual_seed(seed)
    return operand.clone()


def _end(
    like: Tensor, results: Sequence[Tensor], given: Generator | None, after: Tensor | None = None
) -> Tensor:
    state, _set_aside.state = _set_aside.state, None
    if state is not None:
        (given or default_generator(like.device)).set_state(state)
    return like.new_empty(0)


_DRAW: Callable[..., Tensor] = define(
    "draw",
    ["Tensor like", "Tensor? holds", "str recipe", "SymInt[] sizes", "Generator? generator"],
    _draw,
    lambda like, *_: like.new_empty(like.shape),
)
_BEGIN = define(
    "begin_draw",
    ["Tensor operand", "int[] ranks", "int? shard", "Generator? generator"],
    _begin,
    lambda operand, *_: torch.empty_like(operand),
)
_END = define(
    "end_draw",
    ["Tensor like", "Tensor[] results", "Generator? generator"],
    _end,
    lambda like, *_: like.new_empty(0),
)

torch.library.register_autograd(
    _BEGIN, lambda ctx, grad: (grad, *(None for _ in ctx.needs_input_grad[1:])), lib=LIBRARY
)
