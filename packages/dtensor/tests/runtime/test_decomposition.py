"""An operator with no rule is taken apart where that sends less than gathering it."""

import pytest
import torch
from oracle import S0, S1, assert_same, check, check_all, on_every_device, on_mesh, place, sample

from dtensor import _torch
from dtensor._planning import record
from dtensor._planning.declaring import declare
from dtensor.debug import CommDebugMode

pytestmark = on_every_device

aten = torch.ops.aten


@pytest.fixture
def without_rules(monkeypatch):
    """Takes some rules away, so that these tests do not depend on which operators have one."""

    def remove(*packets):
        for key in list(record.declared):
            if getattr(key, "overloadpacket", key) in packets:
                monkeypatch.setitem(record.declared, key, {})
        declare([])

    yield remove
    monkeypatch.undo()
    declare([])  # It drops all that was worked out meanwhile.


def test_a_decomposition_saves_the_gather(without_rules):
    without_rules(aten.stack, aten.tril)
    call = lambda a, b: torch.stack([a, b], 1).tril()  # noqa: E731
    assert check(call, sample(5, 4), sample(5, 4), placements=[S0, S0], strict=True) == (S0,)
    check_all(call, sample(5, 4), sample(5, 4), limit=15)


def test_an_in_place_operator_follows_its_functional_form(without_rules):
    without_rules(aten.tril)
    check(lambda x: x.tril_(1), sample(5, 4), placements=[S1], strict=True, grad=False)


def test_a_result_never_aliases_an_operand(without_rules):
    without_rules(aten.permute_copy, aten.alias_copy)

    def copies(x):
        results = [torch.alias_copy(x), torch.permute_copy(x, (1, 0))]
        assert all(result.is_contiguous() for result in results)
        x.zero_()
        return results

    check(copies, sample(5, 4), placements=[S0], strict=True, grad=False)


def test_an_operator_is_gathered_once_if_a_part_of_it_would_be(without_rules):
    without_rules(aten.stack, aten.cat)
    assert _torch.decomposition_of(aten.stack.default) is not None
    value = sample(4, 2)

    def run(mesh):
        x = place(value, mesh, S0)
        with CommDebugMode() as mode:
            result = torch.stack([x, x])
        assert_same(result, torch.stack([value, value]))
        return mode.get_last_resort_counts(), mode.get_total_counts()

    assert on_mesh(run) == [({"aten.stack.default": 1}, 1)] * 2
