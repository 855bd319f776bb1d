"""Dropout replays with the values, the aliasing and the generator state of eager code."""

import pytest
import torch
import torch.nn.functional as F

from proxy_trace import make_fx


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize(("p", "training"), [(0.5, True), (0.0, True), (1.0, True), (0.5, False)])
def test_dropout(mode, p, training):
    def function(x):
        return F.dropout(x, p, training).add_(1)

    module = make_fx(function, tracing_mode=mode)(torch.ones(3, 4))
    outcomes = []
    for run in (function, module):
        torch.manual_seed(0)
        x = torch.randn(5 if mode == "symbolic" else 3, 4)
        outcomes.append((run(x), x, torch.get_rng_state()))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=0)
