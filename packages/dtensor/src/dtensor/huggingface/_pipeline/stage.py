"""One stage of an unchanged model: its own `forward`, entered and left at a block's result."""

import contextlib
from collections.abc import Iterator
from typing import Any, final

import torch
from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._moves.control import digest
from dtensor._planning.call import flattened, map_nested
from dtensor._rng.generators import default_generator, reseeded
from dtensor._torch import children_of, unrecorded
from dtensor.huggingface._pipeline.balancing import SWITCH
from dtensor.huggingface._pipeline.cutting import Cut

_entered: list["Stage"] = []  # Not of a thread: an accelerator's backward pass has another.


def refuse_a_part(module: nn.Module, args: Any) -> None:
    """A hook before a module's call. It refers to no model, so that the module can be copied."""
    if not _entered:
        raise ShardingError(
            f"{type(module).__name__} is part of a pipeline, and only some ranks have its weights. "
            "Call the whole model, or use a mesh without 'pp'."
        )


class _Left(BaseException):
    """It ends the model's `forward` once a stage before the last has all that it needs."""


class Stage(nn.Module):
    """The root for `fully_shard`, since the model's own call runs the whole pipeline."""

    def __init__(self, model: nn.Module, cut: Cut, index: int, device_type: str) -> None:
        super().__init__()
        self.model, self.cut, self.index, self.device_type = model, cut, index, device_type
        self.is_last = index == len(cut.blocks) - 1
        self.has_drawn = False
        self._received: list[Tensor] = []
        self._sent: list[Tensor] = []
        self._routers: list[Tensor] | None = None
        self._seed = self._fresh = 0

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put a gate in the place of each block. The default generators are then put back."""
        blocks = children_of(self.model.get_submodule(self.cut.path))
        before = dict(blocks)
        blocks.update({key: _Gate(self, at, before[key]) for at, key in enumerate(before)})
        self.has_drawn = False
        _entered.append(self)
        with contextlib.ExitStack() as stack:
            stack.callback(blocks.update, before)
            stack.callback(_entered.remove, self)
            for generator in self.generators():
                stack.enter_context(reseeded(generator, 0))
            yield

    def generators(self) -> list[torch.Generator]:
        kinds = dict.fromkeys(("cpu", self.device_type))
        return [default_generator(torch.device(kind)) for kind in kinds]

    def forward(
        self, received: Tensor | None, seed: int, inputs: dict[str, Any], routes: bool
    ) -> tuple[Any, list[Tensor] | None]:
        """What goes on to the next stage, or the model's output; and its routers' scores."""
        self._received, self._seed = [] if received is None else [received], seed
        self._sent, self._routers = [], [] if routes else None
        self._reseed(-1)
        with contextlib.ExitStack() as stack, contextlib.suppress(_Left):
            if routes:
                base: Any = self.model.base_model
                stack.enter_context(base.register_forward_pre_hook(_asking, with_kwargs=True))
                stack.enter_context(base.register_forward_hook(self._take_routers))
            output = type(self.model).forward(self.model, **inputs)
        self._reseed(None)
        sent, routers, self._sent, self._routers = self._sent, self._routers, [], None
        if self._received or not (sent or self.is_last):
            raise ShardingError(
                f"{type(self.model).__name__} has skipped a block at which it is cut into stages. "
                "Set its layerdrop to 0."
            )
        return output if self.is_last else sent[0], routers

    def _take_routers(self, base: nn.Module, args: Any, output: Any) -> Any:
        assert self._routers is not None, "the hook is there only while they are wanted"
        self._routers += [x for x in output.router_logits or () if x is not None]
        if not self.is_last:
            raise _Left
        return type(output)(**{name: x for name, x in output.items() if name != "router_logits"})

    def _reseed(self, block: int | None) -> None:
        """Each block has random numbers of its own, so that they do not depend on the cut."""
        generators = self.generators()
        if block != -1 and not self.has_drawn:
            self.has_drawn = self._fresh != state_of(generators)
        if block is not None:
            for generator in generators:
                generator.manual_seed(hash((self._seed, block + 1)) % 2**63)
            self._fresh = state_of(generators)

    def through(self, at: int, block: nn.Module, args: Any, kwargs: Any) -> Any:
        own = self.cut.blocks[self.index]
        if at in own:
            self._reseed(at)
            result = block(*args, **kwargs)
            if at == own[-1] and not self.is_last:
                self._sent.append(_first_tensor(result))
                if self._routers is None:
                    raise _Left
            return result
        hidden = self._received.pop() if at == own[0] - 1 else _first_tensor((args, kwargs))
        self._reseed(at)
        return map_nested(lambda is_it: hidden if is_it else None, self.cut.handovers[at].form)


def _asking(base: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {SWITCH: True}


def state_of(generators: list[torch.Generator]) -> int:
    with unrecorded():
        return digest((), [generator.get_state() for generator in generators])


def _first_tensor(values: Any) -> Tensor:
    return next(value for value in flattened(values) if isinstance(value, Tensor))


@final
class _Gate(nn.Module):
    """It has a block's attributes, but holds the block as a module only on the block's stage."""

    def __init__(self, stage: Stage, at: int, block: nn.Module) -> None:
        super().__init__()
        vars(self)["_place"] = stage, at, block
        if at in stage.cut.blocks[stage.index]:
            self.add_module("_block", block)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_place"][2], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stage, at, block = vars(self)["_place"]
        return stage.through(at, block, args, kwargs)
