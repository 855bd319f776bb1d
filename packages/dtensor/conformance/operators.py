"""The operators and their samples, and the few whose values are not compared."""

import contextlib
import functools
import importlib
import random
import zlib

import numpy
import torch
from torch.testing._internal import common_methods_invocations as database

from conformance.devices import seed_generators

# Many entries reseed and then restore the generator, which would hide where a call leaves it.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

# Before Python 3.12 a cached property holds one lock for all instances. `linear_cross_entropy`
# communicates inside some, and simulated ranks, being threads, would wait for each other's lock.
with contextlib.suppress(ImportError):
    for owner in vars(importlib.import_module("torch.nn.modules.linear_cross_entropy")).values():
        for member in vars(owner).values() if isinstance(owner, type) else ():
            if isinstance(member, functools.cached_property):
                member.lock = contextlib.nullcontext()

OPERATORS = {op.full_name: op for op in database.op_db}

UNSPECIFIED = dict.fromkeys(
    ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"],
    "returns uninitialised memory, so only shapes and dtypes are compared",
)
GROWING = dict.fromkeys(
    ["resize_", "resize_as_"],
    "where it grows, new elements are uninitialised, so only shapes and dtypes are compared",
)
HIDDEN_VIEWS = dict.fromkeys(
    ["unsafe_chunk", "unsafe_split"],
    "its schema does not say that it returns views, so aliasing is not compared",
)
UNREPEATABLE = dict.fromkeys(
    ["linalg.lstsq", "linalg.lstsq.grad_oriented"],
    "with the driver gelsy, plain tensors get other last bits in each run, so runs are not "
    "compared with each other in their values",
)
UNCOUNTED = dict.fromkeys(
    ["kron"], "PyTorch counts no write to a plain out=, so counts of writes are not compared there"
)
NO_OPERATOR = dict.fromkeys(
    [name for name in OPERATORS if name.startswith("jiterator")],
    "not tried: it launches a CUDA kernel on raw memory, and calls no operator",
)
# These go on to compute with what they drew, so they get the tolerance of any other sum.
COMPUTES_WITH_DRAWS = {
    "nn.functional.multi_head_attention_forward",
    "nn.functional.scaled_dot_product_attention",
    "pca_lowrank",
    "svd_lowrank",
}
# These add a shift to their input. Where that is `Partial`, the shift joins a reordered sum.
SHIFTS_BY_DRAWS = {"nn.functional.alpha_dropout", "nn.functional.feature_alpha_dropout.with_train"}

_FALLBACKS = (torch.float32, torch.complex64, torch.int64)


def seed_of(*parts):
    """A seed that is the same in every process, whichever other cases run."""
    return zlib.crc32(repr(parts).encode())


def dtype_for(op, options):
    """The dtype asked for, or the first of float32 and its stand-ins that `op` has there."""
    supported = op.supported_dtypes(options.device)
    if op.name.startswith("sparse.") and not _has_sparse_tensors(options.device):
        return None
    choices = [options.dtype] if options.dtype else [*_FALLBACKS, *sorted(supported, key=str)]
    return next((dtype for dtype in choices if dtype in supported), None)


@functools.cache
def _has_sparse_tensors(device):
    try:
        return torch.ones(1, device=device).to_sparse().is_sparse
    except NotImplementedError:
        return False


def samples_of(op, dtype, device, seed):
    """The samples of `op`, and those that PyTorch lists as errors."""
    seed = seed_of(op.full_name, seed)
    random.seed(seed)
    numpy.random.seed(seed)
    seed_generators(device, seed)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    differentiable = differentiable and (dtype.is_floating_point or dtype.is_complex)
    samples = list(op.sample_inputs_func(op, device, dtype, differentiable))
    errors = []
    if op.error_inputs_func is not None:
        with contextlib.suppress(NotImplementedError):
            errors = [error.sample_input for error in op.error_inputs_func(op, device)]
    return samples, errors


def has_values(name, operands, results):
    """Whether PyTorch specifies the values of these results."""
    if name in GROWING:
        return results[0].numel() <= operands[0].numel()
    return name not in UNSPECIFIED
