"""`param_dtype_override_fn`, against a plain model whose parameters have those dtypes."""

import copy

import pytest
import torch
from oracle import assert_same, collectives, on_mesh
from torch import nn

from dtensor import ShardingError
from dtensor.parallel import MixedPrecisionPolicy, fully_shard


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(4, 5)
        self.gate = nn.Parameter(torch.randn(5))

    def forward(self, x):
        self.seen = {name: parameter.dtype for name, parameter in self.named_parameters()}
        return super().forward(x) * self.gate


@pytest.mark.parametrize(("reduce_dtype", "reductions"), [(None, 2), (torch.float32, 1)])
def test_a_parameter_may_keep_its_precision(reduce_dtype, reductions):
    layer, x = Gated(), torch.randn(3, 4)
    plain = copy.deepcopy(layer).bfloat16()
    plain.gate = copy.deepcopy(layer.gate)
    (expected := plain(x.bfloat16())).sum().backward()

    def rank(mesh):
        own = copy.deepcopy(layer)
        choose = {own.gate: torch.float32}.get
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype, param_dtype_override_fn=choose)
        own = copy.deepcopy(fully_shard(own, mesh=mesh, mp_policy=policy))
        own.load_state_dict(copy.deepcopy(own.state_dict()), assign=True)
        assert_same(output := own(x), expected, exact=True)
        assert own.seen == plain.seen
        assert collectives(output.sum().backward)[1]["reduce_scatter_tensor"] == reductions
        for found, wanted in zip(own.parameters(), plain.parameters(), strict=True):
            assert_same(found.grad, wanted.grad.float(), exact=True)

    on_mesh(rank)


def test_it_is_asked_about_a_later_parameter_too():
    def rank(mesh):
        choose = lambda parameter: torch.float64 if parameter.ndim == 3 else None  # noqa: E731
        policy = MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=choose)
        own = fully_shard(Gated(), mesh=mesh, mp_policy=policy)
        own.later = nn.Parameter(torch.ones(2, 2, 2))
        own(torch.ones(4))
        return own.seen["later"], own.seen["gate"], own.later.dtype

    assert on_mesh(rank) == [(torch.float64, torch.bfloat16, torch.float32)] * 2


@pytest.mark.parametrize("choose", [lambda _: torch.int8, lambda _: "float32", {}])
def test_a_bad_choice_leaves_the_model_unchanged(choose):
    def rank(mesh):
        own, policy = Gated(), MixedPrecisionPolicy(param_dtype_override_fn=choose)
        with pytest.raises(ShardingError, match="param_dtype_override_fn"):
            fully_shard(own, mesh=mesh, mp_policy=policy)
        assert type(own.weight) is nn.Parameter

    on_mesh(rank)
