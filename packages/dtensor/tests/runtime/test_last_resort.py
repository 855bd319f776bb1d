"""An operator with no rule runs on whole tensors, and the user can always see that."""

import pytest
import torch
from oracle import (
    S0,
    S1,
    P,
    R,
    assert_same,
    check,
    check_all,
    here,
    on_every_device,
    on_mesh,
    only_on_cpu,
    place,
    sample,
)

import dtensor
from dtensor import GatherWarning, ShardingError
from dtensor.debug import CommDebugMode

pytestmark = on_every_device


@torch.library.custom_op("last_resort::mix", mutates_args=())
def mix(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0).cumsum(-1)


mix.register_autograd(lambda ctx, grad: grad.flip(0, -1).cumsum(-1).flip(-1))


@torch.library.custom_op("last_resort::swap", mutates_args=("x", "y"))
def swap(x: torch.Tensor, y: torch.Tensor) -> None:
    saved = x.clone()
    x.copy_(y)
    y.copy_(saved)


@torch.library.custom_op("last_resort::large", mutates_args=())
def large(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    "fn",
    [mix, lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: x[[0, 2]], torch.linalg.svdvals],
)
def test_values_and_gradients(fn):
    check_all(fn, sample(3, 4), mesh_shape=(2, 2), limit=10)


def test_writes():
    check_all(swap, sample(3, 4), sample(3, 4), grad=False, limit=20)
    check_all(lambda x: swap(x[0], x[2]), sample(3, 4), grad=False)


def test_replicated_operands_need_no_rule():
    assert check(mix, sample(3, 4), placements=[R], strict=True) == (R,)


def test_it_is_counted_on_every_call():
    def rank(mesh):
        x = place(sample(3, 4), mesh, S0)
        with CommDebugMode() as mode:
            mix(x), mix(x), x + x
        assert mode.get_last_resort_counts() == {"last_resort.mix.default": 2}
        assert mode.get_comm_counts() == {"all_gather_into_tensor": 2}
        assert mode.get_comm_counts()[torch.ops.funcol_legacy.all_gather_into_tensor] == 2
        assert mode.get_total_counts() == 2

    on_mesh(rank)


def test_a_large_gather_warns_once():
    only_on_cpu("A process warns once, whatever the device.")

    def rank(mesh):
        large(place(torch.zeros(8), mesh, S0))
        for _ in range(2):
            large(place(torch.zeros(2, 2**17), mesh, S0))

    with pytest.warns(GatherWarning, match=r"last_resort\.large.*1\.0 MiB.*dtensor\.rule") as seen:
        on_mesh(rank)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, y: mix(x), r"last_resort\.mix.*no sharding rule"),
        (lambda x, y: x + y, r"aten\.add.*must become.*redistribute\(\)"),
        (lambda x, y: x[1], r"aten\.select"),
    ],
)
def test_strict_mode_names_the_operator_before_anything_is_sent(fn, message):
    def rank(mesh):
        x, y = place(sample(4, 4), mesh, S0), place(sample(4, 4), mesh, S1)
        for _ in range(2):  # With a new plan, and with a cached one.
            with CommDebugMode() as mode, pytest.raises(ShardingError, match=message):  # noqa: SIM117
                with dtensor.strict():
                    fn(x, y)
            assert mode.get_total_counts() == 0
            fn(x, y)

    on_mesh(rank)


def test_strict_mode_allows_what_is_asked_for():
    x = sample(4, 4).requires_grad_()

    @dtensor.strict()
    def rank(mesh):
        leaf = dtensor.distribute_tensor(x, mesh, [S0])
        leaf.redistribute(mesh, [S1]).redistribute(mesh, [P]).full_tensor().sum().backward()
        assert leaf.sum().item() == x.sum().item()
        assert_same(leaf.grad, torch.ones_like(x))

    on_mesh(rank)


def test_strict_mode_reaches_the_backward_pass():
    def rank(mesh):
        y = place(sample(4, 4).requires_grad_(), mesh, S0).exp()
        with pytest.raises(ShardingError, match=r"aten\.mul"), dtensor.strict():
            y.backward(place(sample(4, 4), mesh, S1))

    on_mesh(rank)


def test_bad_input_that_a_rule_declines_is_not_decomposed():
    def rank(mesh):
        x, source = place(torch.ones(3, 2), mesh, S0), place(torch.ones(2), mesh, S0)
        with pytest.raises(RuntimeError, match="shape must match"):
            x.index_add(0, here(torch.arange(2)), source)

    on_mesh(rank)
