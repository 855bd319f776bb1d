"""Models in stages on real ranks, beside one plain process."""

import copy
import os
import signal
import time
import warnings

import pytest
import torch
import transformers
import unsupervised_ranks
from oracle import on_every_device
from pretrained import (
    MODELS,
    batch_at,
    mesh_of,
    optimizer_for,
    plain,
    ranks_of,
    train,
    weights_of,
    whole,
)
from torch.testing import assert_close

import funcol
from dtensor import ShardingError, checkpoint
from dtensor.debug import explain, pretended_mesh
from dtensor.huggingface import distribute_batch, from_pretrained, parallelize
from dtensor.parallel import MixedPrecisionPolicy

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
PP = {"pp": 2}
slow = pytest.mark.exhaustive


def loaded(folder, sizes, **options):
    """With no `sizes`, Transformers' own model."""
    with warnings.catch_warnings(action="ignore"):  # Of a new head.
        if sizes is None:
            options.pop("microbatches", None)
            return plain(folder, options.pop("auto_class", None), **options), lambda batch: batch
        mesh = mesh_of(sizes)
        return from_pretrained(folder, mesh, **options), lambda batch: distribute_batch(batch, mesh)


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def compare(on_ranks, program, folder, sizes, *args, **tolerances):
    expected = program(folder, None, *args)
    for found in on_ranks(program, folder, sizes, *args, size=ranks_of(sizes)):
        assert_close(found, expected, check_device=False, **CLOSE | tolerances)


def one_pass(folder, sizes, microbatches):
    model, split = loaded(folder, sizes, microbatches=microbatches)
    batch = batch_at(0)
    batch["labels"][2:4] = -100  # A micro-batch with nothing to predict.
    loss = model(**split(batch)).loss
    (loss / 3).backward()
    (model(batch["input_ids"][:, :5], labels=batch["input_ids"][:, :5]).loss * 2).backward()
    return loss.detach(), gradients(model)


@on_every_device
@pytest.mark.parametrize(
    ("kind", "sizes", "microbatches"),
    [
        ("gpt2", PP, 4),
        pytest.param("llama", PP, 1, marks=slow),
        pytest.param("llama", {"pp": 3}, 2, marks=slow),
        pytest.param("llama", {"pp": 3}, 8, marks=slow),
        pytest.param("gpt2", {"dp": 2, "pp": 2}, 8, marks=slow),  # A replica gets no row.
        pytest.param("gpt2", {"tp": 2, "pp": 2}, None, marks=slow),
        pytest.param("mistral", {"pp": 2, "cp": 2}, None, marks=slow),
        pytest.param("gpt_oss", {"pp": 2, "ep": 2}, None, marks=slow),
        pytest.param("mamba", PP, None, marks=slow),
    ],
    ids=str,
)
def test_gradients_are_scaled_and_add_up(on_ranks, folder_of, kind, sizes, microbatches):
    compare(on_ranks, one_pass, folder_of(kind), sizes, microbatches)


def test_the_legacy_back_end_sends_in_an_order_that_cannot_block(on_ranks, folder_of):
    expected = one_pass(folder_of("llama"), None, 4)
    found = on_ranks(one_pass, folder_of("llama"), PP, 4, backend="legacy")
    assert_close(found, [expected] * 2, **CLOSE)


def scores_and_own_loss(folder, sizes):
    model, split = loaded(folder, sizes, microbatches=2)
    batch = batch_at(1)
    with torch.no_grad():
        few = {name: x[:3] for name, x in batch.items()}
        output = model(**split(few))
    labels = batch.pop("labels")
    scores = model(**split(batch)).logits
    torch.nn.functional.cross_entropy(scores.mT, labels, label_smoothing=0.1).backward()
    tokens = model.generate(labels[:1, :3], max_new_tokens=2, use_cache=False)
    return output.loss, output.logits, gradients(model), tokens


@pytest.mark.parametrize("sizes", [PP, pytest.param({"pp": 2, "tp": 2}, marks=slow)], ids=str)
def test_all_ranks_get_the_scores_and_may_differentiate_them(on_ranks, folder_of, sizes):
    compare(on_ranks, scores_and_own_loss, folder_of("llama"), sizes)


def balanced(folder, sizes):
    model, split = loaded(folder, sizes, output_router_logits=True, router_aux_loss_coef=0.5)
    with torch.no_grad():
        evaluated = model(**split(batch_at(0)))
    model(**split(batch_at(1))).loss.backward()
    output = model(input_ids=batch_at(2)["input_ids"])
    (output.logits.square().mean() + 3 * output.aux_loss).backward()
    return evaluated.loss, evaluated.aux_loss, gradients(model)


@slow
@pytest.mark.parametrize(("kind", "sizes"), [("mixtral", {"pp": 3}), ("gpt_oss", PP)], ids=str)
def test_the_auxiliary_loss_is_that_of_the_whole_batch(on_ranks, folder_of, kind, sizes):
    compare(on_ranks, balanced, folder_of(kind), sizes)


def classified(folder, sizes, task):
    torch.manual_seed(1)
    kind = getattr(transformers, f"AutoModelFor{task}Classification")
    model, split = loaded(folder, sizes, auto_class=kind, num_labels=3)
    with torch.no_grad():
        for parameter in model.score.parameters():
            parameter.copy_(torch.linspace(-1, 1, parameter.numel()).view(parameter.shape))
    batch = batch_at(2)
    labels = batch["labels"].where(batch["labels"] < 0, batch["labels"] % 3)
    batch["labels"] = labels if task == "Token" else labels[:, 5]
    (loss := model(**split(batch)).loss).backward()
    return loss.detach(), gradients(model)


@slow
@pytest.mark.parametrize("task", ["Token", "Sequence"])
def test_other_tasks_weigh_their_labels_too(on_ranks, folder_of, task):
    compare(on_ranks, classified, folder_of("llama"), PP, task)


def changed_later(folder, sizes, change):
    model, split = loaded(folder, sizes)
    batch = batch_at(3)
    torch.manual_seed(2)
    if change == "adapters and a copied head":
        peft = pytest.importorskip("peft")
        targets = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
        with warnings.catch_warnings(action="ignore"):
            model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **targets))
    elif change == "a frozen first stage":
        model.requires_grad_(False).model.layers[2].requires_grad_()
    elif change == "a copy in another dtype":
        model = copy.deepcopy(model).double()
    else:
        batch["inputs_embeds"] = torch.randn(*batch.pop("input_ids").shape, 24)
    (loss := model(**split(batch)).loss).backward()
    return loss.detach(), gradients(model)


@slow
@pytest.mark.parametrize(
    "change",
    ["adapters and a copied head", "a frozen first stage", "a copy in another dtype", "embeddings"],
)
def test_a_model_may_change_after_it_is_cut(on_ranks, folder_of, change):
    compare(on_ranks, changed_later, folder_of("mistral"), PP, change)


def own_batches(folder, sizes):
    model, _ = loaded(folder, sizes)
    steps = [mesh_of(sizes).get_local_rank("dp")] if sizes else [0, 1]
    for step in steps:
        (model(**batch_at(step, 4, 9 + step)).loss / len(steps)).backward()
    return gradients(model)


@slow
def test_replicas_may_pass_plain_batches_of_their_own(on_ranks, folder_of):
    compare(on_ranks, own_batches, folder_of("llama"), {"pp": 2, "dp": 2})


def dying(folder):
    warnings.simplefilter("ignore")
    model = from_pretrained(folder, mesh_of({"pp": 3}))
    yield model(**batch_at(0)).loss.item()
    model.model.layers[2].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    start = time.monotonic()
    with pytest.raises(funcol.PeerLostError) as caught:
        model(**batch_at(0))
    yield str(caught.value), time.monotonic() - start


@slow
def test_a_stage_that_dies_is_named_on_all_others(folder_of):
    with unsupervised_ranks.start("aaa", dying, folder_of("llama")) as job:
        job.hear_all()
        job.resume()
        for message, seconds in map(job.hear, (0, 1)):
            assert message.startswith("rank 2 ended")
            assert seconds < 5


def resumed(folder, sizes, steps, out):
    model, _ = loaded(folder, sizes)
    optimizer = optimizer_for(model)
    state = {"model": model, "optimizer": optimizer, "generator": torch.manual_seed(5)}
    if steps.start:
        checkpoint.load(state, out / "run")
    history = train(model, sizes and mesh_of(sizes), steps, optimizer)
    checkpoint.save(state, out / "run")
    model.save_pretrained(out / folder.name)
    return history, weights_of(model)


@pytest.mark.parametrize(
    "meshes",
    [
        [PP, None, PP],
        pytest.param([{"pp": 3}, {"pp": 2, "tp": 2}, {"dp": 2, "pp": 2}, {"dp": 2}], marks=slow),
    ],
    ids=str,
)
def test_a_run_resumes_under_other_stages_and_saves_the_whole_model(
    on_ranks, folder_of, tmp_path, meshes
):
    folder, history = folder_of("llama"), []
    expected = resumed(folder, None, range(2 * len(meshes)), tmp_path / "alone")
    for at, sizes in enumerate(meshes):
        run = folder, sizes, range(2 * at, 2 * at + 2), tmp_path
        steps, weights = (
            on_ranks(resumed, *run, size=ranks_of(sizes))[-1] if sizes else resumed(*run)
        )
        history += steps
        assert_close(plain(tmp_path / "llama").state_dict(), weights, rtol=0, atol=0)
    assert_close((history, weights), expected, **CLOSE)


def test_plain_moments_are_saved_by_the_stage_that_has_them(folder_of, tmp_path):
    def stepped(model):
        optimizer = transformers.Adafactor(
            model.parameters(), 0.1, relative_step=False, scale_parameter=False
        )
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        optimizer.step()
        return optimizer

    def rank():
        checkpoint.save({"optimizer": stepped(from_pretrained(folder, mesh_of(PP)))}, tmp_path)

    folder = folder_of("llama")
    funcol.simulate(rank, 2)
    expected = stepped(plain(folder))
    found = transformers.Adafactor(plain(folder).parameters())
    checkpoint.load({"optimizer": found}, tmp_path)
    assert_close(found.state_dict()["state"], expected.state_dict()["state"], **CLOSE)


def own_tied_weight(folder):
    model = from_pretrained(folder, mesh := mesh_of(PP))
    train(model, mesh, range(2))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    held = [block.mlp.up_proj.weight.to_local().numel() > 0 for block in model.model.layers]
    return model.lm_head.weight.to_local().detach(), held


def test_tied_weights_keep_the_same_bits_on_both_ends(on_ranks, folder_of):
    (first, early), (last, late) = on_ranks(own_tied_weight, folder_of("llama"))
    assert torch.equal(first, last)
    assert not torch.equal(first, plain(folder_of("llama")).lm_head.weight)
    assert (early, late) == ([True, True, False], [False, False, True])


def with_dropout(folder, sizes):
    model = from_pretrained(folder, mesh_of(sizes), microbatches=2).train()
    batch = distribute_batch(
        {name: x[[0, 1, 0, 1]] for name, x in batch_at(0).items()}, mesh_of(sizes)
    )
    torch.manual_seed(0)
    with torch.no_grad():
        first, second = model(**batch).logits, model(**batch).logits
    results = []
    for has_labels in (True, False):  # Without them, the backward pass draws the numbers again.
        torch.manual_seed(0)
        inputs = batch if has_labels else batch | {"labels": None}
        output = model(**inputs)
        loss = output.loss or model.loss_function(output.logits, whole(batch["labels"]), 131)
        results.append([whole(x) for x in torch.autograd.grad(loss, list(model.parameters()))])
    assert_close(*results, **CLOSE)
    assert not torch.equal(first[:2], first[2:])
    assert not torch.equal(first, second)
    return first, torch.get_rng_state()


@pytest.mark.parametrize(
    "meshes", [[PP], pytest.param([PP, {"pp": 3}, {"pp": 2, "dp": 2}], marks=slow)], ids=str
)
def test_dropout_differs_between_microbatches_but_not_between_meshes(on_ranks, folder_of, meshes):
    runs = (on_ranks(with_dropout, folder_of("gpt2"), x, size=ranks_of(x)) for x in meshes)
    first, *others = (result for run in runs for result in run)
    assert_close(others, [first] * len(others), **CLOSE)


def in_low_precision(folder, sizes, by_policy):
    policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)} if by_policy and sizes else {}
    model, split = loaded(folder, sizes, **policy)
    model.train().activation_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16, enabled=not policy):
        loss = model(**split(batch_at(0)), use_cache=False).loss
    loss.backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()


@slow
@pytest.mark.parametrize(("sizes", "by_policy"), [(PP, False), ({"pp": 2, "dp": 2}, True)], ids=str)
def test_checkpointed_blocks_in_bfloat16(on_ranks, folder_of, sizes, by_policy):
    compare(on_ranks, in_low_precision, folder_of("llama"), sizes, by_policy, rtol=0.03)


def refusals(llama, mixtral):
    model, batch = from_pretrained(llama, mesh := mesh_of(PP), microbatches=3), batch_at(0)
    with pytest.raises(ShardingError, match=r"8 rows cannot be divided into 3 .* microbatches=2"):
        model(**batch)
    model = from_pretrained(llama, mesh)
    for message, call in {
        "different batches": lambda: model(**batch_at(funcol.get_rank())),
        "output_hidden_states=False": lambda: model(**batch, output_hidden_states=True),
        "use_cache=False": lambda: model.generate(batch["input_ids"][:1, :2], max_new_tokens=1),
        "cannot divide pixel_values": lambda: model(**batch, pixel_values=torch.ones(8, 3)),
        "Call the whole model": lambda: model.model(batch["input_ids"]),
        "microbatches is -1": lambda: model(**batch, microbatches=-1),
        "bfloat16": lambda: torch.autocast("cpu", torch.float16)(model)(**batch),
    }.items():
        with pytest.raises(ShardingError, match=message):
            call()
    mixture = from_pretrained(mixtral, mesh, output_router_logits=True)
    mixture.num_experts_per_tok = 1  # Its auxiliary loss now has a formula of its own.
    with pytest.raises(ShardingError, match="output_router_logits=False"):
        mixture(**batch)

    # Only the last stage looks at the labels.
    kind = IndexError if funcol.get_rank() else funcol.PeerLostError
    with pytest.raises(
        kind, match="out of bounds" if funcol.get_rank() else "rank 1 .* IndexError"
    ):
        model(**batch | {"labels": batch["input_ids"] + 1000})
    return model(**batch).loss.item()


def test_mistakes_raise_on_every_rank_and_the_model_stays_usable(on_ranks, folder_of):
    expected = plain(folder_of("llama"))(**batch_at(0)).loss.item()
    assert_close(on_ranks(refusals, folder_of("llama"), folder_of("mixtral")), [expected] * 2)


@pytest.mark.parametrize(
    ("kind", "stages", "message"),
    [
        ("llama", 4, "3 blocks, so it cannot be cut into 4 stages. Give 'pp' at most 3 ranks"),
        ("t5", 2, "one list of blocks"),
        ("llama", 2, "torchrun or funcol.spawn"),
    ],
)
def test_what_cannot_run_in_stages_is_refused_on_every_rank(folder_of, kind, stages, message):
    def rank():
        with pytest.raises(ShardingError, match=message):
            from_pretrained(folder, mesh_of({"pp": stages}))(**batch_at(0))

    folder = folder_of(kind)
    funcol.simulate(rank, stages)


def blocks_held(build, stages):
    found = []
    for rank in range(stages):
        with pretended_mesh("cpu", (stages,), rank=rank, mesh_dim_names=("pp",)) as mesh:
            with torch.device("meta"):
                model = build()
            weights = (b.mlp.up_proj.weight for b in parallelize(model, mesh).model.layers)
            found.append(sum(weight.to_local().numel() > 0 for weight in weights))
    return found


def llama(kind=transformers.LlamaForCausalLM, **settings):
    return kind(transformers.LlamaConfig(**MODELS["llama"][1] | settings))


@pytest.mark.parametrize("sizes", [PP, {"pp": 2, "dp": 2}], ids=str)
@pytest.mark.sampled(1)
def test_stages_that_were_built_with_other_seeds_get_the_first_ranks_values(sizes):
    def built(seed):
        torch.manual_seed(seed)
        return llama(tie_word_embeddings=True)

    def rank():
        model = parallelize(built(funcol.get_rank()), mesh_of(sizes))
        return weights_of(model), model.lm_head.weight.full_tensor()

    expected = built(0).state_dict()
    for weights, tied in funcol.simulate(rank, ranks_of(sizes)):
        assert_close(weights, dict(expected), rtol=0, atol=0)
        assert torch.equal(tied, expected["lm_head.weight"])


def test_a_large_head_leaves_the_last_stage_fewer_blocks():
    assert blocks_held(lambda: llama(num_hidden_layers=6, vocab_size=10), 2) == [3, 3]
    assert blocks_held(lambda: llama(num_hidden_layers=6, vocab_size=700), 2) == [5, 1]


def test_blocks_that_share_more_than_their_result_stay_together():
    def build():
        model, kept = llama(num_hidden_layers=4, vocab_size=10), []
        blocks = model.model.layers
        blocks[1].mlp.register_forward_hook(lambda _, __, out: kept.append(out))
        blocks[3].mlp.register_forward_hook(lambda _, __, out: out + kept.pop())
        return model

    assert blocks_held(build, 2) == [1, 3]
    with pytest.raises(ShardingError, match="Make 'pp' at most 2"):
        blocks_held(build, 3)


def test_explain_predicts_a_stage():
    def predicted(rank):
        with pretended_mesh("cpu", (2, 2), rank=rank, mesh_dim_names=("pp", "tp")) as mesh:
            with torch.device("meta"):
                model = llama(tie_word_embeddings=False)
            parallelize(model, mesh, microbatches=2)
            return explain(lambda x: model(x, labels=x).loss.backward(), torch.ones(2, 4).long())

    for report, blocks in zip(map(predicted, (0, 2)), ("01", "2"), strict=True):
        modules = [each.module or "" for each in report.collectives if not each.upkeep]
        assert {name.split(".layers.")[1][0] for name in modules if ".layers." in name} == set(
            blocks
        )
        assert report.peak.largest["gradients"] >= report.parameter_bytes
