"""`FSDPModule`: the base class that `fully_shard` adds to a module."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, final

from torch import nn
from torch.nn.utils import parametrize

from dtensor._errors import ShardingError
from dtensor._moves.buffers import buffers
from dtensor._torch.dynamo import leave_graph
from dtensor.parallel._fsdp.arguments import converted, moved
from dtensor.parallel._fsdp.unit import Unit
from subclass_core import skip_dynamo


@final
class UnshardHandle:
    """What `FSDPModule.unshard` returns with `async_op=True`."""

    _finish: Callable[[], None] | None = None

    def wait(self) -> None:
        """Wait for the gather and show the parameters, unless a call has used them since."""
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


class FSDPModule:
    """A module whose parameters are gathered while it runs.

    `fully_shard` adds this base class to a module. The module's *unit* is the parameters that this
    call of `fully_shard` took. Every rank of the mesh must call the same methods.

    The class is not for making modules: calling a sharded module's class, as slicing a `Sequential`
    does, gives an instance of the original class.

    Args:
        *args: For the original class.
        **kwargs: For the original class.
    """

    _shard_unit: Unit

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A new instance, such as a slice of a `Sequential`, is one of the plain class."""
        if FSDPModule not in cls.__bases__:  # A parametrized module copies itself so.
            return object.__new__(cls)
        return cls.__bases__[1](*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        for unit in self._units(True):
            unit.reshard()
        return _blank, (type(self).__bases__[1],), self.__getstate__()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self, super().__call__, *args, **kwargs)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.reshard()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Show this unit's parameters whole, until its next use, a step or `reshard()`.

        Their gradients, and what is written to them, reach the sharded parameters.

        Args:
            async_op: Only begin the gather, and return an `UnshardHandle`. The module's next call
                waits for it too.
        """
        if not async_op:
            self._shard_unit.unshard()
            return None
        handle = UnshardHandle()
        handle._finish = self._shard_unit.begin_unsharding()
        return handle

    def reshard(self) -> None:
        """Free this unit's gathered parameters, and show the sharded ones."""
        self._shard_unit.reshard()
        buffers.clear()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """With False, ranks add up whole gradients until the next backward pass with True.

        Args:
            requires_gradient_sync: Whether backward passes reduce the gradients across ranks.
            recurse: Also set it for the units inside this one.
        """
        for unit in self._units(recurse):
            unit.reducer.syncs = unit.reducer.all_reduces = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """With False, hybrid sharding puts off the all-reduce between its replicas.

        Args:
            requires_all_reduce: Whether backward passes end with that all-reduce.
            recurse: Also set it for the units inside this one.
        """
        for unit in self._units(recurse):
            unit.reducer.all_reduces = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """With False, gathered parameters are kept for the backward pass.

        Args:
            reshard_after_forward: Whether to free them after the forward pass.
            recurse: Also set it for the units inside this one.

        Raises:
            ShardingError: `reshard_after_forward` is not a bool.
        """
        if not isinstance(reshard_after_forward, bool):
            raise ShardingError(f"Expected True or False, but got {reshard_after_forward!r}.")
        for unit in self._units(recurse):
            unit.reshards_after_forward = reshard_after_forward

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """With False, gathered parameters are kept for the next forward pass, unless changed.

        Args:
            reshard_after_backward: Whether to free them after the backward pass.
            recurse: Also set it for the units inside this one.
        """
        for unit in self._units(recurse):
            unit.reshards_after_backward = reshard_after_backward

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of the ranks' own gradients by `factor`, not by the number of ranks.

        `set_reduce_scatter_divide_factor` is another name for it.

        Args:
            factor: The divisor, for this unit only.

        Raises:
            ShardingError: `factor` is not positive.
        """
        if not factor > 0:
            raise ShardingError(f"The factor is {factor!r}. Give a positive number.")
        for unit in (self._shard_unit, *self._shard_unit.borrowers):
            unit.reducer.divisor = factor
            unit.update()

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def reset_iter_state(self) -> None:
        """Forget the gathered parameters and unreduced gradients of a step that has failed."""
        for unit in self._units(True):
            unit.reshard()
            unit.reducer.buckets.clear()

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """No effect: every backward pass leaves its collectives complete.

        Args:
            is_last_backward: Ignored.
        """

    def set_modules_to_forward_prefetch(self, modules: Sequence["FSDPModule"]) -> None:
        """Begin to gather `modules` when this one is called, in place of the next unit.

        Args:
            modules: Fully sharded modules, in order. With none, the next unit is guessed again.
                With only this one, nothing is prefetched.

        Raises:
            ShardingError: One of them is not fully sharded.
        """
        self._shard_unit.forward_prefetch = _units_of(modules)

    def set_modules_to_backward_prefetch(self, modules: Sequence["FSDPModule"]) -> None:
        """Begin to gather `modules` when this one's backward pass starts, in place of the next.

        Args:
            modules: As for `set_modules_to_forward_prefetch`.

        Raises:
            ShardingError: One of them is not fully sharded.
        """
        self._shard_unit.backward_prefetch = _units_of(modules)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """No effect: the collectives always add.

        Args:
            enable: Ignored.
        """

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """No effect: each collective chooses its own route.

        Args:
            backend: Ignored.
        """

    def set_reduce_scatter_unused_params(self, *args: Any, **kwargs: Any) -> None:
        """No effect: ranks may always use different parameters of a unit.

        Args:
            *args: Ignored.
            **kwargs: Ignored.
        """

    def _units(self, recurse: bool) -> Iterator[Unit]:
        yield self._shard_unit
        if recurse:
            yield from self._shard_unit.nested


def _units_of(modules: Sequence[FSDPModule]) -> tuple[Unit, ...]:
    for module in (modules := list(modules)):
        if not isinstance(module, FSDPModule):
            raise ShardingError(
                f"A {type(module).__name__} cannot be prefetched. Call fully_shard on it first."
            )
    return tuple(module._shard_unit for module in modules)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gather the parameters of a fully sharded `module` for another method, as for `forward`.

    Args:
        module: A module that `fully_shard` was called on. Any other is left as it is.
        method_name: The name of the method, such as "generate".

    Raises:
        ShardingError: The module has no such method.
    """
    if not isinstance(module, FSDPModule):
        return
    if not callable(method := getattr(module, method_name, None)):
        raise ShardingError(f"{type(module).__name__} has no method {method_name!r}.")
    wrapper = functools.partial(_call, module, method)
    setattr(module, method_name, functools.update_wrapper(wrapper, method))


def _call(module: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Call(module, args, kwargs) as call:
        return call.finish(method(*call.args, **call.kwargs))


UNIT_CALL = _call.__code__
"""The frame of a call of a unit's module, which includes its gather. The module comes first."""


@final
class _Call:
    """A call of a unit's module. The compiler is kept out of all but the module's own code."""

    @skip_dynamo
    def __init__(self, module: Any, args: Any, kwargs: Any) -> None:
        leave_graph()
        unit: Unit = module._shard_unit
        self.precision = unit.precision
        dtype = self.precision.param_dtype if self.precision.cast_forward_inputs else None
        if unit.parent is None:
            args, kwargs = moved((args, kwargs), unit.data.device_type)
        self.args, self.kwargs = converted((args, kwargs), dtype)
        self.context = unit.forward(module, (self.args, self.kwargs))

    @skip_dynamo
    def __enter__(self) -> Self:
        leave_graph()
        self.follow = self.context.__enter__()
        return self

    @skip_dynamo
    def finish(self, output: Any) -> Any:
        leave_graph()
        return self.follow(converted(output, self.precision.output_dtype))

    @skip_dynamo
    def __exit__(self, *exception: Any) -> None:
        self.context.__exit__(*exception)


def class_for(module: nn.Module) -> type:
    """The class of a parametrized module stays outermost, where PyTorch will look to remove it."""
    cls: Any = type(module)
    if not parametrize.is_parametrized(module):
        return sharded_class(cls)
    return type(cls.__name__, (sharded_class(cls.__bases__[0]),), dict(vars(cls)))


@functools.cache
def sharded_class(cls: type) -> type:
    """`cls` with `FSDPModule`. It keeps its name, by which Transformers looks models up."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return types.new_class(cls.__name__, (FSDPModule, cls), exec_body=lambda ns: ns.update(names))


def _blank(cls: type) -> Any:
    return object.__new__(sharded_class(cls))
