"""The pretend GPU objects where CUDA does. Run these under it; they hold on a real GPU too."""

import threading
import warnings

import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return torch.arange(6.0, device="cuda")


@pytest.fixture
def refusing_waits(x):
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


MIXED = {
    "a term": lambda x: x + torch.ones(6),
    "a list": lambda x: torch.cat([x, torch.ones(6)]),
    "an index of the device": lambda x: torch.ones(6)[x.long()],
    "a lookup": lambda x: x.index_select(0, torch.tensor([1])),
    "a written number": lambda x: torch.zeros(()).add_(x.sum()),
    "a generator": lambda x: x.uniform_(generator=torch.Generator()),
    "a norm": lambda x: torch.nn.functional.layer_norm(x, [6], torch.ones(6)),
}


@pytest.mark.parametrize("mix", MIXED.values(), ids=MIXED)
def test_devices_do_not_mix(x, mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(x)


def test_numbers_indices_and_copies_may_come_from_the_host(x):
    assert (x * torch.tensor(2))[torch.tensor([1, 2])].tolist() == [2, 4]
    assert x.copy_(torch.ones(6)).tolist() == [1] * 6


WAITS = {
    "a number": lambda x: x.sum().item(),
    "a branch": lambda x: bool(x.any()),
    "a copy out": lambda x: x.cpu(),
    "a copy in": lambda x: torch.tensor([1, 2], device="cuda"),
    "a mask": lambda x: x[x > 1],
    "an index of the host": lambda x: x[torch.tensor([1, 2])],
    "a size": lambda x: x.nonzero(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_the_host_waits(x, refusing_waits, wait):
    with pytest.raises(RuntimeError, match="called a synchronizing"):
        wait(x)


def test_the_host_does_not_wait(x, refusing_waits):
    x.repeat_interleave(x.long(), output_size=15)[x.long()].masked_fill_(x > 1, 0)
    assert x.to("cpu", non_blocking=True).is_pinned()


def test_a_backward_pass_has_a_thread_of_its_own(x):
    threads = []
    (y := x.requires_grad_() * 2).register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


def test_a_generator_is_a_seed_and_an_offset(x):
    generator = torch.Generator("cuda").manual_seed(5)
    first, second = (x.uniform_(generator=generator).tolist() for _ in range(2))
    assert generator.get_state().view(torch.int64).tolist() == [5, 8]
    generator.set_offset(4)
    assert x.uniform_(generator=generator).tolist() == second != first


def test_a_result_can_grow_and_its_views_follow(x):
    out = x.new_empty(0)
    torch.mul(x, 2, out=out)
    out[1:3].zero_()
    assert (out.tolist(), out.untyped_storage().device) == ([0, 0, 0, 6, 8, 10], x.device)


def test_memory_is_counted_until_it_is_freed(x):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = x.new_ones(2**18) + 1
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    assert torch.cuda.max_memory_allocated() - before == 2 * kept.nbytes
