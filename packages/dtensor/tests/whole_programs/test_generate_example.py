"""docs/examples/generate.py, on tiny models that these tests write to a folder."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch._dynamo.testing import CompileCounterWithBackend

import funcol

SCRIPT = Path(__file__).parents[4] / "docs" / "examples" / "generate.py"
SECONDS = 200
WORDS = ["unknown", "question", "answer", *(f"w{number}" for number in range(77))]
CHAT_TEMPLATE = "question {{ messages[0].content }}{% if add_generation_prompt %} answer{% endif %}"
COMMON = {
    "vocab_size": len(WORDS),
    "hidden_size": 36,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        num_attention_heads=9, num_key_value_heads=3, intermediate_size=50, **COMMON
    ),
    "mixtral": transformers.MixtralConfig(
        num_attention_heads=9, num_key_value_heads=3, intermediate_size=48, **COMMON
    ),
    "gpt2": transformers.GPT2Config(num_attention_heads=3, **COMMON),
    "neox": transformers.GPTNeoXConfig(num_attention_heads=3, intermediate_size=50, **COMMON),
}


def tiny_model(kind):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).eval()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "unknown"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for kind in CONFIGS:
        tiny_model(kind).save_pretrained(root / kind)
        template = CHAT_TEMPLATE if kind == "llama" else None
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, chat_template=template
        )
        tokenizer.save_pretrained(root / kind)
    (root / "empty").mkdir()
    tiny_model("gpt2").save_pretrained(root / "no_tokenizer")
    tiny_model("llama").save_pretrained(root / "damaged")
    tokenizer.save_pretrained(root / "damaged")
    (root / "damaged" / "model.safetensors").write_text("not weights")
    return root


def run_script(*arguments, seconds=SECONDS):
    return subprocess.run(
        [sys.executable, SCRIPT, *map(str, arguments)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=seconds,
    )


def load_script():
    spec = importlib.util.spec_from_file_location("generate", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def example():
    """The script as a module, which saves starting Python where no rank is needed."""
    module = load_script()
    threads, verbosity = torch.get_num_threads(), transformers.logging.get_verbosity()
    yield module
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity(verbosity)


def greedy_words(model, words, count):
    ids = [WORDS.index(word) for word in words]
    for _ in range(count):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    return [WORDS[i] for i in ids[len(words) :]]


@pytest.mark.exhaustive  # `nox -s build` runs the script on real ranks too.
@pytest.mark.parametrize(
    ("kind", "ranks", "read", "echoed"),
    [
        ("llama", 2, "question w1 w2 answer", ""),
        ("gpt2", 3, "w1 w2", "w1 w2"),
        ("mixtral", 2, "w1 w2", "w1 w2"),
    ],
)
def test_it_prints_the_text_of_the_plain_model(folders, kind, ranks, read, echoed):
    options = ["--prompt", "w1 w2", "--ranks", ranks, "--tokens", 6, "--compare"]
    done = run_script("--model", folders / kind, *options)
    assert done.returncode == 0, done.stderr
    text, _, equal, speed, sizes, backend = done.stdout.splitlines()
    model = tiny_model(kind)
    assert text.split() == echoed.split() + greedy_words(model, read.split(), 6)
    assert equal.endswith("yes (6 tokens)")
    assert re.search(r"[\d.]+ sharded, [\d.]+ in one process$", speed)
    assert backend.endswith("native" if funcol.native_funcol_enabled() else "legacy")

    *parts, whole = map(int, re.findall(r"\d+", sizes.replace(",", "")))
    assert whole == sum(parameter.nbytes for parameter in model.parameters())
    sharded = sum(
        parameter.nbytes
        for name, parameter in model.named_parameters()
        if re.search(r"(attn|mlp|wte|embed_tokens|lm_head)\.", name)
        and not name.endswith(("c_proj.bias", "gate.weight"))
    )
    assert len(parts) == ranks
    assert sum(parts) == sharded + ranks * (whole - sharded)


@pytest.mark.exhaustive
def test_compiled_ranks_give_the_same_text(folders):
    options = ["--prompt", "w1 w2", "--tokens", 8, "--compile", "--compare"]
    done = run_script("--model", folders / "llama", *options, seconds=5 * SECONDS)
    assert done.returncode == 0, done.stderr
    text, _, equal, *_ = done.stdout.splitlines()
    assert text.split() == greedy_words(tiny_model("llama"), ["question", "w1", "w2", "answer"], 8)
    assert equal.endswith("yes (8 tokens)")


def decode_compiled(folder, count):
    """The script's tokens and number of graphs, with a compiler that builds no C++."""
    script, counter = load_script(), CompileCounterWithBackend("aot_eager")
    compile_quickly = functools.partial(torch.compile, backend=counter, fullgraph=True)
    with mock.patch.object(torch, "compile", compile_quickly):
        run = script.generate_sharded(folder, [4, 5, 6], count, "compiled")
    return [WORDS[token] for token in run.tokens], counter.frame_count


@pytest.mark.exhaustive
def test_a_growing_cache_takes_three_graphs(folders, on_ranks):
    expected = greedy_words(tiny_model("llama"), ["w1", "w2", "w3"], 8)
    for words, graphs in on_ranks(decode_compiled, str(folders / "llama"), 8):
        assert (words, graphs) == (expected, 3)


def test_any_causal_model_is_sharded(example, folders, monkeypatch, capsys):
    monkeypatch.setattr(funcol, "spawn", funcol.simulate)
    options = [f"--model={folders / 'neox'}", "--prompt=w1 w2", "--tokens=4", "--show-plan"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *options])
    monkeypatch.setattr(example, "load_whole", None)  # Only --compare needs it.
    assert example.main() == 0
    shown = capsys.readouterr().out
    assert "'gpt_neox.layers.*.attention.query_key_value': ColwiseParallel(unit=36)" in shown
    assert " ".join(greedy_words(tiny_model("neox"), ["w1", "w2"], 4)) in shown


@pytest.mark.parametrize(("dtype", "width"), [("float32", 4), ("bfloat16", 2)])
def test_it_runs_on_any_device_and_in_16_bits(
    example, folders, monkeypatch, capsys, device, dtype, width
):
    seen, generate = [], example.generate

    def noting(model, *arguments):
        seen.append({(x.device.type, x.itemsize) for x in model.parameters()})
        return generate(model, *arguments)

    monkeypatch.setattr(example, "generate", noting)
    monkeypatch.setattr(funcol, "spawn", funcol.simulate)
    options = [f"--model={folders / 'llama'}", "--prompt=w1 w2", "--tokens=4", f"--dtype={dtype}"]
    # A GPU is the default where there is one.
    options += ["--compare", *["--device=cpu"] * (device == "cpu")]
    monkeypatch.setattr(sys, "argv", ["generate.py", *options])
    assert example.main() == 0
    assert seen == [{(device, width)}] * 3
    if dtype == "float32":
        words = greedy_words(tiny_model("llama"), ["question", "w1", "w2", "answer"], 4)
        assert " ".join(words) in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--eager"]])
def test_steps_are_captured_by_default(example, folders, monkeypatch, options):
    replays, generate = [], example.generate

    def noting(model, *arguments):
        run = generate(model, *arguments)
        replays.append(model.forward.counts.replays if "forward" in vars(model) else 0)
        return run

    monkeypatch.setattr(example, "generate", noting)
    monkeypatch.setattr(funcol, "spawn", funcol.simulate)
    given = [f"--model={folders / 'llama'}", "--tokens=4", *options]
    monkeypatch.setattr(sys, "argv", ["generate.py", *given])
    assert example.main() == 0
    assert replays == [0 if options else 5] * 2


def test_the_status_tells_when_a_rank_differs(example, folders, monkeypatch, capsys):
    def spawn_with_a_wrong_rank(fn, ranks, args):
        first, second = funcol.simulate(fn, ranks, args=args)
        return [first, second._replace(tokens=second.tokens[1:])]

    monkeypatch.setattr(funcol, "spawn", spawn_with_a_wrong_rank)
    options = [f"--model={folders / 'llama'}", "--tokens=2", "--compare"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *options])
    assert example.main() == 1
    assert "Equal to one process:   NO" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [
        ("empty", [], "cannot load"),
        ("damaged", [], "cannot load"),
        ("no_tokenizer", [], "tokenizer"),
        ("llama", ["--ranks", "0"], "--ranks is 0"),
        ("llama", ["--ranks", "two"], "--ranks: invalid int value"),
        ("llama", ["--ranks", "10"], "the model has 9 heads"),
        ("llama", ["--tokens", "-1"], "--tokens is -1"),
        ("llama", ["--tokens", "64"], "exceed the model's 64 positions"),
        ("llama", ["--prompt", " "], "--prompt is empty"),
    ],
)
def test_bad_input_gets_one_line(example, folders, monkeypatch, folder, options, cause):
    def spawn(fn, ranks, args):
        try:
            return funcol.simulate(fn, ranks, args=args)
        except Exception as error:
            raise funcol.RankFailedError("A rank has failed.", 0) from error

    monkeypatch.setattr(funcol, "spawn", spawn)
    monkeypatch.setattr(sys, "argv", ["generate.py", "--model", str(folders / folder), *options])
    with pytest.raises(SystemExit) as stopped:
        example.main()
    (line,) = stopped.value.code.splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_an_unknown_model_prints_one_line_and_nothing_else():
    done = run_script("--model", "nobody/no-such-model")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: cannot load 'nobody/no-such-model'")
