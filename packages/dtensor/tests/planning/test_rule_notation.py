"""Users' rules, on operators of their own."""

import itertools

import pytest
import torch
from oracle import S0, S1, P, R, check, check_all, on_mesh, place, sample

from dtensor import JOINT, SEPARATE, Partial, Shard, ShardingError, Signature, rule

_numbers = itertools.count()


def operator(fn, schema):
    """A new operator, so that no test sees another's rule."""
    op = torch.library.custom_op(
        f"notation::op{next(_numbers)}", fn, mutates_args=(), schema=schema
    )
    op.register_fake(fn)
    return op


def unary(fn):
    return operator(fn, "(Tensor x) -> Tensor")


def affine():
    return operator(
        lambda x, w, b=None: x @ w if b is None else x @ w + b,
        "(Tensor x, Tensor w, Tensor? b=None) -> Tensor",
    )


def free(op, *tensors, placements):
    return check(op, *tensors, placements=placements, strict=True, grad=False)


def test_a_rule_replaces_the_last_resort_even_after_a_call():
    op, x = unary(lambda x: x.cumsum(-1)), sample(3, 4)
    assert check(op, x, placements=[S0], grad=False) == (R,)
    rule(op, "... _ -> ... _")
    assert free(op, x, placements=[S0]) == (S0,)
    check_all(op, sample(2, 3, 4), mesh_shape=(2, 2), grad=False, limit=20)


def test_a_product_with_a_bias():
    op, tensors = affine(), (sample(3, 4), sample(4, 5), sample(5))
    rule(op, "m k, k n, n -> m n", linear=SEPARATE, added="b")
    assert free(op, *tensors, placements=[S1, S0, R]) == (P,)
    assert free(op, *tensors, placements=[R, P, R]) == (P,)
    assert free(op, *tensors[:2], placements=[R, S1]) == (S1,)
    check_all(op, *tensors, mesh_shape=(2, 2), grad=False, limit=30)


def test_a_sum_is_linear_in_all_operands_together():
    op = operator(lambda x, y: 2 * x - y, "(Tensor x, Tensor y) -> Tensor")
    rule(op, "..., ... -> ...", linear=JOINT)
    assert free(op, sample(3, 2), sample(2), placements=[P, R]) == (P,)
    check_all(op, sample(3, 2), sample(2), reductions=("sum", "max"), grad=False)


def test_compound_factors_and_other_reductions():
    op = unary(lambda x: x.view(-1, 3).amax(1))
    rule(op, "(g r) -> g", sizes={"r": 3}, whole="r")
    assert free(op, sample(15), placements=[Shard(0, unit=3)]) == (S0,)
    check_all(op, sample(12), grad=False)
    op = unary(lambda x: x.amax(1))
    rule(op, "m n -> m", reduce="max")
    assert free(op, sample(3, 1), placements=[S0]) == (S0,)
    assert free(op, sample(3, 5), placements=[S1]) == (Partial("max"),)


def test_a_rule_may_depend_on_the_arguments():
    op = operator(lambda x, dim: x.cumsum(dim), "(Tensor x, int dim) -> Tensor")

    @rule(op)
    def _(call):
        dims = [None if dim == call.dim() else dim for dim in range(call["x"].ndim)]
        return Signature([dims], [dims])

    assert free(lambda x: op(x, -1), sample(3, 4), placements=[S0]) == (S0,)
    check_all(lambda x: op(x, 0), sample(3, 4), grad=False)


def test_a_local_function_knows_its_positions_and_may_communicate():
    def local(share, x):
        weighted = x * share.indices("n", x.device)
        return weighted - share.all_reduce(x.sum(), "sum", "n") / share.size("n")

    op = unary(lambda x: x * torch.arange(len(x), device=x.device) - x.mean())
    rule(op, "n -> n", local=local, when="n", communicates=True)
    check_all(op, sample(6), mesh_shape=(2, 2), grad=False)
    with pytest.raises(ShardingError, match="combines values across a sharded dimension"):
        free(op, sample(6), placements=[S0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("m k, k n", {}, "needs one '->'"),
        ("m k -> m -> k", {}, "needs one '->'"),
        ("m (k, k n -> m n", {}, r"Cannot read the dimensions 'm \(k'"),
        ("... k ..., k -> k", {}, "at most one '...'"),
        ("m*k, k n -> m n", {}, "Cannot read"),
        ("m k, k n, n, n -> m n", {}, "4 operands.*x, w, b"),
        ("m k, k n, n -> m n", {"added": "bias"}, "added='bias'.*x, w, b"),
        ("m k, k n, n -> m n", {"linear": "x weight"}, "linear='weight'.*x, w, b"),
        ("m k, k n, n -> m n", {"anchor": "input"}, "anchor='input'.*x, w, b"),
        ("m k, k n, n -> m n", {"whole": "j"}, "whole='j'.*k, m, n"),
        ("m k, k n, n -> m n", {"reduce": "mean"}, "reduce='mean'.*sum, avg"),
        (None, {"linear": JOINT}, "no signature"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(text, options, message):
    with pytest.raises(ShardingError, match=message):
        rule(affine(), text, **options)


def test_only_operators_have_rules():
    with pytest.raises(ShardingError, match=r"not an operator.*torch\.ops"):
        rule(torch.mm, "m k, k n -> m n")


def test_a_rule_that_does_not_fit_raises_on_every_rank():
    short, wrong = affine(), unary(lambda x: x.new_ones(4))
    rule(short, "m k -> m k")
    rule(wrong, "n -> n")

    def rank(mesh):
        x = place(sample(4, 4), mesh, S0)
        with pytest.raises(ShardingError, match="an entry for each of x, w"):
            short(x, x)
        with pytest.raises(ShardingError, match=r"is wrong.*should have shape \[2\]"):
            wrong(x[:, 0])

    on_mesh(rank)
