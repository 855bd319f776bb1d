"""A result is as if the input had been read at the call, whenever the result is read."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch

import funcol
from funcol._in_flight import deliveries

GROUP = (0, 1)


def through_a_file(tensor):
    buffer = io.BytesIO()
    torch.save(tensor, buffer)
    buffer.seek(0)
    return torch.load(buffer)


def another_result():
    return funcol.all_reduce(torch.full((2,), -7.0), "sum", GROUP)


def with_data_of(tensor):
    other = another_result()
    other.data = tensor
    return other


READERS = {
    "save": lambda tensor: through_a_file(tensor).tolist(),
    "pickle": lambda tensor: pickle.loads(pickle.dumps(tensor)).tolist(),
    "deepcopy": lambda tensor: copy.deepcopy(tensor).tolist(),
    "tolist": lambda tensor: tensor.tolist(),
    "item": lambda tensor: [element.item() for element in tensor],
    "format": lambda tensor: [float(f"{element:.1f}") for element in tensor],
    "operator": lambda tensor: (tensor * 1).tolist(),
    "in place": lambda tensor: tensor.add_(0).tolist(),
    "clone": lambda tensor: tensor.clone().tolist(),
    "cast": lambda tensor: tensor.double().tolist(),
    "to": lambda tensor: tensor.to("cpu", copy=True).tolist(),
    "contiguous": lambda tensor: tensor.expand(2, 2).contiguous()[1].tolist(),
    "reshape": lambda tensor: tensor.expand(2, 2).reshape(4)[2:].tolist(),
    "copy to a plain tensor": lambda tensor: torch.zeros(2).copy_(tensor).tolist(),
    "copy to a result": lambda tensor: another_result().copy_(tensor).tolist(),
    "assign data": lambda tensor: with_data_of(tensor).tolist(),
    "in-place view": lambda tensor: tensor.unsqueeze_(0)[0].tolist(),
    "view": lambda tensor: tensor.view(2, 1).t()[0].tolist(),
    "dlpack": lambda tensor: torch.from_dlpack(tensor).tolist(),
    "collective": lambda tensor: funcol.all_reduce(tensor, "max", GROUP).tolist(),
}


def read_first_by(reader):
    return READERS[reader](funcol.all_reduce(torch.tensor([1.5, 20.0]), "sum", GROUP))


@pytest.mark.parametrize("reader", READERS)
def test_the_first_read_sees_the_result(run_processes, reader):
    assert run_processes(2, read_first_by, reader) == [[3.0, 40.0]] * 2


def overwrite_with_a_complete_result():
    source, target = funcol.all_reduce(torch.ones(2), "sum", GROUP), another_result()
    funcol.wait_tensor(source)
    return target.copy_(source) is target, target.tolist()


def test_a_late_arrival_does_not_undo_a_write(run_legacy):
    assert run_legacy(2, overwrite_with_a_complete_result) == [(True, [2.0, 2.0])] * 2


def zero_inputs_after_the_call():
    inputs = [torch.ones(100_000) for _ in range(5)]
    calls = [
        lambda x: funcol.all_reduce(x, "avg", GROUP),
        lambda x: funcol.all_gather_tensor(x, 0, GROUP),
        lambda x: funcol.reduce_scatter_tensor(x, "avg", 0, GROUP),
        lambda x: funcol.all_to_all_single(x, None, None, GROUP),
        lambda x: funcol.broadcast(x, 0, GROUP),
    ]
    results = []
    for x, call in zip(inputs, calls, strict=True):
        results.append(call(x))
        x.zero_()
    return [result.unique().tolist() for result in reversed(results)]


def test_the_input_may_be_overwritten_at_once(run_processes):
    assert run_processes(2, zero_inputs_after_the_call) == [[[1.0]] * 5] * 2


def view_then_print():
    result = funcol.all_reduce(torch.ones(2, 2), "sum", GROUP)
    row = result.t()[0]
    before = (type(row), row.completed)
    return before, repr(row), result.completed


def test_views_do_not_wait_and_printing_does(run_legacy):
    before = (funcol.AsyncCollectiveTensor, False)
    assert run_legacy(2, view_then_print)[0] == (
        before,
        "AsyncCollectiveTensor(tensor([2., 2.]))",
        True,
    )


def drop_a_result(requires_grad):
    gc.collect()
    records = len(deliveries)
    result = funcol.all_reduce(torch.ones(1000, requires_grad=requires_grad), "sum", GROUP)
    assert not result.completed
    memory = weakref.ref(result.elem.untyped_storage())
    assert memory() is not None
    del result
    gc.collect()
    assert len(deliveries) == records
    return memory() is None, funcol.all_reduce(torch.ones(()), "sum", GROUP).item()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_dropped_result_is_freed(run_legacy, requires_grad):
    assert run_legacy(2, drop_a_result, requires_grad) == [(True, 2.0)] * 2


def wait_by(method):
    result = getattr(funcol.all_reduce(torch.ones(2), "sum", GROUP), method)()
    return type(result), result.tolist()


@pytest.mark.parametrize("method", ["wait", "trigger_wait"])
def test_waiting_gives_a_plain_tensor(run_legacy, method):
    assert run_legacy(2, wait_by, method) == [(torch.Tensor, [2.0, 2.0])] * 2


def test_waiting_for_a_plain_tensor_returns_it():
    tensor = torch.ones(2)
    assert funcol.wait_tensor(tensor) is tensor
