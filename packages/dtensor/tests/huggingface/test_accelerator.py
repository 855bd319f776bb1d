"""A loop that is written for Accelerate, on real ranks and in one plain process."""

import pytest
import torch
from oracle import device_type
from pretrained import MESHES, mesh_of, padded, plain, ranks_of, samples, weights_of
from torch.testing import assert_close
from torch.utils.data import DataLoader

from dtensor import ShardingError, huggingface
from dtensor.huggingface import from_pretrained

accelerate = pytest.importorskip("accelerate")
Accelerator = huggingface.Accelerator

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def loop(folder, sizes, out, stop=None, resumes=False):
    """With no `sizes`, on Accelerate's own class."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    kind = Accelerator if sizes else accelerate.Accelerator
    accelerator = kind(gradient_accumulation_steps=2, cpu=device_type() == "cpu")
    model = from_pretrained(folder, mesh_of(sizes)) if sizes else plain(folder)
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    batches = {"batch_size": 4 // (sizes or {}).get("dp", 1), "collate_fn": padded}
    loaders = DataLoader(samples(17), shuffle=True, **batches), DataLoader(samples(7), **batches)
    model, optimizer, schedule, training, evaluation = accelerator.prepare(
        model, optimizer, schedule, *loaders
    )
    if resumes:
        accelerator.load_state(out / "state")
    log = []
    for epoch in range(resumes, stop or 2):
        model.train()
        for batch in training:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if accelerator.sync_gradients:
                    log.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            log += [accelerator.reduce(loss, "mean").item(), schedule.get_last_lr()[0] * 1e3]
        model.eval()
        with torch.no_grad():
            for batch in evaluation:
                log += accelerator.gather_for_metrics(model(**batch).logits[:, 0, 5]).tolist()
        if epoch == 0:
            accelerator.save_state(out / "state")
    accelerator.unwrap_model(model).save_pretrained(
        out / folder.name,
        is_main_process=accelerator.is_main_process,
        save_function=accelerator.save,
    )
    return log, weights_of(model)


@pytest.mark.parametrize(
    ("before", "after"), [("dp", "tp"), pytest.param("dp x tp", "dp", marks=pytest.mark.exhaustive)]
)
def test_a_loop_gives_one_process_and_resumes_on_any_mesh(
    on_ranks, folder_of, tmp_path, before, after
):
    folder = folder_of("gpt2")
    log, weights = loop(folder, None, tmp_path / "alone")
    first = on_ranks(loop, folder, MESHES[before], tmp_path, 1, size=ranks_of(MESHES[before]))
    second = on_ranks(loop, folder, MESHES[after], tmp_path, 2, True, size=ranks_of(MESHES[after]))
    for (start, _), (rest, learnt) in zip(first, second, strict=False):
        assert_close(start + rest, log, **CLOSE)
        assert_close(learnt, weights, **CLOSE)
    assert_close(plain(tmp_path / "gpt2").state_dict(), weights, **CLOSE)


def refusals(folder):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator()
    with pytest.raises(ShardingError, match="Prepare the model first"):
        accelerator.prepare(DataLoader(samples(4)))
    with pytest.raises(ShardingError, match="on a mesh of all ranks"):
        accelerator.prepare(plain(folder))
    accelerator.prepare(from_pretrained(folder, mesh_of({"dp": 2})))
    with pytest.raises(ShardingError, match="Give it batch_size="):
        accelerator.prepare(DataLoader(samples(4), batch_sampler=[[0, 1], [2]]))


def test_what_it_cannot_deal_is_refused(on_ranks, folder_of):
    on_ranks(refusals, folder_of("llama"))
