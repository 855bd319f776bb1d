"""Tries a model's decoding step with room in its cache and without, before it is captured.

A model may take a position from the width of its mask or of its keys.
"""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, final

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dtensor._planning.call import map_nested
from dtensor.huggingface._decoding import Decoding, Step, cache_in, say_eager
from dtensor.huggingface._meshes import whole_tensor
from dtensor.huggingface._plans import example_for
from funcol import CollectiveError

_OVER_KEYS = {
    *(functional.scaled_dot_product_attention, functional.softmax, torch.softmax, Tensor.softmax),
    *(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.baddbmm, Tensor.baddbmm),
}
_LARGEST_WIDENED = 2**23  # Elements. A larger operand is a weight.


def capture_decoding(model: Any, example: Mapping[str, Any] | None) -> None:
    """All ranks call it, once the model has its weights."""
    decoding = Decoding(model)
    try:
        with torch.no_grad(), _WideAttention():
            decoding.forms = _sound_forms(decoding, example)
    except CollectiveError:
        raise
    except Exception as error:  # Whatever a model makes of a cache that it has never met.
        say_eager(model, error)
    else:
        model.forward = decoding


@final
class _WideAttention(TorchFunctionMode):
    """Masked keys change the order of attention's sums. What a deep model makes of that rounding
    can be as large as a fault, and in float64 none of it is left.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in args if isinstance(x, Tensor)] if func in _OVER_KEYS else []
        if not tensors or not all(map(_is_activation, tensors)):
            return func(*args, **kwargs)
        args, kwargs = map_nested(_wide, (args, dict(kwargs)))
        dtype = kwargs.pop("dtype", None) or tensors[0].dtype
        return func(*args, **kwargs).to(dtype)


def _is_activation(tensor: Tensor) -> bool:
    return tensor.numel() <= _LARGEST_WIDENED and not (
        tensor.is_complex() or tensor.dtype == torch.int64
    )


def _wide(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _sound_forms(decoding: Decoding, example: Mapping[str, Any] | None) -> set[bool]:
    model, prefix = decoding.model, decoding.prefix
    if not model.can_generate():
        raise NotImplementedError("it generates no tokens")
    tokens = torch.arange(3, 11, device=model.device).view(2, 4)
    mask, masked = (tokens != 7).long(), f"{prefix}attention_mask"
    common = {"use_cache": True, "return_dict": True} | (
        _encoded(model, tokens, example) if prefix else {}
    )
    output = model(**common, **{f"{prefix}input_ids": tokens[:, :3], masked: mask[:, :3]})
    if (cache := cache_in(output)) is None:
        raise NotImplementedError("it returns no cache of Transformers' classes")
    name = next(name for name, value in output.items() if value is cache)
    step = common | {f"{prefix}input_ids": tokens[:, 3:]}
    if decoding.room_for(copy.deepcopy(cache)).places:
        step[masked] = mask
        # A short trial does not show a window that is counted from the last key.
        if not model._can_compile_fullgraph:
            raise NotImplementedError("Transformers does not support a static cache for it")
    positions = {f"{prefix}position_ids": mask.sum(1, keepdim=True) - 1}
    forms, takes = set[bool](), inspect.signature(model.forward).parameters
    for form in (positions, {}) if positions.keys() <= takes.keys() else ({},):
        expected = model(**step | form | {name: copy.deepcopy(cache)}).logits
        room = decoding.room_for(other := copy.deepcopy(cache))
        try:
            found = decoding.run(Step(model), other, room, (), step | form | {name: other}).logits
            _require_close(found, expected)
        except CollectiveError:
            raise
        except Exception:
            if not forms:  # The first is that of `generate`.
                raise
        else:
            forms.add(bool(form))
    return forms


def _encoded(model: Any, tokens: Tensor, example: Mapping[str, Any] | None) -> dict[str, Any]:
    name = model.main_input_name
    source = tokens if name == "input_ids" else (example or example_for(model))[name][:1]
    source = source.to(model.device).expand(len(tokens), *source.shape[1:])
    return {"encoder_outputs": model.get_encoder()(source)}


def _require_close(found: Tensor, expected: Tensor) -> None:
    share = torch.finfo(expected.dtype).eps ** 0.5
    found, expected = (whole_tensor(x).float() for x in (found, expected))
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    if found.shape != expected.shape or not (found - expected).norm() <= share * spread:
        raise NotImplementedError("a cache with room to spare changes its results")
