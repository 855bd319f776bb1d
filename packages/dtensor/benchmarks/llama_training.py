"""The Llama and the AdamW step that `data_parallel.py` and `two_hosts.py` time."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh as their_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import dtensor
from dtensor.parallel import fully_shard

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
import measuring

RANKS, VOCABULARY, BATCH, LENGTH = 2, 4096, 4, 128
WORK = "A step of a 6-block Llama under `fully_shard`"


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=6, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def sharded(shard, mesh):
    model = llama()
    for module in (*model.model.layers, model):
        shard(module, mesh=mesh)
    return model


def ours():
    return sharded(fully_shard, dtensor.init_device_mesh("cpu", (RANKS,)))


def fsdp2():
    return sharded(fsdp.fully_shard, their_mesh("cpu", (RANKS,)))


class Training:
    """Each call is a step on new tokens: this rank's rows of the batch, or with `is_alone` all."""

    def __init__(self, model, is_alone=False):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), 1e-4)
        self.is_alone, self.losses = is_alone, []

    def __call__(self):
        generator = torch.Generator().manual_seed(len(self.losses))
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator)
        if not self.is_alone:
            tokens = tokens.chunk(RANKS)[dist.get_rank()]
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def mean_losses(self):
        losses = torch.tensor(self.losses)
        dist.all_reduce(losses)
        return losses / RANKS


def slowest_times(contenders, rounds):
    """Each contender's seconds in each round on the slowest rank, after two that warm up."""
    times = measuring.in_turns(contenders, 2 + rounds, 1, before=dist.barrier)
    table = torch.tensor(list(times.values()))[:, 2:].contiguous()
    dist.all_reduce(table, dist.ReduceOp.MAX)
    return dict(zip(times, table.tolist(), strict=True))


def assert_equal_losses(losses, *others):
    for other in others:
        torch.testing.assert_close(other, losses, rtol=1e-5, atol=0)
