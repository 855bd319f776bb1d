"""What `CommDebugMode` keeps about a module, and its reports: a tree of data, or a table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, final

from torch import Tensor, nn

from dtensor._layout.layout import Layout
from dtensor._layout.placement import Placement
from dtensor._tensor import DTensor
from dtensor.debug._counting.scopes import Scope
from dtensor.debug._origins import Phase
from dtensor.debug._text import printable

# The noise levels from which reports show each kind of operator.
_SHARDED, _PLAIN, _TRIVIAL = 1, 2, 3
_TRIVIAL_NAMES = ("aten._to_copy.default", "aten._unsafe_view.default")
_SECTIONS = {
    "forward": "FORWARD PASS",
    "backward": "BACKWARD PASS",
    "checkpointing": "ACTIVATION CHECKPOINTING",
}


class _Operation(NamedTuple):
    operator: Any
    layouts: tuple[Layout, ...]
    phase: Phase

    @property
    def noise(self) -> int:
        if getattr(self.operator, "is_view", False) or str(self.operator) in _TRIVIAL_NAMES:
            return _TRIVIAL
        return _SHARDED if self.layouts else _PLAIN

    def as_data(self) -> dict[str, Any]:
        return {
            "name": str(self.operator),
            "input_shape": [f"torch.Size({list(layout.shape)})" for layout in self.layouts],
            "input_sharding": [str(layout.placements) for layout in self.layouts],
            "device_mesh": str(self.layouts[0].mesh) if self.layouts else "",
            "is_bw": self.phase != "forward",
            "is_activation_checkpointing": self.phase == "recomputation",
        }


@final
class Activity:
    """A module's own operators and parameters, and the collectives of all that it called."""

    def __init__(self) -> None:
        self.collectives: dict[str, Counter[str]] = {"forward": Counter(), "backward": Counter()}
        self.operations: list[_Operation] = []
        self.parameters: dict[str, Tensor] = {}
        self.placements: dict[str, tuple[Placement, ...]] = {}

    def add_operator(self, operator: Any, operands: Sequence[Any], phase: Phase) -> None:
        """Keep the layouts of the DTensors among `operands`, and no tensor."""
        layouts = tuple(tensor._layout for tensor in operands if isinstance(tensor, DTensor))
        self.operations.append(_Operation(operator, layouts, phase))

    def read_parameters(self, module: nn.Module | None) -> None:
        if module is not None:
            self.parameters = dict(module.named_parameters(recurse=False))
            named = self.parameters.items()
            self.placements = {name: p.placements for name, p in named if isinstance(p, DTensor)}


def as_data(scope: Scope, activities: Mapping[Scope, Activity], noise_level: int) -> dict[str, Any]:
    if not isinstance(noise_level, int):
        raise TypeError(f"noise_level={noise_level!r} is not an integer. Pass 0, 1, 2 or 3.")
    activity, is_detailed = activities[scope], noise_level > 0 and scope.module is not None
    placements = activity.placements if is_detailed else {}
    shown = [operation for operation in activity.operations if operation.noise <= noise_level]
    return {
        "fqn": scope.name,
        "module_type": repr(type(scope.module)).strip("<>") if is_detailed else "",
        "parameters": [(name, str(where)) for name, where in placements.items()],
        "children": [as_data(child, activities, noise_level) for child in scope.children.values()],
        "collectives_forward": list(activity.collectives["forward"].items()),
        "collectives_backward": list(activity.collectives["backward"].items()),
        "operations_forward": [o.as_data() for o in shown if o.phase == "forward"],
        "operations_backward": [o.as_data() for o in shown if o.phase == "backward"],
        "operations_checkpointing": [o.as_data() for o in shown if o.phase == "recomputation"],
    }


def as_table(tree: dict[str, Any]) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(tree))


def _lines(tree: dict[str, Any]) -> Iterator[str]:
    yield tree["fqn"]
    if tree["module_type"]:
        yield f"*module type: {tree['module_type']}"
    if tree["parameters"]:
        yield "*Parameter List"
        yield from (f" *{name}: {placements}" for name, placements in tree["parameters"])
    for section, title in _SECTIONS.items():
        counts, operations = tree.get(f"collectives_{section}", ()), tree[f"operations_{section}"]
        if counts or operations:
            yield f"  {title}"
        yield from (f"    *{name}: {count}" for name, count in counts)
        for operation in operations:
            yield f"    **{operation['name']}"
            if operation["input_shape"]:
                yield f"      shape: [{', '.join(operation['input_shape'])}]"
                yield f"      sharding: [{', '.join(operation['input_sharding'])}]"
                yield f"      device mesh: {operation['device_mesh']}"
    for child in tree["children"]:
        yield from (f"    {line}" for line in _lines(child))
