"""The `forward` of a model with `capture=True`: a step of one token is captured, the rest eager."""

import contextlib
import copy
import inspect
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import Cache

from dtensor._api.capture import capture
from dtensor._errors import CaptureWarning
from dtensor._tensor import DTensor
from dtensor.huggingface._plans import example_for
from dtensor.huggingface._rooms import Padded, Room, StandIn, capacity_for
from funcol import CollectiveError

_SHORTEST_ENCODING = 64
_ATTENTION = ("sdpa", "eager")  # The others look for the tokens in their masks.


def capture_decoding(model: Any, example: Mapping[str, Any] | None) -> None:
    """All ranks call it, once the model has its weights."""
    decoding = Decoding(model)
    try:
        decoding.forms = _sound_forms(decoding, example)
    except CollectiveError:
        raise
    except Exception as error:  # Whatever a model makes of a cache that it has never met.
        _say_eager(model, error)
    else:
        model.forward = decoding


def _say_eager(model: Any, error: Exception) -> None:
    reason = str(error).strip().partition("\n")[0].removesuffix(".")
    warnings.warn(f"{type(model).__name__} decodes eagerly: {reason}.", CaptureWarning, 4)


@final
class _Step:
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
        self.model, self.forms, self.captured = model, {True, False}, capture(_Step(model))
        self.prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._has_warned = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`generate` reads its signature."""
        return types.MethodType(type(self.model).forward, self.model)

    @property
    def counts(self) -> Any:
        return self.captured.counts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = None if is_dynamo_compiling() else _cache_in(kwargs)
        if cache is None or not self._is_step(cache, args, kwargs):
            return self.__wrapped__(*args, **kwargs)
        try:
            room = Room.of(_own_part(cache).layers)
        except NotImplementedError as error:
            if not self._has_warned:
                self._has_warned = True
                _say_eager(self.model, error)
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.captured, cache, room, args, kwargs)

    def _is_step(self, cache: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        model, prefix, own = self.model, self.prefix, _own_part(cache)
        tokens = args[0] if args and not prefix else kwargs.get(f"{prefix}input_ids")
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.shape[1] != 1:
            return False
        if torch.is_grad_enabled() or model.training or len(args) > (not prefix) or own.offloading:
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
        return bool(own.layers) and all(map(_has_begun, own.layers))

    def run(
        self, step: Callable[..., Any], cache: Any, room: Room, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """`step`, with the cache and the masks at sizes that stay the same for many tokens."""
        name, own = f"{self.prefix}attention_mask", _own_part(cache)
        tokens, mask = args[0] if args else kwargs[f"{self.prefix}input_ids"], kwargs.get(name)
        is_plain = isinstance(mask, Tensor) and mask.ndim == 2
        if room.places and mask is None:
            kwargs = kwargs | {name: tokens.new_ones(len(tokens), room.capacity)}
        elif is_plain and (not room.places or mask.shape[1] == room.length + 1):
            kwargs = kwargs | {
                name: _widened(mask, max(room.capacity, capacity_for(mask.shape[1] - 1)))
            }
        elif room.places:
            return self.__wrapped__(*args, **kwargs)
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
        if self.model.main_input_name != "input_ids":
            return None
        layers, states = cache.cross_attention_cache.layers, kwargs["encoder_outputs"][0]
        if room.padded is None or not room.padded.is_of(layers, states):
            room.padded = Padded(layers, states, capacity_for(states.shape[1], _SHORTEST_ENCODING))
        return room.padded


def _cache_in(values: Mapping[str, Any]) -> Any:
    return next((value for value in values.values() if isinstance(value, Cache)), None)


def _own_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _has_begun(layer: Any) -> bool:
    """A prompt of one token is no step: it makes the cache's tensors."""
    return bool(getattr(layer, "is_initialized", True))


def _widened(mask: Tensor, width: int) -> Tensor:
    """The causal mask hides the new columns. A recurrent layer takes the last one for its token's."""
    return torch.cat([mask, mask[:, -1:].expand(-1, width - mask.shape[1])], 1)


@contextlib.contextmanager
def _having(cache: Any, layers: list[Any]) -> Iterator[None]:
    before, cache.layers = cache.layers, layers
    try:
        yield
    finally:
        cache.layers = before


@torch.no_grad()
def _sound_forms(decoding: Decoding, example: Mapping[str, Any] | None) -> set[bool]:
    """Try a step with room and without. A model may take a position from a mask's width."""
    model, prefix = decoding.model, decoding.prefix
    if not model.can_generate():
        raise NotImplementedError("it generates no tokens")
    tokens = torch.arange(3, 11, device=model.device).view(2, 4)
    mask = (tokens != 7).long()
    given = {f"{prefix}input_ids": tokens[:, :3], f"{prefix}attention_mask": mask[:, :3]}
    step = {f"{prefix}input_ids": tokens[:, 3:], f"{prefix}attention_mask": mask, "use_cache": True}
    if prefix:
        inputs = {"input_ids": tokens} if model.main_input_name == "input_ids" else None
        inputs = inputs or example or example_for(model)
        source = inputs[model.main_input_name][:1].to(model.device)
        encoded = model.get_encoder()(source.expand(2, *source.shape[1:]))
        given["encoder_outputs"] = step["encoder_outputs"] = encoded
    output = model(**given, use_cache=True)
    if (cache := _cache_in(output)) is None:
        raise NotImplementedError("it returns no cache of Transformers' classes")
    name = next(name for name, value in output.items() if value is cache)
    positions = {f"{prefix}position_ids": mask.sum(1, keepdim=True) - 1}
    forms, takes = set(), inspect.signature(model.forward).parameters
    for form in (positions, {}) if positions.keys() <= takes.keys() else ({},):
        expected = model(**step | form | {name: copy.deepcopy(cache)}).logits
        room = Room.of(_own_part(other := copy.deepcopy(cache)).layers)
        try:
            found = decoding.run(_Step(model), other, room, (), step | form | {name: other}).logits
            _require_close(found, expected)
        except CollectiveError:
            raise
        except Exception:
            if not forms:  # The first is that of `generate`.
                raise
        else:
            forms.add(bool(form))
    return forms


def _require_close(found: Tensor, expected: Tensor) -> None:
    found, expected = (x.full_tensor() if isinstance(x, DTensor) else x for x in (found, expected))
    share = torch.finfo(expected.dtype).eps ** 0.5
    spread = (expected.float() - expected.float().mean(-1, keepdim=True)).norm()
    if found.shape != expected.shape or not (found - expected).float().norm() <= share * spread:
        raise NotImplementedError("a cache with room to spare changes its results")
