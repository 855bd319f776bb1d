"""Draw the pictures of placements.md from real DTensors: `python docs/pictures/draw.py`."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import funcol
from dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from dtensor.debug import CommDebugMode

WIDTH = 28  # Lengths are in cells, from the top left corner.
RANK_COLORS, NO_RANK = ("#aecbeb", "#fdd0a2", "#b5e0ae", "#e0c3ea"), "#ececec"
WHOLE = torch.arange(1, 9).view(2, 4)
MOVES = {
    "": "local slice",
    "all_gather_into_tensor": "all-gather",
    "all_to_all_single": "all-to-all",
    "all_reduce": "all-reduce",
    "reduce_scatter_tensor": "reduce-scatter",
}


class Picture:
    def __init__(self, height):
        self.figure = Figure((7, 7 * height / WIDTH), dpi=200)
        self.axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
        self.axes.set_axis_off()

    def text(self, x, y, text, side="center", **style):
        self.axes.text(x, y, text, ha=side, va="center", size=9.5, **style)

    def code(self, x, y, text, side="center"):
        self.text(x, y, text, side, family="monospace")

    def box(self, x, y, text, color, width=1, height=1):
        self.axes.add_artist(Rectangle((x, y), width, height, fc=color, ec="#555555", lw=0.6))
        self.text(x + width / 2, y + height / 2 + 0.04, text)

    def values(self, x, y, matrix, color):
        for row, values in enumerate(matrix.tolist()):
            for column, value in enumerate(values):
                self.box(x + column, y + row, value, color)

    def parts(self, x, y, parts, step):
        for rank, part in enumerate(parts):
            self.values(x + rank * step, y, part, RANK_COLORS[rank])

    def strip(self, x, y, ranks):
        for index, (rank,) in enumerate(ranks):
            self.box(x + index, y, rank, RANK_COLORS[rank])

    def save(self, name):
        self.figure.savefig(Path(__file__).with_name(f"{name}.png"), metadata={"Software": None})


def placed(placement):
    mesh = init_device_mesh("cpu", (2,))
    if placement.is_partial():
        terms = (WHOLE // 2, WHOLE - WHOLE // 2)
        return DTensor.from_local(terms[funcol.get_rank()], mesh, [placement])
    return distribute_tensor(WHOLE, mesh, [placement])


def holders(shape, mesh_shape, placements, order=None):
    """The ranks that hold each element, in row-major order."""
    whole = torch.arange(torch.Size(shape).numel()).view(shape)

    def part():
        mesh = init_device_mesh("cpu", mesh_shape)
        return distribute_tensor(whole, mesh, placements, order=order).to_local()

    parts = funcol.simulate(part, torch.Size(mesh_shape).numel())
    return [[rank for rank, held in enumerate(parts) if index in held] for index in whole.flatten()]


def spelled(placement):
    return repr(placement).replace("dim=", "").replace("reduce_op='sum'", "")


def kinds():
    picture = Picture(13.4)
    for x, title in ((9.5, "The tensor"), (17, "Rank 0 holds"), (23.5, "Rank 1 holds")):
        picture.text(x, 0.7, title, weight="bold")
    for row, placement in enumerate((Replicate(), Shard(0), Shard(1), Partial())):
        y = 1.6 + 3 * row
        whole = funcol.simulate(lambda p: placed(p).full_tensor(), 2, args=[placement])[0]
        parts = funcol.simulate(lambda p: placed(p).to_local(), 2, args=[placement])
        picture.code(1.5, y + 1, spelled(placement), "left")
        picture.values(7.5, y, whole, NO_RANK)
        picture.parts(15, y, parts, 6.5)
    picture.text(20.25, y + 1, "+")
    picture.save("kinds")


def shards():
    cases = [
        ("Even", 12, Shard(0)),
        ("Uneven", 11, Shard(0)),
        ("Empty on rank 2", 4, Shard(0)),
        ("Whole units", 15, Shard(0, unit=3)),
        ("Each period apart", 12, Shard(0, period=6)),
        ("Sections", 15, Shard(0, unit=(3, 1, 1), period=(9, 3, 3))),
    ]
    picture = Picture(0.6 + 2.5 * len(cases))
    for row, (title, length, shard) in enumerate(cases):
        y = 1.5 + 2.5 * row
        picture.text(1.5, y + 0.5, title, "left", weight="bold")
        picture.code(8.5, y - 0.5, f"{spelled(shard)} of {length}", "left")
        picture.strip(8.5, y, holders((length,), (3,), [shard]))
    picture.save("shards")


def grid():
    picture = Picture(7.6)
    picture.text(3.4, 0.8, "The mesh", weight="bold")
    for rank, color in enumerate(RANK_COLORS):
        picture.box(1.9 + rank % 2 * 1.5, 3 + rank // 2 * 1.5, rank, color, 1.5, 1.5)
    picture.code(3.4, 2.4, "tp")
    picture.code(1.2, 4.5, "dp")
    cases = [(Shard(0), Shard(1)), (Shard(0), Replicate()), (Replicate(), Shard(1))]
    for column, placements in enumerate(cases):
        x, ranks = 7 + 7 * column, holders((2, 2), (2, 2), placements)
        for y, name, placement in zip((0.8, 1.6), ("dp", "tp"), placements, strict=True):
            picture.code(x, y, f"{name}: {spelled(placement)}", "left")
        for held in sorted(set(map(tuple, ranks))):
            cells = [divmod(index, 2) for index, each in enumerate(ranks) if tuple(each) == held]
            (top, left), (bottom, right) = cells[0], cells[-1]
            text = f"rank {held[0]}" if len(held) == 1 else "ranks\n{} and {}".format(*held)
            color = RANK_COLORS[held[0]] if len(held) == 1 else NO_RANK
            size = (3 * (right - left + 1), 2.2 * (bottom - top + 1))
            picture.box(x + 3 * left, 2.4 + 2.2 * top, text, color, *size)
    picture.save("mesh")


def orders():
    picture = Picture(3.8)
    for y, text, order in ((0.6, "By default", None), (2.2, 'order=("tp", "dp")', (1, 0))):
        (picture.code if order else picture.text)(1.5, y + 0.5, text, "left")
        picture.strip(9.5, y, holders((16,), (2, 2), [Shard(0), Shard(0)], order))
    picture.save("order")


def move(source, target):
    before = placed(source)
    with CommDebugMode() as mode:
        after = before.redistribute(placements=[target])
    return before.to_local(), after.to_local(), " ".join(mode.get_comm_counts())


def moves():
    cases = [
        (Replicate(), Shard(1)),
        (Shard(0), Replicate()),
        (Shard(0), Shard(1)),
        (Partial(), Replicate()),
        (Partial(), Shard(1)),
    ]
    picture = Picture(0.4 + 3.7 * len(cases))
    for row, (source, target) in enumerate(cases):
        y = 1.4 + 3.7 * row
        before, after, (sent, _) = zip(
            *funcol.simulate(move, 2, args=[source, target]), strict=True
        )
        for x, placement, parts in ((1, source, before), (18.5, target, after)):
            picture.code(x, y - 0.55, spelled(placement), "left")
            picture.parts(x, y, parts, 4.5)
        picture.text(14, y + 0.4, MOVES[sent], weight="bold")
        picture.axes.annotate("", (17.5, y + 1.1), (10.5, y + 1.1), arrowprops={"arrowstyle": "->"})
    picture.save("moves")


if __name__ == "__main__":
    for draw in (kinds, shards, grid, orders, moves):
        draw()
