"""How far a rank's resident memory rises while a fully sharded Llama loads from safetensors.

It fails if that is more than the rank's share plus the largest tensor. It needs Linux.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dtensor
import funcol
from dtensor.checkpoint import load_safetensors
from dtensor.parallel import fully_shard

MIB = 1 << 20


def resident(field: str) -> int:
    """VmRSS is the memory in use, with mapped files, and VmHWM the most that it has ever been."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def checksum(model: torch.nn.Module) -> float:
    return sum(p.detach().abs().sum(dtype=torch.float64).item() for p in model.parameters())


def rank(folder: str) -> tuple[int, int, float, float]:
    torch.set_num_threads(1)
    mesh = dtensor.init_device_mesh("cpu", (funcol.get_world_size(),))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    before, start = resident("VmRSS"), time.perf_counter()
    load_safetensors(model, folder)
    seconds, peak = time.perf_counter() - start, resident("VmHWM") - before
    share = sum(parameter.to_local().nbytes for parameter in model.parameters())
    return peak, share, seconds, checksum(model)


def write(folder: str, layers: int) -> tuple[int, int, float]:
    """The file holds bfloat16, so that loading has to convert too."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 16000}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes))
    nbytes = [parameter.nbytes for parameter in model.parameters()]
    model.bfloat16().save_pretrained(folder)
    return sum(nbytes), max(nbytes), checksum(model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        total, largest, expected = write(folder, options.layers)
        results = funcol.spawn(rank, options.ranks, args=[folder])
    print(f"model {total / MIB:.1f} MiB, largest tensor {largest / MIB:.1f} MiB")
    for index, (peak, share, seconds, found) in enumerate(results):
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=0)
        print(
            f"rank {index}: peak +{peak / MIB:.1f} MiB, share {share / MIB:.1f} MiB, "
            f"limit {(share + largest) / MIB:.1f} MiB, {seconds:.2f} s"
        )
    return any(peak > share + largest for peak, share, _, _ in results)


if __name__ == "__main__":
    sys.exit(main())
