"""Training a mixture of experts of 100 million parameters on 2 ranks, against one process.

Each round makes one step of AdamW with each form of the model, in turn and on the same batch, and
their losses are compared. All have one thread.
"""

import argparse

import contenders
import torch
import torch.distributed as dist
from contenders import measuring
from transformers import MixtralConfig, MixtralForCausalLM

import dtensor
import funcol
from dtensor.parallel import (
    ColwiseParallel,
    ExpertParallel,
    RowwiseParallel,
    fully_shard,
    parallelize_module,
)

VOCABULARY, HEAD = 4096, 64
EXPERTS = {"model.layers.*.mlp.experts": ExpertParallel()}
OTHERS = {
    "model.embed_tokens": RowwiseParallel(),
    "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(unit=HEAD),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(unit=HEAD),
    "lm_head": ColwiseParallel(),
}
REPLICATED, TRAVELLING = "beside tensor parallelism", "beside `fully_shard`"


def build():
    torch.manual_seed(0)
    widths = {"hidden_size": 512, "intermediate_size": 896, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    experts = {"num_local_experts": 16, "num_experts_per_tok": 2, "output_router_logits": True}
    config = MixtralConfig(num_hidden_layers=4, use_cache=False, **widths, **heads, **experts)
    return MixtralForCausalLM(config)


def models():
    """This rank's models, by name. The first rank is also the one process."""
    mesh = dtensor.init_device_mesh("cpu", (contenders.RANKS,))
    found = {
        REPLICATED: parallelize_module(build(), mesh, EXPERTS | OTHERS),
        TRAVELLING: (model := parallelize_module(build(), mesh, EXPERTS)),
    }
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return mesh, found | ({contenders.ALONE: build()} if dist.get_rank() == 0 else {})


def step(model, optimizer, ids):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def measure(rounds, batch, length):
    torch.set_num_threads(1)
    mesh, forms = models()
    optimizers = {name: torch.optim.AdamW(m.parameters(), lr=1e-5) for name, m in forms.items()}

    def train(name, both):
        ids, split = both
        return step(forms[name], optimizers[name], split if name == TRAVELLING else ids)

    generator = torch.Generator().manual_seed(1)
    wholes = torch.randint(VOCABULARY, (2 + rounds, batch, length), generator=generator)
    batches = [(ids, dtensor.distribute_tensor(ids, mesh, [dtensor.Shard(0)])) for ids in wholes]
    return contenders.step_times(train, forms, batches, warm_up=2, shared={REPLICATED, TRAVELLING})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    arguments = (options.rounds, options.batch, options.length)
    times = funcol.spawn(measure, contenders.RANKS, args=arguments)[0]
    for name in (REPLICATED, TRAVELLING):
        work = f"A training step of 16 experts, {name}"
        measuring.report(
            "Models", work, contenders.ALONE, times[name], times[contenders.ALONE], 1.6
        )


if __name__ == "__main__":
    main()
