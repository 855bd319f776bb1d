"""A fully sharded parameter that is read outside its unit's call, beside each rank's own batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiling import compilers
from oracle import S0, assert_same, collectives, on_mesh, place, whole
from own_batches import MESHES, Block, Model, batch_of, gradients, shard, train_alike
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtensor
from dtensor import DTensor, ShardingError
from dtensor.parallel import MixedPrecisionPolicy, fully_shard


class ChunkedLoss(torch.autograd.Function):
    """Cross-entropy that never holds all logits, and finds its gradients on the way forward."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        of_hidden, of_weight, loss = torch.zeros_like(hidden), torch.zeros_like(weight), 0
        for rows in (slice(None, 2), slice(2, None)):
            logits = hidden[rows] @ weight.t()
            loss = loss + F.cross_entropy(logits, labels[rows], reduction="sum")
            errors = logits.softmax(-1) - F.one_hot(labels[rows], len(weight))
            of_hidden[rows] = errors @ weight
            of_weight += errors.t() @ hidden[rows]
        ctx.save_for_backward(of_hidden, of_weight)
        return loss

    @staticmethod
    def backward(ctx, grad):
        return *(grad * saved for saved in ctx.saved_tensors), None


def fused(model, ids, index=None):
    return F.cross_entropy(F.linear(model(ids), model.head.weight, model.head.bias), ids)


def after_unshard(model, ids, index):
    hidden = model(ids)
    getattr(model, "unshard", lambda: None)()
    return F.cross_entropy(F.linear(hidden, model.head.weight), ids)


def written_in_place(model, ids, index):
    hidden = model(ids).clone()
    hidden *= model.blocks[0].down.bias
    return hidden.square().mean()


def recomputed(reentrant):
    def loss(model, ids, index):
        def tail(hidden):
            return F.cross_entropy(F.linear(hidden, model.head.weight), ids)

        return checkpoint(tail, model(ids), use_reentrant=reentrant)

    return loss


LOSSES = {
    "linear": fused,
    "after unshard": after_unshard,
    "transposed": lambda m, ids, _: (m(ids) @ m.head.weight.T).square().mean(),
    "derived": lambda m, ids, _: F.linear(m(ids), F.normalize(m.head.weight) * 2).exp().mean(),
    "joined": lambda m, ids, _: (m(ids) @ torch.cat([m.head.weight, m.embed.weight]).T).std(),
    "of a block": lambda m, ids, _: (m(ids) * m.blocks[1].down.bias).square().mean(),
    "looked up": lambda m, ids, _: (m(ids) * F.embedding(ids, m.embed.weight)).mean(),
    "indexed": lambda m, ids, _: m.blocks(m.embed.weight[ids]).square().mean(),
    "gathered": lambda m, ids, _: F.linear(m(ids), whole(m.head.weight)).square().mean(),
    "penalty": lambda m, ids, _: fused(m, ids) + sum(p.square().sum() for p in m.parameters()),
    "weighted": lambda m, ids, i: (m.embed.weight[ids].exp().sum() + m.embed.weight.sum()) * i,
    "chunked": lambda m, ids, i: ChunkedLoss.apply(m(ids), m.head.weight, ids) / (1 + i),
    "forward": lambda m, ids, _: F.cross_entropy(m.head.forward(m.forward(ids)), ids),
    "forward of a layer": lambda m, ids, _: m.blocks[0].forward(m.embed.forward(ids)).std(),
    "selected": lambda m, ids, index: (m(ids) * m.head.weight[index]).square().mean(),
    "sliced": lambda m, ids, _: (m(ids) + m.blocks[0].up.weight[: len(ids)]).square().mean(),
    "expanded": lambda m, ids, _: (m(ids) * m.blocks[0].down.bias.expand(len(ids), 4)).std(),
    "divided": lambda m, ids, _: fused(m, ids) + m.head.weight.square().sum() / len(ids),
    "into a unit": lambda m, ids, _: m.blocks(m.embed.weight * 2)[ids].square().mean(),
    "in place": written_in_place,
    "reentrant": recomputed(True),
    "recomputed": recomputed(False),
}


@pytest.mark.parametrize("mesh", ["2", "tp"])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.sampled
def test_any_use_gives_the_mean_gradient(loss, mesh):
    train_alike(Model(), LOSSES[loss], mesh)


@pytest.mark.parametrize("mesh", MESHES)
def test_a_tied_weight_gets_the_gradients_of_both_uses(mesh):
    model = Model()
    model.head.weight = model.embed.weight
    train_alike(model, fused, mesh)


def test_equal_activations_keep_their_own_gradients():
    """A layer that starts at zero gives all ranks the same values, from different inputs."""
    model = Model(Block(), nn.Linear(4, 4))
    nn.init.zeros_(model.blocks[1].weight)

    def loss(model, ids, index):
        return fused(model, ids[:3])

    train_alike(model, loss)


def test_a_parent_reads_the_parameter_of_a_unit_inside_it():
    class Reading(Model):
        def forward(self, ids):
            return F.linear(super().forward(ids), self.blocks[0].up.weight)

    train_alike(Reading(), lambda model, ids, _: model(ids).square().mean(), "3")


@pytest.mark.parametrize("mesh", ["2", "tp"])
def test_a_parameter_is_passed_to_a_unit_beside_the_batch(mesh):
    class Decoder(Block):
        def forward(self, x, table):
            return super().forward(x) @ table.T

    def loss(model, ids, index):
        return F.cross_entropy(model.blocks[0](model.embed(ids), model.embed.weight), ids)

    train_alike(Model(Decoder()), loss, mesh)


def test_a_global_batch_stays_one_after_it_has_met_a_parameter():
    class Shifting(Model):
        def forward(self, ids):
            return self.blocks(self.embed(ids) + self.blocks[0].down.bias)

    model, ids = Shifting(), batch_of(1)

    def rank(mesh):
        output = shard(copy.deepcopy(model), mesh)(place(ids, mesh, S0))
        assert output.placements == (S0,)
        assert_same(output, model(ids))

    on_mesh(rank, *MESHES["2"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_with_a_reference_that_was_taken_before(mode):
    model = Model().requires_grad_(mode is not torch.enable_grad)
    long = [torch.zeros(3000, dtype=torch.long) for _ in range(2)]
    long[1][1001] = 1  # One token in which the batches differ.

    def rank(mesh):
        own, index = shard(copy.deepcopy(model), mesh), mesh.get_rank()
        weight = own.head.weight.detach().double()
        for ids in (batch_of(0), batch_of(index), batch_of(0), long[index], batch_of(index)):
            with mode():
                expected = model(ids).double() @ model.head.weight.double().T
                assert_same(own(ids).double() @ weight.T, expected)
                assert_same(own.embed.weight[ids], model.embed.weight[ids])

    on_mesh(rank, *MESHES["2"])


def test_autocast():
    model = Model()

    def loss(model, index):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(model.embed(batch_of(index)), model.head.weight).float().sum()

    reference = copy.deepcopy(model)
    ((loss(reference, 0) + loss(reference, 1)) / 2).backward()

    def rank(mesh):
        own = shard(copy.deepcopy(model), mesh)
        loss(own, mesh.get_rank()).backward()
        assert_same(gradients(own), gradients(reference))

    on_mesh(rank, *MESHES["2"])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loss", ["linear", "transposed"])
def test_mixed_precision(loss, ranks):
    model = Model()
    references = [copy.deepcopy(model).bfloat16() for _ in range(ranks)]
    losses = [LOSSES[loss](each, batch_of(i), i) for i, each in enumerate(references)]
    sum(losses).backward()
    terms = {name: [gradients(each)[name] for each in references] for name in gradients(model)}
    means = {
        n: None if g[0] is None else sum(t.float() for t in g) / ranks for n, g in terms.items()
    }

    def rank(mesh):
        policy, index = MixedPrecisionPolicy(torch.bfloat16, torch.float32), mesh.get_rank()
        own = shard(copy.deepcopy(model), mesh, mp_policy=policy)
        found = LOSSES[loss](own, batch_of(index), index)
        found.backward()
        assert_same([found, gradients(own)], [losses[index], means])

    on_mesh(rank, (ranks,), ["dp"])


def test_the_divide_factor_applies_to_both_uses():
    model = Model().double()
    model.head.weight = model.embed.weight
    reference = copy.deepcopy(model)
    ((fused(reference, batch_of(0)) + fused(reference, batch_of(1))) / 8).backward()

    def rank(mesh):
        own = fully_shard(copy.deepcopy(model), mesh=mesh)
        own.set_gradient_divide_factor(8)
        fused(own, batch_of(mesh.get_rank())).backward()
        assert_same(gradients(own), gradients(reference))

    on_mesh(rank)


def test_operands_that_all_ranks_share_leave_a_result_sharded():
    model, mask, ids = Model(), torch.rand(5, 4) > 0.5, batch_of(1)

    def rank(mesh):
        own = shard(copy.deepcopy(model), mesh)
        for _ in range(2):
            masked, counts = collectives(lambda: own.head.weight * mask)
            assert (masked.placements, counts) == ((S0,), {})
            assert_same(masked, model.head.weight * mask)
            logits = F.linear(own(place(ids, mesh, S0)), own.head.weight)
            loss = F.cross_entropy(logits, ids)
            assert isinstance(loss, DTensor)
            assert_same(loss, F.cross_entropy(F.linear(model(ids), model.head.weight), ids))

    on_mesh(rank, *MESHES["2"])


def test_own_values_are_not_written_into_a_global_tensor():
    def rank(mesh):
        total = fully_shard(nn.Linear(4, 4), mesh=mesh).weight.detach().clone()
        for _ in range(2):
            total.add_(torch.ones(4))
            with pytest.raises(ShardingError, match="differ between ranks"):
                total.add_(torch.ones(4) * mesh.get_rank())

    on_mesh(rank)


def _compiled_loss(compiler):
    model, mesh = Model().double(), dtensor.init_device_mesh("cpu", (2,), mesh_dim_names=["dp"])

    def tail(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight * 2), labels)

    own, compiled = shard(copy.deepcopy(model), mesh), torch.compile(tail, backend=compiler)
    for step in range(2):
        for index in range(2):
            ids = batch_of(index, step)
            (tail(model(ids), model.head.weight, ids) / 2).backward()
        ids = batch_of(mesh.get_rank(), step)
        compiled(own(ids), own.head.weight, ids).backward()
        assert_same(gradients(own), gradients(model))


@compilers("aot_eager")
def test_a_compiled_loss(on_ranks, compiler, backend):
    on_ranks(_compiled_loss, compiler, backend=backend)
