"""The switch between the native and the legacy back end."""

import os
import warnings
from contextlib import AbstractContextManager
from typing import Literal, final

from torch.compiler import is_dynamo_compiling

from funcol import _extension
from funcol._errors import BackendError, CollectiveWarning
from funcol._torch import constant_when_compiling

Backend = Literal["native", "legacy"]

DISABLE = "TORCH_DISABLE_NATIVE_FUNCOL"
INSIST = "_USE_NATIVE_C10D_FUNCTIONAL"


@final
class _Switch:
    # What `use_backend` asked for; and what the environment gives, read at the first need.
    chosen: Backend | None = None
    default: Backend | None = None
    # The first of those that is set. Compiled code is guarded on this one value.
    current: Backend | None = None

    def __setattr__(self, name: str, value: Backend | None) -> None:
        super().__setattr__(name, value)
        super().__setattr__("current", self.chosen or self.default)


switch = _Switch()


def current_backend() -> Backend:
    if is_dynamo_compiling():
        _settle()
    return switch.current or _read_default()


def native_funcol_enabled() -> bool:
    """Tell whether collectives use the native back end.

    To `torch.compile` it is a guarded constant: a switch recompiles.

    Raises:
        BackendError: The environment variables ask for both back ends, or insist on an engine that
            is missing.
    """
    return current_backend() == "native"


def use_backend(name: Backend) -> AbstractContextManager[None]:
    """Choose the back end of this rank, at once.

    All ranks of a group must switch before the same collective. If only some do, that collective
    raises `BackendError`.

    Args:
        name: "native" for the compiled engine, or "legacy" for `torch.distributed` alone.

    Returns:
        A context manager that restores the earlier choice on exit. A bare call keeps the new one.

    Raises:
        ValueError: `name` is neither of the two.
        BackendError: `name` is "native", and the engine is missing.

    Example:
        >>> import funcol
        >>> with funcol.use_backend("legacy"):
        ...     funcol.native_funcol_enabled()
        False
    """
    if name not in ("native", "legacy"):
        raise ValueError(f'{name!r} is not a back end. Pass "native" or "legacy".')
    if name == "native" and _extension.why_missing:
        raise BackendError(_missing_engine('use_backend("native") needs the engine, but'))
    restore = _Restore(switch.chosen)
    switch.chosen = name
    return restore


def environment_flag(name: str, default: str = "0") -> bool:
    return (os.environ.get(name) or default).lower() not in ("0", "false", "no", "off")


@final
class _Restore(AbstractContextManager[None]):
    def __init__(self, earlier: Backend | None) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        switch.chosen = self._earlier


@constant_when_compiling
def _settle() -> None:
    """Read the environment outside the trace, before Dynamo first looks at the switch."""
    if switch.current is None:
        _read_default()


def _read_default() -> Backend:
    disable, insist = environment_flag(DISABLE), environment_flag(INSIST)
    if disable and insist:
        raise BackendError(f"{DISABLE} and {INSIST} contradict each other. Unset one of them.")
    if insist and _extension.why_missing:
        raise BackendError(_missing_engine(f"{INSIST} insists on the native back end, but"))
    switch.default = "legacy" if disable or _extension.why_missing else "native"
    if _extension.why_missing and not disable:
        message = _missing_engine("funcol uses its slower legacy back end, because")
        warnings.warn(f"{message} {DISABLE}=1 silences this.", CollectiveWarning, stacklevel=2)
    return switch.default


def _missing_engine(opening: str) -> str:
    return (
        f"{opening} the compiled engine did not load ({_extension.why_missing}). "
        "To get it, install shardwise-funcol again on Linux with a C++17 compiler."
    )
