"""Random operators that are a fill and some arithmetic, in the steps of PyTorch's kernels."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor._moves.moves import move
from dtensor._moves.pieces import copy_into
from dtensor._moves.runs import run_of
from dtensor._planning.declaring import declare
from dtensor._planning.schema import describe, functional_variant, overloads
from dtensor._rng import distributions, fused
from dtensor._rng.distributions import Distribution
from dtensor._rng.generators import Condition, adopt
from dtensor._rng.mode import is_counter_based
from dtensor._rng.operators import drawn, fill_part
from dtensor._runtime.sharded import Sharded, replicated_layout
from dtensor._torch import Operator

aten = torch.ops.aten

_UNIFORM, _NORMAL = aten.uniform_.default, aten.normal_.default
_BERNOULLI, _INTEGERS = aten.bernoulli_.float, getattr(aten.random_, "from")
_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")
_ROW_MAJOR = torch.contiguous_format


def _fill(
    tensor: Sharded, distribution: Distribution, condition: Condition | None = None
) -> Sharded:
    local, layout = tensor._current(), tensor._layout
    if run_of(local).is_recorded:
        copy_into(local, drawn(local, layout, distribution, condition))
    else:
        generator = adopt(layout.mesh, distribution.generator, local, condition)
        fill_part(local, layout, distribution, is_counter_based(generator))
    if any(placement.is_partial() for placement in layout.placements):
        copy_into(local, move(local, layout.reduced(), layout))
    tensor._note_write()
    return tensor


def _read(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sharded, Any]:
    """The call's first DTensor, on whose mesh plain operands lie; and its arguments by name."""
    anchor = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, Sharded))
    return anchor, {"generator": None} | describe(op).named(args, kwargs)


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


def _filling(
    fill: Operator, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], **fixed: Any
) -> Any:
    """An operator that is `fill`, of its operand, of a tensor like that, or of its `out=`."""
    (anchor, given), schema = _read(op, args, kwargs), describe(fill)
    if "out" in given:
        if list((target := given["out"]).shape) != list(given["size"]):
            target.resize_(given["size"])
    elif op is fill:
        target = given["self"]
    else:
        options = {name: kwargs[name] for name in _OPTIONS if name in kwargs}
        target = _blank(given["self"], anchor, **options | fixed)
    if "high" in given:
        given |= {"from": given.get("low", 0), "to": int(given["high"])}
    parameters = tuple((schema.defaults | given)[name] for name in schema.names[1:-1])
    return _fill(target, Distribution(fill, parameters, given["generator"]))


def _distribution(fill: Operator, from_bits: Any, *others: Any) -> None:
    """Declare a fill, with its functional variant and the `others` that are made of it."""
    declare(fill, from_bits=from_bits)
    declare(fill.overloadpacket, overwrites=True)
    ops: list[Any] = [fill, functional_variant(fill) or [], *others]
    declare(ops, handler=functools.partial(_filling, fill))


_distribution(_UNIFORM, distributions.uniform, overloads("rand_like"), aten.rand.out)
_distribution(
    _NORMAL,
    distributions.normal,
    overloads("randn_like normal_functional"),
    aten.normal.float_float_out,
)
_distribution(aten.log_normal_.default, lambda *args: distributions.normal(*args).exp_())
_distribution(aten.cauchy_.default, distributions.cauchy)
_distribution(aten.exponential_.default, distributions.exponential)
_distribution(aten.geometric_.default, distributions.geometric)
_distribution(aten.random_.default, distributions.integers)
_distribution(aten.random_.to, distributions.integers_below)
_distribution(
    _INTEGERS, distributions.integers, overloads("randint_like"), overloads("randint", outs=True)
)
_distribution(_BERNOULLI, distributions.bernoulli)
declare(aten.bernoulli.p, handler=functools.partial(_filling, _BERNOULLI, memory_format=_ROW_MAJOR))


def _bernoulli(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    anchor, given = _read(op, args, kwargs)
    target, p, generator = given["self"], given.get("p", given["self"]), given["generator"]
    if "out" in given:
        target = _resized(given["out"], target, anchor)
    elif op is not fused.TOSS:
        target = _blank(target, anchor, **({} if "p" in given else {"memory_format": _ROW_MAJOR}))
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
        _fill(_sharded(heads, anchor), Distribution(fused.TOSS, outlines, generator), condition)
    else:
        dtype = torch.float64 if p.dtype == torch.float64 else torch.float32
        noise = _blank(target, anchor, dtype=dtype)
        _fill(noise, Distribution(_UNIFORM, (), generator), condition)
        heads = aten.lt.Tensor(noise, p.expand(target.shape))
    # A copy that converted the dtype would first reduce a `Partial` target.
    return target.copy_(heads.to(target.dtype))


declare(
    [fused.TOSS, aten.bernoulli.default, aten.bernoulli.Tensor, aten.bernoulli.out],
    handler=_bernoulli,
)


def _normal(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    anchor, given = _read(op, args, kwargs)
    generator = given["generator"]
    # Added to one term of a pending sum, the noise would be rounded differently.
    mean, std, out = _reduced(given["mean"]), _reduced(given["std"]), given.get("out")
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    # Where `std` is a number, PyTorch broadcasts the mean against the output.
    sized = tensors if out is None or isinstance(std, Tensor) else [mean, out]
    shape = aten.broadcast_tensors([torch.empty(x.shape, device="meta") for x in sized])[0].shape
    like = max(tensors, key=lambda x: len(x._layout.splits) if isinstance(x, Sharded) else -1)
    like = like if like.shape == shape else like.expand(shape)
    if out is None:
        noise = _blank(like, anchor, dtype=tensors[0].dtype, memory_format=_ROW_MAJOR)
    else:
        noise = _sharded(_resized(out, like, anchor), anchor)
    if not isinstance(std, Tensor):
        result: Tensor = _fill(noise, Distribution(_NORMAL, (0.0, std), generator))
    elif std.is_complex():
        raise RuntimeError("normal expects standard deviation to be non-complex")
    else:
        message = "normal expects all elements of std >= 0.0"
        condition = Condition(_local(std) >= 0, message, is_asserted=False)
        result = _fill(noise, Distribution(_NORMAL, (), generator), condition).mul_(std)
    if not isinstance(mean, Tensor):  # CUDA would add a number without rounding it to the dtype.
        mean = _local(result).new_full((), mean)
    return (result if out is None else out).add_(mean)


for _kinds in ("Tensor_float", "float_Tensor", "Tensor_Tensor"):
    declare([getattr(aten.normal, name) for name in (_kinds, f"{_kinds}_out")], handler=_normal)


def _native_dropout(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source, p, train = args
    is_fused, keep = fused.applies_to(source._local_tensor) and train is not False, 1.0 - p
    if is_fused and (p == 1 or source.numel() == 0):  # The kernel draws nothing for these.
        return aten.zeros_like.default(source), aten.zeros_like.default(source, dtype=torch.bool)
    if source.numel() == 0:
        return source.clone(), aten.empty_like.default(source)
    if train is False:
        return source.clone(), aten.ones_like.default(source, dtype=torch.bool)
    mask = _blank(source, source, dtype=torch.bool)
    if is_fused:
        _fill(mask, Distribution(op, (p, fused.outline(source._layout))))
        if source.dtype != torch.float64:  # The kernel rounds this to float32 before it divides.
            (keep,) = struct.unpack("f", struct.pack("f", keep))
    else:
        _fill(mask, Distribution(_BERNOULLI, (keep,)))
    # The first overload rounds the scale to a half type, as the CPU's kernel does and CUDA's not.
    scaled = aten.mul_.Scalar if source.is_cpu else aten.mul.Tensor
    return scaled(aten.mul.Tensor(source, mask), 1 / keep if keep else 0.0), mask


declare(fused.DROPOUT, handler=_native_dropout)
