"""A sharded gradient makes ranks cut what a replicated forward pass saved.

Such a part is not contiguous, which some backward kernels take for granted.
"""

import pytest
import torch
import torch.nn.functional as F
from oracle import R, assert_same, on_mesh, place, sample

from dtensor import Shard

NUMBERS = torch.linspace(0.1, 0.9, 24, dtype=torch.float64).view(2, 4, 3)

OPERATORS = {
    "layer norm": lambda x: F.layer_norm(x, [6]),
    "group norm": lambda x: F.group_norm(x, 2),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "log_sigmoid": F.logsigmoid,
    "softmax": lambda x: x.softmax(-1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "cdist": lambda x: torch.cdist(x, x.flip(2) + 1, 3),
    "max": lambda x: F.max_pool2d(x, 2),
    "max 3d": lambda x: F.max_pool3d(x[:, :, None], (1, 2, 2)),
    "adaptive": lambda x: F.adaptive_max_pool2d(x, 2),
    "adaptive 3d": lambda x: F.adaptive_max_pool3d(x[:, :, None], (1, 2, 2)),
    "fractional": lambda x: F.fractional_max_pool2d(x, 2, 2, _random_samples=NUMBERS[..., :2]),
    "fractional 3d": lambda x: F.fractional_max_pool3d(
        x.unflatten(3, (2, 3)), 1, (2, 1, 2), _random_samples=NUMBERS
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_gradient_sharded_on_an_inner_dimension(name):
    x = (sample(2, 4, 4, 6) / 16).requires_grad_()
    y = OPERATORS[name](x)
    seed = sample(*y.shape)
    y.backward(seed)

    def rank(mesh):
        own = place(x, mesh, R)
        OPERATORS[name](own).backward(place(seed, mesh, Shard(1)))
        assert_same(own.grad, x.grad)

    on_mesh(rank)
