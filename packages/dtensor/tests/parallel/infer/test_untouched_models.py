"""`infer_plan` and a prediction of `explain` leave a model as it was, whatever its forward does."""

import contextlib
import copy
import pickle
import random
import types

import pytest
import torch
import transformers
from explaining import absent_mesh
from torch import nn

from dtensor import ShardingError
from dtensor.debug import explain
from dtensor.parallel import infer_plan, parallelize_module

pytestmark = pytest.mark.timeout(200)

SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 20, "num_hidden_layers": 2}
MASKS = {}

TOOLS = {
    "infer_plan": lambda model, **inputs: infer_plan(model, 2, (), inputs),
    "explain": explain,
}
every_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


def doubled(module, args, output):
    return output * 2


class Restless(nn.Module):
    has_hook = False

    def __init__(self, fails):
        super().__init__()
        self.up, self.down, self.fails = nn.Linear(4, 8), nn.Linear(8, 4), fails
        self.config = types.SimpleNamespace(calls=0, caches={"outputs": []})
        self.seen, self.generator = set(), random.Random(0)

    def forward(self, x):
        if not Restless.has_hook:
            self.up.register_forward_hook(doubled)
            Restless.has_hook = True
        self.register_buffer("mask", MASKS.setdefault("ones", torch.ones(4)))
        self.gain = nn.Parameter(torch.ones(4))
        self.config.calls += 1
        self.seen.add(self.generator.random() + random.random())
        torch.manual_seed(1)
        self.config.caches["outputs"].append(y := self.down(self.up(x)) * self.mask * self.gain)
        if self.fails:
            raise KeyError
        return y


@every_tool
@pytest.mark.parametrize("fails", [False, True])
def test_a_model_that_changes_itself(tool, fails):
    def state():
        return pickle.dumps(model), torch.get_rng_state().tolist(), random.getstate()

    model, x = Restless(fails), torch.ones(2, 4)
    before = state()
    for _ in range(2):
        with pytest.raises((KeyError, ShardingError)) if fails else contextlib.nullcontext():
            tool(model, x=x)
        assert state() == before
        assert (MASKS, Restless.has_hook) == ({}, False)


def llama():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))
    return model, {"input_ids": torch.tensor([[1, 2, 3]]), "output_hidden_states": True}


def llava():
    vision = transformers.CLIPVisionConfig(**SIZES, num_hidden_layers=2, image_size=4, patch_size=2)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_id=19
    )
    inputs = {"input_ids": torch.tensor([[1, *[19] * 4]]), "pixel_values": torch.randn(1, 3, 4, 4)}
    return transformers.LlavaForConditionalGeneration(config), inputs


@every_tool
@pytest.mark.parametrize("build", [llama, llava])
def test_transformers_gives_the_same_outputs_afterwards(tool, build):
    model, inputs = build()
    reference = copy.deepcopy(model)
    # LLaVA counts its image tokens, which takes values. Its vision tower has run by then.
    with contextlib.suppress(ShardingError) if build is llava else contextlib.nullcontext():
        tool(model, **inputs)
    assert not any(part._forward_hooks for part in model.modules())
    for _ in range(2):
        outputs = (dict(each(**inputs, use_cache=False)) for each in (model, reference))
        torch.testing.assert_close(*outputs)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_sharded_model_and_its_cache_are_explained_alike_each_time():
    model, inputs = llama()
    parallelize_module(model, absent_mesh(2), infer_plan(model, 2, (), inputs))
    cache = transformers.DynamicCache()
    first, second = (explain(model, **inputs, past_key_values=cache) for _ in range(2))
    assert [c.bytes for c in first.collectives] == [c.bytes for c in second.collectives] != []
    assert len(second.output.hidden_states) == 3
    assert cache.get_seq_length() == 0


def test_a_filled_cache_is_left_as_it_was():
    model, inputs = llama()
    with torch.no_grad():
        cache = model(**inputs, use_cache=True).past_key_values
    keys = [layer.keys for layer in cache.layers]
    before = copy.deepcopy(keys)
    plan = infer_plan(model, 2, (), inputs | {"past_key_values": cache})
    assert repr(plan) == repr(infer_plan(model, 2, (), inputs))
    assert all(layer.keys is held for layer, held in zip(cache.layers, keys, strict=True))
    torch.testing.assert_close(keys, before)
