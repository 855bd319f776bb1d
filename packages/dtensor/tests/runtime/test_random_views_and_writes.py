"""Random chains of views and writes leave every alias as they leave a plain tensor's."""

import random

import pytest
import torch
from oracle import assert_same, noting, on_mesh, place, thinned
from programs import Program, run

CASES = [
    pytest.param((2,), torch.float64, range(60), id="2"),
    pytest.param((3,), torch.float64, range(100, 130), id="3"),
    pytest.param((2, 2), torch.float64, range(200, 230), id="2x2"),
    pytest.param((2,), torch.complex128, range(300, 340), id="complex"),
]


def inputs_of(program, mesh, requires_grad=False):
    plain = {n: x.clone().requires_grad_(requires_grad) for n, (x, _) in program.inputs.items()}
    return plain, {n: place(plain[n], mesh, where) for n, (_, where) in program.inputs.items()}


def run_both(program, plain, placed):
    # A read refreshes a view, so reading them all after each line would hide a stale one.
    choose = random.Random(0).choice
    for line in program.lines:
        with noting(f"At {line}"):
            run(line, plain)
            run(line, placed)
            name = choose(list(plain))
            assert_same(placed[name], plain[name], exact=True)
    for name in plain:
        with noting(f"In {name}"):
            assert_same(placed[name], plain[name], exact=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("mesh_shape", "dtype", "seeds"), CASES)
def test_no_write_is_lost(mesh_shape, dtype, seeds, mode):
    programs = [Program(seed, mesh_shape, dtype=dtype) for seed in thinned(seeds)]

    def rank(mesh):
        for program in programs:
            with noting(str(program)), mode():
                run_both(program, *inputs_of(program, mesh))

    on_mesh(rank, mesh_shape)


@pytest.mark.parametrize(("mesh_shape", "dtype", "seeds"), CASES)
def test_gradients_follow_the_writes(mesh_shape, dtype, seeds):
    programs = [
        Program(seed, mesh_shape, dtype=dtype, differentiable=True) for seed in thinned(seeds)
    ]

    def gradients(program, leaves):
        names = leaves | {"t0": leaves["t0"].clone()}
        for line in program.lines:
            run(line, names)
        loss = sum((x * x).sum().real for x in names.values())
        return loss, *torch.autograd.grad(loss, list(leaves.values()))

    def rank(mesh):
        for program in programs:
            with noting(str(program)):
                plain, placed = inputs_of(program, mesh, requires_grad=True)
                try:
                    expected = gradients(program, plain)
                except RuntimeError as error:  # Autograd forbids some writes, and must here too.
                    with pytest.raises(RuntimeError, match=str(error)[:6]):
                        gradients(program, placed)
                else:
                    assert_same(gradients(program, placed), expected)

    on_mesh(rank, mesh_shape)
