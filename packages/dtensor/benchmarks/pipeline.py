"""Training a Llama of 33 million parameters in 2 stages with 8 micro-batches, against one process.

Each round makes one step with each form of the model, in turn and on the same batch: the loss, its
gradients, clipping and AdamW. Their losses are compared. All have one thread.
"""

import argparse

import contenders
import torch
import torch.distributed as dist
from contenders import measuring
from transformers import LlamaConfig, LlamaForCausalLM

import dtensor
import funcol
from dtensor.huggingface import parallelize

VOCABULARY, MICROBATCHES = 1024, 8
STAGES, ACCUMULATING = "stages", "one process, in the same micro-batches"


def build():
    torch.manual_seed(0)
    widths = {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": VOCABULARY}
    config = LlamaConfig(num_hidden_layers=10, num_attention_heads=8, use_cache=False, **widths)
    return LlamaForCausalLM(config)


def step(model, optimizer, ids, parts):
    total = 0.0
    for part in ids.chunk(parts):
        loss = model(part, labels=part).loss / parts
        loss.backward()
        total += loss.item()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return total


def measure(rounds, batch, length):
    torch.set_num_threads(1)
    mesh = dtensor.init_device_mesh("cpu", (contenders.RANKS,), mesh_dim_names=("pp",))
    forms = {STAGES: parallelize(build(), mesh, microbatches=MICROBATCHES)}
    if dist.get_rank() == 0:  # The first rank is also the one process.
        forms |= {contenders.ALONE: build(), ACCUMULATING: build()}
    optimizers = {
        n: torch.optim.AdamW(m.parameters(), lr=1e-5, fused=True) for n, m in forms.items()
    }

    def train(name, ids):
        return step(forms[name], optimizers[name], ids, MICROBATCHES if name == ACCUMULATING else 1)

    generator = torch.Generator().manual_seed(1)
    batches = torch.randint(VOCABULARY, (1 + rounds, batch, length), generator=generator)
    return contenders.step_times(train, forms, batches, warm_up=1, shared={STAGES})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    arguments = (options.rounds, options.batch, options.length)
    times = funcol.spawn(measure, contenders.RANKS, args=arguments)[0]
    work = f"A training step of 2 stages, {MICROBATCHES} micro-batches"
    for peer, target in ((contenders.ALONE, 1.5), (ACCUMULATING, None)):
        measuring.report("Pipelines", work, peer, times[STAGES], times[peer], target)


if __name__ == "__main__":
    main()
