"""The modules of an exported program, rebuilt just far enough for `parallelize_module`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor.parallel import ParallelStyle, parallelize_module


def sharded_outline(program: ExportedProgram, mesh: DeviceMesh, strategies: Any) -> nn.Module:
    """A tree of modules that holds the program's parameters, sharded. It cannot be called."""
    weights = _parameters(program)
    kinds = _kinds(program, weights)
    modules: dict[str, nn.Module] = {}

    def module_at(path: str) -> nn.Module:
        if path not in modules:
            cls = kinds.get(path, nn.Module)
            modules[path] = cls.__new__(cls)
            nn.Module.__init__(modules[path])
            if path:
                parent, _, name = path.rpartition(".")
                module_at(parent)._modules[name] = modules[path]
        return modules[path]

    for path in kinds:
        module_at(path)
    for full_name, weight in weights.items():
        path, _, name = full_name.rpartition(".")
        module_at(path)._parameters[name] = weight
    return parallelize_module(module_at(""), mesh, _instances(strategies), src_data_rank=None)


def calls_of(node: Node) -> dict[str, str]:
    """The paths of the modules that were running `node`, by a key that differs for each call."""
    return {key: path for key, (path, _) in (node.meta.get("nn_module_stack") or {}).items()}


def _instances(strategies: Any) -> Any:
    def instance(style: Any) -> Any:
        return style() if isinstance(style, type) and issubclass(style, ParallelStyle) else style

    plan = strategies if isinstance(strategies, Mapping) else {"": strategies}
    plan = {name: instance(style) for name, style in plan.items()}
    for name, style in plan.items():
        if not isinstance(style, ParallelStyle):
            raise ShardingError(
                f"The strategy for {name!r} is {style!r}. Give a style of dtensor.parallel or its "
                "class, as in {'mlp.up': ColwiseParallel}."
            )
    return plan


def _parameters(program: ExportedProgram) -> dict[str, nn.Parameter]:
    """Tied parameters are one object here. In a loaded program they only share memory."""
    found: dict[Any, nn.Parameter] = {}
    weights = {}
    for name, weight in program.named_parameters():
        place = (weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
        # A new one, since sharding replaces a parameter in every module that holds it.
        alias = nn.Parameter(weight.detach(), weight.requires_grad)
        weights[name] = found.setdefault((*place, weight.dtype), alias)
    return weights


def _kinds(program: ExportedProgram, weights: Mapping[str, Tensor]) -> dict[str, type[nn.Module]]:
    """A class for each module. A program has only their names, so layers are known by their use."""
    names: dict[str, str] = {}
    embeddings = set()
    for node in program.graph.nodes:
        stack = list((node.meta.get("nn_module_stack") or {}).values())
        names |= {path: getattr(cls, "__name__", cls).rpartition(".")[2] for path, cls in stack}
        if stack and node.target is torch.ops.aten.embedding.default:
            embeddings.add(stack[-1][0])
    kinds = {path: type(name, (nn.Module,), {}) for path, name in names.items()}
    for full_name, weight in weights.items():
        path, _, name = full_name.rpartition(".")
        if name == "weight" and weight.ndim == 2 and names.get(path) != "Conv1D":
            is_embedding = path in embeddings or names.get(path) == "Embedding"
            kinds[path] = nn.Embedding if is_embedding else nn.Linear
    return kinds
