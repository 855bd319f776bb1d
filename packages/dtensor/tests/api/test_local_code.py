"""`register_sharding`, `local_map`, `implicit_replication` and `check_replicas`."""

import pytest
import torch
from oracle import S0, S1, P, R, assert_same, check, check_all, on_mesh, place, sample

import dtensor
import funcol
from dtensor import DTensor, Shard, ShardingError, local_map, register_sharding
from dtensor.debug import CommDebugMode, check_replicas


@torch.library.custom_op("local_code::scaled_sums", mutates_args=())
def scaled_sums(x: torch.Tensor, dim: int = 1, scale: float = 2.0) -> torch.Tensor:
    return x.sum(dim) * scale


@scaled_sums.register_fake
def _(x, dim=1, scale=2.0):
    return x.sum(dim)


@register_sharding(torch.ops.local_code.scaled_sums.default)
def _(x, dim, scale):
    kept = [([Shard(d - (d > dim))], [Shard(d), None, None]) for d in range(x.ndim) if d != dim]
    return [*kept, ([P], [Shard(dim), None, None]), ([P], [P, None, None])]


@pytest.mark.parametrize(("given", "result"), [(S0, S0), (S1, P), (P, P), (R, R)], ids=str)
def test_a_registered_placement_is_kept(given, result):
    placed = check(scaled_sums, sample(5, 3), placements=[given], strict=True, grad=False)
    assert placed == (result,)


@pytest.mark.parametrize("mesh_shape", [(4,), (2, 2)])
def test_other_placements_move_to_a_registered_one(mesh_shape):
    check_all(
        lambda x: scaled_sums(x, 0), sample(3, 4), mesh_shape=mesh_shape, limit=25, grad=False
    )


def test_a_pair_that_does_not_fit_the_operator_is_refused():
    @torch.library.custom_op("local_code::sum_of", mutates_args=())
    def sum_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + y

    sum_of.register_fake(lambda x, y: torch.empty_like(x))
    register_sharding(sum_of)(lambda x, y: [([S0], [S0])])
    with pytest.raises(ShardingError, match="2 tensor argument"):
        check(sum_of, sample(4), sample(4), placements=[S0, S0], grad=False)


@pytest.mark.parametrize("rows", [4, 5, 1])
def test_local_map_with_gradients(rows):
    @local_map(
        out_placements=([S0], None),
        in_placements=([S0], None, [R]),
        in_grad_placements=([S0], None, [P]),
        redistribute_inputs=True,
    )
    def product(x, scale, weight):
        assert not isinstance(x, DTensor)
        return x @ weight * scale, "done"

    for placements in ([S0, R], [S1, P]):
        check(
            lambda x, w: product(x, 2, w)[0], sample(rows, 3), sample(3, 2), placements=placements
        )


def test_local_map_refuses_to_move_unasked():
    with pytest.raises(ShardingError, match="redistribute_inputs=True"):
        check(local_map(torch.sin, [S0], ([S0],)), sample(4, 2), placements=[S1])
    with pytest.raises(ShardingError, match="1 out_placements for 2 value"):
        check(local_map(lambda x: (x, x), [S0]), sample(4, 2), placements=[S0])


def test_implicit_replication_changes_nothing():
    def add(x):
        with dtensor.implicit_replication():
            return x + torch.arange(2)

    check(add, sample(4, 2), placements=[S0], strict=True)


def test_equal_replicas_pass_uncounted():
    value = sample(4, 2)

    def run(mesh):
        x, row = place(value, mesh, [S0, R]), torch.tensor([torch.nan, 1.0])
        with CommDebugMode() as mode, dtensor.strict(), check_replicas():
            result = torch.empty_like(x).copy_(x) + row
        assert_same(result.nan_to_num(), (value + row).nan_to_num())
        return mode.get_total_counts()

    assert on_mesh(run, (2, 2)) == [0] * 4


@pytest.mark.parametrize(
    "call",
    [
        torch.rand_like,
        lambda x: x.new_ones(2),
        lambda x: x.zero_(),
        lambda x: x.fill_(1),
        lambda x: x.normal_(),
        lambda x: x.random_(3),
        lambda x: x.exponential_(),
        lambda x: x.bernoulli_(torch.full((2, 2), 0.5)),
        lambda x: x.addmm(torch.ones(2, 2), torch.ones(2, 2), beta=0),
    ],
)
def test_replicas_may_differ_where_they_are_not_read(call):
    def run(mesh):
        x = dtensor.empty(2, 2, device_mesh=mesh)
        x._local_tensor.fill_(funcol.get_rank())
        with check_replicas():
            call(x)

    on_mesh(run, (2,))


@pytest.mark.parametrize("kind", ["plain tensor", "replicated DTensor"])
def test_unequal_replicas_raise_on_every_rank(kind):
    def run(mesh):
        x, row = place(torch.ones(3, 2), mesh, S0), torch.full((2,), funcol.get_rank() // 2)
        other = row if kind == "plain tensor" else DTensor.from_local(row, mesh)
        message = (
            f"{kind} that is argument 'other' of aten.mul.Tensor differs between ranks 0 and 2"
        )
        with pytest.raises(ShardingError, match=message), check_replicas():
            x * other

    on_mesh(run, (3,))
