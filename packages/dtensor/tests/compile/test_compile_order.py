"""The collectives behind DTensor operators stay in step where the ranks' graphs differ."""

import torch
from compiling import compilers
from oracle import device_type, here
from torch.utils.checkpoint import checkpoint

import funcol
from dtensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh


def program(x, y, w, logs):
    def block(x, y):
        tripled = x.detach() * 3
        whole = tripled.full_tensor() if isinstance(x, DTensor) else tripled
        # Only the first rank holds a row of `w`, so only its graph needs these sums again.
        return w * x.sum(0).sin() + w * y.sum(0).cos(), whole if logs else None

    return checkpoint(block, x, y, use_reentrant=False)


def stays_in_step(compiler):
    mesh, logs = init_device_mesh(device_type(), (2,)), funcol.get_rank() == 0
    plain = [here(torch.randn(rows, 3)) for rows in (4, 4, 1)]
    placed = [distribute_tensor(t, mesh, [Shard(0)]).requires_grad_() for t in plain]
    options = {"cpp.vec_isa_ok": False} if compiler == "inductor" else None
    compiled = torch.compile(program, backend=compiler, fullgraph=True, options=options)
    got, logged = compiled(*placed, logs)
    expected, to_log = program(*(t.requires_grad_() for t in plain), logs)
    got = got.redistribute(mesh, [Replicate()]).to_local()
    for result in (got, expected):
        result.square().sum().backward()
    torch.testing.assert_close((got, logged), (expected, to_log))
    torch.testing.assert_close([t.grad.full_tensor() for t in placed], [t.grad for t in plain])


@compilers("eager", "inductor", cuda=["inductor"])
def test_an_empty_shard_and_a_result_that_one_rank_logs(on_ranks, compiler, backend):
    on_ranks(stays_in_step, compiler, backend=backend)
