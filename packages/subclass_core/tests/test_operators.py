"""Operators on wrappers give what they give on plain tensors."""

import pytest
import torch
from torch.nn import functional
from wrappers import Box, Halved, Tagged, assert_same, nested, plain, quantized

from subclass_core import SubclassError, WrapperTensor

aten = torch.ops.aten

FUNCTIONS = {
    "arithmetic": lambda x: 2 * x - x.cos() / 3,
    "plain operand": lambda x: torch.arange(6.0, device=x.device) + x,
    "CPU scalar": lambda x: torch.tensor(2.0) * x + torch.tensor(1.0),
    "to the CPU and back": lambda x: (x.cpu() + 1).to(x.device) * x,
    "matmul": lambda x: x @ x.T,
    "linear": lambda x: functional.linear(x, x, x[:, 0]),
    "reduction": lambda x: x.mean(0, keepdim=True),
    "two results": lambda x: tuple(x.max(1)),
    "list argument": lambda x: torch.cat([x, torch.ones(1, 6, device=x.device), x]),
    "list result": lambda x: x.split([1, 3]),
    "indices": lambda x: x[[0, 2], 1:],
    "mask": lambda x: x[x > 0],
    "cast": lambda x: x.double() + 1,
    "copying reshape": lambda x: x.t().reshape(-1),
    "bit cast": lambda x: x.view(torch.int32),
    "number": lambda x: x.sum().item(),
    "list of numbers": lambda x: x.tolist(),
    "factory": lambda x: torch.zeros_like(x) + x.new_ones(6),
    "layer norm": lambda x: functional.layer_norm(x, [6]),
    "rms norm": lambda x: functional.rms_norm(x, [6], x[0] + 1),
    "foreach": lambda x: torch._foreach_add([x, x * 2], 1),
    "conjugate": lambda x: torch.complex(x, x + 1).conj() * 2,
    "conjugate twice": lambda x: torch.complex(x, x + 1).conj().conj() * 2,
    "conjugate detached": lambda x: torch.complex(x, x + 1).conj().detach() * 2,
    "conjugate copied": lambda x: torch.complex(x, x + 1).conj().clone() * 2,
    "conjugate matmul": lambda x: torch.complex(x, x + 1).mH @ torch.complex(x, -x),
    "negative view": lambda x: torch.complex(x, x + 1).conj().imag + 1,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_equal_plain_tensors(name, wrap, mode, device):
    x = torch.randn(4, 6, device=device)
    wrapper = wrap(x.clone())
    with mode():
        assert_same(FUNCTIONS[name](wrapper), FUNCTIONS[name](x))


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
@pytest.mark.parametrize(
    "name",
    [
        *("arithmetic", "CPU scalar", "to the CPU and back", "linear", "indices", "mask", "cast"),
        *("layer norm", "rms norm", "conjugate matmul"),
    ],
)
def test_gradients_equal_plain_tensors(name, wrap, device):
    x = torch.randn(4, 6, device=device)
    wrapper = wrap(x.clone())
    for leaf in (x, wrapper):
        FUNCTIONS[name](leaf.requires_grad_()).abs().sum().backward()
    assert_same(wrapper.grad, x.grad)


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
def test_autocast_and_random_numbers(wrap, device):
    x = torch.randn(4, 6, device=device)
    outcomes = []
    for leaf in (wrap(x.clone()), x):
        torch.manual_seed(1)
        with torch.autocast(device):
            result = functional.dropout(leaf.requires_grad_() @ leaf.T)
        result.sum().backward()
        outcomes.append((result, leaf.grad, torch.rand(2, device=device)))
    assert outcomes[0][0].dtype == torch.get_autocast_dtype(device)
    assert_same(*outcomes)


LIBRARY = torch.library.Library("subclass_core_tests", "DEF")
LIBRARY.define("which(Tensor x) -> Tensor")
LIBRARY.impl("which", lambda x: x + 1, "CompositeImplicitAutograd")
LIBRARY.impl("which", lambda x: x + 2, "CUDA")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_operator_that_is_composite_except_on_cuda(mode, device):
    class Own(WrapperTensor):
        elem: torch.Tensor

    which, x = torch.ops.subclass_core_tests.which, torch.zeros(2, device=device)
    with mode():
        assert_same(which(Tagged(x)), which(x))
    Own.implements(which)(lambda op, x: op(x.elem))
    with torch.inference_mode():
        assert_same(which(Own(x)), which(x))


def test_the_fallback_decides_the_type_of_results():
    x = torch.ones(2)
    assert type(Box(x) + 1) is torch.Tensor
    assert type(Box(x)[:1]) is Box
    assert (x + Tagged(x, "first") + Tagged(x, "second")).tag == "first"
    result = nested(x).cos()
    assert (result.tag, result.elem.tag) == ("outer", "inner")


def test_two_classes_in_one_call(device):
    x = torch.randn(3, device=device)
    assert_same(Tagged(x) * Halved(x), x * x * 2)
    assert_same(Box(x) - Tagged(x * 2), -x)


@pytest.mark.parametrize("shift", [None, torch.ones(3)])
def test_a_computed_value_with_an_optional_field(shift):
    expected = torch.arange(6.0).view(2, 3) / 2 + (shift is not None)
    assert_same(quantized(shift=shift) @ torch.eye(3), expected)


def test_a_registered_operator_wins_in_the_class_and_its_children():
    class Parent(WrapperTensor, fallback="unwrap"):
        elem: torch.Tensor

    class Child(Parent):
        pass

    x = torch.ones(2)
    assert_same(Child(x) + 1, x + 1)  # Fills the table that registering must then empty.

    @Parent.implements(aten.add)
    def subtract(op, left, right):
        return left.elem - right

    assert_same(Child(x) + 1, x - 1)

    @Child.implements(aten.add.Tensor)
    def multiply(op, left, right):
        return left.elem * right

    assert_same(Child(x) + 3, x * 3)
    assert_same(Parent(x) + 3, x - 3)


def test_decompose_reaches_the_registered_operators(device):
    class Core(WrapperTensor, fallback="decompose"):
        elem: torch.Tensor

    @Core.implements(aten.mul, aten.div, aten.add, aten.neg, aten.exp, aten.sigmoid)
    def pointwise(op, *args, **kwargs):
        return Core(op(*plain(args), **kwargs))

    x = torch.randn(5, device=device)
    torch.testing.assert_close(functional.silu(Core(x)).elem, functional.silu(x))
    with pytest.raises(SubclassError, match=r"aten\.cos\.default, which has no decomposition"):
        Core(x).cos()


def test_by_default_the_error_shows_how_to_add_the_operator():
    class Strict(WrapperTensor):
        elem: torch.Tensor

    with pytest.raises(SubclassError, match=r"@Strict.implements\(torch.ops.aten.cos.default\)"):
        Strict(torch.ones(2)).cos()


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ((), "at least one operator"),
        ((torch.add,), "takes operators"),
        ((aten.linear,), "would never run"),
        ((aten.matmul.default,), "would never run"),
    ],
)
def test_registering_what_would_never_run_is_refused(ops, message):
    with pytest.raises(SubclassError, match=message):
        Box.implements(*ops)


@pytest.mark.parametrize("wrap", [Tagged, Box, nested])
@pytest.mark.parametrize(
    "function",
    [
        torch.linalg.pinv,
        lambda x: torch.linalg.pinv(x.conj()),
        lambda x: (
            torch.linalg.lstsq(x, x * 1j + 1, driver="gels" if x.is_cuda else "gelsd").solution
        ),
        lambda x: torch.linalg.solve(x[:3], x[1:], left=False),
        lambda x: x.mH @ x,
        lambda x: x.conj().imag + 1,
        lambda x: x.clone().conj().mul_(2j).clone(),
    ],
)
def test_kernels_that_conjugate_lazily(wrap, function, device):
    x = torch.randn(4, 3, dtype=torch.complex128, device=device)
    torch.testing.assert_close(plain(function(wrap(x))), function(x))


def test_a_handler_may_conjugate_lazily():
    class Conjugating(WrapperTensor):
        elem: torch.Tensor

    Conjugating.implements(torch.ops.aten.neg)(lambda op, x: x.elem.conj() + x.elem.conj().imag)
    assert (-Conjugating(torch.tensor([1 + 2j]))).tolist() == [-1 - 2j]
