"""PEFT's LoRA and DoRA on sharded models, beside one plain process."""

import functools

import pytest
import torch
from oracle import here, on_every_device
from pretrained import MESHES, mesh_of, plain, ranks_of, saved, share_held, weights_of
from torch.testing import assert_close

import funcol
from dtensor import DTensor, Shard, distribute_tensor
from dtensor.debug import explain
from dtensor.huggingface import from_pretrained
from dtensor.parallel import ColwiseParallel, fully_shard, infer_plan, parallelize_module

peft = pytest.importorskip("peft")

TOKENS = torch.arange(4 * 7).view(4, 7) * 37 % 131
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """In float32, two steps with such large adapters would magnify rounding a thousand times."""
    return functools.partial(saved, tmp_path_factory.mktemp("models"), dtype=torch.float64)


def adapted(model, is_dora, name="default"):
    """Neither matrix starts at zero, so that every gradient counts."""
    settings = peft.LoraConfig(
        r=3,
        target_modules="all-linear",
        use_dora=is_dora,
        lora_dropout=0.0,
        init_lora_weights=False,
        fan_in_fan_out=model.config.model_type == "gpt2",
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(3)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, settings)
        model.set_adapter(name)
        return model
    return peft.get_peft_model(model, settings, name)


def sharded(folder, mesh, is_dora, order):
    if order == "after":
        return adapted(from_pretrained(folder, mesh), is_dora)
    model = adapted(plain(folder), is_dora)
    if "tp" in mesh.mesh_dim_names:
        parallelize_module(model, mesh["tp"], infer_plan(model, mesh, here(TOKENS)))
    if "dp" in mesh.mesh_dim_names:
        inner = model.get_base_model()
        blocks = inner.model.layers if folder.name == "llama" else inner.transformer.h
        for unit in (*blocks, inner):
            fully_shard(unit, mesh=mesh["dp"])
    return model


def batch_on(mesh):
    if mesh is None or "dp" not in mesh.mesh_dim_names:
        return here(TOKENS)
    return distribute_tensor(TOKENS, mesh["dp"], [Shard(0)], src_data_rank=None)


def trained(model, mesh=None):
    """The losses of two steps."""
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.05)
    losses = []
    for _ in range(2):
        (loss := model(input_ids=batch_on(mesh), labels=batch_on(mesh)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@on_every_device
@pytest.mark.parametrize("is_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(("kind", "sizes"), [*(("llama", m) for m in MESHES), ("gpt2", "tp")])
@pytest.mark.sampled
def test_an_adapter_trains_saves_loads_and_merges(folder_of, tmp_path, kind, sizes, order, is_dora):
    folder, expected = folder_of(kind), adapted(plain(folder_of(kind)), is_dora)
    losses = trained(expected)
    scores = expected(input_ids=here(TOKENS)).logits.detach()

    def rank():
        model = sharded(folder, mesh := mesh_of(MESHES[sizes]), is_dora, order)
        assert_close(trained(model, mesh), losses, **CLOSE)
        assert_close(weights_of(model), expected.state_dict(), **CLOSE)
        model.save_pretrained(tmp_path / "adapter", is_main_process=funcol.get_rank() == 0)
        share = share_held(model)
        again = peft.PeftModel.from_pretrained(from_pretrained(folder, mesh), tmp_path / "adapter")
        assert_close(weights_of(again), expected.state_dict(), **CLOSE)
        again.merge_and_unload().save_pretrained(tmp_path / kind)
        return share

    shares = funcol.simulate(rank, ranks_of(MESHES[sizes]))
    assert sum(shares) / len(shares) < 0.65
    loaded = peft.PeftModel.from_pretrained(plain(folder), tmp_path / "adapter")
    for model in (loaded, plain(tmp_path / kind)):
        assert_close(model(input_ids=here(TOKENS)).logits, scores, **CLOSE)


@pytest.mark.parametrize("is_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize("sizes", ["tp", "dp x tp"])
@pytest.mark.sampled(1)
def test_either_order_sends_the_same(folder_of, sizes, is_dora):
    def rank(order):
        model = sharded(folder_of("llama"), mesh := mesh_of(MESHES[sizes]), is_dora, order)
        batch = batch_on(mesh)
        model(input_ids=batch)  # The first call shards adapters that came after `fully_shard`.
        report = explain(lambda: model(input_ids=batch, labels=batch).loss.backward())
        return sorted((each.kind, each.ranks, each.bytes) for each in report.collectives)

    before, after = (
        funcol.simulate(rank, ranks_of(MESHES[sizes]), args=[order])[0]
        for order in ("before", "after")
    )
    assert before == after
    # Along "tp" nothing is gathered, and nothing is larger than the activations of the residual.
    along_tp = [(kind, size) for kind, ranks, size in after if ranks == (0, 1)]
    assert {kind for kind, _ in along_tp} == {"all_reduce"}
    assert max(size for _, size in along_tp) <= TOKENS.numel() * 24 * 8


@pytest.mark.parametrize("is_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.sampled(1)
def test_a_second_adapter_is_sharded_too(folder_of, is_dora):
    losses = trained(adapted(adapted(plain(folder_of("llama")), False), is_dora, "second"))

    def rank():
        model = adapted(adapted(from_pretrained(folder_of("llama")), False), is_dora, "second")
        layer = model.get_base_model().model.layers[0].mlp.up_proj
        assert layer.lora_B["second"].weight.placements == (Shard(0),)
        assert_close(trained(model), losses, **CLOSE)

    funcol.simulate(rank, 2)


def test_a_plan_may_name_the_adapted_layer(folder_of):
    def rank():
        model = adapted(plain(folder_of("llama")), False).get_base_model()
        plan = {"model.layers.*.mlp.up_proj": ColwiseParallel()}
        layer = parallelize_module(model, mesh_of({"tp": 2}), plan).model.layers[0].mlp.up_proj
        parts = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
        return [isinstance(part.weight, DTensor) for part in parts]

    assert funcol.simulate(rank, 2) == [[True, False, True]] * 2


def test_a_models_own_adapter_saves_alone(folder_of, tmp_path):
    def with_adapter(model):
        torch.manual_seed(3)
        model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
        return model

    expected = with_adapter(plain(folder_of("llama")))(TOKENS).logits

    def rank():
        model = from_pretrained(folder_of("llama"), mesh_of(MESHES["dp x tp"]))
        with_adapter(model).save_pretrained(tmp_path)

    funcol.simulate(rank, 4)
    loaded = peft.PeftModel.from_pretrained(plain(folder_of("llama")), tmp_path)
    assert_close(loaded(input_ids=TOKENS).logits, expected)
