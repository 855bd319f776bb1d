"""Programs that need threads or the process group, and so real ranks."""

import tempfile
import threading
import time

import pytest
import torch

import dtensor
import dtensor.checkpoint
from diverging.setting import ON_PROCESSES, Model, batch, seeded, split
from dtensor.parallel import (
    infer_plan,
    parallelize_module,
)
from funcol import CollectiveMismatchError, ReplicaMismatchError, get_rank


@ON_PROCESSES.append
def two_threads_that_ranks_run_in_different_orders(mesh):
    model, outcomes = split(mesh), []

    def serve(index):
        time.sleep(0.2 * (index != get_rank()))
        try:
            outcomes.append(model(batches[index]))
        except CollectiveMismatchError:
            outcomes.append(None)

    batches = batch(0), batch(1)
    threads = [threading.Thread(target=serve, args=[index]) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [None, None]


@ON_PROCESSES.append
def a_thread_of_one_rank_beside_the_main_thread_of_another(mesh):
    model, outcomes = split(mesh), []
    serve = threading.Thread(target=lambda: outcomes.append(model(batch(0))))
    if get_rank() == 0:
        serve.start()
        serve.join()
    else:
        serve.run()
    torch.testing.assert_close(outcomes, [seeded(0, Model)(batch(0))])


@ON_PROCESSES.append
def a_lone_read_before_a_barrier(mesh):
    total = (dtensor.ones(3, device_mesh=mesh) * torch.ones(3)).sum()
    if get_rank() == 1:
        assert total.item() == 3
    torch.distributed.barrier()


@ON_PROCESSES.append
def a_rank_that_was_late_for_one_read(mesh):
    whole = dtensor.ones(3, device_mesh=mesh)

    def read(factor):
        return (whole * torch.full((3,), factor)).sum().item()

    time.sleep(2.5 * get_rank())
    assert read(1) == 3
    torch.distributed.barrier()
    with pytest.raises(ReplicaMismatchError):
        read(get_rank())


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, eos_token_id=None,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def split_llama(mesh):
    model = seeded(0, llama)
    return parallelize_module(model, mesh, infer_plan(model, mesh, (batch(0),)))


@ON_PROCESSES.append
def generate_samples_one_text(mesh):
    options = {"do_sample": True, "max_new_tokens": 8}
    plain = seeded(0, llama)
    wanted = seeded(7, lambda: plain.generate(batch(0), **options))
    torch.manual_seed(7 + get_rank())
    assert torch.equal(split_llama(mesh).generate(batch(0), **options), wanted)


@ON_PROCESSES.append
def transformers_trainer_deals_batches_by_rank(mesh):
    import transformers

    data = [{"input_ids": row, "labels": row} for seed in range(4) for row in batch(seed)]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, use_cpu=True, per_device_train_batch_size=2, max_steps=2, report_to=[]
        )
        trainer = transformers.Trainer(split_llama(mesh), options, train_dataset=data)
        with pytest.raises(ReplicaMismatchError, match="a sampler that deals batches by rank"):
            trainer.train()
