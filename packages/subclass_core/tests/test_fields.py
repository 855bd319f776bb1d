"""Declaring fields, constructing wrappers, and flattening them."""

from typing import ClassVar

import pytest
import torch
from wrappers import Quantized, Tagged, assert_same, quantized

from subclass_core import SubclassError, Transient, WrapperTensor

ONES = torch.ones(2)


def test_the_outer_metadata_follows_the_first_tensor_unless_given():
    inner = torch.zeros(4, 6, dtype=torch.float64)[1:].t()
    x = Tagged(tag="a", elem=inner)
    assert (x.shape, x.stride(), x.storage_offset(), x.dtype) == ((6, 3), (1, 6), 6, inner.dtype)
    y = Tagged(ONES, size=(3, 5), dtype=torch.float16, requires_grad=True)
    assert (y.shape, y.stride(), y.dtype, y.requires_grad) == ((3, 5), (5, 1), torch.float16, True)


def test_fields_are_inherited_and_annotations_are_not_evaluated():
    class Child(Tagged):
        count: ClassVar[int] = 0
        limit: "ClassVar[int]" = 1
        unit: "Undefined" = "m"  # noqa: F821
        cache: "Transient[int]" = 0

    child = Child(ONES, "a", "km") * 2
    assert repr(child) == "Child(elem=tensor([2., 2.]), tag='a', unit='km')"


@pytest.mark.parametrize("shift", [None, torch.ones(3)])
def test_unflatten_undoes_flatten(shift):
    x = quantized(shift=shift)
    names, metadata = x.__tensor_flatten__()
    assert names == ["codes", "scale"] + ["shift"] * (shift is not None)
    inner = {name: getattr(x, name) for name in names}
    assert_same(Quantized.__tensor_unflatten__(inner, metadata, x.shape, x.stride()), x.unwrap())


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, r"no value for 'elem'. Call it as Tagged\(elem, tag\)"),
        ((ONES, "a", "b"), {}, "3 positional arguments"),
        ((ONES,), {"elem": ONES}, "two values for 'elem'"),
        ((ONES,), {"colour": 1}, "no field 'colour'"),
        ((3,), {}, "no inner tensor"),
        ((ONES, {"key": [ONES]}), {}, "a field of its own"),
    ],
)
def test_a_bad_call_is_explained(args, kwargs, message):
    with pytest.raises(SubclassError, match=message):
        Tagged(*args, **kwargs)


@pytest.mark.parametrize(
    ("annotations", "keywords", "message"),
    [
        ({"data": torch.Tensor}, {}, "would hide torch.Tensor.data"),
        ({"cache": Transient[int]}, {}, "no default"),
        ({}, {"fallback": "guess"}, "Choose from"),
    ],
)
def test_a_bad_declaration_is_explained(annotations, keywords, message):
    with pytest.raises(SubclassError, match=message):
        type("Bad", (WrapperTensor,), {"__annotations__": annotations}, **keywords)


def test_a_value_that_cannot_be_guessed_is_refused():
    class Pair(WrapperTensor, fallback="unwrap"):
        first: torch.Tensor
        second: torch.Tensor

    with pytest.raises(SubclassError, match=r"holds first, second.*Define unwrap\(self\)"):
        Pair(ONES, ONES) + 1
