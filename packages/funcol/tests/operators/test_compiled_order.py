"""Compiled ranks make the collectives that eager ranks make, whatever else their graphs hold."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import funcol
from funcol._world.groups import Group

GROUP = (0, 1)


def total(x):
    return funcol.wait_tensor(funcol.all_reduce(x, "sum", GROUP))


def unused_on_one_rank(x, w, first):
    spare = total(x.detach() * 3)
    result = total(x * w)
    last = total(x.detach() * 5)
    return result + spare * last if first else result


def equal_on_one_rank(x, w, first):
    return total(x).sin() * total(x if first else x * 2).cos() * w


def used_in_another_order(x, w, first):
    a, b, c = total(x.exp()), total(w), total(x * w)
    return (a.sin() @ x + b) @ c if first else (c.sin() @ x + b) @ a


def input_is_saved_on_one_rank(x, w, first):
    return total(x) + (x * w if first else x + w)


def backward_needs_no_gradient(x, w, first):
    # The formula of "max" makes two collectives of saved tensors.
    return funcol.wait_tensor(funcol.all_reduce(x if first else x.sin(), "max", GROUP)) * w


def _block(x, w, first):
    a, b = total(x * 2), total(w * 3)
    return a.sin() + b if first else a + b.sin()


def checkpointed(x, w, first):
    return checkpoint(_block, x, w, first, use_reentrant=False) * x


def _recompute_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE)


def checkpointed_by_policy(x, w, first):
    return checkpoint(_block, x, w, first, use_reentrant=False, context_fn=_recompute_everything)


def constant_on_one_rank(x, w, first):
    return x * w * total(torch.tensor(2.0, dtype=x.dtype) if first else x.detach().sum())


PROGRAMS = [
    unused_on_one_rank,
    equal_on_one_rank,
    used_in_another_order,
    input_is_saved_on_one_rank,
    backward_needs_no_gradient,
    checkpointed,
    checkpointed_by_policy,
    constant_on_one_rank,
]


def all_programs(x, w, first):
    return sum(program(x + n / 8, w - n / 8, first) for n, program in enumerate(PROGRAMS))


@contextlib.contextmanager
def noting_inputs():
    """Note what each collective is given, which tells calls of one shape apart."""
    sent, name = [], "run" if funcol.native_funcol_enabled() else "start"
    original = getattr(Group, name)

    def note(group, request, tensor):
        sent.append(tensor.detach().clone())
        return original(group, request, tensor)

    with mock.patch.object(Group, name, note):
        yield sent


def outcome(function, training):
    rank = funcol.get_rank()
    x = (torch.arange(9.0).view(3, 3) / 9 + rank).double().requires_grad_(training)
    w = (torch.arange(9.0).view(3, 3).t() / 7 - rank).double().requires_grad_(training)
    with noting_inputs() as forward:
        result = function(x, w, rank == 0)
    with noting_inputs() as backward:
        gradients = torch.autograd.grad(result.square().sum(), (x, w)) if training else ()
    return result.detach(), gradients, forward, backward


def compiled_and_plain(program, compiler, training, cache, budget=1.0):
    with warnings.catch_warnings(), mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        warnings.simplefilter("ignore", DeprecationWarning)  # Inductor's own imports raise some.
        torch.compiler.reset()
        options = {"cpp.vec_isa_ok": False} if compiler == "inductor" else None
        compiled = torch.compile(program, backend=compiler, fullgraph=True, options=options)
        with torch._functorch.config.patch(activation_memory_budget=budget):
            got = outcome(compiled, training)

    def directly(function, *args, **options):
        return function(*args)

    # Under a mode every call is an operator, as in a graph, so `noting_inputs` sees them all.
    with mock.patch(f"{__name__}.checkpoint", directly), torch.device("cpu"):
        return got, outcome(program, training)


@pytest.fixture
def cache(tmp_path_factory):
    return str(tmp_path_factory.getbasetemp() / "compiler_cache")


@pytest.mark.parametrize("program", PROGRAMS)
def test_no_collective_is_dropped_merged_moved_or_repeated(run_native, program, cache):
    for got, expected in run_native(2, compiled_and_plain, program, "aot_eager", True, cache):
        assert expected[2]
        torch.testing.assert_close(got, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("backend", "training"), [("legacy", True), ("native", False)])
def test_inductor_keeps_the_sequence(run_on, backend, training, cache):
    arguments = (all_programs, "inductor", training, cache)
    for got, expected in run_on(backend, 2, compiled_and_plain, *arguments):
        torch.testing.assert_close(got, expected)


def test_a_memory_budget_recomputes_no_collective(run_legacy, cache):
    arguments = (used_in_another_order, "aot_eager", True, cache, 0.1)
    for got, expected in run_legacy(2, compiled_and_plain, *arguments):
        torch.testing.assert_close(got, expected)


def test_only_an_operator_with_an_after_argument_can_be_ordered():
    with pytest.raises(ValueError, match="after=None"):
        funcol.keep_in_order(torch.ops.aten.add.Tensor)
    with pytest.raises(ValueError, match="after=None"):
        funcol.keep_in_order("aten::add")
    library = torch.library.Library("ordering_test", "DEF")
    library.define("pure(Tensor x, Tensor? after=None) -> Tensor")
    with pytest.raises(ValueError, match="nondeterministic_seeded"):
        funcol.keep_in_order(torch.ops.ordering_test.pure.default)
