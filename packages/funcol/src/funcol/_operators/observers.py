"""Whether anything needs to see a collective as an operator."""

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from funcol._torch import (
    forward_ad_active,
    forward_ad_state,
    is_functional_tensor,
    is_zero_tensor,
    jit_tracing,
)
from subclass_core._internals import count_dispatch_modes, function_mode_enabled, transforms_active


def is_observed(tensor: Tensor) -> bool:
    """Tell whether a compiler, a mode, a transform or the tensor's class is listening."""
    return bool(
        is_dynamo_compiling()
        or (type(tensor) is not Tensor and type(tensor) is not Parameter)
        or count_dispatch_modes()
        or function_mode_enabled()
        or transforms_active()
        or is_functional_tensor(tensor)
        or jit_tracing()
    )


def can_skip_dispatcher(tensor: Tensor) -> bool:
    """Tell whether the tensor's memory holds its values, and nobody needs to see the call."""
    # `is_observed` is written out here, since a call costs as much as several of these tests.
    # `_world.repeating` lists the same tests for the engine.
    return not (
        is_dynamo_compiling()
        or (type(tensor) is not Tensor and type(tensor) is not Parameter)
        or count_dispatch_modes()
        or function_mode_enabled()
        or transforms_active()
        or is_functional_tensor(tensor)
        or jit_tracing()
        or not (tensor.is_cpu or tensor.is_cuda)
        or (tensor.requires_grad and is_grad_enabled())
        or tensor.is_conj()
        or tensor.is_neg()
        or is_zero_tensor(tensor)
        or (forward_ad_state._current_level >= 0 and forward_ad_active())
    )
