"""What `unshard()` shows in place of the parameters, so that a program can treat them as such."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, final

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dtensor._conversion.gradients import is_ours
from dtensor._conversion.optimizer_state import cut_like
from dtensor._tensor import DTensor
from dtensor._torch import PARAMETER_MARK, gradient_hooks, gradient_of

if TYPE_CHECKING:
    from dtensor.parallel._fsdp.unit import Unit


class _Rank(threading.local):
    def __init__(self) -> None:
        self.units: weakref.WeakKeyDictionary[Unit, None] = weakref.WeakKeyDictionary()


_rank = _Rank()


@final
class StandIns:
    """Gathered tensors that pass for `parameters`. As leaves they would keep their gradients."""

    def __init__(self, unit: "Unit", tensors: list[Tensor], parameters: Sequence[DTensor]) -> None:
        self.pairs = list(zip(tensors, parameters, strict=True))
        for tensor, parameter in self.pairs:
            if type(tensor) is not Tensor:
                vars(tensor)[PARAMETER_MARK] = True
            else:
                tensor.__class__ = nn.Parameter
            if parameter.grad is not None and parameter.dtype == tensor.dtype:
                tensor.grad = parameter.grad  # For clipping and for `zero_grad`.
        self.grads = list(map(gradient_of, tensors))
        _rank.units[unit] = None
        _reshard_before_steps()

    def hand_back(self) -> None:
        """Give the parameters the gradients and hooks that the program has given to these."""
        for (tensor, parameter), given in zip(self.pairs, self.grads, strict=True):
            if (grad := gradient_of(tensor)) is not given:
                parameter.grad = None if grad is None else cut_like(parameter, grad)
            hooks = gradient_hooks(tensor) or {}
            for key in [key for key, hook in hooks.items() if not is_ours(hook)]:
                parameter.register_hook(functools.partial(_unless_removed, hooks, key))


def _unless_removed(hooks: dict[Any, Any], key: Any, grad: Tensor) -> Any:
    return hooks[key](grad) if key in hooks else None


@functools.cache
def _reshard_before_steps() -> None:
    """A step changes the sharded parameters, and would leave the gathered ones stale."""
    register_optimizer_step_pre_hook(_reshard)


def _reshard(*arguments: Any) -> None:
    while not is_dynamo_compiling() and _rank.units:
        unit, _ = _rank.units.popitem()
        unit.end_unsharding()
