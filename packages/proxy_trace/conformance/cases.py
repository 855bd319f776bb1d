"""An operator's samples as functions of their tensors, and new tensors to replay them on."""

import random
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

from conformance.devices import generator_state, seed_generators

# Many entries reseed the generator, which would hide a graph that keeps the example's draws.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPERATORS = {op.full_name: op for op in database.op_db}

_FALLBACKS = (torch.float32, torch.complex64, torch.int64)


class Trial(NamedTuple):
    """Arguments that the eager function accepts, and what `observe` saw of that call."""

    tensors: list
    expected: list


class Case(NamedTuple):
    label: str
    device: str
    function: Callable
    example: list
    new_values: Trial
    new_sizes: list[Trial]
    changed: bool
    """The eager result on the new values is not the example's, so stale data would show."""


def cases_of(name, options):
    """The seeded samples of one operator. They do not depend on which other operators run."""
    if name.startswith("jiterator"):  # These launch CUDA kernels on raw memory, with no operator.
        return []
    op, device = OPERATORS[name], options.device
    supported = op.supported_dtypes(device)
    choices = [options.dtype] if options.dtype else [*_FALLBACKS, *sorted(supported, key=str)]
    dtype = next((dtype for dtype in choices if dtype in supported), None)
    if dtype is None or (options.gradients and not _differentiable(op, dtype, device)):
        return []
    seed = zlib.crc32(f"{name} {options.seed}".encode())
    first, second = (_samples(op, dtype, device, options.gradients, seed + i) for i in (0, 1))
    order = random.Random(seed).sample(range(len(first)), len(first))
    # A tensor of one element or none says little about values, and nothing about sizes.
    order.sort(key=lambda i: not any(x.numel() > 1 for x in _tensors(first[i])))
    cases = []
    for index in order:
        function = _function(op, first[index], options.gradients)
        example = _tensors(first[index])
        if (baseline := _trial(function, example, device)) is None:
            continue
        redrawn = _tensors(second[index]) if index < len(second) else []
        trials = (_safe_trial(function, x, device) for x in _new_values(example, redrawn))
        if not _is_safe(function, example, device):
            # The CPU cannot vouch for altered arguments, but a second draw is a sample too.
            trials = [_trial(function, [*_new_values(example, redrawn)][-1], device)]
        new = next(filter(None, trials), baseline)
        resized = (_safe_trial(function, x, device) for x in _new_sizes(new.tensors))
        sizes = list(filter(None, resized)) if "symbolic" in options.modes else []
        results = [trial.expected[: -len(example) - 1] for trial in (new, baseline)]
        changed = difference(*results) is not None
        cases.append(Case(f"sample {index}", device, function, example, new, sizes, changed))
        if len(cases) == options.samples:
            break
    return cases


def observe(function, tensors, device):
    """The results of a call on copies, then those copies, then the random generator's state."""
    tensors = list(map(copy_of, tensors))
    seed_generators(device, 1)
    # This fills uninitialised memory, so that `empty` and its kin need no exception.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        results = pytree.tree_leaves(function(*tensors))
    finally:
        torch.use_deterministic_algorithms(False)
    return [*results, *tensors, generator_state(device)]


def difference(actual, expected):
    """None if two observations agree, else how they differ."""
    if len(actual) != len(expected):
        return f"{len(actual)} values in place of {len(expected)}"
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(wanted, Tensor | numpy.ndarray | float | complex):
            try:
                torch.testing.assert_close(_wide(got), _wide(wanted), equal_nan=True)
            except (AssertionError, TypeError) as error:
                return f"value {index}: {' '.join(str(error).split())}"
        elif type(got) is not type(wanted) or got != wanted:
            return f"value {index}: {got!r} in place of {wanted!r}"
        if isinstance(wanted, Tensor) and got.dtype != wanted.dtype:
            return f"value {index}: {got.dtype} in place of {wanted.dtype}"
    return None


def copy_of(tensor, values=None):
    """A leaf in new memory with the strides and offset of `tensor`, and its values or `values`."""
    source = tensor.detach()
    if source.layout != torch.strided:
        return source.clone().requires_grad_(tensor.requires_grad)
    storage = source.untyped_storage().clone()
    copy = source.new_empty(0).set_(storage, source.storage_offset(), source.shape, source.stride())
    copy = copy.conj() if source.is_conj() else copy
    if values is not None:
        # An expanded dimension has room for one element.
        once = tuple(slice(None) if stride else slice(1) for stride in source.stride())
        copy[once] = values[once]
    return copy.requires_grad_(tensor.requires_grad)


def _wide(value):
    is_complex_half = isinstance(value, Tensor) and value.dtype == torch.complex32
    return value.to(torch.complex64) if is_complex_half else value


def _differentiable(op, dtype, device):
    inexact = dtype.is_floating_point or dtype.is_complex
    return inexact and op.supports_autograd and dtype in op.supported_backward_dtypes(device)


def _samples(op, dtype, device, requires_grad, seed):
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    seed_generators(device, seed)
    samples = op.sample_inputs_func(op, device, dtype, requires_grad)
    return [(sample.input, sample.args, sample.kwargs) for sample in samples]


def _tensors(sample):
    return [leaf for leaf in pytree.tree_leaves(sample) if isinstance(leaf, Tensor)]


def _function(op, sample, gradients):
    leaves, structure = pytree.tree_flatten(sample, is_leaf=lambda x: isinstance(x, torch.Size))

    def function(*tensors):
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        result = op.op(first, *args, **kwargs)
        if not gradients:
            return result
        outputs = [y for y in _tensors(result) if y.requires_grad]
        inputs = [x for x in tensors if x.requires_grad]
        seeds = [y.detach().cos() for y in outputs]
        return result, torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)

    return function


def _trial(function, tensors, device):
    try:
        return Trial(tensors, observe(function, tensors, device))
    except Exception:
        return None


def _safe_trial(function, tensors, device):
    return _trial(function, tensors, device) if _is_safe(function, tensors, device) else None


def _is_safe(function, tensors, device):
    """Whether they may go to `device`. An index out of range raises on the CPU, but ends a GPU."""
    if device == "cpu":
        return True
    copies = [x.detach().cpu().requires_grad_(x.requires_grad) for x in tensors]
    return _trial(function, copies, "cpu") is not None


def _new_values(example, redrawn):
    """Candidates, the most changed first. A second draw keeps to the operator's domain."""
    if [(x.shape, x.dtype) for x in example] != [(x.shape, x.dtype) for x in redrawn]:
        redrawn = example
    pairs = list(zip(example, redrawn, strict=True))
    for dtypes in ("all", "inexact", "none"):
        yield [_renewed(old, new.detach(), dtypes) for old, new in pairs]


def _renewed(old, new, dtypes):
    """`new` in the layout of `old`. If it is a constant of the sample, `dtypes` may alter it."""
    if old.layout != torch.strided:
        return new.requires_grad_(old.requires_grad)
    if dtypes != "none" and torch.equal(_wide(old), _wide(new)):
        if new.is_floating_point() or new.is_complex():
            new = _wide(new) * 0.75 + 0.125
        elif dtypes == "all":
            new = new.flatten().roll(1).view(new.shape)
    return copy_of(old, new)


def _new_sizes(tensors):
    """Equal lengths stay equal, since operators mostly need that."""
    if any(x.layout != torch.strided for x in tensors):
        return
    lengths = [n for x in tensors for n in x.shape if n > 1]
    if not lengths:
        return
    changes = [
        {n: 2 * n for n in lengths},
        {lengths[0]: lengths[0] + 1},
        {lengths[-1]: lengths[-1] - 1},
        {lengths[0]: 1},
    ]
    for change in changes:
        yield [_resized(x, change) for x in tensors]


def _resized(tensor, change):
    values = tensor.detach()
    for dim, length in enumerate(tensor.shape):
        if length in change:
            values = values.index_select(
                dim, torch.arange(change[length], device=tensor.device) % length
            )
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
    resized = torch.empty_permuted(values.shape, order, dtype=values.dtype, device=values.device)
    return resized.copy_(values).requires_grad_(tensor.requires_grad)
