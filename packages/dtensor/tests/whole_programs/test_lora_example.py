"""docs/examples/lora.py under torchrun, beside the same lines on Transformers' own classes."""

import json
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from pretrained import VOCABULARY, saved
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

import dtensor

peft = pytest.importorskip("peft")

ROOT = Path(__file__).parents[4]
SCRIPT, TEXT = ROOT / "docs" / "examples" / "lora.py", ROOT / "LICENSE"
SMOLLM2, SECONDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 280


def whole_model(name, mesh=None, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_kernels=False)


def results(name, folder, steps):
    """The losses, and the scores of the adapter under plain PEFT."""
    state = json.loads((folder / "run" / f"checkpoint-{steps}" / "trainer_state.json").read_text())
    model = peft.PeftModel.from_pretrained(whole_model(name), folder / "adapter")
    losses = [entry["loss"] for entry in state["log_history"]]
    return torch.tensor(losses), model(torch.arange(3, 11)[None]).logits.log_softmax(-1).detach()


@pytest.fixture(scope="module")
def alone(request, tmp_path_factory):
    """The model's name, and the results of six steps."""
    name, folder = request.param, tmp_path_factory.mktemp("lora")
    if name == "tiny":
        name = saved(folder, "llama")
        words = sorted(set(TEXT.read_text().split()))[:VOCABULARY]
        reader = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, words[3]))
        reader.pre_tokenizer = pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=reader).save_pretrained(name)
    theirs = SimpleNamespace(from_pretrained=whole_model, Trainer=transformers.Trainer)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(dtensor, "huggingface", theirs, raising=False)
        patch.setattr(dtensor, "init_device_mesh", lambda *args, **kwargs: None)
        patch.setattr(sys, "argv", ["lora.py", str(name), str(TEXT), "1", "1", "6"])
        patch.chdir(folder)
        runpy.run_path(SCRIPT)
    return name, results(name, folder, 6)


def torchrun(folder, name, dp, tp, steps):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--nproc-per-node={dp * tp}", SCRIPT, name, TEXT]
    with subprocess.Popen(
        list(map(str, [*command, dp, tp, steps])),
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=SECONDS)[0]
        finally:
            process.terminate()  # torchrun passes this on to its ranks.
    assert process.returncode == 0, output
    return output


@pytest.mark.timeout(3 * SECONDS)
@pytest.mark.parametrize(
    ("alone", "before", "after"),
    [
        ("tiny", (2, 1), (1, 2)),
        *(
            pytest.param(SMOLLM2, mesh, mesh, marks=pytest.mark.exhaustive)
            for mesh in [(1, 2), (2, 1), (2, 2)]
        ),
    ],
    indirect=["alone"],
    ids=str,
)
def test_it_stops_resumes_and_gives_the_losses_of_one_process(alone, tmp_path, before, after):
    name, (losses, scores) = alone
    torchrun(tmp_path, name, *before, 3)
    assert torchrun(tmp_path, name, *after, 6).count("'loss'") == 3
    found = results(name, tmp_path, 6)
    print(f"The losses differ by at most {(found[0] - losses).abs().max():.1e}.")
    assert_close(found[0], losses, rtol=0, atol=1e-4)
    assert_close(found[1], scores, rtol=0, atol=1e-2)
    unadapted = whole_model(name)(torch.arange(3, 11)[None]).logits.log_softmax(-1)
    assert (unadapted - scores).abs().max() > 0.1


def test_the_manual_shows_the_script():
    assert len(SCRIPT.read_text().splitlines()) <= 15
    assert SCRIPT.read_text() in (ROOT / "docs" / "huggingface.md").read_text()
