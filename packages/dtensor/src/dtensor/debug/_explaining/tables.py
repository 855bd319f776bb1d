"""An explanation as sentences and tables, and those as text or as HTML."""

from __future__ import annotations

import html
import os
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dtensor._api.module_names import numberless
from dtensor.debug._text import printable

if TYPE_CHECKING:
    from dtensor.debug._report import Collective, Explanation

_NUMERIC = ("count", "bytes", "each", "at the peak", "largest")


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def blocks(report: Explanation, max_rows: int | None) -> list[str | Table]:
    collectives, held = report.collectives, report.parameter_bytes_by_rank
    least, most = min(held.values()), max(held.values())
    spread = "" if least == most else f" here, {_size(least)} to {_size(most)}"
    found: list[str | Table] = [
        f"Rank {report.rank} of {len(held)}, {'predicted' if report.is_predicted else 'measured'}: "
        f"{_counted(len(collectives), 'collective')}, {_size(report.total_bytes)}. "
        f"Parameters: {_size(report.parameter_bytes)}{spread} a rank."
    ]
    if collectives:
        totals = _grouped(collectives, lambda c: (c.phase, c.kind, c.mesh_dim))
        found.append(
            Table(("pass", "kind", "mesh dim", "count", "bytes"), list(map(_sums, totals)))
        )
        found += _details(collectives, max_rows)
    if gathers := [c for c in collectives if c.is_last_resort]:
        found.append(
            f"LAST RESORT: {_size(_bytes(gathers))} move for want of a sharding rule for "
            f"{', '.join(dict.fromkeys(c.operator for c in gathers))}. See dtensor.rule."
        )
    if report.peak_by_rank:
        found += _memory(report)
    return found + list(report.notes)


def _memory(report: Explanation) -> list[str | Table]:
    """The fullest rank decides whether a job fits."""
    peak = report.peak_by_rank[report.fullest_rank]
    least = min(each.bytes for each in report.peak_by_rank.values())
    when = "the optimizer's step" if peak.phase == "optimizer" else f"the {peak.phase} pass"
    if least == peak.bytes:
        summary = f"Peak memory: {_size(peak.bytes)} a rank, in {when}."
    else:
        summary = (
            f"Peak memory: {_size(peak.bytes)} on rank {report.fullest_rank}, the fullest, in "
            f"{when}. The emptiest has {_size(least)}."
        )
    rows = [
        (use.replace("_", " "), _size(size), _size(peak.largest[use]))
        for use, size in peak.parts.items()
    ]
    return [summary, Table(("memory", "at the peak", "largest"), rows)]


def _details(collectives: Sequence[Collective], max_rows: int | None) -> list[str | Table]:
    """One row for the same collective in all of a model's numbered blocks."""
    groups = _grouped(collectives, lambda c: (*_sums([c]), c.bytes, *_cause([c], fold=True)))
    ranked = sorted(groups, key=lambda group: (not group[0].is_last_resort, -_bytes(group)))
    hidden = [] if max_rows is None else ranked[max_rows:]
    left_out = set(map(id, hidden))
    rows = [
        (*_sums(group), _size(group[0].bytes), *_cause(group, len({c.module for c in group}) > 1))
        for group in groups
        if id(group) not in left_out
    ]
    header = ("pass", "kind", "mesh dim", "count", "bytes", "each", "operator", "module", "line")
    if not hidden:
        return [Table(header, rows)]
    rest = f"{_counted(len(hidden), 'more row')}, of {_size(sum(map(_bytes, hidden)))} in all"
    return [Table(header, rows), f"{rest}. table(max_rows=None) has them."]


def _grouped(
    collectives: Iterable[Collective], key: Callable[[Collective], Hashable]
) -> list[list[Collective]]:
    groups: dict[Hashable, list[Collective]] = {}
    for collective in collectives:
        groups.setdefault(key(collective), []).append(collective)
    return list(groups.values())


def _sums(group: Sequence[Collective]) -> tuple[str, ...]:
    first = group[0]
    return first.phase, first.kind, first.mesh_dim, str(len(group)), _size(_bytes(group))


def _cause(group: Sequence[Collective], fold: bool) -> tuple[str, str, str]:
    first = group[0]
    mark = " LAST RESORT" if first.is_last_resort else f" ({first.upkeep})" if first.upkeep else ""
    module = "-" if first.module is None else first.module or "(model)"
    where = f"{os.path.basename(first.file)}:{first.line}"
    return first.operator + mark, numberless(module) if fold else module, where


def _bytes(group: Iterable[Collective]) -> int:
    return sum(collective.bytes for collective in group)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def as_text(parts: Sequence[str | Table]) -> str:
    return "\n\n".join(printable(x) if isinstance(x, str) else _aligned(x) for x in parts)


def _aligned(table: Table) -> str:
    rows = [list(map(printable, row)) for row in (table.header, *table.rows)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])

    def padded(name: str, width: int, cell: str) -> str:
        space = " " * (width - _width(cell))
        return space + cell if name in _NUMERIC else cell + space

    return "\n".join("  ".join(map(padded, table.header, widths, row)).rstrip() for row in rows)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def as_html(parts: Sequence[str | Table]) -> str:
    body = (f"<p>{_escaped(x)}</p>" if isinstance(x, str) else _html_table(x) for x in parts)
    # The classes keep a notebook from reading dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


def _html_table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("right" if name in _NUMERIC else "left" for name in table.header)
        pairs = zip(sides, map(_escaped, cells), strict=True)
        inner = "".join(f'<{tag} style="text-align:{side}">{x}</{tag}>' for side, x in pairs)
        return f"<tr>{inner}</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return f"<table><thead>{row('th', table.header)}</thead><tbody>{body}</tbody></table>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))
