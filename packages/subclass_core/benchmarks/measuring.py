"""How the benchmarks of all four packages time their contenders, and report a comparison."""

import json
import os
import statistics
import time
from pathlib import Path


def interleaved(contenders, rounds=15, seconds_a_turn=0.02):
    """Each contender's seconds a call, in each round. They take turns, so noise hits all alike.

    For one process. Ranks must agree on the number of calls, so they pass it to `in_turns`.
    """
    calls = {}
    for name, function in contenders.items():
        in_turns({name: function}, 1, 3)
        calls[name] = 1 + int(seconds_a_turn / in_turns({name: function}, 1, 3)[name][0])
    return in_turns(contenders, rounds, calls)


def in_turns(contenders, rounds, calls, before=lambda: None):
    """`calls` is a number, or one for each contender. `before`, such as a barrier, is not timed."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            count = calls[name] if isinstance(calls, dict) else calls
            before()
            start = time.perf_counter()
            for _ in range(count):
                function()
            times[name].append((time.perf_counter() - start) / count)
    return times


def report(table, work, peer, ours, theirs, target=None, size=None):
    """Print how many times as fast as `peer` we are, from both sides' seconds in each round.

    Under `nox -s bench` the row also goes to the docs' table of this name.

    Args:
        target: The least speed that counts as met. "Within twice the time" is 0.5.
        size: The bytes of a message, for the plot of latency against size.
    """
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    row = {
        "table": table,
        "work": work,
        "peer": peer,
        "ours": statistics.median(ours),
        "theirs": statistics.median(theirs),
        "speed": [low, middle, high],
        "target": target,
        "size": size,
    }
    verdict = "" if target is None else f"; target {target:.3g}, "
    verdict += "" if target is None else "met" if middle >= target else "MISSED"
    print(
        f"{work}: {duration(row['ours'])}, {peer} {duration(row['theirs'])}; "
        f"{middle:.2f} times as fast (quartiles {low:.2f} to {high:.2f}){verdict}",
        flush=True,
    )
    _keep(row)


def report_figure(table, work, value, unit, limit=None):
    """Print a figure that has no peer, such as a growth factor, and the most that it may be."""
    verdict = "" if limit is None else f"; limit {limit:g}, {'met' if value <= limit else 'MISSED'}"
    print(f"{work}: {value:.3g} {unit}{verdict}", flush=True)
    _keep({"table": table, "work": work, "value": value, "unit": unit, "limit": limit})


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 10 else (1, "s")
    return f"{seconds * scale:,.{1 if seconds * scale < 100 else 0}f} {unit}"


def _keep(row):
    if path := os.environ.get("SHARDWISE_BENCH_ROWS"):
        with Path(path).open("a") as rows:
            print(json.dumps(row), file=rows)
