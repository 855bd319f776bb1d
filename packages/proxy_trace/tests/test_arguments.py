"""A graph is called like its function, and refuses what its trace does not cover."""

from types import SimpleNamespace

import pytest
import torch
from replay import assert_replays

from proxy_trace import TraceError, make_fx


def test_one_example_for_two_parameters(mode, device):
    example = torch.ones(3, device=device)
    assert_replays(lambda x, y: x - 2 * y, example, example, tracing_mode=mode)


def test_an_example_that_the_function_also_closes_over(mode, device):
    example = torch.ones(3, device=device)
    assert_replays(lambda x: x - 2 * example, example, tracing_mode=mode)


def test_keyword_and_default_arguments(mode):
    def function(x, scale=2, *others, shift, power=1, **named):
        return (x * scale + shift + sum(others) + sum(named.values())) ** power

    module = make_fx(function, tracing_mode=mode)(
        torch.ones(2), shift=torch.ones(2), a=torch.ones(2)
    )
    x, y, z = torch.randn(3, 2)
    torch.testing.assert_close(module(x, shift=y, a=z), function(x, shift=y, a=z))
    torch.testing.assert_close(module(a=z, shift=y, x=x, scale=2), function(x, shift=y, a=z))
    with pytest.raises(TraceError, match="`power` was left out"):
        module(x, shift=y, a=z, power=2)
    with pytest.raises(TraceError, match="takes"):
        module(x)


def test_nested_containers():
    def function(batch):
        return batch["x"][0] - batch["x"][1] * batch["y"]

    module = assert_replays(function, {"x": [torch.ones(2), torch.ones(2)], "y": torch.ones(2)})
    with pytest.raises(TraceError, match=r"`batch\['y'\]` had shape"):
        module({"x": [torch.ones(2), torch.ones(2)], "y": torch.ones(3)})
    with pytest.raises(TraceError, match="structure"):
        module({"x": [torch.ones(2)], "y": torch.ones(2)})


@pytest.mark.parametrize(
    ("x", "number", "message"),
    [
        (torch.ones(2, 3), 3, "`number` had the value 2"),
        (torch.ones(2, 3), 2.0, "`number` had the value 2"),
        (torch.ones(2, 3), torch.tensor(2), "<a tensor>"),
        (torch.ones(4, 3), 2, r"`x` had shape \[2, 3\].*\[4, 3\]"),
        (torch.ones(2, 3).double(), 2, "dtype"),
        (torch.ones(3, 2).t(), 2, "strides"),
        (torch.ones(2, 3, device="meta"), 2, "device"),
        (1.0, 2, "type"),
    ],
)
def test_a_call_that_differs_from_the_example_is_refused(x, number, message):
    module = make_fx(lambda x, number: x * number / len(x))(torch.ones(2, 3), 2)
    with pytest.raises(TraceError, match=message):
        module(x, number)


def test_the_device_of_each_argument_is_checked(mode, device):
    x, scale = torch.randn(3, device=device), torch.tensor(2.0)
    module = assert_replays(lambda x, scale: scale * x + scale, x, scale, tracing_mode=mode)
    others = (
        ["meta"] + ["cpu"] * x.is_cuda + ["cuda:1"] * (x.is_cuda and torch.cuda.device_count() > 1)
    )
    for other in others:
        with pytest.raises(TraceError, match=f"`x` had device {x.device} .* device {other}"):
            module(x.to(other), scale)


def test_a_conjugate_view_does_not_pass_for_an_ordinary_tensor(mode, device):
    x = torch.randn(3, dtype=torch.complex64, device=device)
    with pytest.raises(TraceError, match="conjugate"):
        make_fx(lambda x: x.imag, tracing_mode=mode)(x.conj())(x)


def test_the_offset_matters_only_where_storage_is_addressed(mode, device):
    x = torch.arange(6.0, device=device)
    torch.testing.assert_close(make_fx(torch.sin, tracing_mode=mode)(x[:3])(x[3:]), x[3:].sin())
    module = make_fx(lambda x: x.as_strided((2,), (1,), x.storage_offset()), tracing_mode=mode)(
        x[:3]
    )
    with pytest.raises(TraceError, match="storage offset"):
        module(x[3:])


def test_the_check_can_be_turned_off():
    module = make_fx(torch.sin)(torch.ones(2))
    module.check_inputs = False
    x = torch.randn(5)
    torch.testing.assert_close(module(x), x.sin())


def test_a_returned_argument_is_the_argument(mode):
    x = torch.ones(2)
    assert make_fx(lambda x: x.add_(1), tracing_mode=mode)(torch.ones(2))(x) is x


@pytest.mark.parametrize(
    "value", [None, "text", torch.float64, slice(1, 2), torch.sin, int, torch.nn.Linear(2, 2), ...]
)
def test_any_unchanged_python_value_may_be_an_argument(value):
    module = make_fx(lambda x, value: x + 1)(torch.ones(2), value)
    torch.testing.assert_close(module(torch.zeros(2), value), torch.ones(2))


class Holder:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("value", [torch.ones(2), 1.0])
def test_an_object_that_changed_since_the_trace_is_refused(value):
    holder = Holder(value)
    module = make_fx(lambda x, holder: x + holder.value)(torch.ones(2), holder)
    torch.testing.assert_close(module(torch.zeros(2), holder), torch.ones(2))
    holder.value = value * 2
    with pytest.raises(TraceError, match="`holder`"):
        module(torch.zeros(2), holder)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda box: box.x + 1, SimpleNamespace(x=torch.ones(2)), "can change without"),
        (lambda xs: xs.append(xs[0] + 1), [torch.ones(2)], "changed a list or dict"),
        (lambda box: setattr(box, "value", box.value + 1), Holder(torch.ones(2)), "attributes"),
        (lambda x: Holder(x + 1), torch.ones(2), "returns a Holder that holds tensors"),
    ],
)
def test_python_state_that_a_replay_would_miss_is_refused(function, argument, message):
    with pytest.raises(TraceError, match=message):
        make_fx(function)(argument)
