"""Unchanged Transformers models whose tokens are sharded along the sequence."""

import copy

import pytest
import torch
from oracle import S0, R, on_mesh, whole
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig, MixtralConfig

from dtensor import distribute_tensor
from dtensor._moves.events import CommEvent, listening
from dtensor.parallel import (
    ColwiseParallel,
    ExpertParallel,
    RowwiseParallel,
    causal_shard,
    fully_shard,
    parallelize_module,
)

LENGTH, HEAD = 37, 8
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
CONFIGS = {
    "llama": (LlamaConfig, {}),
    "window": (MistralConfig, {"sliding_window": 7}),
    "experts": (MixtralConfig, {"num_local_experts": 4, "output_router_logits": True}),
}
TENSOR_PLAN = {
    "model.layers.*.self_attn.q_proj": ColwiseParallel(unit=2 * HEAD),
    "model.layers.*.self_attn.[kv]_proj": ColwiseParallel(unit=HEAD),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(unit=2 * HEAD),
    "lm_head": ColwiseParallel(),
}


def batches(kind, steps):
    generator, at = torch.Generator().manual_seed(1), torch.arange(LENGTH)
    for step in range(steps):
        ids = torch.randint(50, (2, LENGTH), generator=generator)
        batch = {"input_ids": ids, "labels": ids}
        if kind == "padded":
            present = torch.stack([at >= 3 + step, at < LENGTH - 11])
            batch |= {"attention_mask": present.long(), "labels": ids.masked_fill(~present, -100)}
        elif kind == "packed":
            batch["position_ids"] = torch.stack([at % (9 + step), at % 20])
        yield batch


def sharded(model, mesh, is_fully_sharded):
    names = mesh.mesh_dim_names
    if "tp" in names:
        parallelize_module(model, mesh["tp"], TENSOR_PLAN)
    if "ep" in names:
        parallelize_module(model, mesh["ep"], {"model.layers.*.mlp.experts": ExpertParallel()})
    data = mesh[tuple(name for name in names if name in ("dp", "cp"))]
    for module in (*model.model.layers, model) if is_fully_sharded else ():
        fully_shard(module, mesh=data)
    return data


def placed(batch, data):
    def place(name, tensor):
        along = causal_shard(1, LENGTH, data["cp"].size()) if name == "input_ids" else R
        if data.ndim == 1 and along is R:
            return tensor
        placements = [S0 if dim == "dp" else along for dim in data.mesh_dim_names]
        return distribute_tensor(tensor, data, placements, src_data_rank=None)

    return {name: place(name, tensor) for name, tensor in batch.items()}


def train(model, batches):
    """The losses, and the first step's gradients."""
    torch.manual_seed(2)
    optimizer, losses, gradients = torch.optim.AdamW(model.parameters(), 1e-3), [], None
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        gradients = gradients or {n: whole(p.grad).clone() for n, p in model.named_parameters()}
        optimizer.step()
        losses.append(loss.item())
    return losses, gradients


def compare(name, kind, dims, is_fully_sharded, dropout, steps):
    make, options = CONFIGS[name]
    model = AutoModelForCausalLM.from_config(make(**SIZES, **options, attention_dropout=dropout))
    expected = train(copy.deepcopy(model), batches(kind, steps))

    def rank(mesh):
        data = sharded(own := copy.deepcopy(model), mesh, is_fully_sharded)
        given = [placed(batch, data) for batch in batches(kind, steps)]
        with listening((events := []).append):
            losses, gradients = train(own, given)
        torch.testing.assert_close(losses, expected[0], rtol=0, atol=1e-5)
        torch.testing.assert_close(gradients, expected[1], rtol=1e-4, atol=1e-6)
        # Each layer's two passes communicate within the operator, and move no operand.
        rings = [e.moves for e in events if isinstance(e, CommEvent) and "attention" in e.cause]
        assert rings == [[]] * (4 * steps)

    on_mesh(rank, tuple(dims.values()), tuple(dims))


@pytest.mark.parametrize(
    ("name", "kind", "dims", "is_fully_sharded", "dropout"),
    [
        ("llama", "whole", {"cp": 3}, False, 0.1),
        ("llama", "padded", {"cp": 2, "tp": 2}, True, 0),
        ("window", "packed", {"dp": 2, "cp": 2}, True, 0.1),
        ("experts", "padded", {"cp": 2, "ep": 2}, False, 0.1),
    ],
    ids=str,
)
def test_a_model_trains_as_on_one_device(name, kind, dims, is_fully_sharded, dropout):
    compare(name, kind, dims, is_fully_sharded, dropout, steps=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "dropout"), [("padded", 0.1), ("packed", 0)])
@pytest.mark.parametrize(
    ("name", "dims"),
    [
        *(("llama", {"cp": 2, other: 2}) for other in ("dp", "tp")),
        ("llama", {"dp": 2, "cp": 2, "tp": 2}),
        *(("experts", {"cp": 2, other: 2}) for other in ("dp", "tp", "ep")),
    ],
    ids=str,
)
def test_twenty_steps(name, dims, kind, dropout):
    compare(name, kind, dims, True, dropout, steps=20)
