"""The checks of what the compiler and the exporter need."""

import inspect
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from subclass_core._internals import FakeTensorMode
from subclass_core._torch import frames_offered_to_dynamo
from subclass_core.testing._subject import Layer, Subject, program, require, trying


def flatten(subject: Subject) -> None:
    x: Any
    for x, plain in (subject.pair(), [tensor.t() for tensor in subject.pair()]):
        names, metadata = x.__tensor_flatten__()
        inner = {name: getattr(x, name) for name in names}
        rebuilt = subject.cls.__tensor_unflatten__(inner, metadata, x.size(), x.stride())
        require(type(rebuilt) is subject.cls, f"unflattening gave a {type(rebuilt).__name__}")
        subject.same(rebuilt, plain, "the unflattened wrapper")
        require(rebuilt.stride() == x.stride(), "unflattening ignores the outer strides")
        require(
            rebuilt.__tensor_flatten__() == (names, metadata),
            "flattening the unflattened wrapper gives other names or metadata",
        )


def fake_tensors(subject: Subject) -> None:
    x, plain = subject.pair()
    mode = FakeTensorMode()
    fake = mode.from_tensor(x)
    require(type(fake) is subject.cls, "the fake lost its class; define __tensor_flatten__")
    with mode:
        results = [fake, fake.t(), fake.clone().neg_(), program(fake)]
    for result, real in zip(results, [plain, plain.t(), plain, program(plain)], strict=True):
        got, wanted = ((t.shape, t.dtype, t.device) for t in (result, real))
        require(got == wanted, f"a fake result has {got}, but the real one has {wanted}")


def dynamo_frames(subject: Subject) -> None:
    offered = frames_offered_to_dynamo(lambda: program(subject.wrap(subject.example.clone())))
    exposed = []
    for name in ("__new__", "__torch_dispatch__"):
        method = getattr(subject.cls, name)
        method = inspect.unwrap(getattr(method, "__func__", method))
        if getattr(method, "__code__", None) in offered:
            exposed.append(name)
    require(
        not exposed,
        f"after a graph break, Dynamo would compile {' and '.join(exposed)} as a frame of its "
        "own. Decorate each with subclass_core.skip_dynamo",
    )


def _compiled(fn: Any) -> Callable[..., Any]:
    # Dynamo's cache and its limit on recompiling go by the code object, so each use gets a copy.
    own = FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
    return torch.compile(own, backend="aot_eager", fullgraph=True, dynamic=False)


def compile_arguments(subject: Subject) -> None:
    compiled = _compiled(program)
    for other in (False, True):
        with trying("a second input" if other else "the first input"):
            x, plain = subject.pair(other=other)
            result, expected = compiled(x.requires_grad_()), program(plain.requires_grad_())
            subject.same(result, expected, "the compiled result")
            result.sum().backward()
            expected.sum().backward()
            subject.same(x.grad, plain.grad, "the compiled gradient")


def compile_constructor(subject: Subject) -> None:
    wrap = subject.wrap

    def build(values: Tensor) -> tuple[Tensor, Tensor]:
        wrapper = wrap(values * 2)
        return wrapper, program(wrapper)

    compiled = _compiled(build)
    for values in (subject.example, subject.example.flip(0)):
        wrapper, result = compiled(values)
        plain = subject.read(wrap(values * 2))
        subject.keeps_class(wrapper, "a wrapper built in compiled code")
        subject.same(wrapper, plain, "a wrapper built in compiled code")
        subject.same(result, program(plain), "the compiled result")


def _exports(
    subject: Subject, module: nn.Module, expected: Callable[[Tensor], Tensor], what: str
) -> None:
    values = subject.example.flip(0) * 0.5
    with trying(f"to export {what}"):
        exported = torch.export.export(module, (subject.example.clone(),))
        subject.same(exported.module()(values), expected(values), "the result on a new input")
    with trying(f"run_decompositions() on {what}"), warnings.catch_warnings():
        # PyTorch warns about its own use of this class, which is no fault of the subclass.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        lowered = exported.run_decompositions({})
        subject.same(lowered.module()(values), expected(values), "the result on a new input")


def _is_trainable_throughout(tensor: Any) -> bool:
    if not hasattr(tensor, "__tensor_flatten__"):
        return bool(tensor.is_floating_point() or tensor.is_complex())
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return all(_is_trainable_throughout(item) for item in inner if isinstance(item, Tensor))


def _as_plain(result: Tensor, like: Tensor) -> Tensor:
    """Exported programs return plain tensors."""
    return like.new_zeros(result.shape, dtype=result.dtype).copy_(result)


class _PlainLayer(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return _as_plain(super().forward(x), x)


def export_parameter(subject: Subject) -> None:
    x, plain = subject.pair()
    # PyTorch makes each inner tensor a parameter that is as trainable as the wrapper.
    layer = _PlainLayer(x).requires_grad_(_is_trainable_throughout(x))
    _exports(subject, layer, Layer(plain), "a module with a wrapper as its parameter")


def export_constructor(subject: Subject) -> None:
    class Builder(nn.Module):
        def forward(self, values: Tensor) -> Tensor:
            return _as_plain(program(subject.wrap(values * 2)), values)

    def expected(values: Tensor) -> Tensor:
        return program(subject.read(subject.wrap(values * 2)))

    _exports(subject, Builder(), expected, "a module that builds a wrapper")
