"""Messages above 2 GiB. They need much time and memory, so FUNCOL_LARGE_TESTS=1 asks for them."""

import os

import pytest
import torch

import funcol

pytestmark = pytest.mark.skipif(
    not os.environ.get("FUNCOL_LARGE_TESTS"), reason="set FUNCOL_LARGE_TESTS=1"
)

GROUP = (0, 1)
# A prime period, so that an offset which has wrapped around finds other values.
PERIOD = 65_521
HALF = 2**30 // (4 * PERIOD) + 1
ROWS = 2 * HALF


def block(rank):
    return torch.arange(PERIOD, dtype=torch.int32) * (rank + 1)


def send(name):
    rank = funcol.get_rank()
    rows = {"all_gather": HALF, "all_to_all": 1 if rank else ROWS}.get(name, ROWS)
    x = block(rank).repeat(rows, 1)
    if name == "all_reduce":
        result, runs = funcol.all_reduce(x, "sum", GROUP), [(ROWS, block(0) + block(1))]
    elif name == "reduce_scatter":
        result, runs = funcol.reduce_scatter_tensor(x, "max", 0, GROUP), [(HALF, block(1))]
    elif name == "all_to_all":
        sent, received = ([0, ROWS], [0, 1]) if rank == 0 else ([1, 0], [ROWS, 0])
        result = funcol.all_to_all_single(x, received, sent, GROUP)
        runs = [(sum(received), block(1 - rank))]
    elif name == "all_gather":
        result = funcol.all_gather_tensor(x, 0, GROUP)
        runs = [(HALF, block(0)), (HALF, block(1))]
    else:
        result, runs = funcol.broadcast(x, 0, GROUP), [(ROWS, block(0))]
    del x
    pieces = funcol.wait_tensor(result).split([count for count, _ in runs])
    return all(
        torch.equal(piece, row.expand_as(piece))
        for piece, (_, row) in zip(pieces, runs, strict=True)
    )


@pytest.mark.parametrize("backend", ["native", "legacy"])
@pytest.mark.parametrize(
    "name", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
)
def test_a_message_above_2_gib(name, backend):
    assert ROWS * PERIOD * 4 > 2**31
    with funcol.use_backend(backend):
        assert funcol.spawn(send, 2, args=(name,), timeout=240) == [True, True]
