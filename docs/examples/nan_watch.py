"""A tensor that reports the first operator to make a NaN, in the forward or the backward pass.

Wrap an input in `NanWatch`, and all that is computed from it is watched. Compiled code is not.
"""

import torch

from subclass_core import WrapperTensor


def has_nan(value):
    if isinstance(value, list | tuple):
        return any(map(has_nan, value))
    if isinstance(value, WrapperTensor):
        return has_nan(value.unwrap())
    # Fake and meta tensors have no values to look at.
    if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
        return bool(value.isnan().any())
    return isinstance(value, float) and value != value


class NanWatch(WrapperTensor, fallback="rewrap"):
    elem: torch.Tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # A view makes no values, and uninitialised memory may hold any.
        exempt = op.is_view or "empty" in op.name() or "resize" in op.name()
        read = [*args, *(value for name, value in kwargs.items() if name != "out")]
        watched = not (exempt or torch.compiler.is_compiling() or has_nan(read))
        result = super().__torch_dispatch__(op, types, args, kwargs)
        # An in-place operator on a list returns nothing.
        if watched and has_nan(args[0] if result is None else result):
            shapes = [list(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]
            raise FloatingPointError(f"{op} made the first NaN, from inputs of shapes {shapes}")
        return result


if __name__ == "__main__":
    x = NanWatch(torch.tensor([0.0, 4.0]), requires_grad=True)
    try:
        (x.sqrt() * x).sum().backward()
    except FloatingPointError as error:
        print(error)
