"""Bad input gets an error that names the cause and the fix, on every rank."""

import pytest
import torch

import funcol
from funcol import all_gather_tensor as gather
from funcol import all_reduce, all_to_all_single, broadcast
from funcol import reduce_scatter_tensor as scatter

G = (0, 1)
CASES = {
    "reduction": (lambda x: all_reduce(x, "mean", G), ValueError, "'mean' is not a red.*'avg'"),
    "reduction list": (lambda x: all_reduce(x, ["sum"], G), ValueError, "is not a reduction"),
    "integer avg": (lambda x: all_reduce(x.long(), "avg", G), TypeError, "int64. Cast"),
    "float bits": (lambda x: all_reduce(x, "bor", G), TypeError, "float32. View"),
    "no tensor": (lambda x: all_reduce(1.0, "sum", G), TypeError, "not float. Wrap"),
    "sparse": (lambda x: all_reduce(x.to_sparse(), "sum", G), TypeError, "to_dense"),
    "gather dim": (lambda x: gather(x, 2, G), IndexError, "gather_dim=2 .* from -2 to 1"),
    "float dim": (lambda x: gather(x, 0.0, G), TypeError, "gather_dim=0.0 is not an integer"),
    "float sizes": (lambda x: gather(x, 0, G, sizes=[3.0, 3]), TypeError, "one integer for each"),
    "scatter dim": (lambda x: scatter(x, "sum", -3, G), IndexError, "scatter_dim=-3"),
    "scalar": (lambda x: scatter(x.sum(), "sum", 0, G), IndexError, "0-dimensional.*unsqueeze"),
    "few sizes": (lambda x: gather(x, 0, G, sizes=[3]), ValueError, "one length.*for each rank"),
    "negative": (lambda x: scatter(x, "sum", 0, G, sizes=[4, -1]), ValueError, "zero or more"),
    "total": (lambda x: scatter(x, "sum", 0, G, sizes=[1, 1]), ValueError, "add up to 3"),
    "odd rows": (lambda x: all_to_all_single(x, None, None, G), ValueError, "3 rows do not split"),
    "source": (lambda x: broadcast(x, 2, G), ValueError, "src=2 .* from 0 to 1"),
    "no group": (lambda x: all_reduce(x, "sum", None), TypeError, "None is not a group. Pass"),
    "far rank": (lambda x: all_reduce(x, "sum", (0, 1, 2)), ValueError, "ranks from 0 to 1"),
    "twice": (lambda x: all_reduce(x, "sum", (0, 1, 1)), ValueError, "at most once"),
    "outsider": (lambda x: all_reduce(x, "sum", [1 - funcol.get_rank()]), ValueError, "not in"),
    "name": (lambda x: all_reduce(x, "sum", "absent"), ValueError, "named 'absent'"),
    "spelling": (lambda x: all_reduce(x, "sum", "ranks:0-1"), ValueError, 'as in "ranks:2,0"'),
}


def refuse(case, requires_grad):
    call, error, pattern = CASES[case]
    with pytest.raises(error, match=pattern):
        call(torch.ones(3, 2, requires_grad=requires_grad))
    return all_reduce(torch.tensor(1), "sum", G).item()


@pytest.mark.parametrize("requires_grad", [False, True], ids=["shortcut", "operator"])
@pytest.mark.parametrize("case", CASES)
def test_every_rank_raises_and_the_group_still_works(run, case, requires_grad):
    assert run(2, refuse, case, requires_grad) == [2, 2]


@pytest.mark.parametrize("call", [funcol.get_rank, lambda: all_reduce(torch.ones(1), "sum", G)])
def test_no_process_group(call):
    assert not funcol.is_initialized()
    with pytest.raises(funcol.NotInitializedError, match=r"no process group.*spawn.*torchrun"):
        call()
