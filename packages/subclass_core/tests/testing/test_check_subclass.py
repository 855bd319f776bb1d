"""`check_subclass` passes sound subclasses, and each check catches a broken one."""

import pytest
import torch
from torch._export.wrappers import mark_subclass_constructor_exportable_experimental
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only
from wrappers import Box, Tagged, example_on, nested

from subclass_core import SubclassError, WrapperTensor, skip_dynamo
from subclass_core.testing import CHECKS, SubclassCheckError, check_subclass

aten = torch.ops.aten


class ByHand(torch.Tensor):
    """The usual recipe, with no help from this package."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, elem):
        return torch.Tensor._make_wrapper_subclass(
            cls,
            elem.shape,
            elem.stride(),
            elem.storage_offset(),
            dtype=elem.dtype,
            device=elem.device,
        )

    @mark_subclass_constructor_exportable_experimental
    def __init__(self, elem):
        self.elem = elem

    def __repr__(self):
        return f"ByHand({self.elem})"

    def __tensor_flatten__(self):
        return ["elem"], None

    @staticmethod
    def __tensor_unflatten__(inner, metadata, size, stride):
        return ByHand(inner["elem"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda x: x.elem, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, op(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(op, args, kwargs or {}, result)


def failures_of(wrap, **options):
    with pytest.raises(SubclassCheckError) as caught:
        check_subclass(wrap, **options)
    return caught.value


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
def test_a_sound_subclass_passes_every_check(wrap, device):
    assert check_subclass(wrap, example_on(device)) == CHECKS


def test_another_example_and_a_caller_without_gradients():
    with torch.no_grad():
        ran = check_subclass(Tagged, torch.randn(3, 2).double(), skip=("compile", "export"))
    assert len(ran) == len(CHECKS) - 4


def test_the_gaps_of_the_usual_recipe_are_reported_together(device):
    error = failures_of(ByHand, example=example_on(device))
    assert set(error.failures) == {
        "data_assignment",
        "save_load",
        "inference_mode",
        "dynamo_frames",
    }
    assert str(error).startswith(f"ByHand fails 4 of {len(CHECKS)} checks.")
    assert "would compile __new__ and __torch_dispatch__" in str(error)


def test_skip_dynamo_is_the_cure_that_the_report_names():
    class Marked(ByHand):
        @skip_dynamo
        def __new__(cls, elem):
            return super().__new__(cls, elem)

        @skip_dynamo
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return super().__torch_dispatch__(op, types, args, kwargs)

    assert check_subclass(Marked, skip=set(CHECKS) - {"dynamo_frames"}) == ("dynamo_frames",)


def broken(op=None, handler=None, **members):
    namespace = {"__annotations__": {"elem": torch.Tensor}, "__module__": __name__, **members}
    cls = type("Broken", (WrapperTensor,), namespace, fallback="rewrap")
    if op is not None:
        cls.implements(op)(handler)
    return cls


def reads_values(op, x):
    return x.rewrap(op(x.elem) if x.elem.abs().max() < 1e9 else x.elem)


def unflattens_doubled(cls, inner, *rest):
    return cls(inner["elem"] * 2)


def wrap_by_value(tensor):
    return Tagged(tensor, "large" if tensor.max() > 100 else "small")


BROKEN = {
    "operators": (broken(aten.sin, lambda op, x: x.rewrap(x.elem.cos())), "differs"),
    "views": (broken(aten.t, lambda op, x: x.rewrap(x.elem.t().clone())), "write to its view"),
    "in_place": (broken(aten.zero_, lambda op, x: x), "while trying x.zero_()"),
    "in_place_views": (broken(aten.t_, lambda op, x: x.elem.t_()), "while trying x.t_()"),
    "data_assignment": (broken(assign_data=lambda x, y: x.copy_(y)), "a write to y"),
    "autograd": (broken(aten.cos, lambda op, x: x), "the gradient"),
    "parameter": (broken(aten.detach, lambda op, x: x.elem.detach()), "detach()"),
    "module_to": (broken(aten._to_copy, lambda op, x, **_: x.clone()), "after Module.to"),
    "state_dict": (broken(aten.copy_, lambda op, x, y: x), "the loaded parameter differs"),
    "deepcopy": (broken(__deepcopy__=lambda x, memo: x.detach()), "a write to the copy"),
    "save_load": (broken(__reduce_ex__=lambda x, p: x.elem.__reduce_ex__(p)), "not a Broken"),
    "inference_mode": (ByHand, "made outside inference mode"),
    "flatten": (broken(__tensor_unflatten__=classmethod(unflattens_doubled)), "unflattened"),
    "fake_tensors": (broken(aten.sin, reads_values), "DataDependent"),
    "dynamo_frames": (ByHand, "skip_dynamo"),
    "compile": (broken(aten.sin, reads_values), "the first input"),
    "compile_constructor": (wrap_by_value, "Data-dependent"),
    "export": (broken(aten.mm, lambda op, x, y: x @ torch.tensor(y.tolist())), "as its parameter"),
    "export_constructor": (broken(__init__=lambda x, elem: None), "builds a wrapper"),
}


@pytest.mark.parametrize("name", CHECKS)
def test_each_check_catches_a_broken_subclass(name):
    wrap, reason = BROKEN[name]
    error = failures_of(wrap, skip=set(CHECKS) - {name, name.removesuffix("_constructor")})
    assert list(error.failures) == [name]
    assert reason in str(error)


def test_tolerances_are_the_callers():
    inexact = broken(aten.sin, lambda op, x: x.rewrap(op(x.elem) + 1e-3))
    others = set(CHECKS) - {"operators"}
    assert list(failures_of(inexact, skip=others).failures) == ["operators"]
    assert check_subclass(inexact, skip=others, rtol=0, atol=0.01) == ("operators",)


@pytest.mark.parametrize(
    ("wrap", "options", "message"),
    [
        (Tagged, {"skip": "veiws"}, "Cannot skip .*veiws.* The checks are operators, views"),
        (Tagged, {"example": torch.ones(3)}, "floating-point matrix"),
        (Tagged, {"rtol": 0.1}, "Pass both"),
        (torch.clone, {}, "returned a Tensor"),
        (Tagged(torch.ones(2, 2)), {}, "no function"),
    ],
)
def test_bad_arguments(wrap, options, message):
    with pytest.raises(SubclassError, match=message):
        check_subclass(wrap, **options)
