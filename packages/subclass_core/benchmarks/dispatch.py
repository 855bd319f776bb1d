"""The cost of one small operator on a WrapperTensor, beside a hand-written subclass.

Usage: python packages/subclass_core/benchmarks/dispatch.py [--calls N] [--rounds N]
"""

import argparse
from functools import partial

import torch
from measuring import in_turns, report
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from subclass_core import WrapperTensor

aten = torch.ops.aten


class ByHand(torch.Tensor):
    """Unwraps and rewraps with PyTorch's own helpers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, elem):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, elem.shape, elem.stride(), elem.storage_offset(), dtype=elem.dtype
        )
        wrapper.elem = elem
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        plain_args, plain_kwargs = tree_map_only(cls, lambda x: x.elem, (args, kwargs))
        result = tree_map_only(torch.Tensor, cls, op(*plain_args, **plain_kwargs))
        return return_and_correct_aliasing(op, args, kwargs, result)


class Fallback(WrapperTensor, fallback="rewrap"):
    elem: torch.Tensor


class Registered(WrapperTensor):
    elem: torch.Tensor


@Registered.implements(aten.add.Tensor, aten.t.default)
def _(op, *args):
    return Registered(op(*[arg.elem for arg in args]))


@Registered.implements(aten.mul_.Tensor)
def _(op, target, factor):
    op(target.elem, factor)


KINDS = {"by hand": ByHand, "fallback": Fallback, "registered": Registered}
CALLS = {"x + x": lambda x: x + x, "x.t()": lambda x: x.t(), "x.mul_(-1)": lambda x: x.mul_(-1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    x = torch.randn(4, 4)
    for name, call in CALLS.items():
        for wrap in KINDS.values():
            result = call(wrap(x.clone()))
            torch.testing.assert_close(result.elem, call(x.clone()))
        runs = {kind: partial(call, wrap(x.clone())) for kind, wrap in KINDS.items()}
        times = in_turns(runs, options.rounds, options.calls)
        for kind in ("fallback", "registered"):
            peer = "a subclass by hand"
            report("Subclasses", f"`{name}`, {kind}", peer, times[kind], times["by hand"])


if __name__ == "__main__":
    main()
