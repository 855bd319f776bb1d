"""Loading a fully sharded Llama: how far a rank's memory rises, and what verifying costs.

It fails if the rise is more than the rank's share plus the largest tensor. It needs Linux.
"""

import argparse
import functools
import gc
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import dtensor
import funcol
from dtensor.checkpoint import load, load_safetensors, save, save_safetensors
from dtensor.parallel import fully_shard

sys.path.insert(0, str(Path(__file__).parents[2] / "subclass_core" / "benchmarks"))
from measuring import in_turns, report_figure

MIB = 1 << 20
MOST_COST = 1.3


def resident(field: str) -> int:
    """VmRSS is the memory in use, with mapped files, and VmHWM the most that it has ever been."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def checksum(model: torch.nn.Module) -> float:
    return sum(p.detach().abs().sum(dtype=torch.float64).item() for p in model.parameters())


def sharded_on_meta(folder: str, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    mesh = dtensor.init_device_mesh("cpu", (funcol.get_world_size(),))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder)).to(dtype)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def memory(folder: str) -> tuple[int, int, float]:
    torch.set_num_threads(1)
    model, before = sharded_on_meta(folder), resident("VmRSS")
    load_safetensors(model, folder)
    peak = resident("VmHWM") - before
    share = sum(parameter.to_local().nbytes for parameter in model.parameters())
    return peak, share, checksum(model)


def costs(folder: str, rounds: int) -> dict[str, dict[bool, list[float]]]:
    """The seconds with and without verifying, from the page cache."""
    torch.set_num_threads(1)
    state = {}

    def prepare(dtype: torch.dtype | None) -> None:
        if dtype is not None:
            state["model"] = sharded_on_meta(folder, dtype)
        gc.collect()
        funcol.all_reduce(torch.zeros(1), "sum", list(range(funcol.get_world_size()))).item()

    def weights(verify: bool) -> None:
        load_safetensors(state["model"], folder, verify=verify)

    def checkpoint(verify: bool) -> None:
        load(state, f"{folder}/run", verify=verify)

    prepare(torch.float32)
    weights(True)
    save(state, f"{folder}/run")
    cases = {
        "`load_safetensors`, bfloat16 to float32": (weights, torch.float32),
        "`load_safetensors`, bfloat16 as it is": (weights, torch.bfloat16),
        "`load`, float32": (checkpoint, torch.float32),
        "`load_safetensors`, over a model that has its memory": (weights, None),
    }
    return {
        work: in_turns(
            {verify: functools.partial(function, verify) for verify in (True, False)},
            rounds,
            calls=1,
            before=functools.partial(prepare, dtype),
        )
        for work, (function, dtype) in cases.items()
    }


def write(folder: str, layers: int) -> tuple[int, int, float]:
    """The file holds bfloat16, so that loading has to convert too."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 16000}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes))
    nbytes = [parameter.nbytes for parameter in model.parameters()]
    save_safetensors(model.bfloat16(), folder)
    return sum(nbytes), max(nbytes), checksum(model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="for the memory; times are of 2")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        total, largest, expected = write(folder, options.layers)
        peaks, shares, found = zip(*funcol.spawn(memory, options.ranks, args=[folder]), strict=True)
        times = funcol.spawn(costs, 2, args=[folder, options.rounds])[0]
    torch.testing.assert_close(found, (expected,) * options.ranks, rtol=1e-10, atol=0)
    work = f"Peak memory of a rank, of {options.ranks} that load {total / MIB:.0f} MiB"
    report_figure("Loading", work, max(peaks) / MIB, "MiB", round((min(shares) + largest) / MIB))
    for work, seconds in times.items():
        ratio = statistics.median(a / b for a, b in zip(seconds[True], seconds[False], strict=True))
        unit = f"times the {statistics.median(seconds[False]) * 1e3:.0f} ms with `verify=False`"
        report_figure("Loading", work, ratio, unit, MOST_COST)
    return any(peak > share + largest for peak, share in zip(peaks, shares, strict=True))


if __name__ == "__main__":
    sys.exit(main())
