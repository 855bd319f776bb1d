"""The reports of `CommDebugMode`: a tree of data, or a table."""

from collections.abc import Iterator
from typing import Any

from dtensor.debug._counting.scopes import Operation, Scope
from dtensor.debug._text import printable

# The noise levels from which reports show each kind of operator.
_SHARDED, _PLAIN, _TRIVIAL = 1, 2, 3
_TRIVIAL_NAMES = ("aten._to_copy.default", "aten._unsafe_view.default")
_SECTIONS = {
    "forward": "FORWARD PASS",
    "backward": "BACKWARD PASS",
    "checkpointing": "ACTIVATION CHECKPOINTING",
}


def as_data(scope: Scope, noise_level: int) -> dict[str, Any]:
    if not isinstance(noise_level, int):
        raise TypeError(f"noise_level={noise_level!r} is not an integer. Pass 0, 1, 2 or 3.")
    is_detailed = noise_level > 0 and scope.module is not None
    placements = scope.placements if is_detailed else {}
    shown = [operation for operation in scope.operations if _noise(operation) <= noise_level]
    return {
        "fqn": scope.name,
        "module_type": repr(type(scope.module)).strip("<>") if is_detailed else "",
        "parameters": [(name, str(where)) for name, where in placements.items()],
        "children": [as_data(child, noise_level) for child in scope.children.values()],
        "collectives_forward": list(scope.collectives["forward"].items()),
        "collectives_backward": list(scope.collectives["backward"].items()),
        "operations_forward": [_entry(o) for o in shown if o.phase == "forward"],
        "operations_backward": [_entry(o) for o in shown if o.phase == "backward"],
        "operations_checkpointing": [_entry(o) for o in shown if o.phase == "recomputation"],
    }


def _noise(operation: Operation) -> int:
    if getattr(operation.operator, "is_view", False) or str(operation.operator) in _TRIVIAL_NAMES:
        return _TRIVIAL
    return _SHARDED if operation.layouts else _PLAIN


def _entry(operation: Operation) -> dict[str, Any]:
    operator, layouts, phase = operation
    return {
        "name": str(operator),
        "input_shape": [f"torch.Size({list(layout.shape)})" for layout in layouts],
        "input_sharding": [str(layout.placements) for layout in layouts],
        "device_mesh": str(layouts[0].mesh) if layouts else "",
        "is_bw": phase != "forward",
        "is_activation_checkpointing": phase == "recomputation",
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
