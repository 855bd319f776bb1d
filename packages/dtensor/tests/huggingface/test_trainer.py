"""Our `Trainer` on real ranks, beside Transformers' own in one plain process."""

import warnings

import pytest
import torch
import transformers
from oracle import device_type
from pretrained import MESHES, mesh_of, padded, plain, ranks_of, samples, weights_of
from torch.testing import assert_close

import funcol
from dtensor import ShardingError, huggingface
from dtensor.huggingface import from_pretrained

peft = pytest.importorskip("peft")
Trainer = huggingface.Trainer

BATCH = 4  # Of all replicas together.
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def accuracy(result):
    hits = result.predictions.argmax(-1)[:, :-1] == result.label_ids[:, 1:]
    return {"hits": int(hits.sum()), "samples": len(hits), "top": float(result.predictions.max())}


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step, self.main = step, []

    def on_step_end(self, args, state, control, **_):
        self.main.append(state.is_world_process_zero)
        control.should_training_stop |= state.global_step == self.step


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])
        return (loss, outputs) if return_outputs else loss


def trainer_for(folder, sizes, out, adapts=False, stop=None, mixins=(), **settings):
    """With no `sizes`, Transformers' own."""
    parts, dropout = settings.pop("microbatches", None), settings.pop("lora_dropout", 0.1)
    model = from_pretrained(folder, mesh_of(sizes), microbatches=parts) if sizes else plain(folder)
    if adapts:
        torch.manual_seed(3)
        lora = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=dropout)
        lora.task_type, lora.fan_in_fan_out = "CAUSAL_LM", folder.name == "gpt2"
        model = peft.get_peft_model(model, lora)
    batch = BATCH // (sizes or {}).get("dp", 1) // (sizes or {}).get("ep", 1)
    usual = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-4,  # Or the rounding of a gradient that is zero would take a whole step.
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "disable_tqdm": True,
        "use_cpu": not sizes and device_type() == "cpu",
    }
    return type("Trainer", (*mixins, Trainer if sizes else transformers.Trainer), {})(
        model,
        transformers.TrainingArguments(out, **usual | settings),
        padded,
        train_dataset=samples(21),  # The last batch leaves a replica no row.
        eval_dataset=samples(7),
        compute_metrics=accuracy,
        callbacks=[StopAt(stop)],
    )


def history_of(trainer):
    """All that was logged, apart from times."""
    return [
        {name: float(x) for name, x in entry.items() if not name.endswith(("runtime", "second"))}
        for entry in trainer.state.log_history
    ]


def trained(folder, sizes, out, options, resumes=False):
    trainer = trainer_for(folder, sizes, out, **options)
    trainer.train(resume_from_checkpoint=resumes)
    trainer.save_model(out / folder.name)
    (stopper,) = (c for c in trainer.callback_handler.callbacks if isinstance(c, StopAt))
    return history_of(trainer), weights_of(trainer.model), set(stopper.main)


def steps_of(history):
    return [entry for entry in history if "train_loss" not in entry]


def reloaded(folder, saved, adapts):
    return peft.PeftModel.from_pretrained(plain(folder), saved) if adapts else plain(saved)


CASES = {
    "all weights": ("llama", {}),
    "LoRA": ("llama", {"adapts": True}),
    "dropout and checkpointing": ("gpt2", {"activation_checkpointing": True}),
    "the best model": ("llama", {"load_best_model_at_end": True, "greater_is_better": True}),
    "smoothed labels": ("llama", {"label_smoothing_factor": 0.1}),
    "a loss of its own": ("llama", {"mixins": (OwnLoss,)}),
    "Adafactor": ("llama", {"optim": "adafactor"}),
    "noisy embeddings": ("llama", {"neftune_noise_alpha": 5.0}),
    "rows by length": ("llama", {"train_sampling_strategy": "group_by_length"}),
}
USUAL = [("all weights", "tp"), ("all weights", "dp"), ("LoRA", "dp x tp")]


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        pytest.param(case, mesh, marks=() if (case, mesh) in USUAL else pytest.mark.exhaustive)
        for case in CASES
        for mesh in MESHES
    ],
)
@pytest.mark.sampled(2)
def test_it_logs_and_saves_what_one_process_does(on_ranks, folder_of, tmp_path, case, mesh):
    (kind, options), sizes = CASES[case], MESHES[mesh]
    folder = folder_of(kind)
    history, weights, _ = trained(folder, None, tmp_path / "alone", options)
    assert min(entry.get("grad_norm", 1) for entry in history) > 0.5, "every step is to be clipped"
    found = on_ranks(trained, folder, sizes, tmp_path, options, size=ranks_of(sizes))
    for rank, (logged, learnt, is_main) in enumerate(found):
        assert_close(logged, history, **CLOSE)
        assert_close(learnt, weights, **CLOSE)
        assert is_main == {rank == 0}
    model = reloaded(folder, tmp_path / kind, options.get("adapts"))
    assert_close(model.state_dict(), weights, **CLOSE)


@pytest.mark.parametrize(
    ("kind", "adapts", "before", "after"),
    [
        ("gpt2", False, "dp", "tp"),
        ("llama", True, "tp", "dp"),
        pytest.param("gpt2", False, None, "dp x tp", marks=pytest.mark.exhaustive),
        pytest.param("llama", True, None, "dp x tp", marks=pytest.mark.exhaustive),
        pytest.param("llama", True, "dp x tp", "dp x tp", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.sampled(1)
def test_a_run_resumes_on_any_mesh(on_ranks, folder_of, tmp_path, kind, adapts, before, after):
    folder, options = folder_of(kind), {"adapts": adapts}
    history, weights, _ = trained(folder, None, tmp_path / "alone", options)
    start = folder, MESHES.get(before), tmp_path, options | {"stop": 2}
    stopped = (
        on_ranks(trained, *start, size=ranks_of(MESHES[before]))[0] if before else trained(*start)
    )
    assert stopped[0][-1]["step"] == 2
    rest = folder, MESHES[after], tmp_path, options, True
    for logged, learnt, _ in on_ranks(trained, *rest, size=ranks_of(MESHES[after])):
        assert_close(steps_of(logged), steps_of(history), **CLOSE)
        assert_close(learnt, weights, **CLOSE)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("mesh", ["tp", "dp"])
def test_it_trains_and_resumes_on_gpus(on_ranks, on_device, folder_of, tmp_path, mesh):
    options = {"adapts": True, "dataloader_pin_memory": False}
    start = folder_of("llama"), MESHES[mesh], tmp_path
    history = on_ranks(trained, start[0], None, tmp_path / "alone", options, size=1)[0][0]
    on_ranks(trained, *start, options | {"stop": 2})
    for logged, _, _ in on_ranks(trained, *start, options, True):
        assert_close(steps_of(logged), steps_of(history), **CLOSE)


ADAPTED = {"adapts": True, "lora_dropout": 0.0}


@pytest.mark.parametrize(
    ("kind", "options", "before", "after"),
    [
        ("llama", {"microbatches": 2}, {"pp": 2}, {"cp": 2}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("llama", {}, {"pp": 3}, {"pp": 2, "dp": 2}),
                ("llama", ADAPTED, {"pp": 2, "tp": 2}, {"pp": 2, "dp": 2}),
                ("llama", ADAPTED, {"dp": 2, "cp": 2}, {"pp": 3}),
                ("llama", {"label_smoothing_factor": 0.1}, {"pp": 2}, {"pp": 2, "cp": 2}),
                ("mixtral", {"activation_checkpointing": True}, {"pp": 2, "ep": 2}, {"ep": 2}),
                ("llama", {"optim": "adafactor"}, {"pp": 2}, {"pp": 3}),
                ("mixtral", {}, {"ep": 2, "tp": 2}, {"dp": 2, "ep": 2}),
            ]
        ),
    ],
    ids=str,
)
def test_it_trains_and_resumes_with_stages_sequences_and_experts(
    on_ranks, folder_of, tmp_path, kind, options, before, after
):
    folder = folder_of(kind)
    history, weights, _ = trained(folder, None, tmp_path / "alone", options)
    on_ranks(trained, folder, before, tmp_path, options | {"stop": 4}, size=ranks_of(before))
    rest = folder, after, tmp_path, options, True
    for logged, learnt, _ in on_ranks(trained, *rest, size=ranks_of(after)):
        assert_close(steps_of(logged), steps_of(history), **CLOSE)
        assert_close(learnt, weights, **CLOSE)
    saved = reloaded(folder, tmp_path / kind, options.get("adapts"))
    assert_close(weights_of(saved), weights, **CLOSE)


def predicted(folder, sizes, out):
    result = trainer_for(folder, sizes, out).predict(samples(9))
    return torch.tensor(result.predictions), torch.tensor(result.label_ids)


def test_predictions_are_whole_and_in_order(on_ranks, folder_of, tmp_path):
    expected = predicted(folder_of("llama"), None, tmp_path)
    found = on_ranks(predicted, folder_of("llama"), MESHES["dp x tp"], tmp_path, size=4)
    assert_close(found, [expected] * 4, **CLOSE)


def refusals(folder, out):
    def message(*args, **kwargs):
        with pytest.raises(ShardingError) as caught, warnings.catch_warnings(action="ignore"):
            Trainer(*args, **kwargs)
        return str(caught.value)

    settings = transformers.TrainingArguments(out, use_cpu=True)
    assert "on a mesh of all ranks" in message(plain(folder), settings)
    assert "Pass model=" in message(model_init=lambda: plain(folder))
    stages = from_pretrained(folder, mesh_of({"pp": 2}), microbatches=3)
    assert "8 rows cannot be divided into 3" in message(stages, settings)
    settings.train_sampling_strategy = "batch_rebalance"
    assert "'group_by_length'" in message(from_pretrained(folder), settings)
    settings.fsdp = True
    assert "Leave out fsdp=" in message(from_pretrained(folder), settings)


def test_what_it_cannot_train_is_refused(on_ranks, folder_of, tmp_path):
    def rank():
        with pytest.raises(ShardingError, match="torchrun"):
            Trainer(from_pretrained(folder_of("llama")))

    on_ranks(refusals, folder_of("llama"), tmp_path)
    funcol.simulate(rank, 2)
