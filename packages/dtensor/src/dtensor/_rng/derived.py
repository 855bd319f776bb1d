"""Random operators that are a fill and some arithmetic, in the steps of PyTorch's kernels.

Each function takes the call's first DTensor, the generator, and the other arguments by name.
"""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from dtensor._planning.schema import describe, functional_variant
from dtensor._rng import fused
from dtensor._rng.distributions import TRANSFORMS, Distribution
from dtensor._rng.fills import fill
from dtensor._rng.generators import Condition
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._torch import Operator

aten = torch.ops.aten

Arguments = dict[str, Any]
Derived = Callable[[Sharded, Generator | None, Arguments], Any]

_UNIFORM, _NORMAL = aten.uniform_.default, aten.normal_.default
_BERNOULLI, _INTEGERS = aten.bernoulli_.float, getattr(aten.random_, "from")
_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")
_ROW_MAJOR = torch.contiguous_format


def _sharded(tensor: Tensor, anchor: Sharded) -> Sharded:
    if isinstance(tensor, Sharded):
        return tensor
    return anchor._wrap(tensor, replicated_layout(tensor, anchor._layout.mesh))


def _blank(like: Tensor, anchor: Sharded, **options: Any) -> Sharded:
    return _sharded(aten.empty_like.default(like, **options), anchor)


def _resized(out: Tensor, like: Tensor, anchor: Sharded) -> Tensor:
    """`out` with the shape of `like`. One that was empty is split as `like` is."""
    if out.shape != like.shape and isinstance(out, Sharded) and out.numel() == 0:
        out._become(_blank(like, anchor, dtype=out.dtype, memory_format=_ROW_MAJOR))
    return out if out.shape == like.shape else out.resize_(like.shape)


def _reduced(tensor: Any) -> Any:
    """`tensor` with no reduction pending, so that its uses do not each carry one out."""
    if isinstance(tensor, Sharded) and any(p.is_partial() for p in tensor._layout.placements):
        return aten.empty_like.default(tensor).copy_(tensor)
    return tensor


def _local(tensor: Tensor) -> Tensor:
    return tensor._current() if isinstance(tensor, Sharded) else tensor


def _parameters(op: Operator, given: Arguments) -> tuple[Any, ...]:
    if op is _INTEGERS and "high" in given:
        return given.get("low", 0), int(given["high"])
    schema = describe(op)
    return tuple((schema.defaults | given)[name] for name in schema.names[1:-1])


def _in_place(op: Operator) -> Derived:
    def run(anchor: Sharded, generator: Generator | None, given: Arguments) -> Any:
        return fill(given["self"], Distribution(op, _parameters(op, given), generator))

    return run


def _like(op: Operator, **fixed: Any) -> Derived:
    def run(anchor: Sharded, generator: Generator | None, given: Arguments) -> Any:
        options = {name: given[name] for name in _OPTIONS if name in given} | fixed
        distribution = Distribution(op, _parameters(op, given), generator)
        return fill(_blank(given["self"], anchor, **options), distribution)

    return run


def _into_out(op: Operator) -> Derived:
    def run(anchor: Sharded, generator: Generator | None, given: Arguments) -> Any:
        out = given["out"]
        if list(out.shape) != list(given["size"]):
            out.resize_(given["size"])
        return fill(out, Distribution(op, _parameters(op, given), generator))

    return run


def _toss(target: Tensor, p: Tensor, anchor: Sharded, generator: Generator | None) -> Tensor:
    if not p.is_floating_point() or target.is_complex():
        raise RuntimeError(
            f"bernoulli cannot draw {target.dtype} from probabilities of {p.dtype}. Give real "
            "floating-point probabilities, and a real result."
        )
    outlines = tuple(fused.outline(_sharded(x, anchor)._layout) for x in (target, p))
    p = _reduced(p)
    own = _local(p)
    condition = Condition((own >= 0) & (own <= 1), "bernoulli expects 0 <= p <= 1 for every p.")
    if fused.applies_to(_local(target)):
        # A plain `p` may be on the CPU.
        chances = p if isinstance(p, Sharded) else p.to(target.device)
        heads = _blank(target, anchor, dtype=p.dtype).copy_(chances)
        fill(_sharded(heads, anchor), Distribution(fused.TOSS, outlines, generator), condition)
    else:
        dtype = torch.float64 if p.dtype == torch.float64 else torch.float32
        noise = _blank(target, anchor, dtype=dtype)
        fill(noise, Distribution(_UNIFORM, (), generator), condition)
        heads = aten.lt.Tensor(noise, p.expand(target.shape))
    # A copy that converted the dtype would first reduce a `Partial` target.
    return target.copy_(heads.to(target.dtype))


def _bernoulli(anchor: Sharded, generator: Generator | None, given: Arguments) -> Any:
    like = given["self"]
    if "out" in given:
        target = _resized(given["out"], like, anchor)
    else:
        target = _blank(like, anchor, **({} if "p" in given else {"memory_format": _ROW_MAJOR}))
    p: Any = given.get("p", like)
    return _toss(target, p, anchor, generator)


def _normal(anchor: Sharded, generator: Generator | None, given: Arguments) -> Any:
    # Added to one term of a pending sum, the noise would be rounded differently.
    mean, std, out = _reduced(given["mean"]), _reduced(given["std"]), given.get("out")
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    # Where `std` is a number, PyTorch broadcasts the mean against the output.
    sized = tensors if out is None or isinstance(std, Tensor) else [mean, out]
    shape = aten.broadcast_tensors.default([_shape_only(x) for x in sized])[0].shape
    like = max(tensors, key=lambda x: len(x._layout.splits) if isinstance(x, Sharded) else -1)
    like = like if like.shape == shape else like.expand(shape)
    if out is None:
        noise = _blank(like, anchor, dtype=tensors[0].dtype, memory_format=_ROW_MAJOR)
    else:
        noise = _sharded(_resized(out, like, anchor), anchor)
    if not isinstance(std, Tensor):
        result: Tensor = fill(noise, Distribution(_NORMAL, (0.0, std), generator))
    elif std.is_complex():
        raise RuntimeError("normal expects standard deviation to be non-complex")
    else:
        condition = Condition(_local(std) >= 0, "normal expects all elements of std >= 0.0")
        result = fill(noise, Distribution(_NORMAL, (), generator), condition).mul_(std)
    if not isinstance(mean, Tensor):  # CUDA would add a number without rounding it to the dtype.
        mean = _local(result).new_full((), mean)
    return (result if out is None else out).add_(mean)


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _native_dropout(anchor: Sharded, generator: Generator | None, given: Arguments) -> Any:
    source, keep = given["input"], 1.0 - given["p"]
    if fused.applies_to(source._local_tensor) and given["train"] is not False:
        return _fused_dropout(source, given["p"])
    if source.numel() == 0:
        return source.clone(), aten.empty_like.default(source)
    if given["train"] is False:
        return source.clone(), aten.ones_like.default(source, dtype=torch.bool)
    mask = _blank(source, anchor, dtype=torch.bool)
    fill(mask, Distribution(_BERNOULLI, (keep,), generator))
    # This overload, unlike the method, rounds the scale to a half type as the kernel does.
    return aten.mul_.Scalar(aten.mul.Tensor(source, mask), 1 / keep if keep else 0.0), mask


def _fused_dropout(source: Sharded, p: float) -> Any:
    if p == 1 or source.numel() == 0:  # The kernel draws nothing for these.
        return aten.zeros_like.default(source), aten.zeros_like.default(source, dtype=torch.bool)
    mask = _blank(source, source, dtype=torch.bool)
    fill(mask, Distribution(fused.DROPOUT, (p, fused.outline(source._layout))))
    keep = 1.0 - p
    if source.dtype != torch.float64:  # The kernel rounds this to float32 before it divides.
        (keep,) = struct.unpack("f", struct.pack("f", keep))
    return aten.mul_.Scalar(aten.mul.Tensor(source, mask), 1 / keep), mask


def _overloads(packet: Any, *, outs: bool) -> list[Operator]:
    ops = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in ops if bool(describe(op).outs) == outs]


DERIVED: dict[Operator, Derived] = {
    **{op: _in_place(op) for op in TRANSFORMS},
    **{variant: _like(op) for op in TRANSFORMS if (variant := functional_variant(op))},
    aten.normal_functional.default: _like(_NORMAL),
    aten.bernoulli.p: _like(_BERNOULLI, memory_format=_ROW_MAJOR),
    **dict.fromkeys(_overloads(aten.rand_like, outs=False), _like(_UNIFORM)),
    **dict.fromkeys(_overloads(aten.randn_like, outs=False), _like(_NORMAL)),
    **dict.fromkeys(_overloads(aten.randint_like, outs=False), _like(_INTEGERS)),
    **dict.fromkeys(_overloads(aten.rand, outs=True), _into_out(_UNIFORM)),
    **dict.fromkeys(_overloads(aten.randint, outs=True), _into_out(_INTEGERS)),
    aten.normal.float_float_out: _into_out(_NORMAL),
    aten.bernoulli_.Tensor: lambda anchor, generator, given: _toss(
        given["self"], given["p"], anchor, generator
    ),
    **dict.fromkeys(
        [aten.bernoulli.default, aten.bernoulli.Tensor, aten.bernoulli.out], _bernoulli
    ),
    **{
        getattr(aten.normal, kinds + suffix): _normal
        for kinds in ("Tensor_float", "float_Tensor", "Tensor_Tensor")
        for suffix in ("", "_out")
    },
    aten.native_dropout.default: _native_dropout,
}
