"""`turned_off`, on which every comparison of a repeated call with a fresh one rests."""

import torch
from oracle import S0, assert_same, on_mesh, place, sample

import funcol
from dtensor import Signature, rule
from dtensor._caches import turned_off

library = torch.library.Library("caches_off", "DEF")
library.define("double(Tensor x) -> Tensor")
library.impl("double", lambda x: x * 2, "CompositeExplicitAutograd")


def test_each_call_is_planned_while_the_caches_are_off_and_none_afterwards():
    asked, values = [], sample(4, 6)

    @rule(torch.ops.caches_off.double, check=False)
    def _(call):
        asked.append(funcol.get_rank())
        return Signature(["..."], ["..."])

    def is_planned(x):
        asked.clear()
        doubled = torch.ops.caches_off.double(x)
        planned = funcol.get_rank() in asked
        assert_same(doubled, values * 2)
        return planned

    def rank(mesh):
        x = place(values, mesh, S0)
        warming = [is_planned(x) for _ in range(3)]
        with turned_off():
            off = [is_planned(x) for _ in range(3)]
        return warming, off, is_planned(x)

    assert on_mesh(rank, (1,)) == [([True, False, False], [True] * 3, False)]
