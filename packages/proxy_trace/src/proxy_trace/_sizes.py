"""What a trace assumed about symbolic sizes, which each call of its graph checks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from proxy_trace._errors import TraceError
from proxy_trace._formulas import (
    Formula,
    evaluate,
    symbols_in,
)


@dataclass(frozen=True)
class Guard:
    """A condition on the sizes of the arguments."""

    formula: Formula
    text: str

    def check(self, symbols: Mapping[str, Any], origins: Mapping[str, str]) -> None:
        if not evaluate(self.formula, symbols):
            names = sorted(symbols_in(self.formula))
            values = ", ".join(f"{name} = `{origins[name]}` is {symbols[name]}" for name in names)
            raise TraceError(
                f"The trace assumed {self.text}, but {values}. Trace again with these arguments."
            )
