"""An operator call with each tensor replaced by its layout: all that a rule may look at."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, final

from dtensor._layout.layout import Layout, SymbolicLayout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import common_mesh
from dtensor._layout.sizes import SYMBOLS
from dtensor._planning.record import record_of
from dtensor._torch import Operator


class Slot(NamedTuple):
    """Where one tensor stands among the arguments."""

    name: str
    place: int | str
    item: int | None

    def get(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        value = args[self.place] if isinstance(self.place, int) else kwargs[self.place]
        return value if self.item is None else value[self.item]

    def set(self, args: list[Any], kwargs: dict[str, Any], value: Any) -> None:
        holder: Any = args if isinstance(self.place, int) else kwargs
        if self.item is None:
            holder[self.place] = value
        else:
            holder[self.place][self.item] = value


@final
class Call:
    """One call of an operator, as a function that `rule` decorates gets it.

    `call["dim"]` is an argument by its name in the operator's schema. A tensor appears as a
    layout, with `shape`, `ndim`, `dtype` and `placements`, and no values.

    Args:
        op: The operator overload.
        args: Its positional arguments, with a layout for each tensor.
        kwargs: Its keyword arguments, likewise.

    Attributes:
        op: The operator overload.
        mesh: The mesh that the call runs on.
        operands: The tensor arguments in order, with those in lists one by one.
        results: What the operator returns on whole tensors, flattened in the same way.
    """

    def __init__(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.record = op, record_of(op)
        self.schema = self.record.schema
        self.args, self.kwargs = args, kwargs
        given = dict(zip(self.schema.names, args, strict=False)) | kwargs
        self._values = self.schema.defaults | given
        if self.record.updates and self.get("training") is False:
            self.schema = replace(self.schema, written=())  # Evaluation only reads the statistics.
        self.slots: list[Slot] = []
        for position, (name, value) in enumerate(given.items()):
            place = position if position < len(args) else name
            if isinstance(value, Layout):
                self.slots.append(Slot(name, place, None))
            elif isinstance(value, list | tuple):
                self.slots += [
                    Slot(name, place, i) for i, item in enumerate(value) if isinstance(item, Layout)
                ]
        self.operands: list[Layout] = [slot.get(args, kwargs) for slot in self.slots]
        self.mesh: DeviceMesh = common_mesh([operand.mesh for operand in self.operands])
        self.results: list[Any] = []

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        """An argument that only some of a rule's operators have.

        Args:
            name: Its name in the schema.
            default: What to return if this operator has no such argument.
        """
        return self._values.get(name, default)

    def symbols(self) -> list[Any]:
        """The symbolic numbers among the arguments, and in their layouts."""
        numbers = flattened((self.args, self.kwargs))
        for layout in self.operands:
            if isinstance(layout, SymbolicLayout):
                numbers += [*layout.shape, *layout.stride, layout.offset]
        return [number for number in numbers if isinstance(number, SYMBOLS)]

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that a local function got, by name and with the schema's defaults.

        Args:
            args: Its positional arguments, after the `Share`.
            kwargs: Its keyword arguments.
        """
        return self.schema.named(args, kwargs)

    def dim(self, name: str = "dim", ndim: int | None = None) -> int:
        """An argument that is a dimension, counted from the front.

        Args:
            name: Its name in the schema.
            ndim: The number of dimensions that it is one of; by default the first operand's.

        Raises:
            KeyError: The operator has no such argument.
        """
        dim: int = self[name] % max(self.operands[0].ndim if ndim is None else ndim, 1)
        return dim

    def dims(self, name: str = "dim") -> tuple[int, ...]:
        """An argument that lists dimensions of the first operand, from the front and ascending.

        Args:
            name: Its name in the schema. If it is missing, None or empty, all dimensions count.
        """
        value, ndim = self.get(name), self.operands[0].ndim
        if value is None or value == [] or ndim == 0:
            return tuple(range(ndim))
        return tuple(sorted(dim % ndim for dim in ([value] if isinstance(value, int) else value)))


_NESTS = (list, tuple, dict)


def map_nested(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` to each item of an operator's arguments or results, keeping their nesting."""
    if not isinstance(value, _NESTS):
        return fn(value)
    if isinstance(value, dict):
        return {name: map_nested(fn, item) for name, item in value.items()}
    items = [map_nested(fn, item) for item in value]
    return tuple(items) if isinstance(value, tuple) else items


def flattened(value: Any) -> list[Any]:
    """The items that `map_nested` visits, in its order."""
    if not isinstance(value, _NESTS):
        return [value]
    items: list[Any] = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _NESTS):
            items += flattened(item)
        else:
            items.append(item)
    return items
