"""Our `autograd.Function`s under `torch.func` and forward-mode autograd.

A transform wraps each tensor in a plain one, so a DTensor inside has lost its class. PyTorch takes
the wrappers off for a Function that has `setup_context`. Such a Function is slow to apply, so one
stands in for ours, and only while a transform runs.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

import funcol
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.placement import REPLICATE, Shard
from dtensor._runtime.sharded import Sharded
from dtensor._torch import (
    bare_apply,
    batch_dim_of,
    is_transformed,
    is_wrapper,
    is_zero_tensor,
    transforms_active,
    unwrapped,
    with_tangents,
)
from subclass_core import skip_dynamo


def layout_of(tensor: Any) -> Any:
    """The layout of a DTensor, also through wrappers; None for a plain tensor.

    Under `vmap` it is that of one sample, which counts as replicated where the batch is split.
    """
    if isinstance(tensor, Sharded):
        return tensor._layout
    if not (transforms_active() and is_wrapper(tensor)):
        return None
    layout, dim = layout_of(unwrapped(tensor)), batch_dim_of(tensor)
    if layout is None or dim < 0:
        return layout
    kept = [REPLICATE if p.is_shard(dim) else p for p in layout.placements]
    placements = [p.along(p.dim - (p.dim > dim)) if isinstance(p, Shard) else p for p in kept]
    return Layout.of(layout.mesh, placements, tensor.shape, layout.dtype, order=layout.order)


def innermost(tensor: Tensor) -> Tensor:
    while is_wrapper(tensor):
        tensor = unwrapped(tensor)
    return tensor


def is_dtensor(value: Any) -> bool:
    """`isinstance`, also through wrappers. Unlike `layout_of`, Dynamo can trace it."""
    if isinstance(value, Sharded):
        return True
    return transforms_active() and isinstance(value, Tensor) and layout_of(value) is not None


def refuse_if_transformed() -> None:
    """For whatever meets a fully sharded parameter."""
    if transforms_active():
        raise ShardingError(
            "torch.func cannot transform a fully sharded parameter, whose gathers and reductions "
            "run in autograd's hooks. Transform the module's inputs only, use torch.autograd.grad, "
            "or shard the model with parallelize_module."
        )


class LinearMap(torch.autograd.Function):
    """A Function of one tensor and some options, linear in the tensor.

    Its context has those `options`, and in `source` what `note` has said of the tensor.
    """

    compute: ClassVar[Callable[..., Any]]
    """The result, from a tensor that has no wrapper."""
    of_tangent: ClassVar[Callable[..., Any]]
    """The result's tangent. The tensor's may lie in any way, or be plain."""
    of_batch: ClassVar[Callable[..., Any]]
    """The results for the samples along the first dimension, from the options for one sample."""
    note: ClassVar[Callable[..., Any]] = staticmethod(layout_of)
    _apply: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        cls._apply = bare_apply(cls)

    @classmethod
    def run(cls, tensor: Tensor, *options: Any) -> Any:
        if not is_transformed():
            return cls._apply(tensor, *options)
        if getattr(innermost(tensor), "_data_mesh", None) is not None:
            refuse_if_transformed()
        return _Transformed.apply(tensor, cls, *options)  # type: ignore[no-untyped-call]

    @classmethod
    @skip_dynamo
    def forward(cls, ctx: Any, tensor: Tensor, *options: Any) -> Any:
        ctx.options, ctx.source = options, cls.note(tensor)
        return cls.compute(tensor, *options)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        """By default the result stands for the tensor, which gets its gradient."""
        return grad, *[None] * len(ctx.options)


class _Transformed(torch.autograd.Function):
    @staticmethod
    @skip_dynamo
    def forward(tensor: Tensor, function: Any, *options: Any) -> Any:
        # A tangent that is known to be zero has no memory to send.
        return function.compute(tensor.clone() if is_zero_tensor(tensor) else tensor, *options)

    @staticmethod
    @skip_dynamo
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        tensor, ctx.function, *ctx.options = inputs
        ctx.source = ctx.function.note(tensor)

    @staticmethod
    @skip_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return *ctx.function.backward(ctx, grad), None

    @staticmethod
    @skip_dynamo
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        if funcol.is_simulating() and funcol.get_world_size() > 1:
            raise ShardingError(
                "Simulated ranks cannot use forward mode: the first to finish would have dropped "
                "the tangents of the whole process. Start the ranks with funcol.spawn or torchrun."
            )
        with with_tangents():  # PyTorch turns them off here, also those of an outer `jvp`.
            return ctx.function.of_tangent(tangent, *ctx.options)

    @staticmethod
    @skip_dynamo
    def vmap(info: Any, dims: Any, tensor: Tensor, function: Any, *options: Any) -> tuple[Any, int]:
        return function.of_batch(tensor.movedim(dims[0], 0), *options), 0
