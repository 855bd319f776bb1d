"""Runs every check on a subclass and reports all failures at once."""

import textwrap
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from subclass_core._errors import SubclassError
from subclass_core.testing import _eager, _traced
from subclass_core.testing._subject import Subject, is_plain

_CHECKS: dict[str, Callable[[Subject], None]] = {
    "operators": _eager.operators,
    "views": _eager.views,
    "in_place": _eager.in_place,
    "in_place_views": _eager.in_place_views,
    "data_assignment": _eager.data_assignment,
    "autograd": _eager.autograd,
    "parameter": _eager.parameter,
    "module_to": _eager.module_to,
    "state_dict": _eager.state_dict,
    "deepcopy": _eager.deepcopy,
    "save_load": _eager.save_load,
    "inference_mode": _eager.inference_mode,
    "flatten": _traced.flatten,
    "fake_tensors": _traced.fake_tensors,
    "dynamo_frames": _traced.dynamo_frames,
    "compile": _traced.compile_arguments,
    "compile_constructor": _traced.compile_constructor,
    "export": _traced.export_parameter,
    "export_constructor": _traced.export_constructor,
}

CHECKS = tuple(_CHECKS)
"""The names of the checks, in the order in which they run."""

_LINES_OF_A_REASON = 12


class SubclassCheckError(SubclassError, AssertionError):
    """A subclass failed checks of `check_subclass`. It is an `AssertionError` too.

    Args:
        message: Each failure and its reason.
        failures: Maps the name of each failed check to its exception. Kept as the attribute
            `failures`.
    """

    def __init__(self, message: str, failures: dict[str, Exception] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or {}


def check_subclass(
    wrap: Callable[[Tensor], Tensor],
    example: Tensor | None = None,
    *,
    unwrap: Callable[[Any], Tensor] | None = None,
    skip: str | Iterable[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> tuple[str, ...]:
    """Compare a wrapper subclass with plain tensors, and return the names of the checks that ran.

    Args:
        wrap: Makes an instance from a plain matrix, which it may keep or round. Often the class.
        example: A floating-point matrix of at least 2 × 2. By default, float32 of 4 × 6.
        unwrap: Gives an instance's value. By default its `unwrap` method, or else a `copy_`.
        skip: Names from `CHECKS`. "compile" and "export" cover their `_constructor` checks too.
        rtol: With `atol`, replaces the tolerances of `torch.testing.assert_close`.
        atol: See `rtol`.

    Raises:
        SubclassCheckError: Checks failed. It says which, and why.
        SubclassError: The arguments are not as described.

    Example:
        >>> import torch
        >>> from subclass_core import WrapperTensor
        >>> from subclass_core.testing import CHECKS, check_subclass
        >>> class Boxed(WrapperTensor, fallback="rewrap"):
        ...     elem: torch.Tensor
        >>> check_subclass(Boxed, skip=CHECKS[3:])
        ('operators', 'views', 'in_place')
        >>> @Boxed.implements(torch.ops.aten.permute)
        ... def _(op, x, dims):
        ...     return Boxed(op(x.elem, dims).clone())  # A copy, where a view is due.
        >>> try:
        ...     check_subclass(Boxed, skip=CHECKS[3:])
        ... except AssertionError as error:
        ...     print(error)
        Boxed fails 1 of 3 checks.
        views:
            the base, after a write to its view, differs from a plain tensor's. ...
            while trying x.permute(1, 0)
    """
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if unknown := skipped - set(CHECKS):
        raise SubclassError(f"Cannot skip {sorted(unknown)}. The checks are {', '.join(CHECKS)}.")
    if (rtol is None) != (atol is None):
        raise SubclassError("Only one of rtol and atol is given. Pass both, or neither.")
    example = _checked_example(example)
    subject = Subject(_class_made_by(wrap, example), wrap, unwrap, example, rtol, atol)
    names = tuple(n for n in CHECKS if not {n, n.removesuffix("_constructor")} & skipped)
    failures = {}
    # Leaving inference mode would turn autograd's threads on, where a simulated rank has them off.
    is_threaded = torch.autograd.is_multithreading_enabled()
    for name in names:
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autograd.set_multithreading_enabled(is_threaded),
            ):
                _CHECKS[name](subject)
        except Exception as error:
            failures[name] = error
    if failures:
        heading = f"{subject.cls.__name__} fails {len(failures)} of {len(names)} checks."
        report = "\n".join([heading, *(_reason(*failure) for failure in failures.items())])
        raise SubclassCheckError(report, failures) from next(iter(failures.values()))
    return names


def _checked_example(example: Tensor | None) -> Tensor:
    if example is None:
        # No two elements are equal, and no random numbers are drawn, so all ranks agree.
        return (torch.arange(24, dtype=torch.float32) * 7 % 24 - 11.5).view(4, 6) / 8
    is_matrix = is_plain(example) and example.dim() == 2 and min(example.shape) >= 2
    if not is_matrix or not example.is_floating_point():
        raise SubclassError(
            f"The example must be a plain floating-point matrix of at least 2 x 2, but got "
            f"{example!r}. Pass one, or leave it out."
        )
    return example.detach().contiguous()


def _class_made_by(wrap: Callable[[Tensor], Tensor], example: Tensor) -> type:
    wrapper = wrap(example.clone()) if callable(wrap) else None
    if not isinstance(wrapper, Tensor) or is_plain(wrapper):
        got = f"it returned a {type(wrapper).__name__}" if callable(wrap) else "it is no function"
        raise SubclassError(
            f"`wrap` must turn a plain tensor into an instance of the subclass, but {got}. "
            "Call check_subclass(lambda tensor: MyTensor(tensor, ...))."
        )
    return type(wrapper)


def _reason(name: str, error: Exception) -> str:
    kind = "" if type(error) is AssertionError else f"{type(error).__name__}: "
    lines = [line for line in f"{kind}{error}".splitlines() if line.strip()]
    lines = [*lines[:_LINES_OF_A_REASON], *getattr(error, "__notes__", ())]
    return f"{name}:\n" + textwrap.indent("\n".join(lines), "    ")
