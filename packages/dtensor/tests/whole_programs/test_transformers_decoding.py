"""A Llama with 9 query heads and 3 key heads decodes sharded, with no change to its code."""

import contextlib
import copy

import pytest
import torch
from oracle import device_type, here, on_every_device
from transformers import Cache, LlamaConfig, LlamaForCausalLM

import funcol
from dtensor import Shard, init_device_mesh
from dtensor.debug import CommDebugMode
from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

BLOCKS, HEAD, STEPS, PAD = 2, 8, 8, 0
SECONDS = 200
PROMPT = [[5, 17, 42, 8, 23]]
PADDED_BATCH = [[5, 17, 42, 8, 23], [PAD, PAD, 61, 3, 30], [PAD, PAD, PAD, PAD, 9]]
KEY_HEADS_A_RANK = {2: [2, 1], 4: [1, 1, 1, 0]}

PLAN = {
    "model.layers.*.self_attn.q_proj": ColwiseParallel(unit=3 * HEAD),
    "model.layers.*.self_attn.[kv]_proj": ColwiseParallel(unit=HEAD),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(unit=3 * HEAD),
    "model.layers.*.mlp.gate_proj": ColwiseParallel(),
    "model.layers.*.mlp.up_proj": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}


def small_llama(attention="sdpa"):
    config = LlamaConfig(
        vocab_size=97,
        hidden_size=9 * HEAD,
        intermediate_size=50,
        num_hidden_layers=BLOCKS,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=False,
        initializer_range=0.1,  # Large enough for attention to decide the tokens.
        pad_token_id=PAD,
        eos_token_id=None,
        attn_implementation=attention,
    )
    torch.manual_seed(0)
    return here(LlamaForCausalLM(config).eval())


def generate(model, prompt):
    ids = here(torch.tensor(prompt))
    return model.generate(
        ids,
        attention_mask=(ids != PAD).long(),
        max_new_tokens=STEPS,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )


@contextlib.contextmanager
def counting_each_step(model):
    """Gives a list that gains the collectives and the last resorts of each forward pass."""
    counts = []

    def count_and_restart(*_):
        counts.append((dict(mode.get_comm_counts()), dict(mode.get_last_resort_counts())))
        mode.get_comm_counts().clear()
        mode.get_last_resort_counts().clear()

    with CommDebugMode() as mode, model.register_forward_hook(count_and_restart):
        yield counts


def decode(model, prompt, context):
    # A dispatch mode turns the shortcuts off, so values are taken both with and without one.
    with context():
        output = generate(model, prompt)
        with counting_each_step(model) as counts:
            counted = generate(model, prompt)
    cache = next(value for value in output.values() if isinstance(value, Cache))
    return {
        "logits": [*output.logits, *counted.logits],
        "tokens": [output.sequences.tolist(), counted.sequences.tolist()],
        "counts": counts,
        "cache": [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)],
    }


def decode_sharded(model, prompt, context):
    mesh = init_device_mesh(device_type(), (funcol.get_world_size(),))
    result = decode(parallelize_module(copy.deepcopy(model), mesh, PLAN), prompt, context)
    cache = result["cache"]
    return result | {
        "placements": [tensor.placements for tensor in cache],
        "local_heads": [tensor.to_local().size(1) for tensor in cache],
        "cache": [tensor.full_tensor() for tensor in cache],
    }


def check_values(results, expected):
    for result in results:
        torch.testing.assert_close(result["logits"], expected["logits"])
        torch.testing.assert_close(result["cache"], expected["cache"])
        assert result["tokens"] == expected["tokens"]


def check_collectives(results):
    for result in results:
        assert result["counts"] == [({"all_reduce": 2 * BLOCKS}, {})] * STEPS


def check_cache_is_sharded(results):
    for result, heads in zip(results, KEY_HEADS_A_RANK[len(results)], strict=True):
        assert result["placements"] == [(Shard(1),)] * 2 * BLOCKS
        assert result["local_heads"] == [heads] * 2 * BLOCKS


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.exhaustive)])
def on_processes(request, on_ranks):
    return on_ranks(decode_sharded, small_llama(), PROMPT, torch.no_grad, size=request.param)


def test_logits_and_tokens_are_those_of_one_process(on_processes):
    check_values(on_processes, decode(small_llama(), PROMPT, torch.no_grad))


def test_a_step_makes_two_all_reduces_a_block_and_nothing_else(on_processes):
    check_collectives(on_processes)


def test_the_cache_is_sharded_by_key_head(on_processes):
    check_cache_is_sharded(on_processes)


@on_every_device
@pytest.mark.timeout(SECONDS)
@pytest.mark.parametrize(
    ("ranks", "context"),
    [
        (2, torch.inference_mode),
        (4, torch.no_grad),
        pytest.param(2, torch.no_grad, marks=pytest.mark.exhaustive),
        pytest.param(4, torch.inference_mode, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("prompt", [PROMPT, PADDED_BATCH], ids=["single", "padded"])
@pytest.mark.sampled
def test_the_same_holds_for_other_ways_to_decode(prompt, attention, context, ranks):
    args = (small_llama(attention), prompt, context)
    results = funcol.simulate(decode_sharded, ranks, args=args)
    check_values(results, decode(*args))
    check_collectives(results)
    check_cache_is_sharded(results)
