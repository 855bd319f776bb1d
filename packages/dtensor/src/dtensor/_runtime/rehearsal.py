"""Letting a rank with no work find the errors that only a real kernel raises."""

from collections.abc import Callable
from typing import Any

import torch

from dtensor._communication.agreement import is_real_tensor, refusal_of
from dtensor._planning.call import map_nested
from dtensor._planning.plan import Plan
from dtensor._runtime.pieces import blank
from dtensor._torch import unobserved

Kernel = Callable[..., Any]


def rehearsed(idle: Kernel, plan: Plan, bind: Callable[[Any], Kernel]) -> Kernel:
    """`idle`, which on its first call also runs the first rank's kernel, on zeros.

    Meta kernels accept some dtypes and arguments that the real ones refuse. This costs no time,
    as the first rank is doing the same work meanwhile.
    """
    call, signature = plan.call, plan.signature
    if (
        signature is None
        or signature.communicates
        or call.schema.is_view
        or call.op.namespace != "aten"
        or torch.Tag.nondeterministic_seeded in call.op.tags
        or refusal_of(call) is not None  # Zeros may be refused, and these ranks agree anyway.
    ):
        return idle
    first, passed = (0,) * call.mesh.ndim, False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal passed
        if not passed and all(is_real_tensor(slot.get(args, kwargs)) for slot in call.slots):
            positional, named = map_nested(lambda arg: arg, (list(args), kwargs))
            with unobserved(), torch.no_grad():
                for slot, target in zip(call.slots, plan.targets, strict=True):
                    zeros = blank(slot.get(args, kwargs), target.local_shape(first), target.stride)
                    slot.set(positional, named, zeros.zero_())
                bind(first)(*positional, **named)
            passed = True
        return idle(*args, **kwargs)

    return run
