"""Calling `tensor_parallel_transformation`: in a job or not, saved results, bad arguments."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from exporting import (
    BLOCK,
    MLP,
    QUIET,
    Block,
    collectives_in,
    expected_collectives,
    exported,
    mlp,
    transformed,
)
from torch import nn
from torch.export import Dim

import funcol
from dtensor import ShardingError
from dtensor.export import tensor_parallel_transformation
from dtensor.parallel import ColwiseParallel

pytestmark = QUIET


def test_the_given_program_is_unchanged_and_only_parts_are_kept():
    model, x = mlp(64, 512), torch.randn(2, 64)
    program = exported(model, x, dynamic_shapes=[{0: Dim("rows")}])
    text, weights = str(program), copy.deepcopy(program.state_dict)
    with torch.inference_mode():
        result = tensor_parallel_transformation(program, 3, 4, "cpu", MLP)
    torch.export.save(result, file := io.BytesIO())
    assert len(file.getvalue()) < 0.4 * sum(weight.nbytes for weight in weights.values())
    for weight in result.state_dict.values():
        weight.detach().zero_()
    assert str(program) == text
    torch.testing.assert_close(program.state_dict, weights, rtol=0, atol=0)


def test_inside_a_job_and_decomposed_afterwards():
    model, x = mlp(), torch.randn(5, 6)
    program = exported(model, x)

    def rank():
        result = tensor_parallel_transformation(program, funcol.get_rank(), 2, "cpu", MLP)
        result = result.run_decompositions()
        assert collectives_in(result) == expected_collectives(all_reduce=1)
        return result.module()(x)

    torch.testing.assert_close(funcol.simulate(rank, 2), [model(x)] * 2)


_JOB = """
import sys, torch, funcol

def rank(folder):
    module = torch.export.load(f"{folder}/{funcol.get_rank()}.pt2").module()
    x, expected = torch.load(f"{folder}/case.pt")
    torch.testing.assert_close(module(x), expected)

if __name__ == "__main__":
    funcol.spawn(rank, 2, args=(sys.argv[1],))
"""


@pytest.mark.exhaustive
def test_saved_programs_run_in_new_processes(tmp_path):
    model, x = Block(), torch.randn(3, 5, 8)
    for rank, program in enumerate(transformed(exported(model, x), BLOCK)):
        torch.export.save(program, tmp_path / f"{rank}.pt2")
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    (tmp_path / "job.py").write_text(_JOB)
    subprocess.run([sys.executable, tmp_path / "job.py", tmp_path], check=True, timeout=200)


def test_bad_arguments():
    model = nn.Sequential(mlp(), nn.LayerNorm(6))
    program, good = exported(model, torch.randn(5, 6)), {"0.0": ColwiseParallel}
    sharded = tensor_parallel_transformation(program, 0, 2, "cpu", good)
    for arguments, message in [
        ((program, 2, 2, "cpu", good), "rank 2 is out of range"),
        ((program, -1, 2, "cpu", good), "rank -1 is out of range"),
        ((program, 0, 0, "cpu", good), "1 or more"),
        ((program, 0, 2, "cuda", good), "move_to_device_pass"),
        ((program, 0, 2, "cpu", {"0.7": ColwiseParallel}), "'0.7' matches no module"),
        ((program, 0, 2, "cpu", {"1": ColwiseParallel}), "this is a LayerNorm"),
        ((program, 0, 2, "cpu", {"0.0": "colwise"}), "Give a style"),
        ((model, 0, 2, "cpu", good), "torch.export.export"),
        ((sharded, 0, 2, "cpu", good), "sharded already"),
    ]:
        with pytest.raises(ShardingError, match=message):
            tensor_parallel_transformation(*arguments)
    assert not funcol.is_initialized()


def test_a_pretended_rank_refuses_real_collectives():
    with funcol.pretend(5, 8):
        assert (funcol.get_rank(), funcol.get_world_size()) == (5, 8)
        with pytest.raises(funcol.CollectiveError, match="only pretends"):
            funcol.all_reduce(torch.ones(1), "sum", [4, 5])
