"""The checks that need no compiler. Each does the same to a wrapper and to a plain tensor."""

import copy
import io
from collections.abc import Callable

import torch
from torch import Tensor, nn

from subclass_core.testing._subject import Layer, Subject, program, require, trying

_Steps = dict[str, Callable[[Tensor], Tensor]]

_VIEWS: _Steps = {
    "x.detach()": lambda x: x.detach(),
    "x.t()": lambda x: x.t(),
    "x.permute(1, 0)": lambda x: x.permute(1, 0),
    "x[1]": lambda x: x[1],
    "x[:, 1:]": lambda x: x[:, 1:],
    "x.t()[1]": lambda x: x.t()[1],
    "x.unsqueeze(0)": lambda x: x.unsqueeze(0),
    "x.view(rows, 1, -1)": lambda x: x.view(x.shape[0], 1, -1),
    "x.split(1)[1]": lambda x: x.split(1)[1],
}

# These writes need no finer grid and no wider range, so a quantised tensor holds their results.
_WRITES: _Steps = {
    "x.neg_()": lambda x: x.neg_(),
    "x.mul_(-1)": lambda x: x.mul_(-1),
    "x.zero_()": lambda x: x.zero_(),
    "x.copy_(-x)": lambda x: x.copy_(-x),
}

_RESHAPES: _Steps = {
    "x.t_()": lambda x: x.t_(),
    "x.transpose_(0, 1)": lambda x: x.transpose_(0, 1),
    "x.unsqueeze_(1)": lambda x: x.unsqueeze_(1),
    "x.unsqueeze_(0).squeeze_(0)": lambda x: x.unsqueeze_(0).squeeze_(0),
}


def operators(subject: Subject) -> None:
    x, plain = subject.pair()
    subject.same(x, plain, "the wrapper")
    subject.same(program(x), program(plain), "((x @ x.t()) * 0.25).sin().sum(0)")
    subject.same(x + x, plain + plain, "x + x")
    clone = x.clone()
    subject.same(clone, plain, "x.clone()")
    clone.zero_()
    subject.same(x, plain, "x, after a write to its clone,")


def views(subject: Subject) -> None:
    for name, take in _VIEWS.items():
        with trying(name):
            x, plain = subject.pair()
            view, plain_view = take(x), take(plain)
            subject.same(view, plain_view, "the view")
            view.neg_()
            plain_view.neg_()
            subject.same(x, plain, "the base, after a write to its view,")
            x.neg_()
            plain.neg_()
            subject.same(view, plain_view, "the view, after a write to its base,")
            require(
                type(view) is not type(x) or view.untyped_storage() is x.untyped_storage(),
                "the view does not share its base's storage, where the compiler looks for aliases",
            )


def _in_place(subject: Subject, steps: _Steps) -> None:
    for name, step in steps.items():
        with trying(name):
            x, plain = subject.pair()
            require(step(x) is x, "the result is not x itself")
            subject.same(x, step(plain), "x")
            subject.same(x + x, plain + plain, "x + x afterwards")


def in_place(subject: Subject) -> None:
    _in_place(subject, _WRITES)


def in_place_views(subject: Subject) -> None:
    _in_place(subject, _RESHAPES)
    x, plain = subject.pair()
    alias = x.detach()
    x.t_()
    subject.same(alias, plain, "an earlier x.detach(), after x.t_(),")


def data_assignment(subject: Subject) -> None:
    (x, _), (source, plain) = subject.pair(), subject.pair(other=True)
    x.data = source
    subject.same(x, plain, "x, after `x.data = y`,")
    source.neg_()
    subject.same(x, -plain, "x, after `x.data = y` and a write to y,")
    x.data = source.t()
    subject.same(x, -plain.t(), "x, after `x.data = y.t()`,")


def autograd(subject: Subject) -> None:
    x, plain = subject.pair()
    for leaf in (x, plain):
        leaf.requires_grad_()
        program(leaf).sum().backward()
        (leaf[1:] * 3).sum().backward()
    subject.same(x.grad, plain.grad, "the gradient of two backward passes")


def parameter(subject: Subject) -> None:
    x, plain = subject.pair()
    weight = Layer(x).weight
    require(type(weight) is subject.cls, f"nn.Parameter(x) is a {type(weight).__name__}")
    require(isinstance(weight, nn.Parameter), "nn.Parameter(x) does not count as a parameter")
    require(weight.requires_grad and weight.is_leaf, "nn.Parameter(x) is not a trainable leaf")
    subject.same(weight, plain, "nn.Parameter(x)")


def module_to(subject: Subject) -> None:
    x, plain = subject.pair()
    wide = torch.float32 if x.dtype == torch.float64 else torch.float64
    layer = Layer(x).to(x.device).to(wide)
    subject.keeps_class(layer.weight, "the converted parameter")
    require(isinstance(layer.weight, nn.Parameter), "the converted weight is no parameter")
    dtypes = {layer.weight.dtype, subject.read(layer.weight).dtype}
    require(dtypes == {wide}, f"after Module.to({wide}), the weight and its value have {dtypes}")
    # Compared in the narrower dtype, whose rounding a computed value need not repeat.
    narrow = min(wide, plain.dtype, key=lambda dtype: dtype.itemsize)
    subject.same(subject.read(layer.weight).to(narrow), plain.to(narrow), "the converted weight")


def state_dict(subject: Subject) -> None:
    for assign in (False, True):
        with trying(f"load_state_dict(assign={assign})"):
            x, plain = subject.pair()
            source, target = Layer(x), Layer(subject.pair(other=True)[0])
            state = source.state_dict()
            subject.keeps_class(state["weight"], "the entry of state_dict()")
            target.load_state_dict(state, assign=assign)
            subject.keeps_class(target.weight, "the loaded parameter")
            subject.same(target.weight, plain, "the loaded parameter")
            if not assign:
                state["weight"].zero_()
                subject.same(target.weight, plain, "the parameter, after a write to the state,")


def _copies(subject: Subject, duplicate: Callable[[Tensor], Tensor]) -> None:
    for requires_grad in (False, True):
        x, plain = subject.pair()
        result = duplicate(x.requires_grad_(requires_grad))
        subject.keeps_class(result, "the copy")
        subject.same(result, plain, "the copy")
        require(result.requires_grad == requires_grad, "the copy has another requires_grad")
        with torch.no_grad():
            result.zero_()
        subject.same(x, plain, "the original, after a write to the copy,")


def deepcopy(subject: Subject) -> None:
    _copies(subject, copy.deepcopy)


def save_load(subject: Subject) -> None:
    def through_a_file(tensor: Tensor) -> Tensor:
        file = io.BytesIO()
        torch.save(tensor, file)
        file.seek(0)
        loaded: Tensor = torch.load(file, weights_only=True)
        return loaded

    _copies(subject, through_a_file)


def inference_mode(subject: Subject) -> None:
    outside, plain = subject.pair()
    with torch.inference_mode():
        for where, x in (("outside", outside), ("inside", subject.pair()[0])):
            with trying(f"a wrapper made {where} inference mode"):
                subject.same(program(x), program(plain), "the result")
                # Composite operators reach a subclass only here.
                linear = nn.functional.linear
                subject.same(linear(x, x), linear(plain, plain), "linear(x, x)")
                require(
                    x.t().is_inference() == x.is_inference(),
                    "a view must be an inference tensor exactly when its base is",
                )
                x[1].neg_()
                subject.same(x[1], -plain[1], "a row that was written to")
