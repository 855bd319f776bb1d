"""Large results reuse memory, but never memory that anything can still see."""

import weakref

import pytest
import torch

import funcol
from funcol._transports.results import SMALLEST_KEPT_BYTES, ResultMemory

LIKE = torch.ones(1)
LENGTH = SMALLEST_KEPT_BYTES // LIKE.element_size()


def saved_for_backward(result):
    weight = torch.ones(LENGTH, requires_grad=True)
    loss = (weight * result).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def holding(take, read):
    def hold(result):
        held = take(result)
        return lambda: read(held)

    return hold


HOLDERS = {
    "tensor": holding(lambda result: result, torch.clone),
    "view": holding(lambda result: result[3:5], torch.clone),
    "data": holding(lambda result: result.data, torch.clone),
    "storage": holding(torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
    "dlpack": holding(torch.to_dlpack, torch.from_dlpack),
    "copy on write": holding(torch._lazy_clone, torch.clone),
    "autograd": saved_for_backward,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_in_use_is_left_alone(hold):
    memory = ResultMemory()
    read = hold(memory.allocate(LIKE, (LENGTH,)).fill_(1))
    memory.allocate(LIKE, (LENGTH,)).fill_(2)
    assert read().eq(1).all()


def test_unused_memory_serves_another_shape_and_dtype():
    memory = ResultMemory()
    memory.allocate(LIKE, (LENGTH,)).untyped_storage().mark = "first"
    result = memory.allocate(LIKE.short(), (2, LENGTH))
    assert result.untyped_storage().mark == "first"
    assert (result.dtype, result.shape, result.stride()) == (torch.int16, (2, LENGTH), (LENGTH, 1))
    assert result.resize_(4, LENGTH).untyped_storage().nbytes() == 2 * SMALLEST_KEPT_BYTES


@pytest.mark.parametrize("change", [torch.UntypedStorage.share_memory_, lambda it: it.resize_(0)])
def test_a_storage_whose_memory_was_swapped_is_not_used_again(change):
    memory = ResultMemory()
    storage = memory.allocate(LIKE, (LENGTH,)).untyped_storage()
    storage.mark = "first"
    change(storage)
    del storage
    assert not hasattr(memory.allocate(LIKE, (LENGTH,)).untyped_storage(), "mark")


@pytest.mark.parametrize(("length", "most"), [(LENGTH, 8), (12 * 2**20, 2), (33 * 2**20, 0)])
def test_what_is_kept_is_bounded(length, most):
    memory = ResultMemory()
    results = (memory.allocate(LIKE, (length + extra,)) for extra in range(20))
    storages = [weakref.ref(result.untyped_storage()) for result in results]
    assert sum(storage() is not None for storage in storages) == most


def sums_in_and_out_of_inference_mode():
    facts = []
    for step, inference in enumerate([True, False, True, False]):
        with torch.inference_mode(inference):
            result = funcol.all_reduce(torch.full((LENGTH,), float(step)), "sum", [0, 1])
        facts.append((result.unique().tolist(), result.is_inference()))
        del result
    return facts


def test_a_result_inherits_nothing_from_the_last_in_its_memory(run_native):
    expected = [([0], True), ([2], False), ([4], True), ([6], False)]
    assert run_native(2, sums_in_and_out_of_inference_mode) == [expected] * 2
