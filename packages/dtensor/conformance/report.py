"""What a run prints, and whether it passed."""

import textwrap
from collections import Counter

from conformance.operators import (
    GROWING,
    HIDDEN_VIEWS,
    NO_OPERATOR,
    OPERATORS,
    UNCOUNTED,
    UNREPEATABLE,
    UNSPECIFIED,
    dtype_for,
)

BOUND_WHERE_BOTH_RIGHT, BOUND_OVER_ALL = 1.0, 1.1


def report_cases(findings, options):
    """Print the totals and the exclusions. Returns whether every case was right."""
    cases = sum((found.cases for found in findings.values()), Counter())
    notes = sum((found.notes for found in findings.values()), Counter())
    failing = [name for name, found in findings.items() if found.failures]
    idle = [name for name, found in findings.items() if not found.cases and not found.failures]
    idle = [name for name in idle if not findings[name].broke_device and name not in NO_OPERATOR]
    failures = sum(len(found.failures) for found in findings.values())
    variants = ", ".join(f"{count} {variant}" for variant, count in sorted(cases.items()))
    print(f"\n{len(findings) - len(idle)} operators, {cases.total()} cases ({variants})")
    print(f"  {notes['raise']} raise on plain tensors, and must raise here")
    print(f"  {notes['rounding']} differ by rounding, as double precision confirms")
    print(f"  {failures} failed, in {len(failing)} operators")
    _list("Failed", failing)
    cut_short = [n for n, found in findings.items() if found.broke_device and not found.failures]
    _list("Cut short, because a call on plain tensors broke the GPU", cut_short)

    print("\nExclusions")
    reasons = UNSPECIFIED | GROWING | HIDDEN_VIEWS | UNREPEATABLE | UNCOUNTED | NO_OPERATOR
    for reason in dict.fromkeys(reasons.values()):
        _list(reason, [name for name in findings if reasons.get(name) == reason])
    sparse = [name for name, found in findings.items() if found.notes["sparse"]]
    _list(f"sparse layouts, which must raise ShardingError ({notes['sparse']} cases)", sparse)
    absent = [name for name in idle if dtype_for(OPERATORS[name], options) is None]
    print("\nNothing to run")
    _list(f"op_db lists no {options.dtype or 'dtype'} for {options.device}", absent)
    _list("no sample takes a tensor, even as out=", [name for name in idle if name not in absent])
    return not failing


def report_collectives(findings, theirs, verbose):
    """Print who needed no collective. Returns whether both ratios meet their bounds."""
    totals, behind = Counter(), Counter()
    for name, found in findings.items():
        for label, (right, free, text) in found.counted.items():
            peer_right, peer_free = theirs[name][label]
            ours, peer = right and free, peer_right and peer_free
            totals.update(cases=1, right=right, peer_right=peer_right, ours=ours, peer=peer)
            if right and peer_right:
                totals.update(both=1, ours_both=ours, peer_both=peer)
            if peer and not ours:
                behind[name] += 1
                if verbose:
                    print(f"Only PyTorch needs no collective: {text}")
    print(f"\n{totals['cases']} sharded cases on 2 ranks")
    print(f"  right: ours {totals['right']:d}, PyTorch's {totals['peer_right']:d}")
    met = [
        _ratio(
            f"the {totals['both']} that both get right",
            totals["ours_both"],
            totals["peer_both"],
            BOUND_WHERE_BOTH_RIGHT,
        ),
        _ratio("all", totals["ours"], totals["peer"], BOUND_OVER_ALL),
    ]
    _list("only PyTorch needs no collective", [f"{name}({n})" for name, n in behind.items()])
    return all(met)


def report_unfinished(names):
    """Print the operators that the time limit left. Returns whether there are none."""
    if names:
        print(f"\n{len(names)} operators did not end within the time limit")
        _list("Unfinished", names)
    return not names


def _ratio(scope, ours, peer, bound):
    met = ours >= bound * peer
    ratio = f"{ours / peer:.3f}" if peer else "undefined"
    print(
        f"  right with no collective, of {scope}: ours {ours:d}, PyTorch's {peer:d}, "
        f"ratio {ratio} ({'meets' if met else 'MISSES'} {bound})"
    )
    return met


def _list(title, names):
    if names:
        text = f"{title}: {', '.join(names)}"
        print(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    "))
