"""Notices a generator whose state the function sets, which takes no operator."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from proxy_trace._errors import user_line
from proxy_trace._graph.operators import draws_numbers
from proxy_trace._torch import generator_key
from subclass_core._internals import Operator, unrecorded

_WAY_OUT = (
    "That takes no operator, so a replay would draw other numbers. Make and seed the generator "
    "before the call."
)


class Draws:
    """Follows the state of each generator from one random operator to the next."""

    def __init__(self, generators: Iterable[torch.Generator], *, fake: bool, seeds: bool) -> None:
        """`seeds` says that the function's code calls `manual_seed` somewhere."""
        self._generators = {generator_key(each): each for each in generators}
        self._states = self._read()
        self._fake, self._seeds = fake, seeds
        self._refusal: str | None = None

    @contextmanager
    def around(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """Surround an operator that may draw."""
        moved = self._moved()
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        drawing = (given or [torch.default_generator]) if draws_numbers(op, args, kwargs) else []
        if any(generator_key(each) not in self._generators for each in drawing):
            self._refuse(f"makes the generator that it uses at {user_line()}")
        elif drawing and (moved or (self._seeds and any(map(_is_just_seeded, drawing)))):
            self._refuse(f"sets a generator's state before the draw at {user_line()}")
        yield
        if self._fake:  # Or a state that is saved before the draw and set after it would not show.
            with unrecorded():
                for each in drawing:
                    torch.rand(1, generator=each, device=each.device)
        self._states |= {key: state for key, state in self._read().items() if key not in moved}

    def refusal(self) -> str | None:
        """Call it when the function has returned."""
        if self._moved():
            self._refuse("sets a generator's state")
        return self._refusal

    def _refuse(self, what: str) -> None:
        self._refusal = self._refusal or f"The function {what}.\n{_WAY_OUT}"

    def _read(self) -> dict[int, torch.Tensor]:
        with unrecorded():
            return {key: each.get_state() for key, each in self._generators.items()}

    def _moved(self) -> set[int]:
        with unrecorded():
            return {key for key, now in self._read().items() if not now.equal(self._states[key])}


def _is_just_seeded(generator: torch.Generator) -> bool:
    """Seeding leaves no mark on a generator that was given the same seed just before the trace."""
    with unrecorded():
        seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return torch.equal(seeded.get_state(), generator.get_state())
