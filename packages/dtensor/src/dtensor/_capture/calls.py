"""Our own operators in a flat program become direct calls, which skip the dispatcher."""

from typing import Any

import torch

import funcol
from dtensor._rules import products
from funcol._internals import ANONYMOUS, Ledger, expect_equal_in_graph
from proxy_trace._internals import Buffer, Effect, Flat, Step

NAMESPACES = ("funcol_native", "funcol_legacy", "shardwise")

aten, _native = torch.ops.aten, torch.ops.funcol_native


def call_collectives_directly(flat: Flat, ledger: Ledger | None) -> None:
    steps: list[Step] = []
    awaited: dict[Buffer, Buffer] = {}
    for step in flat.steps:
        step.redirect(awaited)
        op, args = step.op, step.args
        if op is _native.wait_tensor.default and steps and steps[-1].made == [args[0].buffer]:
            # The native back end's results are complete, and nothing else has this one.
            args[0].buffer.is_shared |= step.made[0].is_shared
            awaited[step.made[0]] = args[0].buffer
            continue
        if op is _native.all_reduce.default:
            step.op = funcol.all_reduce
        elif op is _native.all_gather_into_tensor.default:
            tensor, dim, sizes, group = args
            step = Step(
                funcol.all_gather_tensor, (tensor, dim, group), {"sizes": sizes}, step.results
            )
            step.effect = Effect.ANY
        elif op is expect_equal_in_graph and ledger is not None:
            tensor, ranks, what = args
            step = Step(ledger.claim, (tensor, tuple(ranks), what, ANONYMOUS), effect=Effect.ONCE)
        steps.append(step)
    flat.steps = steps
    for view in flat.outputs:
        view.buffer = awaited.get(view.buffer, view.buffer)


def choose_products(flat: Flat) -> None:
    """A product that has too many rows for a flat kernel gets the one of eager code."""
    own: dict[Any, Any] = {aten.mm.default: products.mm, aten.addmm.default: products.addmm}
    for step in flat.steps:
        if step.op in (aten.mm.default, aten.addmm.default) and not step.kwargs:
            left, right = step.args[-2:]
            if products.suit(left.buffer, left.size[0], *right.size):
                step.op = own[step.op]
