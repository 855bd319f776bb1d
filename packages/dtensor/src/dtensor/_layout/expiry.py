"""Retiring a function's older graphs once a split dimension has become symbolic.

A part of one element, or of none, fails the guards of a symbolic graph on that rank alone. It must
not fall back on a graph with fixed sizes while the others run the symbolic one: a symbol counts
differently in a cost, so the two may hold different collectives. All ranks meet a newly symbolic
size in the same call, and from then on have only graphs that were planned alike.
"""

from typing import Any, final

from torch import Tensor

from dtensor._layout.sizes import is_static, simplest
from dtensor._torch.dynamo import guard_on_function_state


@final
class _Generation:
    """One function's. Each graph is guarded on `number`."""

    def __init__(self) -> None:
        self.number = 0
        self._symbolic: set[tuple[str, int]] = set()

    def update(self, inputs: dict[str, Any], values: list[Any]) -> None:
        """Take note of a new graph, given its inputs by name and all that it computes."""
        if not any(map(_has_symbolic_split, values)):
            return
        for name, value in inputs.items():
            if "_local_tensor" not in name:  # Its sizes differ between ranks.
                sizes = value.shape if isinstance(value, Tensor) else [value]
                self._symbolic |= {(name, d) for d, n in enumerate(sizes) if not is_static(n)}
        self.number = len(self._symbolic)


def _has_symbolic_split(value: Any) -> bool:
    # Layouts import this module, through the mesh. PyTorch's mesh has a `_layout` of its own.
    layout = getattr(value, "_layout", None) if isinstance(value, Tensor) else None
    return layout is not None and not is_static(
        *(simplest(layout.shape[shard.dim]) for _, shard in layout.splits)
    )


def guard_on_generation() -> None:
    guard_on_function_state(_Generation, "number", _Generation.update)
