"""What a captured function keeps between calls, and how it is shared and copied."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from capturing import (
    no_grad,  # noqa: F401
)
from torch import nn
from torch.testing import assert_close

from dtensor import CaptureWarning, capture


def test_traces_and_programs_have_a_bound_and_a_steady_shape_is_captured_in_the_end():
    captured = capture(lambda x: x + 1, max_programs=3)
    with pytest.warns(CaptureWarning, match="traced too often") as said:
        results = [captured(torch.ones(n)).sum() for n in range(1, 200)]
    assert results == list(range(2, 400, 2))
    assert (len(said), captured.counts.traces, captured.counts.programs) == (1, 8, 3)
    for _ in range(70):
        captured(torch.ones(300))
    assert captured.counts == (9, 6, 191 + 63, 3)


def test_old_parameters_are_let_go():
    model = nn.Linear(3, 3)
    captured = capture(model)
    captured(torch.ones(3)), captured(torch.ones(2, 3))
    old, model.weight = weakref.ref(model.weight), nn.Parameter(torch.eye(3))
    captured(torch.ones(3))
    gc.collect()
    assert old() is None
    kept, x = weakref.ref(model), torch.ones(4, 3)
    given = weakref.ref(x)
    captured(x)
    del x
    gc.collect()
    assert given() is None
    del model, captured
    gc.collect()
    assert kept() is None


def test_threads_may_share_a_captured_function():
    weight = torch.randn(256, 256)
    captured, wrong = capture(lambda x: ((x * 2) @ weight).relu() @ weight), []

    def work(x):
        expected = ((x * 2) @ weight).relu() @ weight
        wrong.extend(not captured(x).allclose(expected, 1e-3, 1e-2) for _ in range(200))

    threads = [threading.Thread(target=work, args=[x]) for x in torch.randn(3, 1, 256)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 600
    assert captured.counts.replays


def test_copies_methods_and_bad_arguments():
    class Scaler:
        factor = 2

        @capture
        def scale(self, x):
            """Its text."""
            return x * self.factor

    first, second = Scaler(), Scaler()
    second.factor = 3
    assert [each.scale(torch.ones(())) for each in (first, second, first)] == [2, 3, 2]
    Scaler.factor = 5
    assert (first.scale(torch.ones(())), Scaler.scale.__doc__) == (5, "Its text.")
    captured = capture(nn.Linear(2, 2))
    expected = captured(torch.ones(2))
    for twin in (copy.deepcopy(captured), pickle.loads(pickle.dumps(captured))):
        assert_close(twin(torch.ones(2)), expected)
    captured.reset()
    assert captured.counts.programs == 0
    with pytest.raises(TypeError, match="function or a module"):
        capture(3)
    with pytest.raises(ValueError, match="1 or more"):
        capture(abs, max_programs=0)
