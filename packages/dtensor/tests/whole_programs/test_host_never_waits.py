"""A steady step on GPUs only queues work: nothing in it makes the host wait for the device."""

import contextlib
import os
import traceback
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from compiling import GPU_NOTICES
from torch import nn

import dtensor
import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor.huggingface._trial import capture_decoding
from dtensor.parallel import MixedPrecisionPolicy, fully_shard, infer_plan, parallelize_module

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)

WARM_UP, STEPS, VOCABULARY = 2, 3, 61


@contextlib.contextmanager
def counting_waits():
    """Yields the places at which the host waits, in whichever thread, and how often."""
    waits, show = Counter(), warnings.showwarning

    def note(message, *rest):
        if "called a synchronizing" not in str(message):
            return show(message, *rest)
        frames = [f for f in traceback.extract_stack()[:-1] if "warnings" not in f.filename]
        waits[" < ".join(f"{os.path.basename(f.filename)}:{f.lineno}" for f in frames[:-5:-1])] += 1
        return None

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", ".*called a synchronizing")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


def steady_waits(step):
    for _ in range(WARM_UP):
        step()
    with counting_waits() as waits:
        for _ in range(STEPS):
            step()
    return dict(waits)


def language_model(kind, dtype=torch.float32):
    """Llama has grouped heads, and GPT-2 a fused projection, which is a periodic split."""
    torch.manual_seed(0)
    if kind == "llama":
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=32,
            intermediate_size=50,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            attention_dropout=0.1,
        )
    else:
        sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config).to("cuda", dtype)


def tensor_parallel(model, mesh):
    plan = infer_plan(model, mesh, batch(0))
    return parallelize_module(model, mesh, plan)


def fully_sharded(model, mesh, **options):
    for block in model.modules():
        if type(block).__name__ in model._no_split_modules:
            fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def training_step(model, tokens, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    # With no mask, Transformers itself would read the positions, to look for packed sequences.
    causal = torch.ones(tokens.size(0), 1, 8, 8, dtype=torch.bool, device="cuda").tril()

    def step():
        model(tokens, attention_mask=causal, labels=tokens, use_cache=False).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def decoding_step(model, choose):
    cache = transformers.DynamicCache(config=model.config)
    tokens = [torch.ones(2, 3, dtype=torch.int64, device="cuda")]

    @torch.no_grad()
    def step():
        tokens.append(choose(model(tokens[-1], past_key_values=cache).logits[:, -1].float()))

    return step


def greedy(logits):
    return logits.argmax(-1, keepdim=True)


def sampled(logits):
    return torch.multinomial(logits.softmax(-1), 1)


def batch(seed):
    tokens = torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(seed))
    return tokens.cuda()


def whole_models(mesh):
    own, found = batch(funcol.get_rank()), {}
    for kind, dtype in (("llama", torch.bfloat16), ("gpt2", torch.float32)):
        model = tensor_parallel(language_model(kind, dtype), mesh)
        found[kind, "training"] = steady_waits(training_step(model, batch(0)))
        for choose in (greedy, sampled):
            found[kind, choose.__name__] = steady_waits(decoding_step(model.eval(), choose))
        capture_decoding(model, None)
        found[kind, "captured"] = steady_waits(decoding_step(model, greedy))
        assert model.forward.counts.replays == STEPS
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        model = fully_sharded(language_model(kind), mesh, mp_policy=policy)
        model.gradient_checkpointing_enable()
        found[kind, "fully_shard"] = steady_waits(training_step(model, own, fused=True))
        found[kind, "fully_shard, decoding"] = steady_waits(decoding_step(model.eval(), greedy))
    return {name: waits for name, waits in found.items() if waits}


class Branches(nn.Module):
    """Each rank uses one layer, and none uses the last."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return F.dropout(self.layers[funcol.get_rank()](x), 0.1)


def habits(mesh):
    x = torch.ones(6, 12, device="cuda")
    rows = distribute_tensor(x, mesh, [Shard(0)])
    periodic = distribute_tensor(x, mesh, [Shard(1, period=4)])
    branches = fully_shard(Branches(), mesh=mesh)

    def counter_based():
        with dtensor.counter_based_rng():
            return F.dropout(periodic)

    steps = {
        "a periodic split": lambda: periodic.full_tensor(),
        "a mean over counted tokens": lambda: (rows.sum(0) / x.sum()).full_tensor(),
        "stochastic depth": lambda: rows * torch.bernoulli(rows / 2),
        "counter-based dropout": counter_based,
        "unused parameters": lambda: branches(x[:, :4]).sum().backward(),
    }
    found = {name: steady_waits(step) for name, step in steps.items()}
    assert [layer.weight.grad is None for layer in branches.layers] == [False, False, True]
    return {name: waits for name, waits in found.items() if waits}


def on_route(route, folder):
    rank = dist.get_rank()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    for notice in GPU_NOTICES:
        warnings.filterwarnings("ignore", notice)
    if route != "kernel":
        dist.destroy_process_group()
        os.environ["FUNCOL_HOST"] = str(rank)
        funcol.use_backend(route.split()[-1])
        dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cuda", (2,))
    return habits(mesh) | whole_models(mesh)


@pytest.mark.parametrize(
    "route",
    ["kernel", "NCCL, native", pytest.param("NCCL, legacy", marks=pytest.mark.exhaustive)],
)
def test_no_steady_step_waits(route, device, tmp_path):
    if route != "kernel" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank.")
    assert funcol.spawn(on_route, 2, args=(route, tmp_path), timeout=240) == [{}, {}]


def test_a_wait_is_counted_in_either_pass(device):
    x = torch.ones(2, device=device, requires_grad=True)

    def step():
        y = x * x.sum().item()
        y.register_hook(lambda grad: grad * grad.sum().item())
        y.sum().backward()

    assert sum(steady_waits(step).values()) == 2 * STEPS
