"""The two ways in which a mixture calls its experts."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Form(NamedTuple):
    """The positions or keywords of a call's tensors.

    With `weights`, `routing` has the experts' ids for each token. Without, the tokens are sorted
    by expert, and `routing` says how many each expert has.
    """

    tokens: int | str
    routing: int | str
    weights: int | str | None


def form_of(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Form | None:
    """The form of a call of `module`, from shapes and dtypes alone; None if it has neither."""
    names = list(kwargs)
    if len(names) > 1:
        order = list(inspect.signature(type(module).forward).parameters)
        names.sort(key=lambda name: order.index(name) if name in order else len(order))
    given: list[tuple[int | str, Any]] = [*enumerate(args), *((n, kwargs[n]) for n in names)]
    tensors = {place: value for place, value in given if isinstance(value, Tensor)}
    if len(tensors) not in (2, 3):
        return None
    first, *others = tensors
    if (tokens := tensors[first]).ndim != 2 or not tokens.is_floating_point():
        return None
    if len(others) == 1:
        counts = tensors[others[0]]
        fits = any(p.ndim == 3 and counts.shape == p.shape[:1] for p in module.parameters())
        return Form(first, others[0], None) if fits else None
    others.sort(key=lambda place: tensors[place].is_floating_point())
    ids, weights = (tensors[place] for place in others)
    fits = ids.dtype in (torch.int32, torch.int64) and weights.is_floating_point()
    fits = fits and ids.ndim == 2 and ids.shape == weights.shape and ids.shape[0] == tokens.shape[0]
    return Form(first, others[0], others[1]) if fits else None


def ids_of_rows(counts: Tensor, rows: Tensor, length: int) -> Tensor:
    """The experts of some of `length` sorted rows. Padding gets their number, and all get -1 if
    the counts are impossible.
    """
    stops = counts.long().cumsum(0)
    is_sound = ((counts >= 0) & (counts == counts.long())).all() & (stops[-1] <= length)
    return torch.where(is_sound, torch.searchsorted(stops, rows, right=True), -1).unsqueeze(1)


def count_ids(ids: Tensor, count: int) -> Tensor:
    """How often each id below `count` occurs. Unlike `bincount`, it has a static shape."""
    flat = ids.reshape(-1).long()
    return flat.new_zeros(count).scatter_add(0, flat, torch.ones_like(flat))
