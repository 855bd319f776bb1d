"""Sparse tensors get an error that says what to do."""

import pytest
import torch
from oracle import S0, R, on_mesh, place

from dtensor import ShardingError

CALLS = {
    "to_sparse": lambda x: x.to_sparse(),
    "operand": lambda x: x + torch.eye(4).to_sparse(),
    "product": lambda x: torch.mm(torch.eye(4).to_sparse(), x),
    "out": lambda x: torch.add(x, x, out=torch.eye(4).to_sparse()),
    "gradient": lambda x: (
        torch.nn.functional.embedding(torch.arange(2), x.requires_grad_(), sparse=True)
        .sum()
        .backward()
    ),
}


@pytest.mark.parametrize("placement", [R, S0])
@pytest.mark.parametrize("name", CALLS)
def test_every_rank_refuses_a_sparse_tensor(name, placement):
    def rank(mesh):
        with pytest.raises(ShardingError, match=r"sparse.*to_dense"):
            CALLS[name](place(torch.ones(4, 4), mesh, placement))

    on_mesh(rank)
