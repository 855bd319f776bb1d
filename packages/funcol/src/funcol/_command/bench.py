"""Latency and bandwidth of the public collectives by size, between processes of this host."""

import argparse
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import funcol
from funcol._backend import current_backend
from funcol._command.peer import peer_call

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_BATCHES = 7

_COLLECTIVES: dict[str, Callable[[Tensor, tuple[int, ...]], Tensor]] = {
    "all_reduce": lambda x, group: funcol.all_reduce(x, "sum", group),
    "all_gather": lambda x, group: funcol.all_gather_tensor(x, 0, group),
    "reduce_scatter": lambda x, group: funcol.reduce_scatter_tensor(x, "sum", 0, group),
    "all_to_all": lambda x, group: funcol.all_to_all_single(x, None, None, group),
    "broadcast": lambda x, group: funcol.broadcast(x, 0, group),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=_ranks, default=2, help="processes (default: 2)")
    parser.add_argument(
        "--sizes",
        type=_size,
        nargs="+",
        default=[_size(text) for text in ("64", "4K", "64K", "1M", "16M")],
        help="bytes of each rank's input (default: 64 4K 64K 1M 16M)",
    )
    parser.add_argument("--collectives", nargs="+", choices=_COLLECTIVES, default=[*_COLLECTIVES])
    parser.add_argument("--backend", choices=("native", "legacy"), help="default: the one in use")
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="with cuda, rank i takes GPU i modulo their number (default: cpu)",
    )
    parser.add_argument(
        "--against",
        choices=("nccl", "gloo"),
        help="a peer to time too (default for cuda: nccl, or gloo if ranks must share a GPU)",
    )
    parser.add_argument("--seconds", type=float, default=0.2, help="for each row (default: 0.2)")


def lines(options: argparse.Namespace) -> Iterator[str]:
    backend, peer, place = options.backend or current_backend(), options.against, ""
    if options.device == "cuda":
        if not torch.cuda.is_available():
            raise funcol.BackendError("PyTorch finds no GPU. Leave out --device cuda.")
        gpus = min(torch.cuda.device_count(), options.ranks)
        place = f" on {gpus} x {torch.cuda.get_device_name(0)}"
        if gpus < options.ranks:
            place += " (NCCL refuses ranks that share a GPU)"
        peer = peer or ("nccl" if gpus == options.ranks else "gloo")
    elif peer == "nccl":
        raise funcol.BackendError("NCCL takes only CUDA tensors. Add --device cuda.")
    with funcol.use_backend(backend):
        arguments = (options.collectives, options.sizes, options.seconds, options.device, peer)
        rows = funcol.spawn(measure, options.ranks, args=arguments)[0]
    yield (
        f"{options.ranks} ranks{place}, {backend} back end, float32. "
        "Bandwidth is input bytes by time."
    )
    head = f"{'collective':<16}{'bytes':>12}{'latency (us)':>15}{'bandwidth (GB/s)':>19}"
    yield head + (f"{f'{peer} (us)':>13}{'speed-up':>11}" if peer else "")
    for name, size, seconds, *theirs in rows:
        line = f"{name:<16}{size:>12}{seconds * 1e6:>15.1f}{size / seconds / 1e9:>19.3f}"
        yield line + "".join(f"{time * 1e6:>13.1f}{time / seconds:>11.2f}" for time in theirs)


def measure(
    names: list[str], sizes: list[int], seconds: float, device: str, peer: str | None
) -> list[tuple[Any, ...]]:
    """Return a row for each collective and size: those two, our seconds, and the peer's."""
    group, rows = tuple(range(funcol.get_world_size())), []
    if device == "cuda":
        torch.cuda.set_device(funcol.get_rank() % torch.cuda.device_count())
    # Our group has gloo under it, so the CUDA kernel takes every size.
    theirs = dist.new_group(backend=peer) if peer else None
    for name in names:
        for size in sizes:
            # An even all-to-all needs a whole number of elements for each rank.
            length = max(1, size // (4 * len(group))) * len(group)
            x = ((torch.arange(length) + funcol.get_rank()) % 251).to(device, torch.float32)
            calls: list[Callable[[], Tensor]] = []
            calls.append(functools.partial(_ours, _COLLECTIVES[name], x, group))
            if theirs is not None:
                calls.append(peer_call(name, x, theirs))
                if not torch.equal(calls[0](), calls[1]()):
                    raise funcol.CollectiveError(f"{name} of {size} bytes differs from {peer}'s.")
            counts = [_count_for(call, device, group, seconds / _BATCHES) for call in calls]
            batches = [
                [_time(call, device, group, n) for call, n in zip(calls, counts, strict=True)]
                for _ in range(_BATCHES)
            ]
            rows.append((name, x.nbytes, *map(statistics.median, zip(*batches, strict=True))))
    return rows


def _ours(collective: Callable[..., Tensor], x: Tensor, group: tuple[int, ...]) -> Tensor:
    return funcol.wait_tensor(collective(x, group))


def _count_for(
    call: Callable[[], Tensor], device: str, group: tuple[int, ...], seconds: float
) -> int:
    _time(call, device, group, 2)
    return max(1, int(seconds / _time(call, device, group, 3)))


def _time(call: Callable[[], Tensor], device: str, group: tuple[int, ...], count: int) -> float:
    """Return the slowest rank's seconds a call, so that all ranks choose the same next count."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    own = torch.tensor((time.perf_counter() - start) / count, dtype=torch.float64)
    return funcol.all_reduce(own, "max", group).item()


def _size(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([KMG]?)(?:I?B)?", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write it as 512, 4K or 16M.")
    return int(match[1]) * _UNITS[match[2]]


def _ranks(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks. Pass 1 or more.")
    return int(text)
