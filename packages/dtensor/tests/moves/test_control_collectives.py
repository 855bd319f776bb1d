"""The hidden messages by which ranks agree, and what tells a real call from a traced one."""

import pytest
import torch
from oracle import collectives, on_mesh
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import dtensor
import dtensor.checkpoint
from dtensor._moves.agreement import _CLASSES
from dtensor._moves.control import Control
from dtensor._moves.runs import Run, run_of
from dtensor.debug import CommDebugMode, explain
from proxy_trace import TraceError, make_fx


@pytest.mark.parametrize("kind", _CLASSES)
def test_all_ranks_learn_the_first_error(kind):
    def rank(mesh):
        control, own = Control("test", mesh.ranks, "cpu"), mesh.get_rank()
        with dtensor.strict():
            assert collectives(lambda: control.failure(None)) == (None, {})
        assert control.failure((kind, "é" * own) if own else None) == (kind, "é", 1, False)
        assert control.failure((kind, "")) == (kind, "", 0, True)

    on_mesh(rank, (3,))


def test_explain_hears_of_a_checkpoints_messages(tmp_path):
    def rank(mesh):
        state = {"x": dtensor.ones(4, device_mesh=mesh, placements=[dtensor.Shard(0)])}
        report = explain(lambda: dtensor.checkpoint.save(state, tmp_path))
        return {collective.upkeep for collective in report.collectives}

    assert on_mesh(rank) == [{"checkpointing"}] * 2


def test_a_trace_does_not_keep_the_other_ranks_shapes():
    def rank(mesh):
        def mean(local):
            whole = dtensor.DTensor.from_local(local, mesh, [dtensor.Shard(0)], run_check=True)
            return whole.mean().full_tensor()

        with pytest.raises(TraceError, match="tolist"):
            make_fx(mean)(torch.ones(3 - mesh.get_rank()))

    on_mesh(rank)


def test_how_a_call_runs():
    x = torch.ones(2)
    assert (run_of(x), run_of(x.to("meta"))) == (Run.REAL, Run.META)
    with CommDebugMode():
        assert run_of(x) is Run.REAL
    with FlopCounterMode(display=False):
        assert run_of(x) is Run.RECORDED
    with FakeTensorMode():
        assert run_of(x) is run_of(fake := torch.ones(2)) is Run.TRACED
    assert run_of(fake) is Run.TRACED
    assert explain(run_of, x).output is Run.PREDICTED
