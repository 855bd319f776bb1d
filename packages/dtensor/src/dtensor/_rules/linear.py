"""A linear layer's product, and the two that give its gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dtensor._planning.declaring import rule
from dtensor._planning.signature import SEPARATE
from dtensor._rules import products
from dtensor._rules.library import define

aten = torch.ops.aten

_Product = Callable[[Tensor, Tensor], Tensor]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def input_gradient(grad: Tensor, weight: Tensor, mm: _Product = torch.mm) -> Tensor:
    return mm(_rows(grad), weight).view(*grad.shape[:-1], weight.shape[1])


def weight_gradient(grad: Tensor, tensor: Tensor, mm: _Product = torch.mm) -> Tensor:
    return mm(_rows(grad).t(), _rows(tensor))


INPUT_GRADIENT = define("linear_input_gradient(Tensor grad, Tensor weight)", input_gradient)
WEIGHT_GRADIENT = define("linear_weight_gradient(Tensor grad, Tensor input)", weight_gradient)

_OWN = {f: functools.partial(f, mm=products.mm) for f in (input_gradient, weight_gradient)}


def _of_input(grad: Tensor, weight: Tensor) -> Any:
    suits = products.suit(grad, math.prod(grad.shape[:-1]), *weight.shape)
    return _OWN[input_gradient] if suits else input_gradient


def _of_weight(grad: Tensor, tensor: Tensor) -> Any:
    *leading, width = grad.shape
    suits = products.suit(grad, width, math.prod(leading), tensor.shape[-1])
    return _OWN[weight_gradient] if suits else weight_gradient


def _of_output(tensor: Tensor, weight: Tensor, *_: Any) -> Any:
    suits = products.suit(tensor, math.prod(tensor.shape[:-1]), *weight.shape[::-1])
    return products.linear if suits else torch.nn.functional.linear


_PRODUCT = {"linear": SEPARATE, "needs_one_dtype": True, "accumulates": (torch.float16,)}
rule(aten.linear.default, "... k, n k, n -> ... n", added="bias", kernel=_of_output, **_PRODUCT)
rule(INPUT_GRADIENT, "... n, n k -> ... k", kernel=_of_input, **_PRODUCT)
rule(WEIGHT_GRADIENT, "... n, ... k -> n k", kernel=_of_weight, **_PRODUCT)
