"""A case is a sample, a way to call the operator, and a place for each tensor."""

import operator
import random
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from repeats import state_of
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from conformance import placing
from conformance.devices import generator_state, seed_generators
from conformance.operators import OPERATORS, seed_of
from dtensor import DTensor

_WIDER = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}


class Operand(NamedTuple):
    values: Tensor
    shape: torch.Size
    """What `values` is expanded to."""
    requires_grad: bool
    arrangement: Any = None
    """None leaves it a plain tensor."""


@dataclass
class Outcome:
    """What a case gave. Each list is flat, and may hold Python values."""

    results: list = field(default_factory=list)
    operands: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    generator: Tensor | None = None
    drew: bool = False
    error: Exception | None = None

    def state(self, values):
        """What `repeats` compares. Operands come first, so that an alias is named after one."""
        if self.error is not None:
            return state_of({"the error": self.error})
        named = {"the generator": self.generator}
        for kind in ("operands", "results", "gradients"):
            named |= {f"{kind}[{i}]": x for i, x in enumerate(getattr(self, kind))}
        return state_of(named, values=values)


@dataclass(frozen=True)
class Case:
    name: str
    label: str
    leaves: list
    """The arguments, flattened, with an `Operand` for each dense tensor."""
    structure: Any
    before_backward: Any
    device: str
    variant: str = "call"
    """One of call, gradient, in-place, in-place-gradient and out."""
    mesh_shape: tuple = (2,)
    uncached: bool = False
    """Whether it is also run with the caches off."""

    @classmethod
    def of(cls, name, label, sample, device):
        arguments = ((sample.input, *sample.args), dict(sample.kwargs))
        # A size would come back as a tuple, which some operators treat differently.
        leaves, structure = tree_flatten(arguments, is_leaf=lambda x: isinstance(x, torch.Size))
        known = {id(leaf): as_operand(leaf, device) for leaf in leaves}
        leaves = [known[id(leaf)] for leaf in leaves]
        return cls(name, label, leaves, structure, sample.output_process_fn_grad, device)

    @property
    def operands(self):
        """Each operand once, though it may be passed twice."""
        return list({id(x): x for x in self.leaves if isinstance(x, Operand)}.values())

    @property
    def is_in_place(self):
        return self.variant.startswith("in-place")

    def with_operands(self, operands, **changes):
        new = dict(zip(map(id, self.operands), operands, strict=True))
        return replace(self, leaves=[new.get(id(x), x) for x in self.leaves], **changes)

    def with_outs(self, outs):
        """The call that writes to `outs`, nested as the operator's results are."""
        args, kwargs = tree_unflatten(self.leaves, self.structure)
        leaves, structure = tree_flatten(
            (args, {**kwargs, "out": outs}), is_leaf=lambda x: isinstance(x, Operand | torch.Size)
        )
        return replace(self, leaves=leaves, structure=structure, variant="out")

    def in_double_precision(self):
        def widened(x):
            dtype = x if isinstance(x, torch.dtype) else x.dtype
            wide = torch.float64 if dtype.is_floating_point else _WIDER.get(dtype, dtype)
            return wide if x is dtype else x.to(wide)

        case = self.with_operands([x._replace(values=widened(x.values)) for x in self.operands])
        leaves = [widened(x) if isinstance(x, torch.dtype) else x for x in case.leaves]
        return replace(case, leaves=leaves)

    def __str__(self):
        def shown(x):
            if not isinstance(x, Operand):
                return x
            dtype = str(x.values.dtype).removeprefix("torch.")
            strides = "" if x.values.is_contiguous() else f" strides {x.values.stride()}"
            where = "plain" if x.arrangement is None else list(x.arrangement.placements)
            return f"{dtype}{list(x.shape)}{strides} {where}"

        args, kwargs = tree_unflatten([shown(x) for x in self.leaves], self.structure)
        arguments = " ".join(f"{args} {kwargs or ''}".replace("'", "").replace('"', "").split())
        title = f"{self.name}, {self.label}, {self.variant}, mesh {self.mesh_shape}"
        return f"{title}: {arguments:.500}"


def as_operand(value, device):
    """A tensor on another device, such as a CPU scalar beside CUDA tensors, stays as it is."""
    if (
        not isinstance(value, Tensor)
        or value.layout != torch.strided
        or value.device.type != device
    ):
        return value
    return Operand(placing.without_repeats(value), value.shape, value.requires_grad)


def plain(values, arrangement):
    return placing.copy_of(values)


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def spellings(case):
    """Other ways to write the call, which may skip the dispatcher: a method, and an operator.

    `op_db` has the methods of `Tensor`, which go past those that DTensor has of its own.
    """
    op = OPERATORS[case.name]
    if case.variant == "out":
        return []
    if op.name == "__getitem__":
        return [operator.getitem]
    name = op.name + "_" * case.is_in_place
    symbol = op.inplace_operator_variant if case.is_in_place else op.operator_variant
    if symbol in _COMPARISONS and getattr(case.leaves[0], "arrangement", None) is None:
        symbol = None  # Python turns `plain < subclass` round, which is another call.
    is_own = getattr(DTensor, name, None) is not getattr(Tensor, name, None)
    return [_method(name)] * is_own + [symbol] * (symbol is not None)


def _method(name):
    def method(tensor, *args, **kwargs):
        return getattr(tensor, name)(*args, **kwargs)

    return method


def run(case, place=plain, watch=None, function=None):
    """Run `case` on the tensors that `place` makes, with the call itself under `watch`.

    `function` is one of its `spellings`.
    """
    op, outcome = OPERATORS[case.name], Outcome()
    function = function or (op.inplace_variant if case.is_in_place else op.op)
    tracks = case.variant.endswith("gradient")
    roots, made = [], {}
    for operand in case.operands:
        root = place(operand.values, operand.arrangement)
        roots.append(root.requires_grad_(tracks and operand.requires_grad))
        made[id(operand)] = root if root.shape == operand.shape else root.expand(operand.shape)
    args, kwargs = tree_unflatten([made.get(id(x), x) for x in case.leaves], case.structure)
    seed_generators(case.device, seed_of(case.name, case.label))
    before = generator_state(case.device)
    try:
        with torch.set_grad_enabled(tracks):
            if case.is_in_place and args[0].requires_grad:
                args = (args[0].clone(), *args[1:])  # Autograd refuses a write to a leaf.
            result = watch(function, args, kwargs) if watch else function(*args, **kwargs)
        outcome.generator = generator_state(case.device)
        outcome.drew = not torch.equal(before, outcome.generator)
        outcome.results, outcome.operands = tree_leaves(result), roots
        if case.is_in_place:
            outcome.results += [args[0], result is args[0]]
        if tracks:
            outcome.gradients = _gradients(case, result, roots, place)
    except Exception as error:
        outcome.error = error
    return outcome


def _gradients(case, result, roots, place):
    """For random gradients of the results, which lie anywhere."""
    outputs = tree_leaves(case.before_backward(result) if case.variant == "gradient" else result)
    outputs = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad]
    leaves = [root for root in roots if root.requires_grad]
    if not outputs or not leaves:
        return []
    seed = seed_of(case.name, case.label, case.mesh_shape)
    rng, generator, weights = random.Random(seed), torch.Generator().manual_seed(seed), []
    for output in outputs:
        wide = torch.complex64 if output.is_complex() else torch.float32
        weight = torch.randn(output.shape, dtype=wide, generator=generator).to(output.dtype)
        arrangement = placing.any_arrangement(weight, case.mesh_shape, rng)
        weight = weight.to(output.device)
        weights.append(place(weight, None if type(output) is Tensor else arrangement))
    torch.autograd.backward(outputs, weights)
    return [leaf.grad for leaf in leaves]
