"""Nothing of a vocabulary's size is gathered or made whole: not logits, nor a table's gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import S0, S1, R, assert_same, here, on_every_device, on_mesh, place
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor import DTensor, Shard
from dtensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

pytestmark = on_every_device

CLASSES = 23


class Watch(TorchDispatchMode):
    """The collectives, and the shapes of the local tensors that operators make."""

    only_counts = True

    def __init__(self):
        super().__init__()
        self.sent, self.made = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func.namespace.startswith("funcol") and name != "wait_tensor":
            self.sent.append((name, args[0].numel()))
        if isinstance(result, torch.Tensor) and not result.is_meta and not func.is_view:
            self.made.add(tuple(result.shape))
        return result

    def sent_at_most(self, count):
        return all(name == "all_reduce" and size <= count for name, size in self.sent)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "mesh_shape"),
    [((5,), (2,)), ((), (2,)), ((3, 2), (3,)), ((3, 2, 2), (2,)), ((5,), (2, 2))],
    ids=str,
)
def test_cross_entropy_sends_one_number_a_row(shape, mesh_shape, reduction):
    dim = min(len(shape), 1)
    logits = torch.randn(*shape[:1], CLASSES, *shape[1:], dtype=torch.float64, requires_grad=True)
    labels, weights = torch.randint(CLASSES, shape), torch.rand(CLASSES, dtype=torch.float64)
    logits, labels, weights = map(here, (logits, labels, weights))
    if shape:
        labels[0] = -100
    layout = [S0, Shard(dim)][-len(mesh_shape) :]
    cases = [
        (target, {"weight": weight, "label_smoothing": smoothing, "reduction": reduction})
        for target in (labels, logits.detach().cos().softmax(dim))
        for weight in (None, weights)
        for smoothing in (0.0, 0.1)
    ]

    def rank(mesh):
        for target, options in cases:
            expected = F.cross_entropy(logits, target, **options)
            (grad,) = torch.autograd.grad(expected.square().sum(), logits)
            sharded = place(logits, mesh, layout)
            with Watch() as watch:
                loss = F.cross_entropy(sharded, target, **options)
                loss.square().sum().backward()
            assert watch.sent_at_most(labels.numel()), (options, target.shape, watch.sent)
            assert sharded.grad.placements == sharded.placements
            assert_same([loss, sharded.grad], [expected, grad])

    on_mesh(rank, mesh_shape)


def test_loss_parallel_changes_nothing():
    logits, labels = here(torch.randn(4, CLASSES)), here(torch.tensor([0, 22, -100, 7]))

    def rank(mesh):
        with loss_parallel():
            loss = F.cross_entropy(place(logits, mesh, S1), labels)
        assert_same(loss, F.cross_entropy(logits, labels))

    on_mesh(rank)


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 3


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2, "scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize(
    ("layer", "style", "mesh_shape"),
    [
        (nn.Embedding, RowwiseParallel(), (1, 2)),
        (Scaled, RowwiseParallel(unit=CLASSES), (1, 2)),
        (nn.Embedding, RowwiseParallel(output_layouts=S1), (1, 3)),
        (nn.Embedding, RowwiseParallel(), (2, 2)),
    ],
)
def test_a_rank_makes_only_its_rows_of_a_tables_gradient(layer, style, mesh_shape, options):
    table, tokens = layer(CLASSES, 4, **options).double(), torch.tensor([[0, 21, 5], [22, 5, 5]])
    table, tokens = here(table), here(tokens)
    plain = copy.deepcopy(table)
    plain(tokens).square().sum().backward()

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(table), mesh["tp"], style)
        loss = sharded(place(tokens, mesh["dp"], S0)).square().sum()
        with Watch() as watch:
            loss.backward()
        assert (CLASSES, 4) not in watch.made or len(sharded.weight.to_local()) == CLASSES
        assert sharded.weight.grad.placements == sharded.weight.placements
        assert_same(sharded.weight.grad, plain.weight.grad)

    on_mesh(rank, mesh_shape, ("dp", "tp"))


def test_a_lookup_can_be_differentiated_twice():
    table, tokens = here(nn.Embedding(5, 2).double()), here(torch.tensor([4, 0, 4]))

    def second(model):
        (grad,) = torch.autograd.grad(model(tokens).pow(3).sum(), model.weight, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model.weight)

    def rank(mesh):
        sharded = parallelize_module(copy.deepcopy(table), mesh, RowwiseParallel())
        assert_same(second(sharded), second(copy.deepcopy(table)))

    on_mesh(rank)


@pytest.mark.parametrize(
    "named", [["transformer.wte", "lm_head"], ["transformer.wte"], ["lm_head"]]
)
def test_a_causal_language_model_with_a_tied_output_layer(named):
    sizes = {"vocab_size": CLASSES, "n_embd": 4, "n_head": 2, "n_layer": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(CLASSES, (2, 5))
    model, tokens = here(model), here(tokens)
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(here(torch.arange(5)) > 3, -100)}
    plain = copy.deepcopy(model)
    (expected := plain(**batch).loss).backward()
    styles = {"transformer.wte": RowwiseParallel(), "lm_head": ColwiseParallel()}

    def rank(mesh):
        sharded = parallelize_module(
            copy.deepcopy(model), mesh, {key: styles[key] for key in named}
        )
        assert sharded.lm_head.weight is sharded.transformer.wte.weight
        with Watch() as watch:
            loss = sharded(**batch).loss
            loss.backward()
        hidden = tokens.numel() * config.n_embd
        assert watch.sent_at_most(hidden)
        assert watch.sent.count(("all_reduce", hidden)) == 2
        assert not any(CLASSES in shape for shape in watch.made)
        assert_same(loss, expected)
        assert_same([p.grad for p in sharded.parameters()], [p.grad for p in plain.parameters()])

    on_mesh(rank)


def test_logits_with_the_classes_last_and_sharded_labels():
    logits, labels = torch.randn(3, 4, CLASSES, requires_grad=True), torch.randint(CLASSES, (3, 4))
    logits, labels = here(logits), here(labels)

    def loss_of(logits, labels):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.1)

    (expected := loss_of(logits, labels)).backward()

    def rank(mesh):
        sharded = place(logits, mesh, [S0, Shard(2)])
        with Watch() as watch:
            (loss := loss_of(sharded, place(labels, mesh, [S0, R]))).backward()
        assert watch.sent_at_most(labels.numel()), watch.sent
        assert_same([loss, sharded.grad], [expected, logits.grad])

    on_mesh(rank, (2, 2))
