"""Drawings of a sharding, read back and compared with what the ranks hold."""

import contextlib
import io
import itertools
import math
import re
import sys
from collections import defaultdict
from xml.etree import ElementTree

import pytest
import torch

import dtensor.debug
import funcol
from dtensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from dtensor import init_device_mesh as make_mesh
from dtensor.debug import CommDebugMode, visualize_sharding

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
FUSED = Shard(0, unit=(4, 2, 2), period=(12, 6, 6))


def read_ranks(text):
    numbers = re.match(r"ranks? ([\d, .-]+)", text)[1].strip().split(", ")
    if "..." in numbers:
        first, second, _, last = numbers
        return set(range(int(first), int(last) + 1, int(second) - int(first)))
    bounds = [[int(n) for n in number.split("-")] for number in numbers]
    return {rank for bound in bounds for rank in range(bound[0], bound[-1] + 1)}


def read_blocks(text):
    """Each cell's slices by dimension, and its text."""
    layer, dims, columns = {}, [], [None]
    for line in text.splitlines():
        slices = [slice(int(a), int(b)) for a, b in re.findall(r"(\d+):(\d+)", line)]
        if "|" in line:
            for column, cell in zip(columns, line.split("|")[1:-1], strict=True):
                yield layer | dict(zip(dims, [*slices, column], strict=False)), cell.strip()
        elif line.lstrip().startswith("dim"):
            named = [int(dim) for dim in re.findall(r"dim (\d+)", line)]
            if re.match(r"dim \d+:", line):
                layer = dict(zip(named, slices, strict=True))
            else:
                dims, columns = named, slices or [None]


def drawing(tensor, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        visualize_sharding(tensor, *args, **kwargs)
    return output.getvalue()


def on_meta(mesh_shape, local_shape, placements, names=None):
    with funcol.pretend(0, math.prod(mesh_shape)):
        mesh = make_mesh("cpu", mesh_shape, mesh_dim_names=names)
        return DTensor.from_local(torch.empty(local_shape, device="meta"), mesh, placements)


@pytest.mark.parametrize(
    ("grid", "shape", "placements", "order"),
    [
        ([0, 1], (), [R], None),
        ([0, 1, 2], (7,), [S0], None),
        ([0, 1, 2, 3], (5, 2), [S0], None),
        ([0, 1, 2], (2, 1), [S1], None),
        ([0, 1], (9, 2), [Shard(0, unit=3)], None),
        ([0, 1, 2], (2, 30), [Shard(1, unit=2, period=10)], None),
        ([0, 1], (48, 2), [FUSED], None),
        ([3, 1], (4, 3), [S1], None),
        ([[0, 1, 2], [3, 4, 5]], (5, 7), [S1, S0], None),
        ([[0, 1, 2], [3, 4, 5]], (11,), [S0, S0], None),
        ([[0, 1, 2], [3, 4, 5]], (11,), [S0, S0], (1, 0)),
        ([[0, 2], [1, 3]], (24, 2), [S0, FUSED], (1, 0)),
        ([[0, 1], [2, 3]], (24,), [Shard(0, period=6), Shard(0, unit=2, period=4)], None),
        ([[0, 1], [2, 3]], (3, 4, 5), [R, S1], None),
        ([[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]], (3, 2), [R, S0], None),
        ([[[0, 1], [2, 3]], [[4, 5], [6, 7]]], (3, 2, 5, 2), [S2, S0, Shard(3)], None),
        ([[[0, 1], [2, 3]], [[4, 5], [6, 7]]], (5, 2), [S0, R, S0], (2, 1, 0)),
        ([0, 1], (0, 3), [S1], None),
    ],
    ids=str,
)
def test_a_drawing_shows_what_the_ranks_hold(grid, shape, placements, order):
    whole = torch.arange(math.prod(shape)).view(shape)
    members = torch.tensor(grid).flatten().tolist()

    def main():
        mesh = DeviceMesh("cpu", grid)
        x = distribute_tensor(whole, mesh, [R] * mesh.ndim)
        x = x.redistribute(mesh, placements, order=order)
        with CommDebugMode() as mode:
            text = drawing(x)
        assert mode.get_total_counts() == 0
        return x.to_local(), text

    parts, texts = zip(*funcol.simulate(main, max(members) + 1), strict=True)
    assert [rank for rank, text in enumerate(texts) if text] == members[:1]
    text, drawn = texts[members[0]], defaultdict(list)
    for slices, cell in read_blocks(text):
        block = whole[tuple(slices.get(dim, slice(None)) for dim in range(whole.ndim))]
        for rank in read_ranks(cell):
            drawn[rank] += block.flatten().tolist()
    held = {rank: sorted(parts[rank].flatten().tolist()) for rank in members}
    assert {r: sorted(v) for r, v in drawn.items()} == {r: v for r, v in held.items() if v}
    listed = re.findall(r"local shape (\[.*\]).*: (.*)", text)
    shapes = {rank: shape for shape, ranks in listed for rank in read_ranks(ranks)}
    assert shapes == {rank: str(list(parts[rank].shape)) for rank in members}


def test_terms_are_told_from_copies():
    cells = [cell for _, cell in read_blocks(drawing(on_meta((2, 2), (2,), [Partial("max"), S0])))]
    assert cells == ["ranks 0, 2 (max)", "ranks 1, 3 (max)"]


@pytest.mark.exhaustive  # Fake tensors load Dynamo.
def test_a_fake_tensor_is_drawn_like_any_other():
    with funcol.pretend(0, 2):
        mesh = make_mesh("cpu", (2,))
        with torch._subclasses.FakeTensorMode():
            text = drawing(DTensor.from_local(torch.empty(2, 3), mesh, [S1]))
    assert text == drawing(on_meta((2,), (2, 3), [S1]))


def test_each_sub_mesh_draws_its_own_ranks():
    def main():
        mesh = make_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        text = drawing(distribute_tensor(torch.ones(2), mesh["dp"], [S0]))
        return [cell for _, cell in read_blocks(text)]

    assert funcol.simulate(main, 4) == [["rank 0", "rank 2"], ["rank 1", "rank 3"], [], []]


def test_a_huge_tensor_on_a_huge_mesh_has_a_small_drawing():
    text = drawing(on_meta((32, 4, 16), (2**30, 2**15), [Shard(0, period=64), R, S1]))
    assert len(text) < 30_000
    assert max(map(len, text.splitlines())) <= 100
    blocks = list(read_blocks(text))
    assert sum((s[0].stop - s[0].start) * (s[1].stop - s[1].start) for s, _ in blocks) == 2**54
    for slices, cell in blocks:
        first = slices[0].start % 64 // 2 * 64 + slices[1].start // 2**15
        assert cell == "..." or read_ranks(cell) == set(range(first, first + 64, 16))
    assert blocks[-1][1] != "..."


def test_many_split_dimensions_have_a_bounded_number_of_grids():
    text = drawing(on_meta((2,) * 7, (1,) * 7, [Shard(dim) for dim in range(7)]))
    assert len(list(read_blocks(text))) == 8 * 4
    assert "24 more grids" in text


def test_colour_is_for_terminals_and_users_text_is_not_obeyed(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.delenv("NO_COLOR", raising=False)
    x = on_meta((2,), (2, 2), [S0], ("t\033[1mp",))
    plain = drawing(x, "a\033[2J\nb", True)
    assert plain.startswith("a\\x1b[2J\nb\n")
    assert "\033" not in plain
    with contextlib.redirect_stdout(Terminal()) as output:
        visualize_sharding(x, header="a\033[2J\nb", use_rich=True)
    assert len(set(re.findall(r"\033\[30;[\d;]+m", output.getvalue()))) == 2
    assert re.sub(r"\033\[[\d;]+m", "", output.getvalue()) == plain


def test_a_picture_puts_each_label_in_its_block(tmp_path, capsys):
    matplotlib = pytest.importorskip("matplotlib")
    header, path = r"$\frac{ <b> & $", tmp_path / "x.svg"
    x = on_meta((2, 2), (3, 4), [S1, S0], ("$a^$", "b"))
    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        figure = visualize_sharding(x, header, picture=path)
    written = list(ElementTree.parse(path).getroot().itertext())
    assert header in written
    assert any("'$a^$'" in text for text in written)
    at = {text.get_text(): text.get_position() for text in figure.axes[0].texts}
    for rank, (column, row) in enumerate(itertools.product(("0:4", "4:8"), ("0:3", "3:6"))):
        assert at[f"rank {rank}"] == (at[column][0], at[row][1])
    assert visualize_sharding(x, picture=True)._repr_png_().startswith(b"\x89PNG")
    assert figure.canvas.manager is None
    assert capsys.readouterr().out == ""
    with funcol.pretend(1, 4):
        assert visualize_sharding(x, picture=True) is None
        with pytest.raises(ValueError, match="names no format"):
            visualize_sharding(x, picture=tmp_path / "x.txt")


def test_without_matplotlib_every_rank_is_told_of_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    monkeypatch.delitem(sys.modules, "dtensor.debug._picture", raising=False)
    monkeypatch.delattr(dtensor.debug, "_picture", raising=False)
    x = on_meta((2,), (2,), [S0])
    assert "rank 1" in drawing(x, use_rich=True)
    for rank in range(2):
        with funcol.pretend(rank, 2), pytest.raises(ImportError, match=r"dtensor\[matplotlib\]"):
            visualize_sharding(x, picture=True)


def test_bad_arguments():
    with pytest.raises(TypeError, match="not Tensor"):
        visualize_sharding(torch.ones(2))
    with pytest.raises(TypeError, match="not a file name"):
        visualize_sharding(on_meta((2,), (2,), [S0]), picture=3)
