"""Whether an outcome is the plain tensors' outcome.

Integers, booleans and random draws must be equal. Other numbers get the default tolerances of
`torch.testing.assert_close`, which ignore how much a sum cancels. So a larger difference also
passes if it is shown to be rounding: half the digits agree, relative to the largest element, and
the same case meets the default tolerances in double precision. No operator has its own tolerance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from conformance.operators import COMPUTES_WITH_DRAWS, SHIFTS_BY_DRAWS, has_values


class Fault(NamedTuple):
    text: str
    may_be_rounding: bool = False


def is_sparse(case, expected):
    values = [*case.leaves, *expected.results, *expected.gradients]
    return any(isinstance(x, Tensor) and x.layout != torch.strided for x in values)


def judge(case, find_fault):
    """The text of what `find_fault` finds in `case`, unless that is rounding, and whether it is."""
    fault = find_fault(case)
    if fault is None:
        return None, False
    narrow = any(x.values.dtype in _NARROW for x in case.operands)
    if fault.may_be_rounding and narrow and find_fault(case.in_double_precision()) is None:
        return None, True
    return fault.text, False


_NARROW = (torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex32)


def compare(case, actual, expected):
    """The worst fault of `actual`, whose tensors are whole by now, or None."""
    if expected.error is not None:
        if isinstance(actual.error, type(expected.error)):
            return None
        return Fault(f"gave {described(actual.error)}, not {described(expected.error)}")
    if actual.error is not None:
        return Fault(f"raised {described(actual.error)}")
    if not torch.equal(actual.generator, expected.generator):
        return Fault("left the random generator in another state")
    values = has_values(case.name, [x.values for x in case.operands], expected.results)
    draws = expected.drew and case.name not in COMPUTES_WITH_DRAWS
    if case.name in SHIFTS_BY_DRAWS and (where := case.operands[0].arrangement):
        draws = draws and not any(placement.is_partial() for placement in where.placements)
    faults = []
    for kind in ("results", "operands", "gradients"):
        got, wanted = getattr(actual, kind), getattr(expected, kind)
        if len(got) != len(wanted):
            return Fault(f"gave {len(got)} {kind}, not {len(wanted)}")
        for index, pair in enumerate(zip(got, wanted, strict=True)):
            if fault := _difference(*pair, values, exact=draws and kind != "gradients"):
                faults.append(fault._replace(text=f"{kind}[{index}]: {fault.text}"))
    return min(faults, key=lambda fault: fault.may_be_rounding, default=None)


def described(error):
    text = " ".join(str(error).split())
    return "no error" if error is None else f"{type(error).__name__}({text:.300})"


def _difference(got, wanted, values, exact):
    if not isinstance(wanted, Tensor) or not isinstance(got, Tensor):
        same = type(got) is type(wanted) and (got == wanted or repr(got) == repr(wanted))
        return None if same else Fault(f"{got!r:.80} is not {wanted!r:.80}")
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return Fault(f"{got.dtype}{list(got.shape)} is not {wanted.dtype}{list(wanted.shape)}")
    if got.device.type != wanted.device.type:
        return Fault(f"lies on {got.device}, not on {wanted.device}")
    if not values or wanted.is_meta:
        return None
    got, wanted = got.detach().cpu(), wanted.detach().cpu()
    if wanted.dtype != torch.complex32 and torch.equal(got, wanted):
        return None
    try:
        tolerances = {"rtol": 0, "atol": 0} if exact else {}
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
    except AssertionError as error:
        return Fault(" ".join(str(error).split()), not exact and _half_agrees(got, wanted))
    return None


def _half_agrees(got, wanted):
    if wanted.dtype not in _NARROW:
        return False
    bound = torch.finfo(wanted.dtype).eps ** 0.5
    got, wanted = got.to(torch.complex128), wanted.to(torch.complex128)
    scale = torch.where(wanted.isfinite(), wanted, 0).abs().max().clamp(min=1).item()
    return torch.allclose(got, wanted, rtol=0, atol=bound * scale, equal_nan=True)
