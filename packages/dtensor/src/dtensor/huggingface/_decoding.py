"""The `forward` of a model with `capture=True`: a step of one token is captured, the rest eager."""

import contextlib
import operator
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad
from transformers import Cache

from dtensor._api.capture import capture
from dtensor._errors import CaptureWarning
from dtensor.huggingface._rooms import Padded, Room, StandIn, capacity_for

_SHORTEST_ENCODING = 64
_IS_TRAINING = operator.attrgetter("training")
_ATTENTION = ("sdpa", "eager")  # The others look for the tokens in their masks.


def say_eager(model: Any, error: Exception) -> None:
    reason = str(error).strip().partition("\n")[0].removesuffix(".")
    warnings.warn(f"{type(model).__name__} decodes eagerly: {reason}.", CaptureWarning, 4)


@final
class Step:
    """What is captured. It leaves the stand-ins as it found them, so that the next key is equal."""

    def __init__(self, model: Any) -> None:
        self.model, self.__qualname__ = model, f"A decoding step of {type(model).__name__}"

    def __call__(self, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return type(self.model).forward(self.model, *args, **kwargs)
        finally:
            for layer in cache.layers:
                if type(layer) is StandIn:
                    layer.place.written.clear()


@final
class Decoding:
    """Unlike a closure, it can be copied and pickled.

    Attributes:
        captured: The captured step.
        forms: For each form of call that is captured, whether it has position ids.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.forms, self.captured = model, {True, False}, capture(Step(model))
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""
        config = model.config.get_text_config(decoder=True)
        self._positions = getattr(config, "max_position_embeddings", None) or 0
        self._has_warned = False
        self._modules: list[Any] = []  # To list them takes as long as a small model's step.

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`generate` reads its signature."""
        return types.MethodType(type(self.model).forward, self.model)

    @property
    def counts(self) -> Any:
        return self.captured.counts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        if (cache := cache_in(kwargs)) is None or not self._is_step(cache, args, kwargs):
            self._modules = []
            return self.__wrapped__(*args, **kwargs)
        try:
            room = self.room_for(cache)
        except NotImplementedError as error:
            if not self._has_warned:
                self._has_warned = True
                say_eager(self.model, error)
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.captured, cache, room, args, kwargs)

    def room_for(self, cache: Any) -> Room:
        return Room.of(_own_part(cache).layers, self._positions)

    def _is_step(self, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        model, prefix, own = self.model, self.prefix, _own_part(cache)
        tokens = args[0] if args and not prefix else kwargs.get(f"{prefix}input_ids")
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.shape[1] != 1:
            return False
        if torch.is_grad_enabled() or len(args) > (not prefix) or own.offloading:
            return False
        self._modules = self._modules or list(model.modules())
        if any(map(_IS_TRAINING, self._modules)):  # Dropout would draw for the whole room.
            return False
        config = model.config
        # Attention weights would be as wide as the room.
        shows_weights = kwargs.get("output_attentions") or config.output_attentions
        if shows_weights or config._attn_implementation not in _ATTENTION:
            return False
        if (kwargs.get(f"{prefix}position_ids") is not None) not in self.forms:
            return False
        if prefix and (kwargs.get("encoder_outputs") is None or not cache.is_updated):
            return False
        # A prompt of one token is no step.
        return any(getattr(layer, "is_initialized", True) for layer in own.layers)

    def run(
        self, step: Callable[..., Any], cache: Any, room: Room, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """`step`, with the cache and the masks at sizes that stay the same for many tokens."""
        name, own = f"{self.prefix}attention_mask", _own_part(cache)
        tokens, mask = args[0] if args else kwargs[f"{self.prefix}input_ids"], kwargs.get(name)
        if room.places:
            adds_mask = self.prefix or self.model.config._attn_implementation == "eager"
            if adds_mask and _has_empty_row(mask):
                return self.__wrapped__(*args, **kwargs)
            mask = tokens.new_ones(len(tokens), room.length + 1) if mask is None else mask
            if getattr(mask, "shape", None) != (len(tokens), room.length + 1):
                return self.__wrapped__(*args, **kwargs)
            kwargs = kwargs | {name: _widened(mask, room.capacity)}
        padded = self._padded(cache, room, kwargs) if self.prefix else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(_having(own, room.stand_ins))
            if padded is not None:
                stack.enter_context(_having(cache.cross_attention_cache, padded.stand_ins))
            output = step(own, *args, **(kwargs | padded.arguments(kwargs) if padded else kwargs))
        room.advance()
        return output if padded is None else padded.without(output)

    def _padded(self, cache: Any, room: Room, kwargs: dict[str, Any]) -> Padded | None:
        """Only an encoder of tokens is sure to honour a mask. Others have one length."""
        takes_tokens = self.model.main_input_name == "input_ids"
        if not takes_tokens or _has_empty_row(kwargs.get("attention_mask")):
            return None
        layers, states = cache.cross_attention_cache.layers, kwargs["encoder_outputs"][0]
        if room.padded is None or not room.padded.is_of(layers, states):
            room.padded = Padded(layers, states, capacity_for(states.shape[1], _SHORTEST_ENCODING))
        return room.padded


def cache_in(values: Mapping[str, Any]) -> Any:
    return next((value for value in values.values() if isinstance(value, Cache)), None)


def _own_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _has_empty_row(mask: Any) -> bool:
    """Where a mask is added to the scores, such a row attends to all keys, the spare ones too."""
    return isinstance(mask, Tensor) and not mask.any(-1).all()


def _widened(mask: Tensor, width: int) -> Tensor:
    """A recurrent layer takes the last column for its token's. The causal mask hides it."""
    wide = pad(mask, (0, width - mask.shape[1]))
    wide[:, -1] = mask[:, -1]
    return wide


@contextlib.contextmanager
def _having(cache: Any, layers: list[Any]) -> Iterator[None]:
    before, cache.layers = cache.layers, layers
    try:
        yield
    finally:
        cache.layers = before
