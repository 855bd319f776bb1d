"""Causal attention with one key head over a sharded sequence, forward and backward.

Its time on 2 ranks and its peak of memory on 4, against one process. All have one thread, and
their results are compared. PyTorch's `context_parallel` is tried on the same call.
"""

import argparse
import functools
import itertools
import os

import contenders
import torch
import torch.distributed as dist
import torch.nn.functional as F
from contenders import measuring
from torch.distributed.device_mesh import init_device_mesh as their_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.profiler import ProfilerActivity, profile

import dtensor
import funcol
from dtensor import Shard, distribute_tensor
from dtensor.parallel import causal_shard

WIDTH, MEMORY_RANKS = 64, 4
BALANCED, PLAIN, THEIRS = "`causal_shard`", "`Shard(2)`", "PyTorch's `context_parallel`"


def operands(heads, length):
    """Queries, keys, values and the result's gradient, laid out as a model's projections are."""
    generator = torch.Generator().manual_seed(0)
    counts = (heads, 1, 1, heads)
    return [torch.randn(1, length, n, WIDTH, generator=generator).transpose(1, 2) for n in counts]


def attend(query, key, value, grad):
    leaves = [x.detach().requires_grad_() for x in (query, key, value)]
    output = F.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
    return output.detach(), *torch.autograd.grad(output, leaves, grad)


def forms(whole):
    """The operands of each contender. The first rank is also the one process."""
    mesh = dtensor.init_device_mesh("cpu", (funcol.get_world_size(),))
    shards = {BALANCED: causal_shard(2, whole[0].size(2), mesh.size()), PLAIN: Shard(2)}
    found = {
        name: [distribute_tensor(x, mesh, [shard]) for x in whole] for name, shard in shards.items()
    }
    return found | {contenders.ALONE: whole if dist.get_rank() == 0 else None}


def theirs(mesh, whole):
    parts = [x.contiguous().clone() for x in whole]
    options = {"buffers": parts, "buffer_seq_dims": [2] * 4, "no_restore_buffers": set(parts)}
    with context_parallel(mesh, **options):
        return context_parallel_unshard(mesh, list(attend(*parts)), [2] * 4)


def why_theirs_fails(mesh, whole):
    """None if it gives one process's results."""
    try:
        found = theirs(mesh, whole)
    except Exception as error:
        return f"it raises {type(error).__name__}: {str(error).splitlines()[0]}"
    pairs = zip(found, attend(*whole), strict=True)
    error = max((actual - expected).abs().max().item() for actual, expected in pairs)
    return None if error < 1e-3 else f"its results are wrong by up to {error:.2g}"


def together(function, *args):
    function(*args)
    dist.barrier()


def time_ranks(heads, length, rounds):
    torch.set_num_threads(1)
    placed = forms(whole := operands(heads, length))
    expected, alone = attend(*whole), placed.pop(contenders.ALONE)
    for tensors in placed.values():
        results = [x.full_tensor() for x in attend(*tensors)]
        torch.testing.assert_close(results, list(expected), rtol=1e-4, atol=1e-4)
    calls = {name: functools.partial(together, attend, *each) for name, each in placed.items()}
    calls[contenders.ALONE] = lambda: alone and attend(*alone)
    mesh = their_mesh("cpu", (dist.get_world_size(),))
    if (failure := why_theirs_fails(mesh, operands(heads, 256))) is None:
        calls[THEIRS] = functools.partial(together, theirs, mesh, whole)
    return measuring.in_turns(calls, rounds, 1, dist.barrier), failure


def peak_of(tensors):
    """The most bytes that PyTorch's allocator has out, with the operands and kernels' scratch."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        attend(*tensors)
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    parts = (x.to_local() if isinstance(x, dtensor.DTensor) else x for x in tensors)
    return sum(part.nbytes for part in parts) + max(itertools.accumulate(changes))


def measure_peaks(heads, length):
    torch.set_num_threads(1)
    return {name: x and peak_of(x) for name, x in forms(operands(heads, length)).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--length", type=int, default=8192)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    sizes = (options.heads, options.length)
    times, failure = funcol.spawn(time_ranks, contenders.RANKS, args=(*sizes, options.rounds))[0]
    for name, target in ((BALANCED, 1.7), (PLAIN, None)):
        work, alone = f"Causal attention on 2 ranks, {name}", times[contenders.ALONE]
        measuring.report("Attention", work, contenders.ALONE, times[name], alone, target)
    if failure is None:
        work = f"Causal attention on 2 ranks, {BALANCED}"
        measuring.report("Attention", work, THEIRS, times[BALANCED], times[THEIRS])
    else:
        print(f"{THEIRS} does not run on the CPU: {failure}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would say when it starts and stops.
    peaks = funcol.spawn(measure_peaks, MEMORY_RANKS, args=sizes)
    for name in (BALANCED, PLAIN):
        share = 100 * max(rank[name] for rank in peaks) / peaks[0][contenders.ALONE]
        work = f"The largest peak of memory on {MEMORY_RANKS} ranks, {name}"
        measuring.report_figure("Attention", work, share, "% of one process's", 35)


if __name__ == "__main__":
    main()
