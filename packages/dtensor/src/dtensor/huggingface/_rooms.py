"""A growing cache with room to spare, so that many decoding steps have the same shapes.

The program keeps the cache object that it had. Between steps its layers leave their keys and values
in the room, and take them back when anything asks for them. In a step, stand-ins write at a
position that is a tensor, as the layers of Transformers' static cache do.
"""

import copy
import functools
import operator
from typing import Any, final

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import cache_utils

from dtensor._moves.events import strict
from dtensor._tensor import DTensor

_SMALLEST = 256
_SPARE = 2  # So that a mask always has a zero, and no model takes it for no mask.
_GROWING = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_LENT = ("keys", "values", "cumulative_length")


def capacity_for(length: int, smallest: int = _SMALLEST) -> int:
    """The next power of two, so a sequence outgrows its room a few times only."""
    return max(smallest, 1 << length.bit_length())


@final
class Place:
    """Where a step writes, for the layers with one window."""

    def __init__(self, length: Tensor, first: Tensor | int) -> None:
        self.length, self.first = length, first
        self.written: list[Any] = []
        """The layers that have the step's token already. It is empty between steps."""


@final
class StandIn(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    is_compileable = is_initialized = True

    def __init__(self, keys: Tensor, values: Tensor, place: Place, window: int | None) -> None:
        self.keys, self.values, self.place, self.sliding_window = keys, values, place, window

    @property
    def is_sliding(self) -> bool:
        return self.sliding_window is not None

    def lazy_initialization(self, *states: Tensor) -> None:
        """It is made with its tensors."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if self in self.place.written:
            raise NotImplementedError("it writes to a layer of its cache twice in a step")
        self.place.written.append(self)
        position = (self.place.length - self.place.first).view(1)
        self.keys = _with_token(self.keys, position, key_states)
        self.values = _with_token(self.values, position, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, Tensor | int]:
        return self.keys.shape[-2], self.place.first

    def get_seq_length(self) -> Tensor:
        return self.place.length + (self in self.place.written)

    def get_max_length(self) -> int:
        return self.sliding_window or self.keys.shape[-2]

    get_max_cache_shape = get_max_length  # Its name in Transformers 5.17.


def _with_token(kept: Tensor, position: Tensor, new: Tensor) -> Tensor:
    dtype = torch.promote_types(kept.dtype, new.dtype)  # As `cat` does.
    if isinstance(kept, DTensor) and isinstance(new, DTensor):
        new = new.redistribute(placements=kept.placements)
    kept, new = kept.to(dtype), new.to(dtype)
    with strict():  # The position is in range, so the ranks need not agree on an error.
        return kept.index_copy_(kept.ndim - 2, position, new)


class _Lodger(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """Comes before the class of a layer whose tensors are in a room."""

    _layer_type = None  # Or Transformers would register the class.
    _room: "Room"
    _stand_in: StandIn

    def __getattr__(self, name: str) -> Any:
        if name not in _LENT:
            raise AttributeError(name)
        return getattr(_move_out(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_move_out(self), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _move_out(self).__reduce_ex__(protocol)

    def get_seq_length(self) -> int:
        return self._room.length

    def reorder_cache(self, beams: Tensor) -> None:
        stand_in, beams = self._stand_in, beams.to(self._stand_in.keys.device)
        stand_in.keys, stand_in.values = (x.index_select(0, beams) for x in _states(stand_in))


@functools.cache
def _lodging(kind: Any) -> type:
    return type(kind.__name__, (_Lodger, kind), {})


def _states(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.keys, layer.values


def _move_out(layer: Any) -> Any:
    """Make it the layer that eager steps would have left."""
    own = vars(layer)
    room, stand_in = own.pop("_room"), own.pop("_stand_in")
    object.__setattr__(layer, "__class__", type(layer).__bases__[1])
    window = stand_in.sliding_window
    count = room.length if window is None else min(room.length, window - 1)
    start = room.length - count - room.firsts[window]
    layer.keys, layer.values = (x.narrow(-2, start, count).clone() for x in _states(stand_in))
    if window is not None:
        layer.cumulative_length = room.length
    return layer


@final
class Room:
    """For the layers of one cache.

    Attributes:
        stand_ins: The layers that a step is to see. Those of a fixed size are themselves.
        length: The number of tokens so far.
        firsts: By window, the token that is at the start of the tensors.
        padded: The encoder's part of the cache, if there is one.
    """

    def __init__(self, layers: list[Any], positions: int) -> None:
        """A model may have tables for its number of `positions` only.

        Raises:
            NotImplementedError: The layers do not suit, and are left as eager steps need them.
        """
        for layer in layers:
            if isinstance(layer, _Lodger):
                _move_out(layer)
        growing = [x for x in layers if isinstance(x, _GROWING) and x.get_seq_length()]
        for layer in growing:
            if type(layer) not in _GROWING or getattr(layer, "record_past", False):
                raise NotImplementedError(f"its cache has a {type(layer).__name__} that grows")
        if growing and not all(layer in growing or layer.is_compileable for layer in layers):
            raise NotImplementedError("only some layers of its cache are in use")
        if len(lengths := {layer.get_seq_length() for layer in growing}) > 1:
            raise NotImplementedError("the layers of its cache differ in length")
        self.stand_ins, self._is_inference = list(layers), torch.is_inference_mode_enabled()
        self.length = max(lengths, default=0)
        self.capacity = capacity_for(self.length + _SPARE)
        self._limit = self.capacity - _SPARE
        if self.length < positions <= self.capacity:
            self.capacity = self._limit = positions
        self.firsts: dict[int | None, int] = {}
        self.places: dict[int | None, Place] = {}
        self.padded: Padded | None = None
        for layer in growing:
            self.stand_ins[layers.index(layer)] = self._move_in(layer)

    def _move_in(self, layer: Any) -> StandIn:
        window = layer.sliding_window if layer.is_sliding else None
        capacity, first = self.capacity, 0
        if window is not None and (short := capacity_for(window + window // 4)) < capacity:
            # The room for the window must end within the mask.
            capacity, first = short, max(0, min(self.length - window + 1, self.capacity - short))
            self._limit = min(self._limit, first + capacity)
        if window not in self.places:
            device = layer.keys.device
            start = 0 if capacity == self.capacity else torch.full((), first, device=device)
            self.places[window] = Place(torch.full((), self.length, device=device), start)
            self.firsts[window] = first
        after = first + capacity - self.length
        before = capacity - after - layer.keys.shape[-2]
        keys, values = (pad(states, (0, 0, before, after)) for states in _states(layer))
        own, stand_in = vars(layer), StandIn(keys, values, self.places[window], window)
        for name in _LENT:
            own.pop(name, None)
        own.update(_room=self, _stand_in=stand_in)
        layer.__class__ = _lodging(layer.__class__)
        return stand_in

    @staticmethod
    def of(layers: list[Any], positions: int) -> "Room":
        """One that has space for another token."""
        room = next((layer._room for layer in layers if isinstance(layer, _Lodger)), None)
        if room is not None and room.length < room._limit:
            present = [vars(layer).get("_stand_in", layer) for layer in layers]
            if (
                present == room.stand_ins
                and room._is_inference == torch.is_inference_mode_enabled()
            ):
                return room
        return Room(layers, positions)

    def advance(self) -> None:
        self.length += 1
        for place in self.places.values():
            place.length.fill_(self.length)


@final
class Padded:
    """An encoder's states, and the keys and values from them, all `length` long.

    The cache's layers get views of those keys and values, so a write to them is not lost.
    """

    def __init__(self, layers: list[Any], states: Tensor, length: int) -> None:
        count = states.shape[-2]
        self._margin = 0, length - count
        self._states = pad(states, (0, 0, *self._margin))
        self.stand_ins = list(map(copy.copy, layers))
        for layer, wide in zip(layers, self.stand_ins, strict=True):
            wide.keys, wide.values = (pad(x, (0, 0, *self._margin)) for x in _states(layer))
            layer.keys, layer.values = (x.narrow(-2, 0, count) for x in _states(wide))
        self._sources = [states, *(x for layer in layers for x in _states(layer))]

    def is_of(self, layers: list[Any], states: Tensor) -> bool:
        now = [states, *(x for layer in layers for x in _states(layer))]
        return len(now) == len(self._sources) and all(map(operator.is_, now, self._sources))

    def arguments(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those of a step that take the place of these."""
        states, encoded = self._sources[0], copy.copy(kwargs["encoder_outputs"])
        if isinstance(encoded, tuple):
            encoded = (self._states, *encoded[1:])
        else:
            encoded[next(iter(encoded))] = self._states
        if (mask := kwargs.get("attention_mask")) is None:
            mask = torch.ones(states.shape[:2], dtype=torch.long, device=states.device)
        return {"encoder_outputs": encoded, "attention_mask": pad(mask, self._margin)}

    def without(self, output: Any) -> Any:
        """A step's output, with the encoder's states as they were given."""
        if isinstance(output, tuple):
            return tuple(self._sources[0] if each is self._states else each for each in output)
        for name in [name for name, value in output.items() if value is self._states]:
            output[name] = self._sources[0]
        return output
