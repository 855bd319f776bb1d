"""Mixtures of experts and state-space models from `from_pretrained`, beside one plain process."""

import pytest
import torch
from oracle import here, on_every_device
from pretrained import mesh_of, padded, plain, ranks_of, samples, share_held
from torch.testing import assert_close

import funcol
from dtensor.debug import CommDebugMode, explain
from dtensor.huggingface import from_pretrained

PROMPTS = torch.tensor([[5, 17, 42, 8, 23], [0, 0, 61, 3, 30]])


def generated(model, **options):
    prompts = here(PROMPTS)
    options |= {"max_new_tokens": 6, "eos_token_id": None, "disable_compile": True}
    return model.generate(prompts, attention_mask=prompts.ne(0).long(), **options).tolist()


# 2 ranks split the 4 experts, 3 split their hidden features, and 4 share the 2 key heads.
@on_every_device
@pytest.mark.parametrize(
    ("kind", "sizes", "most"),
    [
        ("mixtral", {"tp": 2}, 0.52),
        ("mixtral", {"tp": 3}, 0.4),
        ("mixtral", {"tp": 4}, 0.3),
        ("mixtral", {"dp": 2, "tp": 2}, 0.27),
        ("gpt_oss", {"tp": 2}, 0.52),
        ("gpt_oss", {"tp": 3}, 0.4),
        ("mamba", {"tp": 2}, 0.52),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_it_loads_trains_generates_and_saves(folder_of, tmp_path, kind, sizes, most):
    options = {} if kind == "mamba" else {"output_router_logits": True}

    def gradients(model):
        batch = {name: here(x) for name, x in padded(samples(3)).items()}
        model(**batch, **options).loss.backward()
        return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]

    def rank():
        model = from_pretrained(folder_of(kind), mesh_of(sizes))
        assert share_held(model) < most
        assert generated(model) == tokens
        assert_close(gradients(model), expected, rtol=1e-4, atol=1e-5)
        model.save_pretrained(tmp_path / kind)

    whole = plain(folder_of(kind))
    tokens, expected = generated(whole), gradients(whole)
    funcol.simulate(rank, ranks_of(sizes))
    assert_close(plain(tmp_path / kind).state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.sampled(2)
def test_captured_steps_follow_the_routing(folder_of, kind, ranks):
    def rank():
        model = from_pretrained(folder_of(kind), capture=True)
        return generated(model), model.forward.counts.replays

    for tokens, replays in funcol.simulate(rank, ranks):
        assert tokens == generated(plain(folder_of(kind)))
        assert replays >= 3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.sampled
def test_a_block_takes_two_all_reduces_a_token(folder_of, ranks, cache):
    def rank():
        model = from_pretrained(folder_of("mixtral"))
        with CommDebugMode() as mode:
            generated(model, cache_implementation=cache)
        return dict(mode.get_comm_counts())

    assert funcol.simulate(rank, ranks)[0] == {"all_reduce": 6 * 7, "all_gather_into_tensor": 6}


@pytest.mark.parametrize(
    "options", [{"plan": "auto"}, {"experts_implementation": "eager"}], ids=str
)
def test_experts_are_split_under_the_models_own_plan_and_in_a_loop(folder_of, options):
    def rank():
        model = from_pretrained(folder_of("mixtral"), **options)
        return generated(model), len(model.model.layers[2].mlp.experts.down_proj.to_local())

    assert funcol.simulate(rank, 2) == [(generated(plain(folder_of("mixtral"))), 2)] * 2


def test_explain_names_the_experts(folder_of):
    def rank():
        report = explain(from_pretrained(folder_of("mixtral")).model, PROMPTS)
        return {each.operator for each in report.collectives if each.module.endswith("experts")}

    assert funcol.simulate(rank, 2) == [{"ExpertParallel"}] * 2
