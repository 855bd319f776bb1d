"""torchao's quantized weights and low-bit optimizers, beside one plain process."""

import copy
import gc
import warnings

import pytest
import torch
from oracle import on_mesh, whole
from torch import nn
from torch.testing import assert_close

import funcol
from dtensor import DTensor, Shard, ShardingError, checkpoint, distribute_tensor, init_device_mesh
from dtensor.debug import CommDebugMode
from dtensor.parallel import ColwiseParallel, MixedPrecisionPolicy, fully_shard, parallelize_module

with warnings.catch_warnings(action="ignore"):  # It imports deprecated parts of PyTorch.
    pytest.importorskip("torchao")
    from torchao import optim
    from torchao.prototype.quantized_training.int8 import Int8QuantizedTrainingLinearWeight as Int8
    from torchao.quantization import Int8WeightOnlyConfig, quantize_
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import (
        NF4Tensor,
        linear_nf4,
        to_nf4,
    )

BATCH = torch.linspace(-2, 2, 6 * 64).view(6, 64).sin()


class QLoRA(nn.Module):
    def __init__(self, rows=64, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.weight = nn.Parameter(to_nf4(torch.randn(rows, 64) / 8, 16, 4), requires_grad=False)
        self.down, self.up = nn.Linear(64, 2, bias=False), nn.Linear(2, rows, bias=False)

    def forward(self, x):
        return (linear_nf4(x, self.weight) + self.up(self.down(x))).tanh()


def qlora(seed=0):
    return nn.Sequential(QLoRA(seed=seed), QLoRA(seed=seed + 1))


def int8(seed=0):
    """Its rows divide unevenly."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 11), nn.Linear(11, 7))
    for layer in model:
        layer.weight = nn.Parameter(Int8.from_float(layer.weight))
    return model


def sharded(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def values_of(weight):
    return weight.get_original_weight() if isinstance(weight, NF4Tensor) else weight.dequantize()


def gradients(model, batch):
    (loss := model(batch).square().mean()).backward()
    return whole(loss), [whole(x.grad) for x in model.parameters() if x.requires_grad]


@pytest.mark.parametrize("is_global", [True, False], ids=["one batch", "own batches"])
@pytest.mark.parametrize("shape", [(2,), (4,), (2, 2)], ids=str)
@pytest.mark.parametrize("build", [qlora, int8])
@pytest.mark.sampled
def test_quantized_weights_stay_packed_and_give_one_devices_gradients(build, shape, is_global):
    batch = BATCH if is_global else BATCH[:4]
    expected, (loss, grads) = build(), gradients(build(), batch)

    def rank(mesh):
        model = sharded(build(seed=funcol.get_rank()), mesh)  # All get the first rank's weights.
        part = model[0].weight._local_tensor
        assert type(part) is type(expected[0].weight.detach())
        assert len(part) <= -(-len(expected[0].weight) // shape[-1])
        assert torch.equal(model[0].weight.full_tensor(), values_of(expected[0].weight))
        for _ in range(2):
            model.zero_grad()
            if is_global:
                found = gradients(model, distribute_tensor(batch, mesh, [Shard(0)] * mesh.ndim))
                assert_close(found, (loss, grads))
            else:
                own = batch.chunk(mesh.size())[funcol.get_rank()]
                assert_close(gradients(model, own)[1], grads)

    on_mesh(rank, shape)


def test_a_unit_sends_its_packed_bytes_at_once_and_frees_them():
    def count():
        gc.collect()
        return sum(type(x) is NF4Tensor and len(x) == 64 for x in gc.get_objects())

    def rank(mesh):
        model = fully_shard(qlora().requires_grad_(False), mesh=mesh)
        funcol.all_reduce(BATCH, "sum", mesh)
        before = count()
        funcol.all_reduce(BATCH, "sum", mesh)
        with CommDebugMode() as mode:
            output = model(BATCH.clone().requires_grad_())
        funcol.all_reduce(BATCH, "sum", mesh)
        assert count() == before
        funcol.all_reduce(BATCH, "sum", mesh)
        output.sum().backward()
        return mode.get_total_counts()

    assert on_mesh(rank) == [2, 2]  # One for both weights, and one for the adapters.


def test_int8_weights_train_and_take_the_dtype_of_the_policy(tmp_path):
    expected = int8()
    grads = gradients(expected, BATCH)[1]
    target = expected[0].weight.dequantize() - grads[0]

    def rank(mesh):
        model = sharded(int8(), mesh)
        gradients(model, BATCH)
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        # It rounds at random, to either neighbour.
        steps = target.abs().amax(1, keepdim=True) / 127
        assert ((model[0].weight.full_tensor() - target).abs() <= steps * 1.001).all()
        checkpoint.save({"model": model}, tmp_path)
        checkpoint.load({"model": (again := sharded(int8(1), mesh))}, tmp_path)
        assert_close(again[0].weight.full_tensor(), model[0].weight.full_tensor())
        half = sharded(int8(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        assert torch.equal(half(BATCH), int8().bfloat16()(BATCH.bfloat16()))

    assert (grads[0].abs() > target.abs().max() / 127).any()
    on_mesh(rank)


def test_a_qlora_run_resumes_exactly_and_other_weights_are_refused(tmp_path):
    def rank(mesh):
        checkpoint.save({"model": (model := sharded(qlora(), mesh))}, tmp_path / "same")
        checkpoint.save({"model": sharded(qlora(5), mesh)}, tmp_path / "other")
        checkpoint.load({"model": model}, tmp_path / "same")
        assert torch.equal(model(BATCH), qlora()(BATCH))
        with pytest.raises(checkpoint.CheckpointError, match="then quantize them"):
            checkpoint.load({"model": model}, tmp_path / "other")
        assert torch.equal(model(BATCH), qlora()(BATCH))
        model[0].weight._local_tensor.scaler_mean += funcol.get_rank()
        with pytest.raises(ShardingError, match="quantized apart"):
            model(BATCH)

    on_mesh(rank)
    plain = {"model": {"0.weight": torch.empty(64, 64)}}
    checkpoint.load(plain, tmp_path / "same")
    assert torch.equal(plain["model"]["0.weight"], values_of(qlora()[0].weight))


def test_what_cannot_be_split_is_refused():
    def rank(mesh):
        with pytest.raises(ShardingError, match=r"NF4Tensor does not split .*ignored_params"):
            fully_shard(QLoRA(rows=7), mesh=mesh)
        with pytest.raises(ShardingError, match="only into rows"):
            fully_shard(QLoRA(), mesh=mesh, shard_placement_fn=lambda _: Shard(1))
        quantize_(layer := nn.Linear(64, 8), Int8WeightOnlyConfig())
        with pytest.raises(ShardingError, match="no fsdp_pre_all_gather"):
            fully_shard(layer, mesh=mesh)
        with pytest.raises(ShardingError, match="quantized"):
            parallelize_module(int8(), mesh, {"0": ColwiseParallel()})

    on_mesh(rank)


def stepped(model, optimizer, steps):
    for step in steps:
        model(BATCH * (step + 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(x).detach() for x in model.parameters()]


def low_bit_run(name, folder, is_compiled):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(64, 128, bias=False))
    mesh, make = init_device_mesh("cpu", (2,)), getattr(optim, name)
    with torch.compiler.set_stance("default" if is_compiled else "force_eager"):
        expected = stepped(alone := copy.deepcopy(start), make(alone.parameters()), range(4))
        model = sharded(copy.deepcopy(start), mesh)
        stepped(model, optimizer := make(model.parameters()), range(2))
        checkpoint.save({"model": model, "optimizer": optimizer}, folder)
        assert_close(stepped(model, optimizer, range(2, 4)), expected)

        again = parallelize_module(copy.deepcopy(start), mesh, {"0": ColwiseParallel()})
        checkpoint.load({"model": again, "optimizer": (fresh := make(again.parameters()))}, folder)
        assert_close(stepped(again, fresh, range(2, 4)), expected)
    for moments in (*optimizer.state.values(), *fresh.state.values()):
        for moment in (moments["exp_avg"], moments["exp_avg_sq"]):
            assert isinstance(moment, DTensor)
            assert moment._local_tensor.codes.nbytes <= moment.numel() // 2


@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [
        *((name, False) for name in ("AdamW8bit", "Adam4bit", "AdamWFp8")),
        pytest.param("AdamW8bit", True, marks=pytest.mark.exhaustive),
    ],
)
def test_low_bit_moments_stay_sharded_and_resume(on_ranks, tmp_path, name, is_compiled):
    on_ranks(low_bit_run, name, tmp_path, is_compiled)
