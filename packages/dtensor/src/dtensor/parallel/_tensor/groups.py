"""The `group_size` of a style: neighbouring ranks that share its units, as a key head."""

from typing import Any

from dtensor._errors import ShardingError
from dtensor._layout.groups import grouped
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE, Placement, Shard


def checked_size(argument: str, size: Any) -> int:
    if type(size) is not int or size < 1:
        raise ShardingError(f"{argument} is {size!r}. Give a positive integer.")
    return size


def split_of_units(features: Shard, group_size: int, inner_unit: int | None) -> Placement:
    """How the units that `features` deals to a group lie within it."""
    if inner_unit is None:
        return REPLICATE
    checked_size("inner_unit", inner_unit)
    if group_size == 1 or isinstance(features.unit, tuple) or features.unit % inner_unit != 0:
        raise ShardingError(
            f"inner_unit={inner_unit} does not go with unit={features.unit} and group_size="
            f"{group_size}. Give groups of several ranks, and one unit that it divides. A fused "
            "weight takes gathers_group=True instead."
        )
    return Shard(-1, unit=inner_unit, period=features.unit)


def in_groups(mesh: DeviceMesh, size: int) -> DeviceMesh:
    """The mesh that a style with this `group_size` puts its parameters on."""
    if (count := mesh.size()) % size != 0:
        divisors = [each for each in range(1, count + 1) if count % each == 0]
        raise ShardingError(
            f"group_size={size} does not divide the {count} ranks of {mesh}. Use one of "
            f"{divisors}, or make the plan again for this number of ranks."
        )
    return mesh if size == 1 else grouped(mesh, size)
