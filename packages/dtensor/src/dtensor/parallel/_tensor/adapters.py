"""PEFT's low-rank adapters follow the style of the layer that they adapt, whichever came first.

Beside a column-parallel layer `lora_B` is column-parallel too, and beside a row-parallel one
`lora_A` is row-parallel. So only tensors of the adapter's rank travel. DoRA's magnitudes lie as a
bias would.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from dtensor._api.modules import shard_assigned_state
from dtensor._api.parameters import inherit
from dtensor._api.replicas import make_alike, plain_tensors
from dtensor._layout.mesh import DeviceMesh
from dtensor._tensor import DTensor
from dtensor.parallel._tensor.forward import LayerForward
from dtensor.parallel._tensor.linear import ColwiseParallel, RowwiseParallel, output_dim

_FOLLOWS = "_follows_style"
_DICTIONARIES = _DOWN, _UP, _MAGNITUDE = "lora_A", "lora_B", "lora_magnitude_vector"


def adapted_layer(module: Any) -> nn.Module | None:
    """The linear layer inside `module`, if that is a layer of PEFT's LoRA."""
    children = vars(module)["_modules"]
    base = children.get("base_layer")
    is_lora = all(isinstance(children.get(name), nn.ModuleDict) for name in (_DOWN, _UP))
    is_linear = is_lora and output_dim(base) is not None and not isinstance(base, nn.Embedding)
    return base if is_linear else None


@contextlib.contextmanager
def bypassing_adapters(model: nn.Module) -> Iterator[None]:
    """Within this, each adapted layer is only the layer inside it."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if (base := adapted_layer(module)) is not None and "forward" not in vars(module):
                vars(module)["forward"] = base.__call__
                stack.callback(vars(module).pop, "forward")
        yield


def follow_styles(model: nn.Module) -> None:
    """Shard the adapters that `model` has, and those that any sharded layer gets later."""
    for module in list(model.modules()):
        _follow(module)
    _watch_registrations()


@functools.cache
def _watch_registrations() -> None:
    def registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None:
            _follow(child)
            if (terms := vars(parent).get(_FOLLOWS)) is not None and isinstance(terms, tuple):
                _place(child, *terms)

    register_module_module_registration_hook(registered)


def _follow(module: nn.Module) -> None:
    if _FOLLOWS in vars(module) or (base := adapted_layer(module)) is None:
        return
    if (styled := LayerForward.of(base)) is None:
        return
    style, mesh = styled.style, styled.mesh
    vars(module)[_FOLLOWS] = True
    module.register_forward_hook(functools.partial(_as_the_base, styled))
    for role in _DICTIONARIES:
        if not isinstance(getattr(module, role, None), nn.ModuleDict):
            setattr(module, role, nn.ModuleDict())  # PEFT would make this one for its first DoRA.
        vars(adapters := getattr(module, role))[_FOLLOWS] = role, style, mesh
        for adapter in adapters.values():
            _place(adapter, role, style, mesh)


def _place(adapter: nn.Module, role: str, style: Any, mesh: DeviceMesh) -> None:
    is_column = isinstance(style, ColwiseParallel)
    before = dict(adapter.named_parameters(recurse=False))
    if "weight" not in before or LayerForward.of(adapter) is not None:
        return
    style = copy.copy(style)
    style.src_data_rank = 0
    if role == _MAGNITUDE:
        if isinstance(weight := before["weight"], DTensor):  # It comes from the sharded weight.
            adapter.weight = nn.Parameter(weight.detach().full_tensor(), weight.requires_grad)
        style._shard(adapter, mesh, {"weight": 0 if is_column else None})
    elif role == (_UP if is_column else _DOWN) and isinstance(adapter, nn.Linear):
        if is_column:
            style.input_layouts = None
        else:
            style.output_layouts, style.use_local_output = RowwiseParallel().output_layouts, True
        style._apply(adapter, mesh)
    else:
        make_alike(plain_tensors(adapter), mesh, 0)
    for name, parameter in adapter.named_parameters(recurse=False):
        if parameter is not before[name]:
            inherit(parameter, before[name])
            shard_assigned_state(adapter)


def _as_the_base(styled: LayerForward, module: nn.Module, args: Any, output: Tensor) -> Any:
    if not isinstance(output, DTensor):
        return None
    return styled.placed(output)
