"""The switch between the native and the legacy back end."""

import os
import warnings
from contextlib import AbstractContextManager
from typing import Literal, final

from funcol import _extension
from funcol._errors import BackendError, CollectiveWarning

Backend = Literal["native", "legacy"]

_DISABLE = "TORCH_DISABLE_NATIVE_FUNCOL"
_INSIST = "_USE_NATIVE_C10D_FUNCTIONAL"


@final
class _Switch:
    # What `use_backend` asked for; and what the environment gives, read at the first need.
    chosen: Backend | None = None
    default: Backend | None = None


switch = _Switch()


def current_backend() -> Backend:
    return switch.chosen or switch.default or _read_default()


def native_funcol_enabled() -> bool:
    """Tell whether collectives use the native back end."""
    return current_backend() == "native"


def use_backend(name: Backend) -> AbstractContextManager[None]:
    """Choose the back end of this rank, at once. All ranks must choose the same.

    As a context manager, it restores the earlier choice on exit.
    """
    if name not in ("native", "legacy"):
        raise ValueError(f'{name!r} is not a back end. Pass "native" or "legacy".')
    if name == "native" and _extension.why_missing:
        raise BackendError(_missing_engine('use_backend("native") needs the engine, but'))
    restore = _Restore(switch.chosen)
    switch.chosen = name
    return restore


def environment_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


@final
class _Restore(AbstractContextManager[None]):
    def __init__(self, earlier: Backend | None) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        switch.chosen = self._earlier


def _read_default() -> Backend:
    disable, insist = environment_flag(_DISABLE), environment_flag(_INSIST)
    if disable and insist:
        raise BackendError(f"{_DISABLE} and {_INSIST} contradict each other. Unset one of them.")
    if insist and _extension.why_missing:
        raise BackendError(_missing_engine(f"{_INSIST} insists on the native back end, but"))
    switch.default = "legacy" if disable or _extension.why_missing else "native"
    if _extension.why_missing and not disable:
        message = _missing_engine("funcol uses its slower legacy back end, because")
        warnings.warn(f"{message} {_DISABLE}=1 silences this.", CollectiveWarning, stacklevel=2)
    return switch.default


def _missing_engine(opening: str) -> str:
    return (
        f"{opening} the compiled engine did not load ({_extension.why_missing}). "
        "To get it, install shardwise-funcol again on Linux with a C++17 compiler."
    )
