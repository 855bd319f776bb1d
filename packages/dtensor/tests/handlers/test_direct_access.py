"""What PyTorch does to a tensor's memory with no operator."""

import pytest
import torch
from oracle import S0, P, R, assert_same, check, on_mesh, place, sample
from torch.autograd import forward_ad

import funcol
from dtensor import ShardingError, init_device_mesh
from subclass_core import SubclassError


@pytest.mark.parametrize("placement", [S0, P], ids=str)
def test_python_functions_of_elements(placement):
    def apply(x, y):
        x.mul_(1)  # PyTorch's own versions of these do not count as writes.
        return x.apply_(abs).map_(y, max).map2_(y, y, lambda a, b, c: a * b + c)

    check(apply, sample(3, 2), sample(3, 2), placements=[placement, S0], grad=False)


def test_a_plain_tensor_cannot_take_a_dtensors_memory():
    def run(mesh):
        x, plain = place(sample(4), mesh, S0), torch.nn.Parameter(torch.zeros(4).double())
        for _ in range(2):
            with pytest.raises(SubclassError, match=r"DTensor cannot become the `\.data`"):
                plain.data = x
            with pytest.raises(SubclassError, match="a DTensor has none"):
                plain.detach().set_(x, 0, (4,), (1,))
            assert plain.tolist() == [0] * 4

    on_mesh(run)


def test_formatting_communicates_only_for_a_number_format():
    def run(mesh):
        whole, pending = (place(torch.tensor(1.5), mesh, placement) for placement in (R, P))
        if funcol.get_rank() == 0:
            assert (f"{whole}", f"{pending}") == ("1.5", repr(pending))
        assert f"{pending:.2f}" == "1.50"

    on_mesh(run)


def test_raw_memory_is_the_local_part_or_refused():
    def run(mesh):
        x = place(torch.ones(4, 2), mesh, S0)
        assert x.share_memory_().is_shared()
        assert x.to_local().is_shared()
        with pytest.raises(ShardingError, match="to_local"):
            x.__dlpack__()

    on_mesh(run)


def differentiate_forward(value, tangent):
    mesh = init_device_mesh("cpu", (2,))
    results = []
    for placement in (None, S0):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(place(value, mesh, placement), place(tangent, mesh, placement))
            results.append(forward_ad.unpack_dual((x.t() @ x).sin()).tangent)
    assert_same(results[1], results[0])


def test_forward_mode_derivatives(on_ranks):
    # The dual level belongs to the process, so simulated ranks cannot each enter one.
    on_ranks(differentiate_forward, sample(4, 2), sample(4, 2))
