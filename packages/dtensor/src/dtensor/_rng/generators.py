"""Keeping the generators of a mesh's ranks in one state."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

import funcol
from dtensor._layout.mesh import DeviceMesh
from dtensor._moves.control import Control
from dtensor._moves.runs import Run, run_of
from dtensor._torch import assert_on_device, unrecorded

_SEED_AND_OFFSET = 16  # The bytes of an accelerator's generator state.
_OFFSET_STEP = 4  # The numbers that Philox makes at once.


class Condition(NamedTuple):
    """What an operator asks of its operands' values, of which a rank sees only some."""

    holds: Tensor
    """Booleans, for this rank's elements."""
    message: str
    is_asserted: bool = True
    """Whether an accelerator's kernel asserts it there, as opposed to having the host read it."""


def default_generator(device: torch.device) -> Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    generator: Generator = module.default_generators[index]
    return generator


def adopt(
    mesh: DeviceMesh, given: Generator | None, local: Tensor, condition: Condition | None = None
) -> Generator | None:
    """The generator that draws for `local`, if it has values, in the state of the first rank's.

    A rank outside the mesh need not make the call, so it takes no part. The verdict on
    `condition` travels with the state, so that all ranks raise or none does.
    """
    run, device = run_of(local), local.device
    generator = (given or default_generator(device)) if run.has_values else None
    if mesh.get_coordinate() is None or not (run.has_values or run is Run.PREDICTED):
        return generator
    with unrecorded():
        if condition is not None and condition.is_asserted and not (local.is_cpu or local.is_meta):
            if run.has_values:
                assert_on_device(condition.holds.all(), condition.message)
            condition = None
        failed = run.has_values and condition is not None and not condition.holds.all()
        if len(mesh.ranks) > 1:
            control = Control("generator state", mesh.ranks, run)
            state = _blank_state(mesh) if generator is None else generator.get_state()
            if condition is None:
                message = control.send("broadcast", state)
            else:
                if funcol.get_rank() != mesh.ranks[0]:
                    state.zero_()
                own = torch.cat([state, state.new_full((1,), failed)])
                message = control.send("all_reduce", own)
                failed = bool(message[-1])
            if generator is not None:
                generator.set_state(message[: len(state)].clone())
    if condition is not None and failed:
        raise RuntimeError(condition.message)
    return generator


def _blank_state(mesh: DeviceMesh) -> Tensor:
    """For a prediction, which may lack the mesh's device."""
    length = len(torch.get_rng_state()) if mesh.device_type == "cpu" else _SEED_AND_OFFSET
    return torch.zeros(length, dtype=torch.uint8)


def fresh_seed(generator: Generator) -> int:
    if generator.device.type != "cpu":  # The host knows its state, but would wait for a number.
        generator.set_offset(offset := generator.get_offset() + _OFFSET_STEP)
        return hash((generator.initial_seed(), offset)) % 2**62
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
