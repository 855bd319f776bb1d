"""When a captured call runs eagerly, and what becomes of its errors."""

import contextvars
import io
import itertools
import os
import random
import time
import types

import numpy
import pytest
import torch
from capturing import (
    no_grad,  # noqa: F401
)
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from dtensor import CaptureWarning, capture


def counting():
    state = types.SimpleNamespace(calls=0)

    def function(x):
        state.calls += 1
        return x * 2

    return function, lambda: state.calls


def logging():
    log, layer = [], nn.ReLU()
    layer.register_forward_hook(lambda *call: log.append(call[-1]))
    return layer, lambda: [each.tolist() for each in log]


def recurring():
    class Cell(nn.Module):
        state = torch.zeros(3)

        def forward(self, x):
            self.state = self.state + x
            return self.state

    return Cell(), list


def iterating():
    numbers = itertools.count()
    return lambda x: x * next(numbers), lambda: next(numbers)


def drawing():
    generator = random.Random(0)
    return lambda x: x * generator.random(), generator.getstate


def in_context():
    scale = contextvars.ContextVar("scale", default=2)
    return lambda x: x * scale.get(), list


def stateless(function):
    return lambda: (function, list)


def seeding(x):
    torch.manual_seed(3)
    return x + torch.rand(3)


def importing(x):
    from datetime import date

    return x * (date.today().year > 0)


def catching(x):
    try:
        return x[torch.tensor([3])]
    except IndexError:
        return x


EAGER = {
    "changes `calls`": counting,
    "changes `log`": logging,
    "changes `state`": recurring,
    "uses `numbers`": iterating,
    "uses `scale`": in_context,
    "generator of Python": drawing,
    "generator's state": stateless(seeding),
    "uses `time`": stateless(lambda x: x * (time.time() > 0)),
    "uses `environ`": stateless(lambda x: x * len(os.environ)),
    "uses `print`": stateless(lambda x: print(end="") or x),
    "uses `default_rng`": stateless(lambda x: x + numpy.random.default_rng(0).random()),
    "uses `save`": stateless(lambda x: torch.save(x, io.BytesIO()) or x),
    "uses `datetime`": stateless(importing),
    "catches an error": stateless(catching),
    "into text": stateless(lambda x: x * len(str(x))),
    r"numpy\(\)": stateless(lambda x: torch.from_numpy(x.numpy() * 2)),
    "sparse": stateless(lambda x: x.to_sparse().to_dense()),
    "shape or memory in place": stateless(lambda x: (x * 2).resize_(2)),
    "`out` tensor": stateless(lambda x: torch.add(x, x, out=torch.empty(0))),
    "where a tensor lies": stateless(lambda x: x.as_strided((2,), (1,), 1) * 2),
    "unsqueeze_.default changes": stateless(lambda x: x.unsqueeze_(0)),
    "attributes or requires_grad": stateless(lambda x: x.requires_grad_()),
    "`.grad`": stateless(lambda x: x if x.grad is None else x.grad),
    "returns or stores a set": stateless(lambda x: {int(x.shape[0])}),
}


@pytest.mark.parametrize("reason", EAGER)
def test_what_a_replay_would_get_wrong_runs_eagerly_and_says_so_once(reason):
    (function, state), (twin, twins_state) = EAGER[reason](), EAGER[reason]()
    captured, rows = capture(function), torch.randn(5, 3)
    with pytest.warns(CaptureWarning, match=reason) as said:
        found = [captured(x) for x in rows.clone()]
    expected = [twin(x) for x in rows.clone()]
    assert repr(found) == repr(expected)
    assert state() == twins_state()
    assert (len(said), said[0].filename, captured.counts.replays) == (1, __file__, 0)


def test_an_argument_whose_changes_cannot_be_seen_is_not_captured():
    captured, numbers = capture(lambda x, numbers: x * sum(numbers)), {1}
    with pytest.warns(CaptureWarning, match="given a set"):
        captured(torch.ones(()), numbers)
    numbers.add(2)
    assert captured(torch.ones(()), numbers) == 3
    with pytest.warns(CaptureWarning, match="more than 100,000"):
        captured(torch.ones(()), [0] * 200_000)


def test_a_call_that_needs_gradients_has_them():
    layer, x = nn.Linear(3, 2), torch.randn(3)
    captured = capture(layer.requires_grad_(False))
    with torch.enable_grad():
        captured(x), captured(x)
        layer.requires_grad_(True)
        with pytest.warns(CaptureWarning, match="needs gradients"):
            captured(x).sum().backward()
        captured(x).sum().backward()
    assert_close(layer.weight.grad, 2 * x.expand(2, 3))
    assert captured.counts.replays == 1


def test_an_error_in_a_trace_is_the_functions_own():
    captured = capture(lambda x: x @ x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        captured(torch.ones(2, 3))
    assert captured(torch.ones(2, 2)).sum() == 8


def test_an_error_in_a_replay_is_handled_or_raised_as_by_the_function():
    def factor(matrix, log):
        log.append(matrix + 1)
        try:
            return torch.linalg.cholesky(matrix)
        except torch.linalg.LinAlgError:
            return matrix.abs()

    captured, logs = capture(factor), [[], [], [], []]
    with pytest.warns(CaptureWarning, match="catches an error"):
        found = [
            captured(torch.eye(2) * n, log) for n, log in zip((4, 9, -5, 16), logs, strict=True)
        ]
    assert [x[0, 0] for x in found] == [2, 3, 5, 4]
    assert [log[0][0, 0] for log in logs] == [5, 10, -4, 17]
    captured = capture(lambda x, i: (x[i], x + 1)[1])
    captured(torch.ones(2), torch.tensor([1]))
    with pytest.raises(IndexError):
        captured(torch.ones(2), torch.tensor([2]))


def test_a_mode_that_the_function_leaves_changed_is_changed_at_every_call():
    captured = capture(lambda x: torch.set_grad_enabled(False) and x + 1)
    with pytest.warns(CaptureWarning, match="global mode"):  # noqa: PT031
        for _ in range(3):
            with torch.enable_grad():
                captured(torch.ones(1))
                assert not torch.is_grad_enabled()


def test_whatever_watches_sees_the_function():
    layer = nn.Linear(4, 4)
    captured, x, seen = capture(layer), torch.ones(1, 4), []
    captured(x)
    with FlopCounterMode(display=False) as counter:
        captured(x)
    with nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call[0])):
        captured(x)
    assert_close(torch.vmap(captured)(x[None])[0], layer(x))
    assert (counter.get_total_flops(), seen, captured.counts.replays) == (32, [layer], 0)
    outer = capture(lambda x: captured(x) + 1)
    for _ in range(2):
        layer.bias = nn.Parameter(torch.randn(4))
        assert_close([outer(x), outer(x)], [layer(x) + 1] * 2)
    assert outer.counts.replays == 2
