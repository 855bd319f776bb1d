"""What `explain` says of causes and of parameters, and how its report is shown."""

import html.parser
import inspect
import json

import pytest
import torch
from explaining import NAMES, PLAN, Block, Model, absent_mesh, meta_model, opaque, tokens
from torch import nn

import dtensor
import funcol
from dtensor import DeviceMesh, Replicate, Shard, distribute_tensor
from dtensor.debug import explain
from dtensor.parallel import (
    RowwiseParallel,
    fully_shard,
    parallelize_module,
)

pytestmark = pytest.mark.timeout(200)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def test_each_collective_has_its_cause():
    model = meta_model(absent_mesh(2, 3), depth=1)
    report = explain(lambda batch: model(batch).full_tensor().sum().backward(), tokens())
    here, up = (
        line_of(test_each_collective_has_its_cause, "explain("),
        line_of(Block.forward, "self.up"),
    )
    outer, down = line_of(Model.forward, "return"), line_of(Block.forward, "self.down")
    assert [(c.phase, c.kind, c.operator, c.module, c.line) for c in report.collectives] == [
        ("forward", "all_reduce", "embedding (RowwiseParallel)", "embed", outer),
        ("forward", "broadcast", "aten.bernoulli_.float", "blocks.0", up + 1),
        ("forward", "all_reduce", "linear (RowwiseParallel)", "blocks.0.down", down),
        ("forward", "all_gather_into_tensor", "full_tensor", None, here),
        ("backward", "all_reduce", "linear (ColwiseParallel)", "head", outer),
        ("backward", "all_reduce", "linear (ColwiseParallel)", "blocks.0.up", up),
    ]
    inside = inspect.getfile(Model)
    assert [c.file for c in report.collectives] == [inside] * 3 + [__file__] + [inside] * 2
    places = {(c.mesh_dim, c.mesh_dims, c.ranks) for c in report.collectives}
    assert places == {("tp", (1,), (0, 1, 2))}
    assert [c.upkeep for c in report.collectives if c.upkeep] == ["generator state"]


def test_fully_shard_is_charged_to_its_unit():
    mesh = absent_mesh(4)
    with torch.device("meta"):
        model = Model(1)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    report = explain(lambda: model(tokens()).sum().backward())
    assert [(c.phase, c.kind, c.operator, c.module) for c in report.collectives] == [
        ("forward", "all_gather_into_tensor", "fully_shard", ""),
        ("forward", "all_gather_into_tensor", "fully_shard", "blocks.0"),
        ("backward", "all_gather_into_tensor", "fully_shard", "blocks.0"),
        ("backward", "reduce_scatter_tensor", "fully_shard", "blocks.0"),
        ("backward", "reduce_scatter_tensor", "fully_shard", ""),
    ]


def test_only_last_resorts_are_marked():
    x = distribute_tensor(torch.empty(8, 4, device="meta"), absent_mesh(2, 2), [Shard(0), Shard(1)])
    report = explain(lambda: (opaque(x), x.full_tensor(), x.softmax(0)))
    marked = [(c.operator, c.kind) for c in report.collectives if c.is_last_resort]
    assert marked == [("explain_test.opaque.default", "all_gather_into_tensor")] * 2
    assert {c.mesh_dim for c in report.collectives[:2]} == {"dp", "tp"}
    assert len(report.collectives) > 4
    assert "explain_test.opaque.default LAST RESORT" in str(report)


def test_parameter_bytes_are_what_each_rank_holds():
    def build(mesh):
        model = parallelize_module(Model(1), mesh["tp"], PLAN)
        fully_shard(model.blocks[0], mesh=mesh["dp"])
        return model

    def held():
        model = build(dtensor.init_device_mesh("cpu", (2, 3), mesh_dim_names=NAMES))
        return sum(p.to_local().nbytes for p in model.parameters())

    expected, model, bystander = funcol.simulate(held, 6), build(absent_mesh(2, 3)), Model()
    report = explain(lambda: (model(tokens()), bystander))
    assert list(report.parameter_bytes_by_rank.values()) == expected
    assert report.parameter_bytes == expected[0] > expected[5]


def test_repeats_are_folded_and_data_is_plain():
    report = explain(meta_model(absent_mesh(3), depth=4), tokens())
    (row,) = [line for line in str(report).splitlines() if "down" in line]
    assert row.split()[:8] == ["forward", "all_reduce", "tp", "4", "1.4", "KiB", "360", "B"]
    assert "blocks.*.down" in row
    assert "2 more rows" in report.table(max_rows=1)
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [c["bytes"] for c in data["collectives"]] == [c.bytes for c in report.collectives]


def test_names_stay_text():
    name, dim = '<script>alert("&")</script>\x1b[2J\nx', "<img src=x>\r"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4, device="meta"))
    mesh = DeviceMesh("cpu", [0, 1], mesh_dim_names=(dim,))
    parallelize_module(model[0], mesh, RowwiseParallel(input_layouts=Replicate()))
    report = explain(model, torch.ones(4))
    assert (report.collectives[0].module, report.collectives[0].mesh_dim) == (name, dim)
    assert all(line.isprintable() for line in str(report).split("\n"))
    assert len(str(report).split("\n")) == 19
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert r'<script>alert("&")</script>\x1b[2J\nx' in texts
