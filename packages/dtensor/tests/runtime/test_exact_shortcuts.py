"""A call that skips the dispatcher is one that PyTorch's tools could not tell from any other."""

import pytest
import torch
from oracle import device_type, here, on_every_device
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import funcol
from dtensor import Shard, distribute_tensor, init_device_mesh
from dtensor._planning.record import record_of
from dtensor._runtime.lowering import own_kernel
from dtensor.parallel import ColwiseParallel, parallelize_module

pytestmark = on_every_device


def test_dynamo_takes_a_method_with_a_shortcut_for_pytorchs():
    def run():
        plain = here(torch.randn(4, 6))
        x = distribute_tensor(plain, init_device_mesh(device_type(), (1,)), [Shard(0)])

        def calls(x):
            return x.sin().add(x, alpha=2).sum(1) * x.sum(1)

        for function in (
            calls,
            calls,
            calls,
            torch.compile(calls, backend="eager", fullgraph=True),
        ):
            assert_close(function(x).full_tensor(), calls(plain))
        assert (x.sin.__name__, x.sin.__doc__) == ("sin", plain.sin.__doc__)

    funcol.simulate(run, 1)


def test_indices_that_look_alike_keep_their_meanings():
    indices = [(0, 1), [0, 1], (0, True), (slice(1), 1), (slice(1, None), 1), (..., 1), (None, 1)]

    @torch.no_grad()
    def run():
        plain = here(torch.randn(3, 4, 6))
        x = distribute_tensor(plain, init_device_mesh(device_type(), (2,)), [Shard(2)])
        for index in [0, 1, True, *indices] * 4:
            assert_close(x[index].full_tensor(), plain[index])

    funcol.simulate(run, 2)


def test_autograd_knows_a_repeated_view_as_it_knows_a_plain_one():
    views = [Tensor.detach, lambda x: x.detach(), lambda x: x.view(torch.int32), lambda x: x[:, 1:]]

    def facts(x, view):
        result = view(x)
        return result._base is x, result.requires_grad, result.storage_offset(), result.stride()

    @torch.no_grad()
    def run():
        plain = here(torch.randn(4, 6)).requires_grad_()
        x = distribute_tensor(plain.detach(), init_device_mesh(device_type(), (2,)), [Shard(0)])
        for view in views * 4:
            assert facts(x.requires_grad_(), view) == facts(plain, view)

    funcol.simulate(run, 2)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_repeated_view_of_a_view_has_the_same_base_and_sees_its_tangent():
    def viewed(x):
        with torch.no_grad():
            return [x.t()[1:, :].view(5, 2, 2) for _ in range(4)][-1]

    def tangent_of_view(x, term, tangent):
        view = viewed(x)
        assert view._base is x
        with forward_ad.dual_level():
            x.add_(forward_ad.make_dual(term, tangent))
            return forward_ad.unpack_dual(view)

    def run():
        mesh = init_device_mesh(device_type(), (1,))
        plain = here(torch.arange(72.0)).view(3, 4, 6).unbind()
        sharded = [distribute_tensor(each, mesh, [Shard(0)]) for each in plain]
        expected = tangent_of_view(*(each.clone() for each in plain))
        assert_close([each.full_tensor() for each in tangent_of_view(*sharded)], list(expected))

    funcol.simulate(run, 1)


def test_a_repeated_view_keeps_its_memory_and_dtype_when_the_base_has_others():
    def facts(x, other):
        row, numbers = x[1:], x.view(torch.int32)
        x.data = other
        views = [[each[:, 1:] for each in (row, numbers)] for _ in range(4)][-1]
        return views, [view.untyped_storage() is row.untyped_storage() for view in views]

    @torch.no_grad()
    def run():
        mesh = init_device_mesh(device_type(), (2,))
        plain = [each.clone() for each in here(torch.arange(48.0)).view(2, 4, 6)]
        views, shared = facts(*(distribute_tensor(x.clone(), mesh, [Shard(1)]) for x in plain))
        assert_close(([view.full_tensor() for view in views], shared), facts(*plain))

    funcol.simulate(run, 2)


def test_a_repeated_view_can_be_the_input_of_a_graph():
    @torch.no_grad()
    def run():
        plain = here(torch.randn(4, 6))
        x = distribute_tensor(plain, init_device_mesh(device_type(), (1,)), [Shard(0)])
        view = [x[:, 2:].t() for _ in range(4)][-1]
        doubled = torch.compile(lambda v: v * 2, backend="aot_eager", fullgraph=True)(view)
        assert_close(doubled.full_tensor(), plain[:, 2:].t() * 2)

    funcol.simulate(run, 1)


def test_a_layer_whose_bias_is_computed_takes_no_other_layers_shortcut():
    @torch.no_grad()
    def run():
        mesh, x = init_device_mesh(device_type(), (2,)), here(torch.randn(3, 4))
        layer = parallelize_module(here(nn.Linear(4, 6, bias=False)), mesh, ColwiseParallel())
        bare = [layer(x).full_tensor() for _ in range(3)][-1]
        del layer.bias
        layer.bias = here(torch.arange(6.0))  # As pruning leaves it: no parameter.
        for _ in range(3):
            assert_close(layer(x).full_tensor(), bare + layer.bias)

    funcol.simulate(run, 2)


class FirstCall(TorchDispatchMode):
    """Ends a call as it reaches the dispatcher, with the operator and the arguments."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise StopIteration(func, args, kwargs or {})


def dispatched(function, args, kwargs):
    with torch.inference_mode(), FirstCall(), pytest.raises(StopIteration) as stopped:
        function(*args, **kwargs)
    return repr(stopped.value.args)


def test_the_builtin_for_a_pointwise_operator_makes_that_very_call():
    names = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    packets = [getattr(torch.ops.aten, name, None) for name in sorted(names)]
    ops = [getattr(packet, each) for packet in packets if packet for each in packet.overloads()]
    samples = {"number": 0.25, "float": 0.25, "int": 2, "bool": True, "str": "tanh"}
    samples["MemoryFormat"] = torch.contiguous_format
    tried = []
    for op in (op for op in ops if torch.Tag.pointwise in op.tags):
        args, kwargs = [], {}
        for argument in op._schema.arguments:
            kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
            value = samples.get(kind) if kind != "Tensor" else torch.rand(2)
            kwargs.update({argument.name: value}) if argument.kwarg_only else args.append(value)
        if (kernel := own_kernel(record_of(op), args, kwargs)) is not op._op:
            tried.append(op)
            assert dispatched(kernel, args, kwargs) == dispatched(op, args, kwargs)
    aten = torch.ops.aten
    assert {aten.silu.default, aten.gelu.default, aten.rsqrt.default, aten.add.Tensor} < {*tried}
