"""What `explain` returns."""

import dataclasses
from typing import Any, NamedTuple, final

from dtensor.debug import _tables


class Line(NamedTuple):
    """A place in the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@final
@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective of one rank."""

    kind: str
    """Its operator's name, such as "all_reduce", as in `CommDebugMode`."""
    bytes: int
    """The size of the tensor that this rank passes to it."""
    dtype: str
    shape: tuple[int, ...]
    mesh_dim: str
    """The dimension's name, or else its index. Several are joined by "+"."""
    mesh_dims: tuple[int, ...]
    """Their indices in the whole mesh; none for a group that follows no mesh's dimensions."""
    ranks: tuple[int, ...]
    phase: str
    """Either "forward" or "backward"."""
    operator: str
    module: str | None
    """The path of the innermost module: "" for the model itself, None outside all modules."""
    file: str
    line: int
    stack: tuple[Line, ...]
    """The user's frames, innermost first. The first has `file` and `line`."""
    is_last_resort: bool
    """Whether it moves a tensor whole for an operator that has no sharding rule."""
    upkeep: str | None
    """For a message that only keeps the ranks in step, what it is for."""


@final
@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The costs of one call on one rank. It prints as a table, and shows as one in a notebook."""

    collectives: tuple[Collective, ...]
    """In the order in which they ran."""
    rank: int
    parameter_bytes_by_rank: dict[int, int]
    is_predicted: bool
    """Whether the call ran on fake tensors."""
    notes: tuple[str, ...]
    output: Any = dataclasses.field(compare=False)
    """What the function returned."""

    @property
    def total_bytes(self) -> int:
        """What this rank passes to all its collectives."""
        return sum(collective.bytes for collective in self.collectives)

    @property
    def parameter_bytes(self) -> int:
        """What this rank holds of the parameters."""
        return self.parameter_bytes_by_rank[self.rank]

    def to_dict(self) -> dict[str, Any]:
        """All but `output`, as data that comes back from JSON unchanged."""
        return {
            "rank": self.rank,
            "is_predicted": self.is_predicted,
            "total_bytes": self.total_bytes,
            "parameter_bytes": self.parameter_bytes,
            "parameter_bytes_by_rank": {str(r): n for r, n in self.parameter_bytes_by_rank.items()},
            "collectives": [_plain(vars(collective)) for collective in self.collectives],
            "notes": list(self.notes),
        }

    def table(self, max_rows: int | None = 40) -> str:
        """The text that `print` shows. Past `max_rows`, the rows of fewest bytes are left out."""
        return _tables.as_text(_tables.blocks(self, max_rows))

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return _tables.as_html(_tables.blocks(self, 200))


def _plain(value: Any) -> Any:
    if isinstance(value, Line):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
