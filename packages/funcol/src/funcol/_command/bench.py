"""Latency and bandwidth of the public collectives by size, between processes of this host."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import funcol
from funcol._backend import current_backend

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
    parser.add_argument("--seconds", type=float, default=0.2, help="for each row (default: 0.2)")


def lines(options: argparse.Namespace) -> Iterator[str]:
    backend = options.backend or current_backend()
    with funcol.use_backend(backend):
        arguments = (options.collectives, options.sizes, options.seconds)
        rows = funcol.spawn(_measure, options.ranks, args=arguments)[0]
    yield f"{options.ranks} ranks, {backend} back end, float32. Bandwidth is input bytes by time."
    yield f"{'collective':<16}{'bytes':>12}{'latency (us)':>15}{'bandwidth (GB/s)':>19}"
    for name, size, seconds in rows:
        yield f"{name:<16}{size:>12}{seconds * 1e6:>15.1f}{size / seconds / 1e9:>19.3f}"


def _measure(names: list[str], sizes: list[int], seconds: float) -> list[tuple[str, int, float]]:
    group, rows = tuple(range(funcol.get_world_size())), []
    for name in names:
        for size in sizes:
            # An even all-to-all needs a whole number of elements for each rank.
            x = torch.ones(max(1, size // (4 * len(group))) * len(group))
            _time(_COLLECTIVES[name], x, group, 2)
            count = max(1, int(seconds / _BATCHES / _time(_COLLECTIVES[name], x, group, 3)))
            times = [_time(_COLLECTIVES[name], x, group, count) for _ in range(_BATCHES)]
            rows.append((name, x.nbytes, statistics.median(times)))
    return rows


def _time(
    collective: Callable[..., Tensor], x: Tensor, group: tuple[int, ...], count: int
) -> float:
    """Return the slowest rank's seconds a call, so that all ranks choose the same next count."""
    start = time.perf_counter()
    for _ in range(count):
        funcol.wait_tensor(collective(x, group))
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
