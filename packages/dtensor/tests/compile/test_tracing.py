"""A DTensor function traces to local operators and collectives, and replays on new data."""

import pytest
import torch
from oracle import S0, S1, P, R, assert_same, on_mesh, place, sample

from dtensor import DTensor
from proxy_trace import TraceError, make_fx

pytestmark = pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])


def collectives_in(module):
    """The graph's collectives. It must hold no DTensor, and no other library's operator."""
    names = []
    for node in module.graph.nodes:
        assert not isinstance(node.meta.get("val"), DTensor)
        namespace = getattr(node.target, "namespace", "aten")
        if namespace not in ("aten", "prims"):
            assert namespace in ("funcol_native", "funcol_legacy")
            names.append(node.target.overloadpacket.__name__)
    return [name for name in names if name != "wait_tensor"]


@pytest.mark.parametrize(
    ("placement", "collective"),
    [(S0, "all_gather_into_tensor"), (S1, "all_gather_into_tensor"), (P, "all_reduce")],
)
@pytest.mark.parametrize("shape", [(4, 6), (5, 3)])
def test_full_tensor_of_an_input(mode, shape, placement, collective):
    example, new = sample(*shape), sample(*shape)

    def rank(mesh):
        trace = make_fx(lambda x: x.full_tensor(), tracing_mode=mode)
        module = trace(place(example, mesh, placement))
        assert collectives_in(module) == [collective]
        assert_same(module(place(new, mesh, placement)), new)

    on_mesh(rank)


def test_forward_and_backward_of_a_tensor_parallel_block(mode):
    def step(x, up, down):
        loss = ((x @ up).relu() @ down).square().sum()
        return loss, *torch.autograd.grad(loss, (up, down))

    def draw():
        return sample(3, 4), sample(4, 6).requires_grad_(), sample(6, 4).requires_grad_()

    example, new = draw(), draw()
    expected = step(*new)

    def rank(mesh):
        def placed(tensors):
            return [place(x, mesh, where) for x, where in zip(tensors, (R, S1, S0), strict=True)]

        module = make_fx(step, tracing_mode=mode)(*placed(example))
        assert collectives_in(module)
        product = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)[0]
        assert product.meta["val"].shape == (3, 3)  # Half of the 6 columns.
        results = module(*placed(new))
        assert all(isinstance(result, DTensor) for result in results)
        assert_same(results, expected)

    on_mesh(rank)


def test_dtensors_made_inside_on_two_mesh_dimensions(mode):
    example, new = sample(4, 6), sample(4, 6)

    def rank(mesh):
        def function(local):
            x = DTensor.from_local(local, mesh, [S0, S1])
            return (x - x.mean(0)).redistribute(mesh, [R, S0])

        def local(tensor):
            return place(tensor, mesh, [S0, S1]).to_local()

        module = make_fx(function, tracing_mode=mode)(local(example))
        assert collectives_in(module)
        result = module(local(new))
        assert result.placements == (R, S0)
        assert_same(result, new - new.mean(0))

    on_mesh(rank, (2, 2))


def test_a_write_reaches_the_argument(mode):
    example, new = sample(4, 6), sample(4, 6)

    def function(x):
        x[1:3].mul_(2)

    expected = new.clone()
    function(expected)

    def rank(mesh):
        module = make_fx(function, tracing_mode=mode)(place(example, mesh, S0))
        module(x := place(new, mesh, S0))
        assert_same(x, expected)

    on_mesh(rank)


def test_another_placement_is_refused(mode):
    example = sample(4, 6)

    def rank(mesh):
        module = make_fx(lambda x: x.full_tensor(), tracing_mode=mode)(place(example, mesh, R))
        with pytest.raises(TraceError, match="`x`"):
            module(place(example, mesh, P))  # The local shape is the same.

    on_mesh(rank)
