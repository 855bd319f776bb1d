"""`from_pretrained` beside Transformers' own, in one plain process."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from oracle import here, on_every_device
from pretrained import MESHES, mesh_of, plain, ranks_of, saved, share_held, weights_of
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import funcol
from dtensor import DeviceMesh, DTensor, Shard, ShardingError
from dtensor.checkpoint import CheckpointError
from dtensor.debug import CommDebugMode
from dtensor.huggingface import from_pretrained
from dtensor.parallel import ColwiseParallel, RowwiseParallel, infer_plan, parallelize_module

PROMPTS = torch.tensor([[5, 17, 42, 8, 23], [0, 0, 61, 3, 30]])


def inputs_for(kind):
    if kind == "vit":
        return {"pixel_values": here(torch.linspace(-1, 1, 6144).view(2, 3, 32, 32))}
    tokens = here(PROMPTS)
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if kind == "t5" else {})


def refusals(ranks, error, load):
    """The message, which all ranks must have."""

    def rank():
        with pytest.raises(error) as caught:
            load()
        return str(caught.value)

    (message,) = set(funcol.simulate(rank, ranks))
    return message


@on_every_device
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *(("llama", sizes) for sizes in MESHES.values()),
        ("llama", {"tp": 2, "dp_replicate": 2, "dp_shard": 2}),
        *((kind, MESHES["dp x tp"]) for kind in ("gpt2", "t5", "vit")),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_a_model_comes_in_shards_and_goes_back_whole(folder_of, tmp_path, kind, sizes):
    expected = plain(folder_of(kind))

    def rank():
        model = from_pretrained(folder_of(kind), mesh_of(sizes))
        assert type(model).__name__ == type(expected).__name__
        assert not any(module.training for module in model.modules())
        with torch.no_grad():
            assert_close(model(**inputs_for(kind)).logits, expected(**inputs_for(kind)).logits)
        model.save_pretrained(tmp_path / kind)
        return share_held(model)

    shares = funcol.simulate(rank, ranks_of(sizes))
    assert sum(shares) / len(shares) < (0.55 if kind != "llama" or len(sizes) == 1 else 0.3)
    assert_close(plain(tmp_path / kind).state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_all_ranks_share_each_layer_by_default_and_one_process_shards_nothing(folder_of):
    def rank():
        weight = from_pretrained(folder_of("llama")).model.layers[2].self_attn.k_proj.weight
        return weight.to_local().shape[0]

    assert funcol.simulate(rank, 3) == [4, 4, 4]
    alone = from_pretrained(folder_of("llama"))
    assert {type(x) for x in alone.parameters()} == {torch.nn.Parameter}
    assert_close(alone.state_dict(), plain(folder_of("llama")).state_dict())
    assert alone.lm_head.weight is alone.model.embed_tokens.weight


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
@pytest.mark.sampled(1)
def test_tracing_one_block_of_each_kind_gives_the_plan_of_the_whole(folder_of, kind):
    def rank():
        mesh, whole = mesh_of({"tp": 2}), plain(folder_of(kind))
        parallelize_module(whole, mesh, infer_plan(whole, mesh, (), inputs_for(kind)))
        models = whole, from_pretrained(folder_of(kind), mesh)
        return [[getattr(x, "placements", None) for x in m.parameters()] for m in models]

    expected, found = funcol.simulate(rank, 2)[0]
    assert found == expected


WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "repetition_penalty": 1.3},
    "beam sampling": {"num_beams": 2, "do_sample": True},
    "no cache": {"use_cache": False},
    "static": {"cache_implementation": "static"},
    "static beams": {"cache_implementation": "static", "num_beams": 2},
    "static, in chunks": {"cache_implementation": "static", "prefill_chunk_size": 2},
    "prompt lookup": {"prompt_lookup_num_tokens": 2},
    "assisted": {"assistant_model": "gpt2"},
}


def generated(model, way, folder_of):
    options = {"max_new_tokens": 6, "disable_compile": True} | WAYS[way]
    prompts = here(PROMPTS[: 1 if way in ("prompt lookup", "assisted") else 2])
    if "assistant_model" in options:
        options["assistant_model"] = plain(folder_of(options["assistant_model"]))
    torch.manual_seed(5)
    tokens = model.generate(prompts, attention_mask=prompts.ne(0).long(), **options)
    assert type(tokens) is torch.Tensor
    return tokens.tolist()


@on_every_device
@pytest.mark.parametrize(
    ("kind", "mesh", "way"),
    [
        *(("llama", "tp", way) for way in WAYS),
        *(("llama", "dp x tp", way) for way in ("beams", "static")),
        *((kind, "tp", way) for kind in ("mistral", "t5") for way in ("sampling", "static")),
    ],
)
@pytest.mark.sampled(5)
def test_generate_gives_the_tokens_of_one_process(folder_of, kind, mesh, way):
    expected = generated(plain(folder_of(kind)), way, folder_of)

    def rank():
        return generated(from_pretrained(folder_of(kind), mesh_of(MESHES[mesh])), way, folder_of)

    assert funcol.simulate(rank, count := ranks_of(MESHES[mesh])) == [expected] * count


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.sampled(1)
def test_a_static_cache_is_split_by_heads_and_costs_no_more_collectives(folder_of, kind):
    def rank():
        model, counts = from_pretrained(folder_of(kind), mesh_of({"tp": 2})), []
        for cache in ("dynamic", "static"):
            with CommDebugMode() as mode:
                output = model.generate(
                    PROMPTS[:1],
                    max_new_tokens=4,
                    cache_implementation=cache,
                    return_dict_in_generate=True,
                )
            counts.append(dict(mode.get_comm_counts()))
        assert counts[0] == counts[1]
        (cache,) = (value for value in output.values() if isinstance(value, transformers.Cache))
        return {x.to_local().size(1) for layer in cache.layers for x in (layer.keys, layer.values)}

    assert funcol.simulate(rank, 2) == [{2}, {1}]


def test_scores_stay_split_for_a_loss(folder_of):
    expected = plain(folder_of("llama"))(PROMPTS, labels=PROMPTS).loss

    def rank():
        with torch.no_grad():
            output = from_pretrained(folder_of("llama"))(PROMPTS, labels=PROMPTS)
        assert output.logits.placements == (Shard(2),)
        assert_close(output.loss.full_tensor(), expected)

    funcol.simulate(rank, 2)


def test_transformers_arguments_hold(tmp_path):
    folder = saved(tmp_path / "inner", "llama", torch.bfloat16, max_shard_size=9000, variant="half")
    transformers.GenerationConfig(max_new_tokens=3, do_sample=True).save_pretrained(folder)
    where = {"subfolder": "inner/llama", "variant": "half"}

    def rank():
        model = from_pretrained(tmp_path, **where, attn_implementation="eager", rms_norm_eps=0.5)
        assert (model.dtype, model.generation_config.max_new_tokens) == (torch.bfloat16, 3)
        assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == (
            "eager",
            0.5,
        )
        own = transformers.GenerationConfig(max_new_tokens=7)
        model = from_pretrained(tmp_path, **where, dtype="float32", generation_config=own)
        assert (model.dtype, model.generation_config.max_new_tokens) == (torch.float32, 7)
        return weights_of(model)

    expected = plain(folder, variant="half", dtype=torch.float32).state_dict()
    assert_close(funcol.simulate(rank, 2)[1], expected)


def test_layers_that_transformers_keeps_wide_stay_so(folder_of):
    def dtypes(model):
        return {name: x.dtype for name, x in model.state_dict().items()}

    expected = dtypes(plain(folder_of("t5"), dtype=torch.float16))
    assert set(expected.values()) == {torch.float16, torch.float32}
    found = funcol.simulate(lambda: dtypes(from_pretrained(folder_of("t5"), dtype="float16")), 2)
    assert found == [expected] * 2


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize(
    ("kind", "auto_class", "new"),
    [
        ("llama", "AutoModelForSequenceClassification", {"score.weight"}),
        ("vit", "ViTForImageClassification", {"classifier.weight", "classifier.bias"}),
    ],
)
def test_a_new_head_gets_the_first_ranks_initial_values(folder_of, mesh, kind, auto_class, new):
    options = {"num_labels": 3, "ignore_mismatched_sizes": True}
    torch.manual_seed(1)
    expected = plain(folder_of(kind), auto_class := getattr(transformers, auto_class), **options)

    def rank():
        torch.manual_seed(1 + funcol.get_rank())
        model, report = from_pretrained(
            folder_of(kind),
            mesh_of(MESHES[mesh]),
            auto_class=auto_class,
            output_loading_info=True,
            **options,
        )
        assert report["missing_keys"] == new
        assert_close(weights_of(model), expected.state_dict())

    with pytest.warns(UserWarning, match="train what is new"):
        funcol.simulate(rank, ranks_of(MESHES[mesh]))


@pytest.mark.parametrize(
    ("options", "splits"),
    [
        ({"tp_plan": "auto"}, {"q_proj": Shard(0, unit=8), "down_proj": Shard(1)}),
        (
            {"plan": {"model.layers.*.mlp.up_proj": "colwise"}},
            {"up_proj": Shard(0), "q_proj": None},
        ),
        (
            {
                "plan": {
                    "*.*.*.mlp.up_proj": ColwiseParallel(),
                    "*.*.*.mlp.down_proj": RowwiseParallel(unit=2),
                }
            },
            {"down_proj": Shard(1, unit=2), "gate_proj": None},
        ),
    ],
)
def test_a_plan_of_the_users_own(folder_of, options, splits):
    expected = plain(folder_of("llama"))(PROMPTS).logits

    def rank():
        model = from_pretrained(folder_of("llama"), **options)
        layers = {name.rpartition(".")[2]: layer for name, layer in model.named_modules()}
        for name, placement in splits.items():
            assert getattr(layers[name].weight, "placements", [None])[0] == placement
        with torch.no_grad():
            assert_close(model(PROMPTS).logits, expected)

    funcol.simulate(rank, 2)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"tp": 7}, {}, "has 6 heads, so 7 ranks"),
        ({"rows": 2}, {}, "Name its dimensions 'dp' and 'tp'"),
        ({"dp_replicate": 2}, {}, "Name its dimensions"),
        ({"tp": 2}, {"plan": {}}, "splits no layer"),
        ({"tp": 2}, {"plan": "fast"}, "Give a dictionary"),
        ({"tp": 2}, {"plan": {"lm_head": "columnwise"}}, "Give 'colwise'"),
        ({"tp": 2}, {"plan": {"head": "colwise"}}, "matches no linear layer"),
        ({"tp": 2}, {"device_map": "auto"}, "takes no device_map"),
        ({"tp": 2}, {"dtype": "int8"}, "floating-point dtype"),
    ],
)
def test_what_cannot_shard_the_model_is_refused_on_every_rank(folder_of, sizes, options, message):
    def load():
        from_pretrained(folder_of("llama"), mesh_of(sizes), **options)

    assert message in refusals(ranks_of(sizes), ShardingError, load)


def test_a_rank_outside_the_mesh_is_told_so(folder_of):
    def rank():
        mesh = DeviceMesh("cpu", [0, 1])
        if funcol.get_rank() < 2:
            return isinstance(from_pretrained(folder_of("llama"), mesh).lm_head.weight, DTensor)
        with pytest.raises(ShardingError, match="not in DeviceMesh"):
            from_pretrained(folder_of("llama"), mesh)
        return True

    assert all(funcol.simulate(rank, 3))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no folder", "no model that Transformers knows"),
        ("unknown type", "no model that Transformers knows"),
        ("no weights", "has no model.safetensors"),
        ("cut short", "truncated"),
    ],
)
def test_one_ranks_bad_files_raise_on_every_rank(folder_of, tmp_path, fault, message):
    bad = shutil.copytree(folder_of("llama"), tmp_path / "bad")
    if fault == "no folder":
        shutil.rmtree(bad)
    elif fault == "unknown type":
        (bad / "config.json").write_text(json.dumps({"model_type": "no_such_type"}))
    elif fault == "no weights":
        (bad / "model.safetensors").unlink()
    else:
        (bad / "model.safetensors").write_bytes((bad / "model.safetensors").read_bytes()[:-9])

    def load():
        from_pretrained(bad if funcol.get_rank() else folder_of("llama"))

    assert message in refusals(2, CheckpointError, load)


def test_a_missing_or_old_library_is_named(folder_of, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"this is 4\.57\.1\. Run `pip install 'transformers>="):
        from_pretrained("any")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="needs transformers, which is missing"):
        from_pretrained("any")


def test_another_sharded_model_names_the_way_to_save_it(folder_of, tmp_path):
    def rank():
        model = plain(folder_of("llama"))
        parallelize_module(model, mesh_of({"tp": 2}), infer_plan(model, 2, PROMPTS))
        with pytest.raises(ShardingError, match="save_safetensors"):
            model.save_pretrained(tmp_path / f"refused{funcol.get_rank()}")
        whole = weights_of(model)
        if funcol.get_rank() == 0:
            model.save_pretrained(tmp_path / "llama", state_dict=whole)

    funcol.simulate(rank, 2)
    assert_close(plain(tmp_path / "llama").state_dict(), plain(folder_of("llama")).state_dict())


def test_options_of_saving_that_need_the_whole_model(folder_of, tmp_path):
    def rank():
        from_pretrained(folder_of("llama")).save_pretrained(tmp_path / "llama", variant="copy")

    funcol.simulate(rank, 2)
    found = plain(tmp_path / "llama", variant="copy").state_dict()
    assert_close(found, plain(folder_of("llama")).state_dict())


@pytest.mark.parametrize("last_row_factor", [1, 2])
def test_weights_stay_tied_unless_the_file_has_two_that_differ(
    folder_of, tmp_path, last_row_factor
):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "llama")
    weights = load_file(file := folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1] *= last_row_factor
    save_file(weights, file, {"format": "pt"})
    expected = plain(folder)

    def rank():
        model = from_pretrained(folder)
        assert_close(weights_of(model), weights_of(expected), rtol=0, atol=0)
        model.save_pretrained(tmp_path / "again")
        return model.lm_head.weight is model.model.embed_tokens.weight

    assert funcol.simulate(rank, 2) == [last_row_factor == 1] * 2
    again = plain(tmp_path / "again", transformers.LlamaForCausalLM)
    assert_close(weights_of(again), weights_of(expected), rtol=0, atol=0)
