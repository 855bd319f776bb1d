"""A chart as a Matplotlib figure. It uses neither `pyplot` nor a display."""

import io
import itertools
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, final

from dtensor.debug._chart import Band, Chart, Grid

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
except ImportError as error:
    raise ImportError(
        "A picture of a sharding needs Matplotlib. Install 'shardwise-dtensor[matplotlib]', or "
        "leave out picture= to draw in the terminal."
    ) from error

# Lengths are in inches. In a monospaced font, a text's width follows from its length.
_POINTS, _CHARACTER, _LINE, _MARGIN = 9, 0.076, 0.2, 0.25
_GRID_WIDTH, _GRID_HEIGHT, _ROW, _WIDEST = 5.0, 2.0, 0.3, 11.0
_TEXT_WIDTH = 100
_COLORS = (
    *("#aecbeb", "#fdd0a2", "#b5e0ae", "#f6b3b0", "#cfbfe6", "#f7eea3"),
    *("#a9e3e0", "#f5c3e0", "#d9c7ae", "#d3dd9b", "#b7bdf2", "#d4d4d4"),
)


@final
class _Picture(Figure):  # type: ignore[misc, unused-ignore]
    def _repr_png_(self) -> bytes:
        """A notebook shows an ordinary figure only once `pyplot` has been imported."""
        data = io.BytesIO()
        self.savefig(data, format="png")
        return data.getvalue()


def check_file_name(name: str | os.PathLike[str]) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if Path(name).suffix[1:].lower() not in formats:
        raise ValueError(
            f"picture={os.fspath(name)!r} names no format. End it in one of {', '.join(formats)}."
        )


def draw(chart: Chart, heading: Sequence[str]) -> Figure:
    page = _Page()
    page.write(heading, weight="bold")
    page.write(chart.summary)
    for grid in chart.grids:
        cell = (grid.longest_text + 2) * _CHARACTER
        for piece in grid.in_pieces(max(int(_WIDEST / cell), 1)):
            page.skip()
            page.write([grid.title])
            page.draw(piece, chart, cell)
    page.skip()
    page.write(chart.notes)
    return page.finish()


@final
class _Page:
    """A figure that is filled from the top, and then given the size of what it holds."""

    def __init__(self) -> None:
        self._figure = _Picture(dpi=120, facecolor="white")
        self._figure.set_layout_engine("none")  # Whatever the user's settings ask for.
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        self._right = self._bottom = 0.0

    def skip(self) -> None:
        self._bottom += _LINE / 2

    def write(self, lines: Sequence[str], **style: Any) -> None:
        for line in (part for whole in lines for part in textwrap.wrap(whole, _TEXT_WIDTH)):
            self._text(0, self._bottom + _LINE / 2, line, "left", **style)
            self._right = max(self._right, len(line) * _CHARACTER)
            self._bottom += _LINE

    def draw(self, grid: Grid, chart: Chart, least_width: float) -> None:
        names = [f"dim {dim}" for dim in chart.dims]
        corner = " \\ ".join(names)
        left = (max(len(corner), *(len(str(b)) for b in grid.rows)) + 1) * _CHARACTER * bool(names)
        xs = _edges(grid.columns, left, _GRID_WIDTH, least_width)
        ys = _edges(grid.rows, self._bottom + _LINE * bool(names), _GRID_HEIGHT, _ROW)
        self._text(left - _CHARACTER, ys[0] - _LINE / 2, corner, "right")
        for band, (x, stop) in zip(grid.columns, itertools.pairwise(xs), strict=True):
            if len(names) > 1:
                self._text((x + stop) / 2, ys[0] - _LINE / 2, str(band), "center")
        for band, cells, (y, end) in zip(
            grid.rows, grid.cells, itertools.pairwise(ys), strict=True
        ):
            if names:
                self._text(left - _CHARACTER, (y + end) / 2, str(band), "right")
            for cell, (x, stop) in zip(cells, itertools.pairwise(xs), strict=True):
                color = "white" if cell.color is None else _COLORS[cell.color % len(_COLORS)]
                box = ((x, y), stop - x, end - y)
                if chart.is_partial:
                    self._axes.add_artist(Rectangle(*box, fc=color, ec="white", hatch="//"))
                    color = "none"
                self._axes.add_artist(Rectangle(*box, fc=color, ec="#444444", lw=0.8))
                self._text((x + stop) / 2, (y + end) / 2, cell.text, "center")
        self._right, self._bottom = max(self._right, xs[-1]), ys[-1]

    def finish(self) -> Figure:
        self._axes.set_xlim(-_MARGIN, self._right + _MARGIN)
        self._axes.set_ylim(self._bottom + _MARGIN, -_MARGIN)
        self._figure.set_size_inches(self._right + 2 * _MARGIN, self._bottom + 2 * _MARGIN)
        return self._figure

    def _text(self, x: float, y: float, text: str, side: str, **style: Any) -> None:
        style |= {"family": "monospace", "size": _POINTS, "color": "black"}
        self._axes.text(x, y, text, ha=side, va="center", parse_math=False, usetex=False, **style)


def _edges(bands: Sequence[Band], start: float, extent: float, least: float) -> list[float]:
    """Bands in proportion to their lengths, but none too small for its text."""
    lengths = [0 if band.owner is None else band.stop - band.start for band in bands]
    sizes = [max(extent * length / max(sum(lengths), 1), least) for length in lengths]
    return list(itertools.accumulate(sizes, initial=start))
