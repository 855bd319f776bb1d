"""Which positions a `Shard` gives each rank, and the one spelling of each split."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import S0, S1, Arrangement, P, R, on_mesh, place, positions

from dtensor import Partial, Replicate, Shard
from dtensor._layout import split
from dtensor._layout.positions import total


@st.composite
def splits(draw):
    """A `Shard` and a length that it fits."""
    sections = draw(
        st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6)), min_size=1, max_size=3)
    )
    units = tuple(unit for unit, _ in sections)
    periods = tuple(unit * count for unit, count in sections)
    if len(sections) == 1 and draw(st.booleans()):
        return Shard(0, unit=units[0]), periods[0]
    return Shard(0, unit=units, period=periods), sum(periods) * draw(st.integers(1, 3))


def listed(runs):
    return [position for start, stop in runs for position in range(start, stop)]


def dealt(shard, length, ways):
    return [positions(shard, length, ways, index) for index in range(ways)]


@pytest.mark.parametrize("ways", [1, 2, 3, 4, 7])
def test_a_plain_shard_has_the_sizes_of_chunk(ways):
    for length in range(1, 20):
        chunks = [chunk.tolist() for chunk in torch.arange(length).chunk(ways)]
        found = [listed(split.runs(S0, length, ways, index)) for index in range(ways)]
        assert found == chunks + [[]] * (ways - len(chunks))


@pytest.mark.parametrize(
    ("shard", "length", "first_rank"),
    [
        (Shard(0, unit=192), 576, ((0, 384),)),
        (Shard(0, unit=64), 192, ((0, 128),)),
        (Shard(0, unit=64, period=768), 2304, ((0, 384), (768, 1152), (1536, 1920))),
        (
            Shard(0, unit=(192, 64, 64), period=(576, 192, 192)),
            960,
            ((0, 384), (576, 704), (768, 896)),
        ),
    ],
)
def test_attention_heads_stay_whole(shard, length, first_rank):
    assert split.runs(shard, length, 2, 0) == first_rank


@given(splits(), st.integers(1, 5), st.integers(0, 5))
def test_positions_and_counts_match_dealing_by_hand(case, ways, missing):
    shard, length = case
    length = max(length - missing, 0)  # As an inner split finds it.
    expected = dealt(shard, length, ways)
    assert sorted(position for held in expected for position in held) == list(range(length))
    for index, held in enumerate(expected):
        assert listed(split.runs(shard, length, ways, index)) == held
        for end in (0, length // 3, length):
            before = sum(position < end for position in held)
            assert split.count_before(shard, length, ways, index, end) == before


@given(splits(), splits(), st.integers(0, 2), st.integers(0, 1))
def test_composing_and_locating_match_indexing(outer, inner, first, second):
    held = split.runs(*outer, 3, first)
    within = split.runs(inner[0], total(held), 2, second)
    assert listed(split.compose(held, within)) == [listed(held)[i] for i in listed(within)]
    wanted = split.runs(*inner, 2, second)
    common = [i for i, position in enumerate(listed(held)) if position in listed(wanted)]
    assert listed(split.locate(held, wanted)) == common


@given(splits(), st.integers(1, 5))
def test_the_canonical_form_is_the_same_split(case, ways):
    shard, length = case
    spelled = split.canonical(shard, length, ways)
    assert dealt(spelled, length, ways) == dealt(shard, length, ways)
    assert split.canonical(spelled, length, ways) == spelled


@pytest.mark.parametrize("ways", [2, 3, 4])
def test_equal_splits_have_one_spelling(ways):
    for length in range(1, 25):
        spellings = {}
        for period in (p for p in range(1, length + 1) if length % p == 0):
            for unit in (u for u in range(1, period + 1) if period % u == 0):
                shard = Shard(0, unit=unit, period=period)
                spelled = split.canonical(shard, length, ways)
                assert spellings.setdefault(str(dealt(shard, length, ways)), spelled) == spelled


def test_a_tensor_reports_canonical_placements():
    def rank(mesh):
        x = torch.zeros(12, 4)
        for shard in (Shard(0, unit=3), Shard(0, unit=2, period=12), Shard(-2)):
            assert place(x, mesh, shard).placements == (S0,)
        assert place(x, mesh, Shard(0, unit=4)).placements == (Shard(0, unit=4),)

    on_mesh(rank)


def test_only_the_order_of_nested_splits_is_kept():
    def rank(mesh):
        x = torch.zeros(4, 4)
        assert place(x, mesh, Arrangement((S0, S0), (1, 0))).split_order == (1, 0)
        assert place(x, mesh, Arrangement((S0, S1), (1, 0))).split_order == (0, 1)

    on_mesh(rank, (2, 2))


def test_placements_are_values():
    assert Shard(0, unit=(2, 2), period=(4, 4)) == Shard(0, unit=2, period=4)
    assert Shard(0, unit=2, period=[4, 6]) == Shard(0, unit=(2, 2), period=(4, 6))
    assert len({S0, Shard(0), S1, R, Replicate(), P, Partial("sum"), Partial("max")}) == 5
    assert [p.is_shard(0) for p in (S0, S1, R, P)] == [True, False, False, False]
    assert [p.is_partial("max") for p in (Partial("max"), P, R)] == [True, False, False]
    assert repr(Shard(1, unit=2, period=4)) == "Shard(dim=1, unit=2, period=4)"
