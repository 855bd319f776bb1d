"""Training a Transformers mixture with its experts split, beside the other kinds of sharding."""

import copy

import pytest
import torch
from oracle import S0, assert_same, collectives, here, on_every_device, on_mesh, place, whole
from transformers import MixtralConfig, MixtralForCausalLM, MuseSparkTextConfig
from transformers.models.muse_spark.modeling_muse_spark import MuseSparkExperts

from dtensor import Replicate, checkpoint
from dtensor.debug import CommDebugMode, explain
from dtensor.parallel import (
    ColwiseParallel,
    ExpertParallel,
    MixedPrecisionPolicy,
    RowwiseParallel,
    fully_shard,
    parallelize_module,
)

pytestmark = on_every_device

EXPERTS = "model.layers.*.mlp.experts"
ATTENTION = {
    "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(unit=4),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(unit=4),
}


def mixture(*, is_normed=False):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_local_experts": 5}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "initializer_range": 0.3}
    config = MixtralConfig(vocab_size=11, num_hidden_layers=1, **sizes, **heads, **options)
    model = MixtralForCausalLM(config)
    if is_normed:  # These experts have a parameter that is not stacked.
        widths = {"moe_hidden_size": 8, "moe_intermediate_size": 12, "num_local_experts": 5}
        experts = MuseSparkExperts(
            MuseSparkTextConfig(**widths, experts_implementation="grouped_mm")
        )
        for parameter in experts.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        model.model.layers[0].mlp.experts = experts
    return model


def flat(mesh):
    return mesh["dp", "ep"]._flatten()


# The mesh's shape and names, and the data mesh.
LAYOUTS = {
    "same dimension": ((2,), ("ep",), lambda mesh: mesh),
    "same of 3": ((3,), ("ep",), lambda mesh: mesh),
    "other dimension": ((2, 2), ("dp", "ep"), lambda mesh: mesh["dp"]),
    "hybrid": ((2, 2), ("dp", "ep"), lambda mesh: mesh),
    "hybrid, experts outermost": ((2, 2), ("ep", "dp"), lambda mesh: mesh),
    "flattened": ((2, 2), ("dp", "ep"), flat),
    "flattened with 1": ((1, 2), ("dp", "ep"), flat),
    "beside tp": ((2, 2), ("ep", "tp"), lambda mesh: mesh["ep"]),
}


def shard(model, mesh, data=None, **options):
    has_tp = "tp" in mesh.mesh_dim_names
    if has_tp:
        parallelize_module(model, mesh["tp"], ATTENTION)
    parallelize_module(model, mesh["ep"], {EXPERTS: ExpertParallel(hidden=has_tp and "tp")})
    for module in (*model.model.layers, model) if data else ():
        fully_shard(module, mesh=data, **options)
    return model


def batches(count, step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(11, (count, 2, 5), generator=generator)


def train(model, batches_at, **arguments):
    """For each step: the batches' two losses, the gradients' norm, and those after clipping."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    for step in range(2):
        outputs = [model(ids, labels=ids, use_cache=False, **arguments) for ids in batches_at(step)]
        (sum(output.loss for output in outputs) / len(outputs)).backward()
        norm, sent = collectives(lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        assert sent == ({} if type(norm) is torch.Tensor else {"all_reduce": 1})
        grads = {name: parameter.grad for name, parameter in model.named_parameters()}
        yield [(output.loss, output.aux_loss) for output in outputs], norm, grads
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("is_normed", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(4)
def test_fully_shard_with_own_batches(layout, is_normed):
    check_own_batches(layout, mixture(is_normed=is_normed))


@pytest.mark.parametrize("layout", ["same dimension", "flattened"])
def test_shared_parameters_and_checkpointed_blocks(layout):
    model = mixture(is_normed=True)
    # Transformers has renamed it.
    (
        getattr(model, "activation_checkpointing_enable", None)
        or model.gradient_checkpointing_enable
    )()
    check_own_batches(layout, model)


def test_experts_as_a_unit_of_their_own():
    def prepare(model, mesh, data):
        experts = shard(model, mesh).model.layers[0].mlp.experts
        fully_shard(experts, mesh=next(own_meshes[mesh.get_rank()])(mesh))
        return fully_shard(model, mesh=data)

    own_meshes = [iter([flat, lambda mesh: mesh["dp"]]) for _ in range(4)]
    for _ in range(2):
        check_own_batches("flattened", mixture(is_normed=True), prepare)


def check_own_batches(layout, model, prepare=shard):
    shape, names, data_of = LAYOUTS[layout]
    count = on_mesh(lambda mesh: data_of(mesh).size(), shape, names)[0]
    expected = list(train(copy.deepcopy(model), lambda step: batches(count, step)))

    def rank(mesh):
        index = data_of(mesh).ranks.index(mesh.get_rank())
        own = prepare(here(copy.deepcopy(model)), mesh, data_of(mesh))
        steps = train(own, lambda step: [here(batches(count, step)[index])])
        for found, (losses, *rest) in zip(steps, expected, strict=True):
            assert_same(found, ([losses[index]], *rest))
        stack = own.model.layers[0].mlp.experts.down_proj
        assert len(stack.to_local()) <= 3

    on_mesh(rank, shape, names)


@pytest.mark.parametrize(
    ("layout", "is_fully_sharded"),
    [
        *((layout, True) for layout in LAYOUTS if layout != "same of 3"),
        *((layout, False) for layout in ("same of 3", "other dimension", "beside tp")),
    ],
)
@pytest.mark.sampled(3)
def test_a_batch_that_is_one_dtensor(layout, is_fully_sharded):
    (shape, names, data_of), model = LAYOUTS[layout], mixture()
    expected = list(train(copy.deepcopy(model), lambda step: [batches(2, step).flatten(0, 1)]))

    def rank(mesh):
        data = data_of(mesh)
        own = shard(here(copy.deepcopy(model)), mesh, data if is_fully_sharded else None)
        with CommDebugMode() as mode:
            found = list(
                train(own, lambda n: [place(batches(2, n).flatten(0, 1), data, [S0] * data.ndim)])
            )
        assert_same(found, expected)
        assert not mode.get_last_resort_counts()

    on_mesh(rank, shape, names)


def test_the_auxiliary_loss_of_a_padded_batch():
    model, mask = mixture(), torch.tensor([[1, 1, 1, 0, 0], [1] * 5])
    expected = list(train(copy.deepcopy(model), lambda n: batches(1, n), attention_mask=mask))

    def rank(mesh):
        own, own_mask = shard(here(copy.deepcopy(model)), mesh), place(mask, mesh, [S0])
        with CommDebugMode() as mode:
            steps = train(
                own, lambda n: [place(batches(1, n)[0], mesh, [S0])], attention_mask=own_mask
            )
            assert_same(list(steps), expected)
        assert not mode.get_last_resort_counts()

    on_mesh(rank, (2,), ("ep",))


def test_tensor_parallel_attention_on_the_same_ranks():
    model = mixture()
    expected = list(train(copy.deepcopy(model), lambda step: batches(1, step)))

    def rank(mesh):
        own = here(copy.deepcopy(model))
        parallelize_module(own, mesh, ATTENTION | {EXPERTS: ExpertParallel()})
        assert_same(list(train(own, lambda step: here(batches(1, step)))), expected)
        assert collectives(lambda: own(here(batches(1, 0)[0])))[1] == {"all_reduce": 2}

    on_mesh(rank)


@pytest.mark.parametrize("layout", ["same dimension", "hybrid", "flattened"])
def test_the_policies_of_fully_shard_hold_for_the_experts(layout):
    (shape, names, data_of), model = LAYOUTS[layout], mixture()
    model.set_experts_implementation("eager")  # It casts nothing by itself.

    def rank(mesh):
        data, grads = data_of(mesh), []
        ids = here(batches(4, 0)[mesh.get_rank()])
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for factor in (data.size(), 1):
            own = shard(here(copy.deepcopy(model)), mesh, data, mp_policy=policy)
            own.model.layers[0].set_gradient_divide_factor(factor)
            report = explain(lambda own=own: own(ids, labels=ids).loss.backward())
            grads.append(own.model.layers[0].mlp.experts.down_proj.grad)
        assert grads[0].dtype == torch.float32
        assert_same(grads[1], whole(grads[0]) * data.size())
        inside = [c for c in report.collectives if "experts" in (c.module or "") and not c.upkeep]
        assert {c.dtype for c in inside if c.kind == "all_to_all_single"} == {"bfloat16"}
        assert all(c.kind == "all_to_all_single" or c.mesh_dim == "dp" for c in inside)
        assert (Replicate() in grads[0].placements) == (layout == "hybrid")

    on_mesh(rank, shape, names)


def test_a_penalty_on_the_experts_outside_their_call():
    model = mixture()

    def loss_of(own, ids):
        return own(ids, labels=ids).loss + own.model.layers[0].mlp.experts.down_proj.square().sum()

    reference = copy.deepcopy(model)
    (sum(loss_of(reference, ids) for ids in batches(2, 0)) / 2).backward()

    def rank(mesh):
        own = copy.deepcopy(shard(here(copy.deepcopy(model)), mesh, mesh))
        loss_of(own, here(batches(2, 0)[mesh.get_rank()])).backward()
        assert_same([p.grad for p in own.parameters()], [p.grad for p in reference.parameters()])

    on_mesh(rank, (2,), ("ep",))


@pytest.mark.parametrize("layout", ["same of 3", "flattened", "beside tp"])
def test_saving_and_loading_into_a_meta_model(layout, tmp_path, device):
    (shape, names, data_of), model, ids = LAYOUTS[layout], mixture(), batches(1, 0)[0]
    model.save_pretrained(tmp_path / "plain")
    expected = model(ids).logits

    def rank(mesh):
        with torch.device("meta"):
            first, second = (shard(mixture(), mesh, data_of(mesh)) for _ in range(2))
        checkpoint.load_safetensors(first, tmp_path / "plain")
        assert_same(first(here(ids)).logits, expected)
        checkpoint.save(first.state_dict(), tmp_path / "sharded")
        checkpoint.load(state := second.to_empty(device=device).state_dict(), tmp_path / "sharded")
        assert_same(dict(state), dict(model.state_dict()))
        assert Replicate() not in second.model.layers[0].mlp.experts.down_proj.placements

    on_mesh(rank, shape, names)
