"""Seeded random histories of a small model, sharded in each way, against the plain model.

SHARDWISE_EXHAUSTIVE=1 runs many more of them.
"""

import copy
import io
import os
import random

import pytest
import torch
import torch.nn.functional as F
from oracle import S0, assert_same, noting, on_mesh, place, whole
from own_batches import Block, Model, gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtensor.checkpoint
from dtensor.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module

SEEDS = range(150 if os.environ.get("SHARDWISE_EXHAUSTIVE") == "1" else 5)
LENGTH = 14
# The mesh as (dp, tp), and whether each rank passes its own half of the batch.
WAYS = {
    "tensor parallelism": ((1, 2), False),
    "fully_shard, own batches": ((2, 1), True),
    "fully_shard, one batch": ((2, 1), False),
    "both, own batches": ((2, 2), True),
    "both, one batch": ((2, 2), False),
}


class Recomputing(Block):
    """It may checkpoint inside, where it also reads a parameter of its own."""

    reentrant = None

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(4))

    def inner(self, x):
        return Block.forward(self, x * self.gain)

    def forward(self, x):
        if self.reentrant is None or not (x.requires_grad and torch.is_grad_enabled()):
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Run:
    """One rank's model, or with no mesh the plain one. Each event returns what it shows."""

    def __init__(self, model, choices, folder, mesh=None, own=False):
        self.model, self.folder, self.mesh, self.own = model, folder, mesh, own
        self.choose, self.handles, self.saved = random.Random(choices), [], None
        reshards, each = self.choose.choice([None, True, False]), self.choose.random() < 0.7
        if mesh is not None and mesh["tp"].size() > 1:
            plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
            parallelize_module(model, mesh["tp"], plan | {"head": ColwiseParallel()})
        if mesh is not None and mesh["dp"].size() > 1:
            for module in (*model.blocks, model) if each else (model,):
                fully_shard(module, mesh=mesh["dp"], reshard_after_forward=reshards)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        for parameter in model.parameters():  # So that a saved state always has the same keys.
            self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter.data)

    def _parameter(self):
        return self.choose.choice(list(self.model.parameters()))

    def _losses(self):
        """Each sample's loss, of those that this rank has; and all samples'."""
        ids = torch.tensor([[self.choose.randrange(5) for _ in range(3)] for _ in range(4)])
        data = self.mesh["dp"] if self.mesh is not None and self.mesh["dp"].size() > 1 else None
        if data is not None:
            ids = ids.chunk(2)[data.get_local_rank()] if self.own else place(ids, data, S0)
        hidden, head = self.model(ids), self.model.head
        fuses = self.choose.random() < 0.5
        logits = F.linear(hidden, head.weight, head.bias) if fuses else head(hidden)
        losses = F.cross_entropy(logits.transpose(1, 2), ids, reduction="none").mean(1)
        every = whole(losses.detach())
        if self.own:
            every = dtensor.DTensor.from_local(every, data, [S0]).full_tensor()
        return losses, every

    def backward(self):
        losses, every = self._losses()
        if losses.requires_grad:
            losses.mean().backward()
        return every

    def train(self):
        every = self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.choose.random() < 0.5)
        return every

    def accumulate(self):
        syncing = getattr(self.model, "set_requires_gradient_sync", lambda on: None)
        syncing(False)
        first = self.backward()
        syncing(True)
        return first, self.backward()

    def evaluate(self):
        with self.choose.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            self.last = self._losses()  # With gradients on, its graph stays alive.
        return self.last[1]

    def checkpoint_inside(self):
        self.choose.choice(self.model.blocks).reentrant = self.choose.choice([None, True, False])

    def cast(self):
        """There and back, so that the sums which follow keep their precision."""
        self.model.to(self.choose.choice([torch.float64, torch.float32, torch.bfloat16]))
        seen = [parameter.dtype for parameter in self.model.parameters()]
        self.model.to("cpu").double()
        return seen

    def freeze(self):
        self._parameter().requires_grad_(self.choose.random() < 0.3)

    def edit(self):
        parameter, way = self._parameter(), self.choose.randrange(4)
        if way == 0:
            parameter.data.mul_(0.5)
        elif way == 1:
            parameter.data = parameter.data.flip(0).contiguous()
        elif way == 2:
            parameter.data = whole(parameter.data) + 0.125
        else:
            with torch.no_grad():
                parameter[-1] = 0.25

    def edit_while_running(self):
        def clamp(layer, args):
            layer.weight.data.clamp_(-0.375, 0.375)

        self.handles.append(
            self.choose.choice(self.model.blocks).up.register_forward_pre_hook(clamp)
        )

    def hook(self):
        parameter, factor = self._parameter(), self.choose.choice([0.5, -1.0])
        if parameter.requires_grad:
            self.handles.append(parameter.register_hook(lambda grad: (grad * factor).tanh()))

    def hook_a_module(self):
        layer = self.choose.choice([self.model.embed, *self.model.blocks])
        self.handles.append(layer.register_forward_hook(lambda layer, args, out: out * 0.75))

    def unhook(self):
        if self.handles:
            self.handles.pop(self.choose.randrange(len(self.handles))).remove()

    def save(self):
        way = self.choose.choice(["pickle", "whole", "checkpoint"])
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        if way == "checkpoint" and self.mesh is not None:
            dtensor.checkpoint.save(self._tensors(), self.folder)
            self.saved = way
            return
        if way == "whole":
            state = torch.utils._pytree.tree_map_only(torch.Tensor, whole, state)
        torch.save(state, file := io.BytesIO())
        self.saved = file.getvalue()

    def _tensors(self):
        moments = {f"moment {n}": self.optimizer.state[p] for n, p in self.model.named_parameters()}
        return {"model": self.model.state_dict(), **moments}

    def load(self):
        assigns = self.choose.random() < 0.5
        if self.saved == "checkpoint":
            dtensor.checkpoint.load(self._tensors(), self.folder)
        elif self.saved is not None:
            state = torch.load(io.BytesIO(self.saved), weights_only=True)
            # On plain parameters, assigning would drop their ties, hooks and optimizer.
            is_sharded = all(isinstance(p, dtensor.DTensor) for p in self.model.parameters())
            self.model.load_state_dict(state["model"], assign=assigns and is_sharded)
            self.optimizer.load_state_dict(state["optimizer"])
        self.optimizer.zero_grad()

    def history(self):
        for index in range(LENGTH):
            name = "train" if index == LENGTH - 1 else self.choose.choice(EVENTS)
            shown = getattr(self, name)()
            assert self.model.head.weight is self.model.embed.weight
            yield name, (shown, self.model.state_dict(), gradients(self.model))


EVENTS = [
    *("train", "train", "train", "backward", "accumulate", "evaluate", "checkpoint_inside", "cast"),
    *("freeze", "edit", "edit_while_running", "hook", "hook_a_module", "unhook", "save", "load"),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled
def test_a_history_gives_the_plain_models_results(seed, way, tmp_path):
    (shape, own), choices = WAYS[way], f"{way} {seed}"
    model = Model(Recomputing(), Recomputing()).double()
    model.head.weight = model.embed.weight
    plain = Run(copy.deepcopy(model), choices, tmp_path)
    expected = [copy.deepcopy(event) for event in plain.history()]

    def rank(mesh):
        run, past = Run(copy.deepcopy(model), choices, tmp_path / "saved", mesh, own), []
        for (name, state), (_, wanted) in zip(run.history(), expected, strict=True):
            past.append(name)
            with noting(f"After {past}."):
                assert_same(state, wanted)

    on_mesh(rank, shape, ("dp", "tp"))
