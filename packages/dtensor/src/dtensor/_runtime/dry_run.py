"""Letting a rank with an empty part find the errors that only a real kernel raises."""

from collections.abc import Callable
from typing import Any

import torch

from dtensor._moves.agreement import value_check_of
from dtensor._moves.pieces import blank
from dtensor._moves.runs import run_of
from dtensor._moves.share import Share
from dtensor._planning.call import map_nested
from dtensor._planning.plan import Plan
from dtensor._torch import unobserved

Kernel = Callable[..., Any]


def with_dry_run(own: Kernel, plan: Plan, bind: Callable[[Any, Share], Kernel]) -> Kernel:
    """`own`, which on its first call also runs the first rank's kernel, alone and on zeros.

    Meta kernels accept some dtypes and arguments that the real ones refuse. On a rank with no
    work this costs no time, as the first rank is doing the same meanwhile.
    """
    call = plan.call
    if (
        call.schema.is_view
        or call.op.namespace != "aten"
        or torch.Tag.nondeterministic_seeded in call.op.tags
    ):
        return own
    # Where zeros may be refused as values, only a missing kernel counts.
    counted = Exception if value_check_of(call) is None else NotImplementedError
    first, passed = (0,) * call.mesh.ndim, False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal passed
        if not passed and all(run_of(slot.get(args, kwargs)).has_values for slot in call.slots):
            positional, named = map_nested(lambda arg: arg, (list(args), kwargs))
            with unobserved(), torch.no_grad():
                for slot, target in zip(call.slots, plan.targets, strict=True):
                    zeros = blank(slot.get(args, kwargs), target.local_shape(first), target.stride)
                    slot.set(positional, named, zeros.zero_())
                share = Share(plan, first)
                share.is_alone = True
                try:
                    bind(first, share)(*positional, **named)
                except Exception as error:
                    if isinstance(error, counted):
                        raise
            passed = True
        return own(*args, **kwargs)

    return run
