"""No graph keeps a value that the function read from its example."""

import copy
import types

import pytest
import torch
from replay import assert_replays, operators

from proxy_trace import TraceError, make_fx


def read_after_a_write(x):
    buffer = torch.zeros(3, device=x.device)
    buffer[1:].copy_(x[:2])
    return x * buffer.sum().item()


READS = {
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x + 1 if x.sum() > 0 else x - 1,
    "tolist": lambda x: x * x.tolist()[0],
    "float": lambda x: x * float(x[0]),
    "slice bound": lambda x: x[: x[0].long()],
    "size": lambda x: torch.ones(x[0].long().abs()),
    "equal": lambda x: x * torch.equal(x, x.abs()),
    "contains": lambda x: x * (1 in x),
    "scalar argument": lambda x: torch.full((3,), x[0]),
    "on the CPU": lambda x: x * x.cpu().tolist()[0],
    "after a write": read_after_a_write,
}


@pytest.mark.parametrize("name", READS)
def test_a_read_is_refused_and_its_line_named(name, device):
    with pytest.raises(TraceError, match=r"test_data_reads\.py:\d+ \(.*\bx\b"):
        make_fx(READS[name])(torch.ones(3, device=device))


@pytest.mark.parametrize("name", READS)
def test_on_request_a_replay_checks_the_read(name, device):
    module = make_fx(READS[name], _error_on_data_dependent_ops=False)(torch.ones(3, device=device))
    module.graph.eliminate_dead_code()
    module.recompile()
    torch.testing.assert_close(
        module(torch.ones(3, device=device)), READS[name](torch.ones(3, device=device))
    )
    with pytest.raises(TraceError, match="The trace assumed"):
        module(torch.full((3,), -2.0, device=device))


def assign_data(x):
    x.data = x * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.numpy(), r"numpy\(\)"),
        (lambda x: torch.from_dlpack(x), "DLPack"),
        (lambda x: x.apply_(abs), r"apply_\(\)"),
        (lambda x: torch.tensor([x[0], x[1]]), "torch.stack"),
        (lambda x: torch.Tensor([x[0], x[1]]), "Python value"),
        (lambda x: x[[x.argmax(), x.argmin()], ...], "torch.stack"),
        (lambda x: copy.deepcopy(x), "storage"),
        (assign_data, r"\.data"),
    ],
)
def test_other_ways_out_of_the_graph_are_refused(function, message, mode, device):
    with pytest.raises(TraceError, match=message):
        make_fx(function, tracing_mode=mode)(torch.ones(3, device=device))


def test_a_random_number_is_not_kept(device):
    with pytest.raises(TraceError, match="Python value"):
        make_fx(lambda x: x * torch.rand((), device=device).item())(torch.ones(3, device=device))


def test_a_tensor_from_outside_may_change_so_reading_it_is_refused(device):
    outside = torch.ones((), device=device)
    with pytest.raises(TraceError, match="Python value"):
        make_fx(lambda x: x * outside.item())(torch.ones(3, device=device))


def test_a_length_that_depends_on_data_is_checked(device):
    def function(x):
        positive = x[x > 0]
        return positive.sum() / len(positive)

    module = make_fx(function)(torch.tensor([1.0, -1, 1], device=device))
    assert module(torch.tensor([-1.0, 2, 4], device=device)) == 3
    with pytest.raises(TraceError, match=r"was \[2\] when traced, but is \[3\]"):
        module(torch.ones(3, device=device))


def test_printing_is_allowed_and_leaves_no_node(capsys, device):
    def function(x):
        print(x, f"{x[0]:.1f}")
        return x + 1

    x = torch.ones(2, device=device)
    assert operators(assert_replays(function, x)) == ["select", "add"]
    assert capsys.readouterr().out.startswith(f"{x} 1.0\n")


@pytest.mark.parametrize(
    ("function", "error"), [(READS["item"], TraceError), (lambda x: x.view(7), RuntimeError)]
)
def test_a_failed_trace_leaves_no_mode_active(function, error):
    with pytest.raises(error):
        make_fx(function)(torch.ones(3))
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


SIZED_BY_DATA = {
    "tensor_split": lambda x, sizes: torch.tensor_split(x, sizes - 1)[0],
    "pad_packed_sequence": lambda x, sizes: torch.nn.utils.rnn.pad_packed_sequence(
        torch.nn.utils.rnn.PackedSequence(x, sizes)
    )[0],
}


@pytest.mark.parametrize("function", SIZED_BY_DATA.values(), ids=SIZED_BY_DATA)
def test_sizes_that_a_kernel_reads_from_memory_are_refused_or_checked(function):
    x, sizes = torch.randn(4, 2), torch.tensor([2, 2])
    with pytest.raises(TraceError):
        make_fx(function)(x, sizes)
    module = make_fx(function, _error_on_data_dependent_ops=False)(x, sizes)
    torch.testing.assert_close(module(x + 1, sizes), function(x + 1, sizes))
    with pytest.raises(TraceError):
        module(x, torch.tensor([3, 1]))


def test_the_cuda_array_interface_is_refused_where_there_is_one(mode, device):
    def function(x):
        return x * hasattr(x, "__cuda_array_interface__")

    x = torch.ones(3, device=device)
    if x.is_cuda:
        with pytest.raises(TraceError, match="__cuda_array_interface__"):
            make_fx(function, tracing_mode=mode)(x)
    else:
        assert_replays(function, x, tracing_mode=mode)


def launcher(device):
    """Starts a Triton kernel. On the CPU, code of that package's name only takes the address."""
    if device == "cpu":
        return types.FunctionType((lambda x: x.data_ptr()).__code__, {"__name__": "triton.runtime"})
    triton = pytest.importorskip("triton")

    @triton.jit
    def kernel(pointer):
        pass

    return kernel[(1,)]


@pytest.mark.real_gpu("Triton")
def test_a_triton_kernel_that_is_no_operator_is_refused(mode, device):
    launch = launcher(device)
    with pytest.raises(TraceError, match=r"Triton kernel.*\n  at .*test_data_reads"):
        make_fx(lambda x: launch(x), tracing_mode=mode)(torch.ones(3, device=device))


def test_the_lengths_of_a_packed_sequence_come_back():
    def lengths(x):
        packed = torch.nn.utils.rnn.PackedSequence(x, torch.tensor([3, 2, 2, 1]))
        return torch.nn.utils.rnn.pad_packed_sequence(packed)[1]

    module = make_fx(lengths)(torch.ones(8, 2))
    assert module(torch.ones(8, 2)).tolist() == [4, 3, 1]
