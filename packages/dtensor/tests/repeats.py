"""Comparing the runs of one call: the first, those that the caches serve, and one with no caches.

A method is planned at its first call, found through the dispatcher at its second, and skips the
dispatcher only at its third.
"""

import contextlib

import torch
from torch import Tensor

import funcol
from dtensor import DTensor
from dtensor._caches import turned_off

RUNS = 3


def wait_for_all_ranks():
    funcol.all_reduce(torch.zeros(1), "sum", range(funcol.get_world_size())).item()


@contextlib.contextmanager
def caches_off():
    """Simulated ranks share the caches, so none may be in a warm run meanwhile."""
    wait_for_all_ranks()
    with turned_off():
        yield
    wait_for_all_ranks()


def state_of(named, *, values=True):
    """All that this rank can tell of some tensors, errors and Python values, by their names.

    It holds the local tensors themselves, so nothing may write to them afterwards.
    """
    state, storages, local_storages = {}, {}, {}
    with torch.no_grad():
        for name, x in named.items():
            if not isinstance(x, Tensor) or x.layout != torch.strided:
                state[name] = {"type": type(x), "value": None if isinstance(x, Tensor) else repr(x)}
                continue
            local = x.to_local() if isinstance(x, DTensor) else x
            shape, stride, is_inference = x.shape, x.stride(), x.is_inference()
            steps = [step for size, step in zip(shape, stride, strict=True) if size > 1]
            state[name] = {
                "type": type(x),
                "placements": None if local is x else (x.placements, x.split_order),
                "geometry": (shape, stride, x.storage_offset(), x.dtype, x.device),
                "strides": None if 0 in shape else steps,  # Those that say where an element is.
                "requires_grad": x.requires_grad,
                "is_view": x._is_view(),
                "is_inference": is_inference,
                "version": None if is_inference else x._version,
                "is_written": not is_inference and x._version > 0,
                "first alias": storages.setdefault(torch._C._storage_address(x), name),
                "first local alias": local_storages.setdefault(
                    torch._C._storage_address(local), name
                ),
                "local geometry": (local.shape, local.dtype),
                "local tensor": local if values and not local.is_meta else None,
            }
    return state


def difference(got, wanted, only=None):
    """The first way in which two states differ, in words; None if they agree bit for bit."""
    if got.keys() != wanted.keys():
        return f"it has {list(got)}, not {list(wanted)}"
    for name, fields in wanted.items():
        for field in only or fields:
            a, b = got[name].get(field), fields.get(field)
            if not (torch.equal(bits(a), bits(b)) if isinstance(b, Tensor) else a == b):
                return f"the {field} of {name} is {a}, not {b}"
    return None


def difference_from_plain(got, plain, *, aliases=True, writes=True):
    """What can be asked of any call, besides values: of its "operand"s and its "result"s.

    Strides and counts of writes are not among it. PyTorch's kernels for the CPU differ in them
    from its meta kernels and from each other.
    """

    def among(*kinds):
        return [{n: x for n, x in state.items() if n.startswith(kinds)} for state in (got, plain)]

    fields = ["requires_grad", "is_inference"] + ["first alias"] * aliases
    found = difference(*among("operand", "result"), fields)
    return found or (difference(*among("operand"), ["is_written"]) if writes else None)


def bits(tensor):
    flat = tensor.detach().reshape(-1)
    if flat.stride() != (1,) or flat.is_conj() or flat.is_neg():
        flat = flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8)


def later_difference(first, run, others=None, *, uncached=True):
    """How a later run differs from the `first` state that `run` gave, or None.

    `others`, by name, make the call in other words. Every rank makes every run, whatever it finds.
    """
    later = [(f"Run {count}", run()) for count in range(2, RUNS + 1)]
    for name, other in (others or {}).items():
        later += [(f"Run {count} as {name}", other()) for count in range(1, RUNS + 1)]
    if uncached:
        with caches_off():
            later.append(("The run with no caches", run()))
    for title, state in later:
        if found := difference(state, first):
            return f"{title} differs from the first: {found}"
    return None
