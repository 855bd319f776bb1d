"""What `explain` returns."""

import dataclasses
import json
from typing import Any, NamedTuple, final

from dtensor.debug._explaining import tables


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
    """One collective of one rank, in an `Explanation`.

    Attributes:
        kind: Its operator's name, such as "all_reduce", as in `CommDebugMode`.
        bytes: The size of the tensor that this rank passes to it.
        dtype: That tensor's dtype, such as "float32".
        shape: That tensor's shape.
        mesh_dim: The mesh dimension's name, or else its index. Several are joined by "+".
        mesh_dims: Their indices in the whole mesh; none for a group that follows no mesh's.
        ranks: The global ranks that take part.
        phase: Either "forward" or "backward".
        operator: The operator, the style or the function that caused it.
        module: The path of the innermost module: "" for the model itself, None outside all modules.
        file: The file of the innermost line of the user's code that led to it.
        line: That line's number.
        stack: The user's frames, innermost first, each with `file`, `line` and `function`.
        is_last_resort: Whether it moves a tensor whole for an operator that has no sharding rule.
        upkeep: For a message that only keeps the ranks in step, what it is for; otherwise None.
    """

    kind: str
    bytes: int
    dtype: str
    shape: tuple[int, ...]
    mesh_dim: str
    mesh_dims: tuple[int, ...]
    ranks: tuple[int, ...]
    phase: str
    operator: str
    module: str | None
    file: str
    line: int
    stack: tuple[Line, ...]
    is_last_resort: bool
    upkeep: str | None


@final
@dataclasses.dataclass(frozen=True)
class Peak:
    """The most memory that one rank's tensors take during a call, in an `Explanation`.

    Attributes:
        bytes: The size of all storages that are alive at that moment.
        phase: When that is: "forward", "backward" or "optimizer".
        parts: Those bytes by their use: "parameters", "gradients", "optimizer_state",
            "activations" and "other".
        largest: The most that each of these uses takes at any moment.
    """

    bytes: int
    phase: str
    parts: dict[str, int]
    largest: dict[str, int]


@final
@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The costs of one call on one rank, from `explain`. It shows as a table, also in a notebook.

    Attributes:
        collectives: Each `Collective`, in the order in which they ran.
        rank: The rank that the report is about.
        parameter_bytes_by_rank: What each rank holds of the parameters that the call used.
        is_predicted: Whether the call ran on fake tensors.
        notes: Remarks on what the prediction could not know.
        output: What the function returned. In a prediction its tensors are fake.
        peak_by_rank: Each rank's `Peak` of memory.
    """

    collectives: tuple[Collective, ...]
    rank: int
    parameter_bytes_by_rank: dict[int, int]
    is_predicted: bool
    notes: tuple[str, ...]
    output: Any = dataclasses.field(compare=False)
    peak_by_rank: dict[int, Peak] = dataclasses.field(default_factory=dict)

    @property
    def total_bytes(self) -> int:
        """What this rank passes to all its collectives."""
        return sum(collective.bytes for collective in self.collectives)

    @property
    def parameter_bytes(self) -> int:
        """What this rank holds of the parameters."""
        return self.parameter_bytes_by_rank[self.rank]

    @property
    def peak(self) -> Peak:
        """This rank's peak of memory."""
        return self.peak_by_rank[self.rank]

    @property
    def fullest_rank(self) -> int:
        """The rank with the highest peak: this one, unless another's is higher."""
        peaks = self.peak_by_rank
        return max((self.rank, *peaks), key=lambda rank: peaks[rank].bytes if peaks else 0)

    def to_dict(self) -> dict[str, Any]:
        """All but `output`, as data that comes back from JSON unchanged."""
        data = {
            "rank": self.rank,
            "is_predicted": self.is_predicted,
            "total_bytes": self.total_bytes,
            "parameter_bytes": self.parameter_bytes,
            "parameter_bytes_by_rank": self.parameter_bytes_by_rank,
            "fullest_rank": self.fullest_rank,
            "peak_by_rank": {rank: vars(peak) for rank, peak in self.peak_by_rank.items()},
            "collectives": [
                vars(c) | {"stack": [line._asdict() for line in c.stack]} for c in self.collectives
            ],
            "notes": self.notes,
        }
        return dict(json.loads(json.dumps(data)))

    def table(self, max_rows: int | None = 40) -> str:
        """The text that `print` shows.

        Args:
            max_rows: Past this many rows of detail, those of fewest bytes are left out. None keeps
                all.
        """
        return tables.as_text(tables.blocks(self, max_rows))

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return tables.as_html(tables.blocks(self, 200))
