"""Shortcuts for the in-place methods that an optimizer calls, parameter by parameter."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dtensor._runtime.kernel import bind_kernel
from dtensor._runtime.planned import plan_of
from dtensor._runtime.replay import Recipe, learn, run_if_unobserved
from dtensor._torch import Operator, increment_versions, kernel_of


def updating(name: str, op: Operator, op_for_number: Operator | None = None) -> Callable[..., Any]:
    """The method `name`. It runs `op`, or `op_for_number` if its last argument is no tensor."""
    method = getattr(Tensor, name)

    def recipe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recipe | None:
        if kwargs.keys() - {"alpha", "value"} or not (
            all(isinstance(arg, Tensor | int | float) for arg in args)
            and all(isinstance(arg, int | float) for arg in kwargs.values())
        ):
            return None
        chosen = op if isinstance(args[-1], Tensor) else op_for_number or op
        plan = plan_of(type(args[0]), chosen, args, kwargs)
        kernel = bind_kernel(plan, plan.call.mesh.get_coordinate())
        direct = plan.targets == plan.call.operands and kernel is kernel_of(chosen)
        return Recipe(method, None) if direct else None

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        tensor = args[0]
        if is_dynamo_compiling() or tensor.is_inference():
            return method(*args, **kwargs)
        found = run_if_unobserved(name, True, args, kwargs)
        if found is not None and found is not False:
            increment_versions((tensor,))
            if tensor._memory is not None:
                tensor._note_write()
            return tensor
        result = method(*args, **kwargs)
        if found is None:
            learn((name, True, args, kwargs), lambda: recipe(args, kwargs))
        return result

    return shortcut
