"""Twenty steps on meshes of every kind of dimension, beside one plain process."""

import functools
import itertools

import pytest
from pretrained import mesh_of, plain, ranks_of, share_held, train
from torch.testing import assert_close

import funcol
from dtensor.huggingface import from_pretrained

KINDS = ("pp", "dp", "ep", "cp", "tp")
STEPS = 20
USUAL = {("llama", "pp", "dp"), ("mixtral", "ep", "cp")}
TRIPLES = ["pp dp tp", "pp ep cp", "dp cp tp", "dp ep tp"]


def cases():
    names = [*itertools.combinations(KINDS, 2), *map(str.split, TRIPLES)]
    for kind, dims in itertools.product(("llama", "mixtral"), names):
        marks = () if (kind, *dims) in USUAL else pytest.mark.exhaustive
        yield pytest.param(kind, dict.fromkeys(dims, 2), marks=marks, id=" ".join([kind, *dims]))


def options_for(kind, has_stages):
    """A pipeline has other random numbers than one process."""
    options = {} if has_stages else {"attention_dropout": 0.1}
    balanced = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
    return options | (balanced if kind == "mixtral" else {})


@functools.cache
def alone(folder, has_stages):
    return train(plain(folder, **options_for(folder.name, has_stages)), None, range(STEPS))


def sharded(folder, sizes):
    mesh = mesh_of(sizes)
    model = from_pretrained(folder, mesh, microbatches=2, **options_for(folder.name, "pp" in sizes))
    return train(model, mesh, range(STEPS)), share_held(model)


@pytest.mark.parametrize(("kind", "sizes"), list(cases()))
def test_twenty_steps_give_the_losses_of_one_process(request, folder_of, kind, sizes):
    folder, ranks = folder_of(kind), ranks_of(sizes)
    expected = alone(folder, "pp" in sizes)
    assert min(norm for _, norm in expected) > 0.5, "every step is to be clipped"
    if "pp" in sizes:
        found = request.getfixturevalue("on_ranks")(sharded, folder, sizes, size=ranks)
    else:
        found = funcol.simulate(sharded, ranks, args=(folder, sizes))
    assert sum(share for _, share in found) < 1.3, "the ranks hold the weights about once"
    assert max(share for _, share in found) < 2 / ranks, "and each has about its share"
    for history, _ in found:
        assert_close([loss for loss, _ in history], [x for x, _ in expected], rtol=0, atol=1e-4)
        assert_close(history, expected, rtol=1e-3, atol=0)
