"""Random programs give the plain answer, whatever the process has run before.

Each program runs in several settings, one after another on the same ranks, so that its calls meet
what the caches kept of similar ones. `nox -s sanitizers-dtensor` runs it under AddressSanitizer.
"""

import functools
import re

import pytest
import torch
from oracle import assert_same, noting, on_mesh
from programs import VariedProgram, run
from repeats import difference, later_difference, state_of, wait_for_all_ranks

import funcol

# PyTorch warns of some of what the programs do, such as reading a number that has a gradient.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AS_ON_ONE_DEVICE = ("requires_grad", "is_inference", "first alias", "strides")

QUICK = [((2,), range(8)), ((3,), range(8, 11)), ((2, 2), range(11, 14))]
MORE = [
    (mesh_shape, range(start, start + 5))
    for start, mesh_shape in zip(range(100, 220, 5), [(2,), (3,), (2,), (2, 2)] * 6, strict=True)
]


def cases(pairs, *marks):
    return [
        pytest.param(shape, seeds, id=f"{'x'.join(map(str, shape))}-from{seeds[0]}", marks=marks)
        for shape, seeds in pairs
    ]


@pytest.fixture(autouse=True)
def _default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


def outcome(program, setting, *where):
    """What the program has named, with what became of it, and the errors of its lines."""
    names, errors, born = program.names(setting, *where), {}, {}

    def attempt(title, action):
        try:
            action()
        except funcol.CollectiveError:
            raise
        except Exception as error:
            errors[f"the error of {title}"] = error
        # Some of PyTorch's kernels write to their result before they return it.
        for name, x in names.items():
            if name not in born and isinstance(x, torch.Tensor) and not x.is_inference():
                born[name] = x._version

    def differentiate():
        terms = [x.sum() for n, x in names.items() if n[0] == "t" and x.requires_grad]
        if terms:
            sum(terms).backward()

    attempt("the first line", lambda: run(program.lines[0], names))
    with getattr(torch, setting.mode)(), torch.autocast("cpu", enabled=setting.autocast):
        for line in program.lines[1:]:
            attempt(f"`{line}`", functools.partial(run, line, names))
    attempt("the backward pass", differentiate)
    made = {name: x for name, x in names.items() if re.fullmatch(r"[tru]\d+", name)}
    leaves = {n: x for n, x in made.items() if n[0] == "u" and x.is_leaf}
    made |= {f"{name}.is_written": names[name]._version > born[name] for name in born}
    return made | {f"{name}.grad": x.grad for name, x in leaves.items()}, errors


def state(made, errors):
    return state_of(made | errors)


def check_setting(program, setting, mesh):
    wait_for_all_ranks()  # The default dtype is the process's.
    torch.set_default_dtype(setting.default_dtype)
    on_ranks = functools.partial(outcome, program, setting, mesh, {})
    expected, refusals = outcome(program, setting)
    actual, errors = on_ranks()
    first = state(actual, errors)
    assert errors.keys() == refusals.keys(), f"{errors} here, {refusals} on plain tensors"
    for title, error in errors.items():
        assert isinstance(error, type(refusals[title])), title
    for name, wanted in expected.items():
        with noting(f"In {name}"):
            if isinstance(wanted, float):
                assert actual[name] == pytest.approx(wanted, nan_ok=True)
            else:
                assert_same(actual[name], wanted)
    made = [name for name in expected if "." not in name]
    plain = state_of({name: expected[name] for name in made})
    found = later_difference(first, lambda: state(*on_ranks()))
    found = found or difference({name: first[name] for name in made}, plain, AS_ON_ONE_DEVICE)
    assert not found, found


@pytest.mark.parametrize(
    ("mesh_shape", "seeds"), cases(QUICK) + cases(MORE, pytest.mark.exhaustive)
)
def test_a_program_gives_the_plain_answer_in_every_setting(mesh_shape, seeds):
    programs = [VariedProgram(seed, mesh_shape) for seed in seeds]

    def rank(mesh):
        for program in programs:
            for setting in program.settings:
                with noting(f"{program}\n# {setting}"):
                    check_setting(program, setting, mesh)

    on_mesh(rank, mesh_shape)
