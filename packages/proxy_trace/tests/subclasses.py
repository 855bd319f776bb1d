"""Tensor subclasses to trace through."""

import torch
from torch.utils import _pytree as pytree

from subclass_core import WrapperTensor


class Cosine(torch.Tensor):
    """Written with PyTorch's own calls, and with no flatten methods."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*pytree.tree_map_only(cls, lambda x: x.inner.cos(), args), **kwargs or {})


class Tagged(WrapperTensor, fallback="rewrap"):
    elem: torch.Tensor
    tag: str = "none"


class Scaled(WrapperTensor, fallback="unwrap"):
    codes: torch.Tensor
    scale: torch.Tensor

    def unwrap(self):
        return self.codes * self.scale
