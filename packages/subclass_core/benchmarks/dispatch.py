"""The cost of one small operator on a WrapperTensor, beside a hand-written subclass.

Usage: python packages/subclass_core/benchmarks/dispatch.py [--calls N] [--rounds N]
"""

import argparse
import statistics
import timeit
from functools import partial

import torch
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


KINDS = {"plain": torch.clone, "by hand": ByHand, "fallback": Fallback, "registered": Registered}
CALLS = {"x + x": lambda x: x + x, "x.t()": lambda x: x.t(), "x.mul_(-1)": lambda x: x.mul_(-1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    x = torch.randn(4, 4)

    print(f"torch {torch.__version__}; median µs a call, rounds interleaved")
    print(" " * 12 + "".join(f"{kind:>12}" for kind in KINDS))
    for name, call in CALLS.items():
        for wrap in KINDS.values():
            result = call(wrap(x.clone()))
            torch.testing.assert_close(getattr(result, "elem", result), call(x.clone()))
        runs = [partial(call, wrap(x.clone())) for wrap in KINDS.values()]
        rounds = [
            [timeit.timeit(run, number=options.calls) for run in runs]
            for _ in range(options.rounds)
        ]
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:<12}" + "".join(f"{1e6 * t / options.calls:>12.1f}" for t in medians))


if __name__ == "__main__":
    main()
