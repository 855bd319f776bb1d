"""Drawing which rank holds which part of a DTensor."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import funcol
from dtensor._layout.layout import Layout
from dtensor._tensor import DTensor
from dtensor._torch.symbols import size_hint
from dtensor.debug._chart import Cell, Chart, Grid, chart_of
from dtensor.debug._text import printable
from subclass_core import skip_dynamo

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH = 100
# Light backgrounds among a terminal's 256 colours.
_BACKGROUNDS = (153, 223, 157, 217, 183, 229, 159, 218, 187, 147, 216, 252)


@skip_dynamo
def visualize_sharding(
    dtensor: DTensor,
    header: str = "",
    use_rich: bool = False,
    *,
    picture: bool | str | os.PathLike[str] = False,
) -> "Figure | None":
    r"""Draw which ranks hold which part of `dtensor`, on the first rank of its mesh.

    It reads no value and sends nothing, so any of the other ranks may skip the call.

    Args:
        dtensor: The tensor whose layout is drawn.
        header: Text to put above the drawing.
        use_rich: Colour the cells, if the output is a terminal.
        picture: Draw with Matplotlib and print nothing. A file name, such as "x.png" or "x.svg",
            also saves the picture.

    Returns:
        With `picture`, the figure, on the rank that draws. Otherwise None.

    Raises:
        TypeError: `dtensor` is not a DTensor, or `picture` is neither a bool nor a file name.
        ValueError: The file name's suffix is not a format of Matplotlib.
        ImportError: On every rank, for a picture without the `matplotlib` extra.

    Example:
        >>> import dtensor
        >>> from dtensor.debug import pretended_mesh, visualize_sharding
        >>> with pretended_mesh("cpu", (2,)) as mesh:
        ...     x = dtensor.ones(4, 5, device_mesh=mesh, placements=[dtensor.Shard(1)])
        ...     visualize_sharding(x)
        float32[4, 5] on cpu ranks 0, 1
        mesh dim 0 of size 2: Shard(dim=1)
        dim 0 \ dim 1    0:3      3:5
                      +--------+--------+
                  0:4 | rank 0 | rank 1 |
                      +--------+--------+
        local shape [4, 3]: rank 0
        local shape [4, 2]: rank 1
    """
    if not isinstance(dtensor, DTensor):
        raise TypeError(
            f"visualize_sharding takes a dtensor.DTensor, not {type(dtensor).__name__}. "
            "Make one with distribute_tensor or DTensor.from_local."
        )
    if not isinstance(picture, bool | str | os.PathLike):
        raise TypeError(f"picture={picture!r} is not a file name. Pass one, or True for a figure.")
    if picture is not False:
        from dtensor.debug import _picture

        if picture is not True:
            _picture.check_file_name(picture)
    given = dtensor._layout
    if funcol.is_initialized() and funcol.get_rank() != given.mesh.ranks[0]:
        return None
    shape = [size_hint(size) for size in given.shape]
    chart = chart_of(Layout.of(given.mesh, given.placements, shape, given.dtype, order=given.order))
    heading = [printable(line) for line in str(header or "").splitlines()]
    if picture is False:
        colored = use_rich and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        # One write, so that the drawings of several sub-meshes do not mix.
        print("\n".join([*heading, *_lines(chart, colored), ""]), end="", flush=True)
        return None
    figure = _picture.draw(chart, heading)
    if picture is not True:
        figure.savefig(picture)
    return figure


def _lines(chart: Chart, colored: bool) -> Iterator[str]:
    yield from chart.summary
    corner = " \\ ".join(f"dim {dim}" for dim in chart.dims)
    for grid in chart.grids:
        margin = max(len(corner), *(len(str(row)) for row in grid.rows)) if chart.dims else 0
        width = grid.longest_text + 2
        for piece in grid.in_pieces(max((_WIDTH - margin - 2) // (width + 1), 1)):
            if grid.title:
                yield grid.title
            if chart.dims:
                tops = [str(band).center(width) for band in piece.columns if len(chart.dims) > 1]
                yield f"{corner:>{margin}}  {' '.join(tops)}".rstrip()
            yield from _boxes(piece, margin, width, colored)
    yield from chart.notes


def _boxes(grid: Grid, margin: int, width: int, colored: bool) -> Iterator[str]:
    def paint(cell: Cell) -> str:
        if not colored or cell.color is None:
            return cell.text.center(width)
        background = _BACKGROUNDS[cell.color % len(_BACKGROUNDS)]
        return f"\033[30;48;5;{background}m{cell.text.center(width)}\033[0m"

    rule = f"{'':{margin}} +" + ("-" * width + "+") * len(grid.columns)
    yield rule
    for band, cells in zip(grid.rows, grid.cells, strict=True):
        yield f"{str(band) if margin else '':>{margin}} |{'|'.join(map(paint, cells))}|"
        yield rule
