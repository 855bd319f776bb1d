"""docs/examples/finetune.py, on tiny models. Most meshes are simulated, to start few processes."""

import importlib.util
import os
import random
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import funcol
from dtensor import DTensor, checkpoint

SCRIPT = Path(__file__).parents[4] / "docs" / "examples" / "finetune.py"
SECONDS = 200
STEPS = 20
# A batch of 3, 3 heads and 257 tokens split unevenly, and the text lasts for less than 10 steps.
OPTIONS = ["--batch", 3, "--length", 16, "--lr", 0.01, "--warmup", 4, "--clip", 0.5]
COMMON = {
    "vocab_size": 257,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
}
CONFIGS = {
    "gpt2": transformers.GPT2Config(num_attention_heads=3, **COMMON),
    "llama": transformers.LlamaConfig(
        num_attention_heads=6,
        num_key_value_heads=3,
        intermediate_size=21,
        attention_dropout=0.1,
        **COMMON,
    ),
    "mixtral": transformers.MixtralConfig(
        num_attention_heads=6,
        num_key_value_heads=3,
        intermediate_size=16,
        num_local_experts=4,
        router_jitter_noise=0.01,
        output_router_logits=True,
        **COMMON,
    ),
    "neox": transformers.GPTNeoXConfig(num_attention_heads=3, intermediate_size=20, **COMMON),
    "bert": transformers.BertConfig(num_attention_heads=3, intermediate_size=20, **COMMON),
}
_words = random.Random(0)
LINES = [" ".join(_words.choices(["café", "au", "lait", "noir", "thé"], k=5)) for _ in range(16)]
TEXT = "".join(f"{line}\n" for line in LINES)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("finetune")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    for kind, config in CONFIGS.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / kind)
        transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(root / kind)
    shutil.copytree(root / "gpt2", root / "no_tokenizer", ignore=shutil.ignore_patterns("token*"))
    shutil.copytree(root / "gpt2", root / "damaged")
    (root / "damaged" / "model.safetensors").write_text("not weights")
    (root / "text.txt").write_bytes(TEXT.encode())
    return root


@pytest.fixture(scope="module")
def example():
    """The script as a module, whose own ranks are simulated."""
    spec = importlib.util.spec_from_file_location("finetune", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    verbosity = transformers.logging.get_verbosity()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WORLD_SIZE", raising=False)
        patch.setattr(
            funcol, "spawn", lambda fn, ranks, args, threads: funcol.simulate(fn, ranks, args=args)
        )
        yield module
    transformers.logging.set_verbosity(verbosity)


def arguments(files, out, *options, kind="gpt2", text=None):
    paths = [text or files / "text.txt", "--model", files / kind, "--out", out]
    paths += ["--losses", out.with_suffix(".losses"), "--device", "cpu"]
    return [str(item) for item in (*paths, *OPTIONS, "--steps", STEPS, *options)]


def losses_of(out):
    rows = [line.split() for line in out.with_suffix(".losses").read_text().splitlines()]
    assert [int(step) for step, _ in rows] == list(range(1, len(rows) + 1))
    return [float(loss) for _, loss in rows]


def logits_of(out):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    ids = transformers.AutoTokenizer.from_pretrained(out)(LINES[0], return_tensors="pt").input_ids
    return model(ids).logits.detach()


@pytest.fixture(scope="module")
def alone(example, files):
    """The folder of one process's run of a model, in which no DTensor may be made."""

    def run(kind="gpt2"):
        if not (out := files / f"{kind}-alone").exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(DTensor, "_wrap", None)
                assert example.main(arguments(files, out, kind=kind)) == 0
        return out

    return run


def assert_same_run(out, expected):
    assert len(losses_of(out)) == STEPS
    assert losses_of(out) == pytest.approx(losses_of(expected), rel=1e-4, abs=0)
    torch.testing.assert_close(logits_of(out), logits_of(expected), rtol=0, atol=1e-3)


def refusal(example, given):
    with pytest.raises(SystemExit) as stopped:
        example.main(given)
    (line,) = stopped.value.code.splitlines()
    assert line.startswith("error: ")
    return line


def test_one_process_is_an_ordinary_loop_with_dropout_and_clipping(files, alone):
    tokens = transformers.AutoTokenizer.from_pretrained(files / "gpt2")(TEXT).input_ids
    sequences = torch.tensor(tokens).unfold(0, 16, 16)
    batches = []
    for epoch in range(STEPS):
        order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(epoch))
        batches += [rows for rows in sequences[order].split(3) if len(rows) == 3]
    model = transformers.GPT2LMHeadModel.from_pretrained(files / "gpt2").train()
    assert model.config.attn_pdrop == model.config.resid_pdrop == 0.1
    optimizer, losses, norms = torch.optim.AdamW(model.parameters()), [], []
    torch.manual_seed(0)
    for step, batch in enumerate(batches[:STEPS], 1):
        optimizer.param_groups[0]["lr"] = 0.01 * (step / 4 if step < 4 else (4 / step) ** 0.5)
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        losses.append(loss.item())
    assert min(norms) > 0.5
    assert losses[-1] < losses[0] / 2
    assert losses_of(alone()) == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "dp", "tp"),
    [
        pytest.param("gpt2", 1, 2, marks=pytest.mark.exhaustive),  # Real ranks run it below.
        ("gpt2", 2, 1),
        ("gpt2", 2, 2),
        ("mixtral", 2, 2),
        pytest.param("llama", 2, 2, marks=pytest.mark.exhaustive),
        pytest.param("gpt2", 4, 1, marks=pytest.mark.exhaustive),
        pytest.param("neox", 2, 2, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.sampled(2)
def test_a_mesh_gives_the_losses_and_the_model_of_one_process(
    example, files, alone, tmp_path, kind, dp, tp
):
    out = tmp_path / "out"
    assert example.main(arguments(files, out, "--dp", dp, "--tp", tp, kind=kind)) == 0
    assert_same_run(out, alone(kind))


def test_a_run_resumes_from_mesh_to_mesh(example, files, alone, tmp_path, capsys):
    out = tmp_path / "out"
    done = 0
    for steps, dp, tp in [(3, 1, 1), (7, 1, 3), (11, 2, 2), (15, 2, 1), (STEPS, 1, 1)]:
        capsys.readouterr()
        assert example.main(arguments(files, out, "--steps", steps, "--dp", dp, "--tp", tp)) == 0
        bar = capsys.readouterr().err
        assert f" {done}/{steps} " in bar.split("\r")[1]
        assert bar.count("\n") == 1, "only the first rank has a bar"
        done = steps
    assert_same_run(out, alone())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 2e-2)])
def test_a_mesh_of_any_device_resumes_with_the_losses_of_one(
    example, files, tmp_path, device, dtype, tolerance
):
    def run(out, *options):
        given = arguments(files, tmp_path / out, "--device", device, "--dtype", dtype, *options)
        assert example.main(given) == 0
        return losses_of(tmp_path / out)

    expected = run("alone", "--steps", 4)
    run("sharded", "--steps", 2, "--dp", 2, "--tp", 2)
    assert run("sharded", "--steps", 4, "--dp", 2) == pytest.approx(expected, rel=tolerance, abs=0)
    # Its checkpoint serves on the CPU too, where the other dtype gives other losses.
    assert run("alone", "--steps", 5, "--device", "cpu")[:4] == expected
    other = run("other", "--steps", 1, "--dtype", "bfloat16" if dtype == "float32" else "float32")
    assert other != expected[:1]


def test_the_gpus_are_used_if_there_are_any(example, monkeypatch):
    for is_available, device in ((True, "cuda"), (False, "cpu")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda answer=is_available: answer)
        assert example.parse_arguments(["text"]).device == device
    assert "finds no GPU" in refusal(example, ["text", "--device", "cuda"])


def test_a_run_that_dies_goes_back_to_its_last_checkpoint(example, files, alone, tmp_path):
    out, batch_at = tmp_path / "out", example.batch_at

    def dying(step, *args):
        return batch_at(step, *args) if step < 8 else sys.exit("killed")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(example, "batch_at", dying)
        with pytest.raises(SystemExit, match="killed"):
            example.main(arguments(files, out, "--save-every", 5))
    checkpoint.load(saved := {"losses": []}, out / "checkpoint")
    assert (len(saved["losses"]), len(losses_of(out))) == (5, 8)
    assert example.main(arguments(files, out)) == 0
    assert losses_of(out) == losses_of(alone())


def start(*command):
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    """The status and the output of each."""
    try:
        outputs = [process.communicate(timeout=SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()  # torchrun passes this on to its ranks.
            process.wait()
    return [(process.returncode, text) for process, text in zip(processes, outputs, strict=True)]


def on_two_hosts(first, second):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={port}", "--nproc-per-node=1"]
    hosts = enumerate([first, second])
    return finish(*(start(*launcher, f"--node-rank={i}", SCRIPT, *given) for i, given in hosts))


@pytest.mark.exhaustive
def test_sequences_and_experts_are_split_too(example, files, alone, tmp_path):
    out = tmp_path / "out"
    assert example.main(arguments(files, out, "--cp", 2, "--ep", 2, kind="mixtral")) == 0
    assert_same_run(out, alone("mixtral"))


@pytest.mark.exhaustive
def test_a_run_in_stages_resumes_without_them(files, alone, tmp_path):
    out = tmp_path / "out"
    for options in (["--pp", 2, "--tp", 2, "--steps", 9], ["--cp", 2]):
        ((status, output),) = finish(start(SCRIPT, *arguments(files, out, *options, kind="neox")))
        assert status == 0, output
    assert_same_run(out, alone("neox"))  # It has no dropout.


@pytest.mark.exhaustive
def test_it_starts_its_own_ranks(files, alone, tmp_path):
    out = tmp_path / "out"
    ((status, output),) = finish(start(SCRIPT, *arguments(files, out, "--tp", 2)))
    assert status == 0, output
    assert output.count(f"The model is in {out}") == 1
    assert_same_run(out, alone())


@pytest.mark.exhaustive
def test_torchrun_starts_it_on_one_host_and_resumes_it_on_two(files, alone, tmp_path):
    out = tmp_path / "out"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher += ["--nproc-per-node=2", SCRIPT]
    ((status, output),) = finish(start(*launcher, *arguments(files, out, "--tp", 3)))
    assert status != 0
    assert output.count("error: --dp 1 x --tp 3 is not the 2 ranks that torchrun started") == 1
    ((status, output),) = finish(start(*launcher, *arguments(files, out, "--tp", 2, "--steps", 9)))
    assert status == 0, output
    for status, output in on_two_hosts(arguments(files, out), arguments(files, out)):
        assert status == 0, output
    assert_same_run(out, alone())


@pytest.mark.exhaustive
@pytest.mark.parametrize(("text", "cause"), [(None, "cannot read"), (TEXT * 2, "the hosts differ")])
def test_a_host_with_other_input_stops_all(files, tmp_path, text, cause):
    out, other = tmp_path / "out", tmp_path / "other.txt"
    if text:
        other.write_bytes(text.encode())
    for status, output in on_two_hosts(arguments(files, out), arguments(files, out, text=other)):
        assert status != 0
        assert cause in output


SAME_TEXT = {
    "byte-order mark": "\ufeff" + TEXT,
    "Windows line ends": TEXT.replace("\n", "\r\n"),
    "old Mac line ends": TEXT.replace("\n", "\r"),
    "empty lines": "\n\n" + TEXT.replace("\n", "\n\n \t\n"),
    "no last line end": TEXT.rstrip(),
    "joined files": "".join(f"\ufeff{line}\r\n\r\n" for line in LINES),
}


@pytest.mark.parametrize("text", SAME_TEXT.values(), ids=SAME_TEXT)
def test_forms_of_a_text_give_its_tokens(example, files, tmp_path, text):
    (path := tmp_path / "text.txt").write_bytes(text.encode())
    job = example.prepare(example.parse_arguments(arguments(files, tmp_path / "out", text=path)))
    tokens = transformers.AutoTokenizer.from_pretrained(files / "gpt2")(TEXT).input_ids
    assert job.sequences.flatten().tolist() == tokens[: len(tokens) // 16 * 16]


BAD_TEXT = {
    "UTF-16": (TEXT.encode("utf-16"), "not in UTF-8: see its byte 1. Save it with the encoding"),
    "UTF-16, big-endian": (("\ufeff" + TEXT).encode("utf-16-be"), "is not in UTF-8"),
    "UTF-16 with no mark": (("plain words\n" * 30).encode("utf-16-le"), "has zero bytes"),
    "UTF-32": (TEXT.encode("utf-32"), "is not in UTF-8"),
    "Latin-1": (b"one\r\ntwo\r\n" + "thé\n".encode("latin-1"), "not in UTF-8: see its byte 13"),
    "short": (b"a few words", "too little text: 12 tokens, and one batch takes 3 x 16"),
    "empty": (b"", "too little text: 0 tokens"),
    "only empty lines": (b"\xef\xbb\xbf" + b" \r\n" * 99, "too little text: 0 tokens"),
    "missing": (None, "cannot read"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_TEXT.values(), ids=BAD_TEXT)
def test_bad_text_gets_one_line_and_writes_nothing(example, files, tmp_path, data, cause):
    path, out = tmp_path / "text.txt", tmp_path / "out"
    if data is not None:
        path.write_bytes(data)
    line = refusal(example, arguments(files, out, text=path))
    assert cause in line
    assert str(path) in line
    assert not out.exists()


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("absent", [], "cannot load"),
        ("damaged", [], "model.safetensors"),
        ("damaged", ["--dp", 2], "model.safetensors"),
        ("no_tokenizer", [], "tokenizer"),
        ("bert", [], "does not predict the next token"),
        ("gpt2", ["--tp", 4], "only 3 heads"),
        ("gpt2", ["--pp", 3], "only 2 blocks"),
        ("gpt2", ["--pp", 2, "--microbatches", 2], "does not divide --batch 3"),
        ("gpt2", ["--tp", 0], "--tp is 0"),
        ("gpt2", ["--dp", "two"], "--dp: invalid int value"),
        ("gpt2", ["--lr", "nan"], "--lr is nan"),
        ("gpt2", ["--lr", 1e30], "are not finite"),
        ("gpt2", ["--length", 1], "no token to predict"),
        ("gpt2", ["--length", 33], "only 32 positions"),
        ("gpt2", ["--out", "gpt2"], "--out is the folder of --model"),
        ("gpt2", ["--out", "text.txt"], "cannot write --out"),
        ("gpt2", ["--losses", "text.txt"], "--losses is the text file"),
        ("gpt2", ["--losses", "absent/losses"], "cannot write --losses"),
    ],
)
def test_bad_flags_get_one_line(example, files, tmp_path, monkeypatch, kind, options, cause):
    monkeypatch.chdir(files)
    assert cause in refusal(example, arguments(files, tmp_path / "out", *options, kind=kind))


def test_a_checkpoint_of_another_run_is_refused_and_kept(example, files, alone, tmp_path):
    out, expected = alone(), losses_of(alone())
    (other := tmp_path / "other.txt").write_bytes(TEXT.upper().encode())
    for given, cause in [
        (arguments(files, out, "--batch", 2), "another run, in which --batch was 3, not 2"),
        (arguments(files, out, text=other), "another run, in which the text was"),
        (arguments(files, out, kind="llama"), "another run, in which --model was"),
        (arguments(files, out, "--steps", 5), "is at step 20 already"),
    ]:
        assert cause in refusal(example, given)
    assert example.main(arguments(files, out)) == 0
    assert losses_of(out) == expected

    checkpoint.save({"weight": torch.ones(2)}, tmp_path / "out" / "checkpoint")
    assert "cannot resume from" in refusal(example, arguments(files, tmp_path / "out"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_torchrun_trains_on_gpus(example, files, tmp_path, device):
    options = ["--device", device, "--steps", 3]
    assert example.main(arguments(files, tmp_path / "alone", *options)) == 0
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    given = arguments(files, tmp_path / "out", *options)
    ((status, output),) = finish(start(*launcher, "--nproc-per-node=2", SCRIPT, *given))
    assert status == 0, output
    assert losses_of(tmp_path / "out") == pytest.approx(losses_of(tmp_path / "alone"), rel=1e-4)
