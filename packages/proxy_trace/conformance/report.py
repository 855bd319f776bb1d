"""Prints the counts, and decides whether the sweep has passed."""

from collections import Counter

from conformance.verdicts import OURS, PEER, Outcome

_FAILURES = (Outcome.SILENTLY_WRONG, Outcome.CRASHED_OR_HUNG)


def report(verdicts, names, modes, verbose):
    """`verdicts` maps a mode and a tracer to the verdict of each operator that has a case."""
    ours = verdicts[modes[0], OURS]
    changed = sum(verdict.changed for verdict in ours.values())
    print(f"\n{len(ours)} operators run; the new values change the results of {changed}")
    if idle := [name for name in names if name not in ours]:
        print(f"{len(idle)} have no sample that runs: {', '.join(idle)}")
    passed = bool(ours)
    for mode in modes:
        sides = {tracer: found for (m, tracer), found in verdicts.items() if m == mode}
        _table(mode, sides)
        passed &= _findings(mode, sides[OURS], sides.get(PEER), verbose)
    return passed


def _table(mode, sides):
    def row(title, count):
        print(f"  {title:<44}" + "".join(f"{count(side.values()):>9}" for side in sides.values()))

    print(f"\n{mode + ' mode':<46}" + "".join(f"{tracer:>9}" for tracer in sides))
    row("traced", lambda found: sum(verdict.traced for verdict in found))
    for outcome in Outcome:
        row(str(outcome), lambda found, o=outcome: sum(v.outcome == o for v in found))
    if mode == "symbolic":
        row(
            "right at some other size", lambda found: sum(Outcome.RIGHT in v.resized for v in found)
        )
        for outcome in sorted({o for side in sides.values() for o in _resized(side.values())}):
            row(f"replays at other sizes: {outcome}", lambda found, o=outcome: _resized(found)[o])


def _resized(found):
    return Counter(outcome for verdict in found for outcome in verdict.resized)


def _findings(mode, ours, theirs, verbose):
    passed = True
    for name, verdict in sorted(ours.items()):
        if verdict.outcome in _FAILURES:
            passed = False
            print(f"FAIL {name}, {mode}, {verdict.outcome}, {verdict.detail}")
        elif verbose and verdict.outcome != Outcome.RIGHT:
            peer = f" (PyTorch: {theirs[name].outcome})" if theirs and name in theirs else ""
            print(f"  {name}, {verdict.outcome}{peer}, {verdict.detail}")
    if theirs is None:
        return passed
    for outcome in _FAILURES:
        if found := sorted(name for name, v in theirs.items() if v.outcome == outcome):
            print(f"  PyTorch {outcome}: {', '.join(found)}")
    mine, peers = ({name for name, v in side.items() if v.traced} for side in (ours, theirs))
    if peers - mine:
        print(f"  Only PyTorch traces: {', '.join(sorted(peers - mine))}")
    if len(mine) < len(peers):
        print(f"FAIL {mode}: {len(mine)} operators trace, and {len(peers)} with PyTorch's make_fx")
        return False
    return passed
