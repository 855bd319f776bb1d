"""Keeping the generators of a mesh's ranks in one state."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

import funcol
from dtensor._layout.mesh import DeviceMesh
from dtensor._moves.control import Control
from dtensor._moves.runs import Run
from dtensor._torch import unrecorded

_SEED_AND_OFFSET = 16  # The bytes of an accelerator's generator state.


class Condition(NamedTuple):
    """What an operator asks of its operands' values, of which a rank sees only some."""

    holds: Tensor
    """Booleans, for this rank's elements."""
    message: str


def default_generator(device: torch.device) -> Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    generator: Generator = module.default_generators[index]
    return generator


def adopt(
    mesh: DeviceMesh, generator: Generator, device: torch.device, condition: Condition | None = None
) -> None:
    """Give `generator` the state that it has on the first rank of `mesh`.

    A rank outside the mesh need not make the call, so it takes no part. The verdict on
    `condition` travels with the state, so that all ranks raise or none does.
    """
    if mesh.get_coordinate() is None:
        return
    with unrecorded():
        failed = None if condition is None else not condition.holds.all()
        if len(mesh.ranks) > 1:
            state, failed = _first_state(mesh, device, Run.REAL, generator.get_state(), failed)
            generator.set_state(state.clone())
    if condition is not None and failed:
        raise RuntimeError(condition.message)


def foresee_adoption(mesh: DeviceMesh, condition: Condition | None = None) -> None:
    """In a prediction, which may lack the mesh's device: announce what `adopt` would send."""
    if len(mesh.ranks) > 1 and mesh.get_coordinate() is not None:
        with unrecorded():
            length = len(torch.get_rng_state()) if mesh.device_type == "cpu" else _SEED_AND_OFFSET
            state = torch.zeros(length, dtype=torch.uint8)
            _first_state(mesh, state.device, Run.PREDICTED, state, False if condition else None)


def _first_state(
    mesh: DeviceMesh, device: torch.device, run: Run, state: Tensor, failed: bool | None
) -> tuple[Tensor, bool]:
    """The first rank's `state`, and whether any rank has `failed`, unless that is None."""
    control = Control("generator state", mesh.ranks, device, run)
    if failed is None:
        return control.send("broadcast", state), False
    if funcol.get_rank() != mesh.ranks[0]:
        state.zero_()
    message = control.send("all_reduce", torch.cat([state, state.new_full((1,), failed)]))
    return message[:-1], bool(message[-1])


def fresh_seed(generator: Generator) -> int:
    with unrecorded():
        return int(torch.randint(2**62, (), generator=generator, device=generator.device))


@contextlib.contextmanager
def reseeded(generator: Generator, seed: int) -> Iterator[None]:
    """Draw from `seed` for a while, then go on from where `generator` was."""
    with unrecorded():
        state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
