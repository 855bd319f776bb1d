"""A call does the same every time, whether or not anything watches it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, S1, S2, R, assert_same, noting, on_mesh, place, sample, whole
from repeats import RUNS, caches_off, difference, state_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import funcol
from dtensor.debug import CommDebugMode
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

VIEWS = {
    "flatten": lambda x: x.flatten(),
    "view": lambda x: x.view(4, 2, 3),
    "reshape": lambda x: x.reshape(-1),
    "unsqueeze": lambda x: x.unsqueeze(1),
    "squeeze": lambda x: x.unsqueeze(0).squeeze(0),
    "t": lambda x: x.t(),
    "transpose": lambda x: x.transpose(0, 1),
    "permute": lambda x: x.permute(1, 0),
    "slice": lambda x: x[:, 1:4],
    "select": lambda x: x[:, 2],
    "row": lambda x: x[1],
    "chunk": lambda x: x.chunk(2, 1)[1],
    "split": lambda x: x.split(2, 1)[1],
    "narrow": lambda x: x.narrow(1, 1, 2),
    "expand": lambda x: x.expand(4, 6),
    "detach": lambda x: x.detach(),
}
on_every_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
in_every_mode = pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, torch.enable_grad]
)


def assert_every_run_is_plain(program):
    """`program(x)` gives the plain answer, or the plain error, again and again."""
    values = sample(4, 6)

    def outcome(x):
        try:
            return program(x)
        except RuntimeError as error:
            return str(error)[:40]

    def rank(mesh):
        expected = outcome(values.clone())
        for placement in (S0, R):
            for count in range(1, RUNS + 2):
                with noting(f"In run {count} on {placement}"):
                    actual = outcome(place(values, mesh, placement))
                    assert isinstance(actual, str) == isinstance(expected, str), (actual, expected)
                    assert_same(actual, expected)

    on_mesh(rank)


@on_every_view
@in_every_mode
def test_a_view_follows_its_base_in_requiring_a_gradient(view, mode):
    def program(x):
        with mode():
            viewed = view(x)
        x.requires_grad_()
        return viewed.requires_grad, viewed._base is x, viewed.is_leaf

    assert_every_run_is_plain(program)


@on_every_view
@in_every_mode
@pytest.mark.parametrize("written", ["base", "view"])
def test_a_recorded_write_reaches_an_earlier_view_or_is_refused(view, mode, written):
    def program(x):
        weight = torch.ones_like(x).requires_grad_()
        with mode():
            viewed = view(x)
        if written == "base":
            x.mul_(weight)
        else:
            viewed.mul_(view(weight))
        loss = (viewed * 2).sum() + x.sum()
        if loss.requires_grad:
            loss.backward()
        return loss, viewed.requires_grad, weight.grad

    assert_every_run_is_plain(program)


@on_every_view
def test_a_write_through_a_view_spoils_what_autograd_has_saved(view):
    def program(x):
        weight = torch.ones_like(x).requires_grad_()
        with torch.no_grad():
            viewed = view(x)
        loss = (x * weight).sum()
        viewed.add_(1)
        return torch.autograd.grad(loss, weight)

    assert_every_run_is_plain(program)


FEATURES = 256  # A weight of 2**16 elements is large enough for our own kernels.


def profiled():
    """One profiler serves a process, so it is the first rank's."""
    if funcol.get_rank() > 0:
        return contextlib.nullcontext()
    return torch.autograd.profiler.profile(use_kineto=False)


WATCHERS = {
    "CommDebugMode": CommDebugMode,
    "FlopCounterMode": lambda: FlopCounterMode(display=False),
    "a function mode": torch.overrides.BaseTorchFunctionMode,
    "a default device": lambda: torch.device("cpu"),
    "the profiler": profiled,
    "no caches": caches_off,
}


def styled(mesh, weight, bias, by_rows):
    layer = nn.Linear(FEATURES, FEATURES)
    layer.load_state_dict({"weight": weight, "bias": bias})
    style = RowwiseParallel if by_rows else ColwiseParallel
    parallelize_module(layer, mesh, style(use_local_output=False))
    return layer, layer.weight, layer.bias


def functional(mesh, weight, bias, by_rows):
    weight = place(weight, mesh, S1 if by_rows else S0).requires_grad_()
    bias = place(bias, mesh, R if by_rows else S0).requires_grad_()
    return lambda x: F.linear(x, weight, bias), weight, bias


def conv1d(mesh, weight, bias, by_rows):
    """As Transformers' `Conv1D`, whose weight is the transpose of a linear layer's."""
    weight = place(weight.t().contiguous(), mesh, S0 if by_rows else S1).requires_grad_()
    bias = place(bias, mesh, R if by_rows else S0).requires_grad_()

    def layer(x):
        return torch.addmm(bias, x.view(-1, FEATURES), weight).view(x.shape)

    return layer, weight, bias


@pytest.mark.parametrize("make", [styled, functional, conv1d])
@pytest.mark.parametrize("by_rows", [False, True], ids=["colwise", "rowwise"])
@pytest.mark.parametrize("tokens", [1, 8, 300])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_watching_a_linear_layer_does_not_change_its_bits(make, by_rows, tokens, backward):
    # These sums are rounded, so their order shows.
    weight, bias = torch.randn(FEATURES, FEATURES) / FEATURES**0.5, torch.randn(FEATURES)
    inputs, seed = torch.randn(2, 1, tokens, FEATURES)
    plain = [tensor.double().requires_grad_() for tensor in (inputs, weight, bias)]
    output = F.linear(*plain)
    expected = [output, *torch.autograd.grad(output, plain, seed.double())]
    expected[2] = expected[2].t() if make is conv1d else expected[2]

    def rank(mesh):
        torch.set_num_threads(1)
        layer, *parameters = make(mesh, weight, bias, by_rows)

        def run(watcher=contextlib.nullcontext):
            # The input is no leaf, since the hooks of `FlopCounterMode` refuse one.
            x = place(inputs, mesh, S2 if by_rows else R).requires_grad_(backward).clone()
            given = place(seed, mesh, R if by_rows else S2)
            with torch.set_grad_enabled(backward), watcher():
                y = layer(x)
                gradients = torch.autograd.grad(y, [x, *parameters], given) if backward else ()
            return dict(
                zip(["y", "x.grad", "weight.grad", "bias.grad"], [y, *gradients], strict=False)
            )

        first = run()
        for (name, got), wanted in zip(first.items(), expected, strict=False):
            with noting(f"In {name}"):
                torch.testing.assert_close(whole(got).double(), wanted, rtol=0, atol=2e-4)
        watchers = {"nothing": contextlib.nullcontext, **WATCHERS}
        runs = [(name, run(watcher)) for name, watcher in watchers.items() for _ in range(RUNS)]
        fields = ("placements", "geometry", "requires_grad", "local tensor")
        state = state_of(first)
        for name, got in runs:
            found = difference(state_of(got), state, fields)
            assert not found, f"Under {name}, {found}"

    on_mesh(rank)


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: torch.add(x, 1, out=x)])
def test_a_write_spoils_a_local_tensor_that_autograd_has_saved(write):
    def rank(mesh):
        for _ in range(RUNS + 1):
            x = place(sample(4, 6), mesh, S0)
            loss = (x.to_local() * torch.ones((), requires_grad=True)).sum()
            write(x)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    on_mesh(rank)


def test_each_output_in_a_list_counts_its_write():
    def rank(mesh):
        outs = [place(sample(6), mesh, S0) for _ in range(2)]
        for count in range(1, RUNS + 1):
            torch.unbind_copy(place(sample(2, 6), mesh, R), 0, out=outs)
            assert [out._version for out in outs] == [count] * 2

    on_mesh(rank)


def test_a_recomputation_under_a_mode_saves_what_the_first_run_did():
    x, weight = sample(4, 4), sample(4, 4)

    def gradients(x, weight):
        output = checkpoint(
            F.linear, x.requires_grad_(), weight.requires_grad_(), use_reentrant=False
        )
        with FlopCounterMode(display=False):
            return torch.autograd.grad(output.square().sum(), (x, weight))

    expected = gradients(x.clone(), weight.clone())
    on_mesh(
        lambda mesh: assert_same(gradients(place(x, mesh, R), place(weight, mesh, S0)), expected)
    )
