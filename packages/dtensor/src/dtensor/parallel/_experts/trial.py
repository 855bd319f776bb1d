"""Trying that a module's result is the weighted sum of what each expert makes of each token alone.

That is all that splitting its experts and tokens assumes. The values are made up, and the same on
all ranks, so all reach one verdict with no communication.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._rng.generators import default_generator
from dtensor._torch import (
    unobserved,
    version_of,
    without_function_modes,
)
from dtensor.parallel._experts.calls import ExpertCall, standing_in
from dtensor.parallel._experts.window import Window

_TOLERANCE = 1 / 16  # Of the largest value. A module may compute in bfloat16, whatever it is given.
_PERIOD = 1009


def try_experts(
    module: nn.Module, call: ExpertCall, parameters: Mapping[str, Any], device: torch.device
) -> None:
    """Raise unless `call` may be split by expert and by token. The stacks are `Window`s."""
    casts = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
    with (
        without_function_modes(),
        unobserved(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, casts[1], enabled=casts[0]),
        refusing_draws(module, device),
    ):
        values: dict[str, Tensor | Window] = {}
        for name, like in parameters.items():
            if isinstance(like, Window):
                made = _made_up((1, *like.shape[1:]), like.dtype, device)
                values[name] = Window(name, made.div_(math.sqrt(like.shape[-1])), 0, call.experts)
            else:
                values[name] = _made_up(like.shape, like.dtype, device)
        buffers = {
            name: torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
            for name, tensor in module.named_buffers()
        }
        with standing_in(module, values | buffers):
            fault = _fault(call, device)
            for name, buffer in module.named_buffers():
                if buffer is not buffers.get(name) or version_of(buffer):
                    fault = f"writes to its buffer {name!r}"
    if fault is not None:
        raise _refusal(module, fault)


def _made_up(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    pattern = torch.arange(_PERIOD, dtype=torch.float32, device=device).square().sin().to(dtype)
    count = math.prod(shape)
    return pattern.repeat(count // _PERIOD + 1)[:count].view(shape)


def _fault(call: ExpertCall, device: torch.device) -> str | None:
    given = call.given(call.form.tokens)
    tokens = _made_up((4, given.shape[1]), given.dtype, device)[1:]
    ids = torch.zeros(3, 1, dtype=torch.int64, device=device)
    ids[2] = call.experts - 1  # It is another rank's, if there can be one.
    if call.form.weights is None:
        together = call.run(tokens.clone(), ids, None)
        if not together.isfinite().all():
            return "is not finite for an expert whose weights are zero"
        alone = [call.run(token[None].clone(), ids[:1], None) for token in tokens[:2]]
        return None if _is_near(together[:2], torch.cat(alone)) else "mixes its tokens"
    given = call.given(call.form.weights)
    choices = given.shape[1]
    weights = torch.tensor([[0.25], [-3], [0]], dtype=given.dtype, device=device)
    together = call.run(tokens.clone(), ids.repeat(1, choices), weights.repeat(1, choices))
    try:
        one = weights.new_ones(1, 1)
        alone = [call.run(token[None].clone(), ids[:1], one) for token in tokens]
    except (RuntimeError, IndexError, ValueError) as error:
        return f"fails on a token with one expert ({error})"
    if all(map(_is_near, together, torch.cat(alone) * weights * choices)):
        return None
    return "is not the weighted sum of its experts' results for each token"


def _is_near(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())


@contextlib.contextmanager
def refusing_draws(module: nn.Module, device: torch.device) -> Iterator[None]:
    """A rank would draw for its own tokens only, and so get other numbers than one device does."""
    generator = default_generator(device)
    state = generator.get_state()
    yield
    if not torch.equal(state, generator.get_state()):
        generator.set_state(state)
        raise _refusal(module, "draws random numbers, as dropout does")


def _refusal(module: nn.Module, fault: str) -> ShardingError:
    return ShardingError(
        f"The forward of {type(module).__name__} {fault}, so no rank can run a part of its experts "
        "or tokens. Move that step out of the module, or use ExpertParallel(hidden=True) with "
        "replicated tokens."
    )
