"""`infer_plan` on models that read values, and on parts that do not run without them."""

import copy

import pytest
import torch
import transformers
from inferring import Net, X, largest_error, sharded_run, share_sharded, texts
from oracle import on_mesh
from torch import nn

from dtensor import ShardingError
from dtensor.parallel import infer_plan, parallelize_module

PAIR = (12, 20), (20, 12)


def mlp(x, a, b):
    return b(a(x).relu())


def branching(x, a, b):
    return mlp(x, a, b) if x.sum() > 0 else x


def never_taken(x, a, b):
    return mlp(x, a, b) if x.isnan().any() else x


def by_numpy(x, a, b):
    return mlp(x, a, b) * float(x.detach().numpy().max())


def giving_two(x, a, b):
    return by_numpy(x, a, b), None


def around(part):
    return nn.Sequential(Net(mlp, *PAIR), part, Net(mlp, *PAIR))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (branching, "the path of 1 depends on values"),
        (never_taken, "the path of 1 depends on values"),
        (by_numpy, "1 cannot be traced, for RuntimeError"),
    ],
)
def test_a_part_stays_whole_and_the_rest_is_planned(function, reason):
    model = around(Net(function, *PAIR))
    plan = infer_plan(model, 3, (X,))
    assert list(plan) == ["0.a", "0.b", "2.a", "2.b"]
    assert list(plan.left_whole) == ["1.a.weight", "1.b.weight"]
    for found in plan.left_whole.values():
        assert reason in found
        assert found.endswith(f"{__file__}:{function.__code__.co_firstlineno + 1}")
    assert sharded_run(model, plan, X)[0] == [{"all_reduce": 2}]
    assert model.training


def test_a_part_that_returns_something_else_takes_its_caller_along():
    class Caller(nn.Sequential):
        def forward(self, x):
            output, _, _ = (*self[0](x), None)
            return output.view(2, 5, 12)

    assert list(infer_plan(around(Caller(Net(giving_two, *PAIR))), 2, X)) == [
        *("0.a", "0.b", "2.a", "2.b")
    ]


def test_a_check_of_values_leaves_the_blocks_after_it_planned():
    class Checking(nn.Sequential):
        def forward(self, x):
            assert self[0](x).isfinite().all()
            return super().forward(x)

    assert len(infer_plan(Checking(Net(mlp, *PAIR), Net(mlp, *PAIR)), 2, X)) == 4


def test_a_model_of_which_nothing_can_be_traced():
    model = nn.Sequential(nn.Identity(), Net(by_numpy, *PAIR))
    with pytest.raises(ShardingError) as raised:
        infer_plan(model, 2, (X,))
    line = by_numpy.__code__.co_firstlineno + 1
    assert f"its module '1', at {__file__}:{line}" in str(raised.value)
    assert "write the plan by hand" in str(raised.value)
    assert type(model(X)) is torch.Tensor


def test_an_operator_of_the_users_does_not_run():
    calls = []

    @torch.library.custom_op("untraceable::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    model = around(Net(lambda x, a, b: noted(mlp(x, a, b)), *PAIR))
    assert "1 cannot be traced" in infer_plan(model, 2, X).left_whole["1.a.weight"]
    noted.register_fake(torch.empty_like)
    assert len(infer_plan(model, 2, X)) == 6
    assert not calls


class Stacked(nn.Module):
    """Takes rows in the order of their experts, and how many each has."""

    def __init__(self, count, is_grouped):
        super().__init__()
        self.a = nn.Parameter(torch.randn(count, 12, 24) / 3)
        self.b, self.is_grouped = nn.Parameter(torch.randn(count, 24, 12) / 3), is_grouped

    def forward(self, rows, counts):
        if not self.is_grouped:
            parts = enumerate(rows.split(counts.tolist()))
            return torch.cat([(part @ self.a[n]).tanh() @ self.b[n] for n, part in parts])
        ends = counts.cumsum(0).int()
        return torch._grouped_mm(torch._grouped_mm(rows, self.a, ends).tanh(), self.b, ends)


class Sorting(nn.Module):
    def __init__(self, count, is_grouped):
        super().__init__()
        self.router, self.experts = nn.Linear(12, count), Stacked(count, is_grouped)

    def forward(self, x):
        weights, ids = self.router(x := x.flatten(0, 1)).softmax(-1).topk(2)
        order = ids.flatten().argsort(stable=True)
        counts = ids.flatten().bincount(minlength=self.router.out_features)
        rows = self.experts(x[order // 2], counts) * weights.flatten()[order, None]
        return x.index_add(0, order // 2, rows)


@pytest.mark.parametrize("is_grouped", [True, False])
@pytest.mark.parametrize(
    ("count", "arguments"),
    [(6, ""), (4, "hidden=True, hidden_splits={'a': Shard(dim=2), 'b': Shard(dim=1)}")],
)
def test_stacked_experts_are_split_in_the_way_that_is_even(count, arguments, is_grouped):
    plan = infer_plan(model := Sorting(count, is_grouped), 3, X[:1, :1])
    assert texts(plan) == {"experts": f"ExpertParallel({arguments})"}
    assert sharded_run(model, plan, X)[0] == [{"all_reduce": 1}]


class Listed(nn.Module):
    """More experts than the example has tokens, each of them a module."""

    def __init__(self, skips):
        super().__init__()
        self.router, self.skips = nn.Linear(12, 6), skips
        self.experts = nn.ModuleList(Net(mlp, *PAIR) for _ in range(6))

    def forward(self, x):
        weights, ids = self.router(x := x.flatten(0, 1)).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for expert in ids.unique().tolist() if self.skips else range(6):
            tokens, slots = torch.where(ids == expert)
            total.index_add_(
                0, tokens, self.experts[expert](x[tokens]) * weights[tokens, slots, None]
            )
        return total


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_experts_in_a_list(device, skips):
    with torch.device(device):
        plan = infer_plan(Listed(skips), 3, torch.zeros(1, 1, 12))
    assert texts(plan) == {
        f"experts.{n}.{name}": style
        for n in range(6)
        for name, style in (("a", "Col()"), ("b", "Row()"))
    }
    assert sharded_run(Listed(skips), plan, X)[1] > 0.95


def test_a_model_whose_images_have_sizes_of_their_own():
    sizes = {"hidden_size": 32, "intermediate_size": 96}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=sizes
        | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"vocab_size": 100, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
        vision_config=sizes
        | {"depth": 2, "num_heads": 4, "out_hidden_size": 32, "patch_size": 2, "window_size": 8}
        | {"fullatt_block_indexes": [1]},
        image_token_id=99,
        vision_start_token_id=98,
    )

    def batch(height, width):
        ids = torch.tensor([[5, 98, *[99] * (height * width // 4), 7, 8]])
        return {
            "input_ids": ids,
            "mm_token_type_ids": (ids == 99).int(),
            "pixel_values": torch.randn(height * width, 24),
            "image_grid_thw": torch.tensor([[1, height, width]]),
        }

    def run(module):
        (output := module(**other, labels=other["input_ids"])).loss.backward()
        return [output.logits], [p.grad for p in module.parameters()]

    def rank(mesh):
        own = parallelize_module(copy.deepcopy(model), mesh, plan)
        assert max(map(largest_error, run(own), expected)) < 1e-5
        return share_sharded(own.model.visual.blocks), share_sharded(
            own.model.language_model.layers
        )

    with torch.device("meta"):
        blank = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model, other = type(blank)(config), batch(6, 8)
    plan, expected = infer_plan(blank, 2, (), batch(4, 4)), run(copy.deepcopy(model))
    assert min(on_mesh(rank, (2,))[0]) > 0.98
