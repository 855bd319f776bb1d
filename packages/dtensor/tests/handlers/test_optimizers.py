"""Operators over lists of tensors, and the optimizers that use them."""

import contextlib
import inspect
import io

import pytest
import torch
from oracle import (
    S0,
    S1,
    Arrangement,
    P,
    R,
    assert_same,
    check,
    check_all,
    collectives,
    device_type,
    here,
    on_every_device,
    on_mesh,
    only_on_cpu,
    place,
    sample,
)
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler, swa_utils

import dtensor
from dtensor import DeviceMesh, Shard

pytestmark = on_every_device

LIST_CALLS = {
    "add": lambda a, b: torch._foreach_add([a, b], [b, a], alpha=2),
    "add a number": lambda a, b: torch._foreach_add([a, b], 2.0),
    "scale": lambda a, b: torch._foreach_mul([a, b], [2.0, -3.0]),
    "scale by a tensor": lambda a, b: torch._foreach_mul([a, b], b.detach().sum()),
    "broadcast": lambda a, b: torch._foreach_mul([a[0], b], [b, a[:, :1]]),
    "addcmul": lambda a, b: torch._foreach_addcmul([a, b], [b, b], [a, a], [2, 3]),
    "power of a number": lambda a, b: torch._foreach_pow(1.5, [a, b]),
    "norm": lambda a, b: torch._foreach_norm([a, b], 3),
}
LIST_WRITES = {
    "lerp": lambda a, b: torch._foreach_lerp_([a], [b], 0.25),
    "copy": lambda a, b: torch._foreach_copy_([a[1:], b[:1]], [b[1:], a[:1]]),
    "zero": lambda a, b: torch._foreach_zero_([a, b]),
    "scalars in a tensor": lambda a, b: torch._foreach_addcmul_([a], [b], [b], torch.tensor([2.0])),
    "each reads the last": lambda a, b: torch._foreach_add_([a, b], [b, a]),
}


@pytest.mark.parametrize("call", LIST_CALLS.values(), ids=LIST_CALLS)
@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_list_operators(call, mesh_shape):
    check_all(call, sample(2, 4), sample(2, 4), mesh_shape=mesh_shape, limit=10)


@pytest.mark.parametrize("call", LIST_WRITES.values(), ids=LIST_WRITES)
@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2)])
def test_list_writes(call, mesh_shape):
    if call is LIST_WRITES["each reads the last"]:
        only_on_cpu("CUDA's kernel writes to all tensors at once, in no order.")

    def written(a, b):
        call(a, b)
        return a, b

    check_all(written, sample(2, 4), sample(2, 4), mesh_shape=mesh_shape, limit=10, grad=False)


@pytest.mark.parametrize("placement", [S0, S1, Shard(1, period=2)], ids=str)
def test_list_operators_need_no_communication_forward_or_backward(placement):
    def call(a, b):
        return torch._foreach_addcmul(torch._foreach_sin([a, b]), [a, b], [b, b], 0.5)

    check(call, sample(5, 4), sample(5, 4), placements=[placement] * 2, strict=True)


def skip_a_missing_kernel(cls, options):
    if cls is torch.optim.Adagrad and options.get("fused") and torch.__version__ < (2, 13):
        only_on_cpu("This PyTorch fuses Adagrad only on the CPU.")


OPTIMIZERS = {
    "SGD": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    "AdamW": (torch.optim.AdamW, {"lr": 0.1, "amsgrad": True}),
    "Adagrad": (torch.optim.Adagrad, {"lr": 0.1}),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("alike", [True, False], ids=["gradients lie alike", "gradients differ"])
def test_optimizer_steps(optimizer, kind, alike):
    skip_a_missing_kernel(optimizer[0], kind)
    homes = [S0, S1, R, Shard(0, unit=5)] + ([] if alike else [None])
    grads = homes if alike else [P, R, S1, S0, None]
    values = [sample(5, 4) for _ in homes]
    steps = [[sample(5, 4) for _ in homes] for _ in range(3)]

    def train(mesh):
        results = []
        for sharded in (False, True):
            parameters = [
                torch.nn.Parameter(place(value, mesh, home if sharded else None))
                for value, home in zip(values, homes, strict=True)
            ]
            stepper = optimizer[0](parameters, **optimizer[1], **kind)
            for step in steps:
                for parameter, grad, where in zip(parameters, step, grads, strict=True):
                    parameter.grad = place(grad, mesh, where if sharded else None)
                with dtensor.strict() if alike else contextlib.nullcontext():
                    stepper.step()
            results.append([parameter.detach() for parameter in parameters])
        assert_same(results[1], results[0])

    on_mesh(train, (3,))


def test_a_fused_step_takes_empty_parts_whatever_their_strides():
    value, grad = sample(5, 1), sample(5, 4)

    def step(mesh, where):
        parameter = torch.nn.Parameter(place(value, mesh, where))
        parameter.grad = place(grad, mesh, where)[:, :1].contiguous()
        torch.optim.AdamW([parameter], fused=True).step()
        return parameter.detach()

    on_mesh(lambda mesh: assert_same(step(mesh, S1), step(mesh, None)))


def mixed_homes(mesh):
    """The mesh, placements and shape of parameters of every kind."""
    return [
        (mesh, [S0, S1], (5, 4)),
        (mesh, None, (5, 4)),
        (mesh["tp"], [S0], (5, 4)),
        (mesh["dp"], [S1], (3, 1)),
        (mesh, Arrangement((S0, S0), (1, 0)), (5, 3)),
        (mesh, [R, R], ()),
        (DeviceMesh(device_type(), [3, 1, 2, 0]), [S0], (5, 2, 2)),
    ]


def noise(seed, shape, dtype=torch.float64):
    return here(torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)))


def check_over_a_mix(fn, homes=mixed_homes, dtype=torch.float64):
    """`fn(parameters)` returns, and leaves in them and their gradients, what it does if all are
    plain. Where a home is `Partial`, only the gradient is."""

    def rank(mesh):
        results = []
        for sharded in (False, True):
            parameters = []
            for seed, (where, placements, shape) in enumerate(homes(mesh)):
                pending = placements if sharded else None
                home = [R] if pending == [P] else pending
                parameters.append(torch.nn.Parameter(place(noise(seed, shape, dtype), where, home)))
                parameters[-1].grad = place(noise(seed + 50, shape, dtype), where, pending)
            returned = fn(parameters)
            results.append([returned, *((p.detach(), p.grad) for p in parameters)])
        assert_same(results[1], results[0])

    on_mesh(rank, (2, 2), ("dp", "tp"))


def with_a_pending_gradient(mesh):
    return [*mixed_homes(mesh), (mesh["dp"], [P], (4, 2))]


def on_halves(mesh):
    """As the stages of a pipeline lie."""
    return [(DeviceMesh(device_type(), ranks), [S0], (3, 2)) for ranks in ([0, 1], [2, 3])] + [
        (mesh, None, (2,))
    ]


def backward(parameters, step, scale=lambda loss: loss):
    losses = [((p - noise(step, p.shape, p.dtype)).abs() ** 4).sum() for p in parameters]
    scale(loss := sum(losses)).backward()
    return loss


EXTRAS = {"weight_decay": 0.1, "momentum": 0.9, "amsgrad": True, "centered": True, "max_iter": 2}


def stock_optimizers():
    """Each in each form. Muon has a test of its own, and SparseAdam takes no DTensor."""
    for name in sorted(set(torch.optim.__all__) - {"Optimizer", "Muon", "SparseAdam"}):
        if inspect.isclass(cls := getattr(torch.optim, name)):
            known = inspect.signature(cls).parameters
            options = {key: value for key, value in EXTRAS.items() if key in known}
            yield pytest.param(cls, options, id=name)
            for form in sorted({"foreach", "fused"} & set(known)):
                yield pytest.param(cls, options | {form: True}, id=f"{name}-{form}")


@pytest.mark.parametrize(("cls", "options"), list(stock_optimizers()))
def test_every_stock_optimizer_steps_and_reloads_its_state_over_a_mix(cls, options):
    skip_a_missing_kernel(cls, options)

    def train(parameters):
        saved = None
        for step in range(2):
            optimizer = cls(parameters, lr=0.01, **options)
            if saved:
                optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))

            def closure(optimizer=optimizer, step=step):
                optimizer.zero_grad(set_to_none=bool(step))
                return backward(parameters, step)

            optimizer.step(closure)
            torch.save(optimizer.state_dict(), saved := io.BytesIO())

    check_over_a_mix(train)


@pytest.mark.parametrize("placement", [S0, S1, R], ids=str)
def test_muon_is_as_near_to_the_exact_update_as_one_process(placement):
    # It orthogonalizes in bfloat16, where another order of summation shows.
    grad = noise(0, (8, 6))
    exact = grad / grad.norm()
    for _ in range(5):
        gram = exact @ exact.T
        exact = 3.4445 * exact + (-4.775 * gram + 2.0315 * gram @ gram) @ exact
    exact *= -((8 / 6) ** 0.5)

    def error(mesh, where):
        parameter = torch.nn.Parameter(place(torch.zeros_like(grad), mesh, where))
        parameter.grad = place(grad, mesh, where)
        torch.optim.Muon([parameter], lr=1).step()
        return ((parameter.detach() - exact).norm() / exact.norm()).item()

    for alone, sharded in on_mesh(lambda mesh: (error(mesh, None), error(mesh, placement))):
        assert sharded < 2 * alone < 0.2


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [2, 1, 3, 0.5, "inf", -torch.inf])
def test_clipping_by_norm_over_a_mix(order, foreach):
    def clip(parameters):
        return clip_grad_norm_(parameters, 1e-3, order, foreach=foreach)

    check_over_a_mix(clip, with_a_pending_gradient)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize(
    ("homes", "dtype"),
    [(on_halves, torch.float64), (mixed_homes, torch.bfloat16), (mixed_homes, torch.complex128)],
)
def test_clipping_on_parts_of_the_job_and_in_other_dtypes(homes, dtype, foreach):
    check_over_a_mix(lambda ps: clip_grad_norm_(ps, 0.5, foreach=foreach), homes, dtype)


@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_by_value_over_a_mix(foreach):
    check_over_a_mix(lambda ps: clip_grad_value_(ps, 0.5, foreach), with_a_pending_gradient)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize(("order", "value"), [(2, torch.inf), ("inf", torch.nan)])
def test_a_norm_that_is_not_finite_raises_on_every_rank(order, value, foreach):
    def clip(parameters):
        parameters[0].grad[-1, -1] = value
        with pytest.raises(RuntimeError, match="is non-finite"):
            clip_grad_norm_(parameters, 1.0, order, error_if_nonfinite=True, foreach=foreach)

    check_over_a_mix(clip)


def test_the_norms_of_a_list_share_one_all_reduce_which_strict_mode_refuses():
    values = [sample(5, 4) for _ in range(6)]

    def rank(mesh):
        placed = [place(x, mesh, p) for x, p in zip(values, [S0, S1, R, None, S0, S1], strict=True)]
        norms, counts = collectives(lambda: torch._foreach_norm(placed))
        assert_same(norms, [value.norm() for value in values])
        with dtensor.strict(), pytest.raises(dtensor.ShardingError, match="_foreach_norm"):
            torch._foreach_norm(placed)
        return counts

    assert on_mesh(rank) == [{"all_reduce": 1}] * 2


def test_a_plain_factor_of_a_list_gets_a_plain_gradient():
    def scale(a, factor):
        return torch._foreach_mul([a], factor)

    check(scale, sample(4, 2), sample(1).sum() + 2, placements=[S0, None])


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("homes", [mixed_homes, on_halves])
def test_a_gradient_scaler_skips_the_same_step_on_every_rank(homes, kind):
    def train(parameters):
        scaler = torch.amp.GradScaler(device_type(), init_scale=8.0, growth_interval=1)
        optimizer, scales = torch.optim.AdamW(parameters, lr=0.1, **kind), []
        for step in range(3):
            optimizer.zero_grad()
            backward(parameters, step, scaler.scale)
            if step == 1:
                parameters[0].grad[-1, -1] = torch.inf
            if step == 2:
                scaler.unscale_(optimizer)
                clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [16, 8, 16]

    check_over_a_mix(train, homes, torch.float32)


@pytest.mark.parametrize("kind", [{}, {"fused": True}], ids=str)
def test_schedulers_follow_a_sharded_loss_and_change_a_rate_that_is_a_tensor(kind):
    def train(parameters):
        optimizer = torch.optim.Adam(parameters, lr=torch.tensor(0.125), **kind)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        decay = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            loss = backward(parameters, 99)
            optimizer.step()
            plateau.step(loss.detach())
            decay.step()
        assert optimizer.param_groups[0]["lr"] == 0.125 / 2**5

    check_over_a_mix(train)


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)], ids=["SWA", "EMA"])
def test_averaged_models(average):
    def train(parameters):
        model = torch.nn.ParameterList(parameters)
        averaged = swa_utils.AveragedModel(model, multi_avg_fn=average)
        for _ in range(3):
            torch.optim.SGD(parameters, lr=0.1).step()
            averaged.update_parameters(model)
        return [parameter.detach() for parameter in averaged.parameters()]

    check_over_a_mix(train)


def test_an_infinity_on_one_rank_is_found_on_all():
    value = torch.ones(4, 2)
    value[3, 0] = torch.inf

    def unscale(mesh):
        grad, found = place(value, mesh, S0), here(torch.zeros(1))
        torch._amp_foreach_non_finite_check_and_unscale_([grad], found, here(torch.tensor([0.5])))
        assert_same(grad, value / 2)
        return found.item()

    assert on_mesh(unscale) == [1, 1]
