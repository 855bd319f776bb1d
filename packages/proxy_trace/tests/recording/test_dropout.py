"""Dropout replays with the values, the aliasing and the generator state of eager code."""

import pytest
import torch
import torch.nn.functional as F
from replay import assert_replays
from torch.utils.checkpoint import checkpoint

from proxy_trace import TraceError, make_fx


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize(("p", "training"), [(0.5, True), (0.0, True), (1.0, True), (0.5, False)])
def test_dropout(mode, p, training, device):
    def function(x):
        return F.dropout(x, p, training).add_(1)

    module = make_fx(function, tracing_mode=mode)(torch.ones(3, 4, device=device))
    outcomes = []
    for run in (function, module):
        torch.manual_seed(0)
        x = torch.randn(5 if mode == "symbolic" else 3, 4, device=device)
        outcomes.append((run(x), x, torch.get_rng_state(), torch.rand(4, device=device)))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_that_would_draw_again_is_refused(mode, use_reentrant, device):
    def step(x, p):
        def block(y):
            return F.dropout(F.scaled_dot_product_attention(y, y, y), p).sin()

        y = x.detach().requires_grad_()
        checkpoint(block, y, use_reentrant=use_reentrant).sum().backward()
        return y.grad

    x = torch.randn(1, 2, 3, 8, device=device)
    assert_replays(step, x, 0.0, tracing_mode=mode)
    with pytest.raises(TraceError, match="draws the same numbers again"):
        make_fx(step, tracing_mode=mode)(x, 0.5)
