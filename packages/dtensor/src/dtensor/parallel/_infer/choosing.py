"""`infer_plan`: trace the model, pair its layers, pick its vocabularies and explain the rest."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._api.pretend import pretended_mesh
from dtensor._errors import ShardingError
from dtensor._layout.mesh_sources import as_mesh
from dtensor._tensor import DTensor
from dtensor._torch import without_modes
from dtensor.parallel._experts.stacks import stacks_of
from dtensor.parallel._experts.style import ExpertParallel
from dtensor.parallel._infer.experts import (
    by_hidden_features,
    can_split_by_expert,
    experts_in,
    is_even,
)
from dtensor.parallel._infer.graph import Trace
from dtensor.parallel._infer.pairs import Pairs
from dtensor.parallel._infer.plan import InferredPlan
from dtensor.parallel._infer.planner import Planner
from dtensor.parallel._infer.products import weight_of
from dtensor.parallel._infer.regions import Model
from dtensor.parallel._infer.sharing import share
from dtensor.parallel._infer.styling import Styles, styles_for, with_idle_modules
from dtensor.parallel._infer.vocabulary import vocabularies
from dtensor.parallel._tensor.adapters import bypassing_adapters
from dtensor.parallel._tensor.parameters import ShardParameters
from dtensor.parallel._tensor.style import ParallelStyle

# A weight is large from this many bytes, or from this share of all the parameters' bytes.
_LARGE_BYTES, _LARGE_SHARE = 2**20, 0.005


def infer_plan(
    model: nn.Module, mesh: Any, example_args: Any, example_kwargs: Mapping[str, Any] | None = None
) -> InferredPlan:
    """A tensor-parallel plan for `parallelize_module`, found in the model's graph.

    The model runs once, in evaluation mode and with weights that have no data, so it may be on the
    meta device. It is not changed, and nothing is communicated. The plan holds for other sizes too.
    A part that cannot be traced stays whole.

    Args:
        model: A model that is not sharded yet.
        mesh: The mesh that the plan is for, or its number of ranks. Of several dimensions, the one
            named "tp" counts, or else the last.
        example_args: The positional arguments of a call, as a tuple; or one tensor.
        example_kwargs: Its keyword arguments.

    Returns:
        A dictionary from module names to styles. Its `left_whole` says why other large weights
        have none, and so does printing it.

    Raises:
        ShardingError: An argument is of the wrong kind, or the model is sharded already, is lazy,
            or fails on the example before anything could be planned. In that case the error is
            also a `proxy_trace.TraceError`, and its message says where.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from dtensor.parallel import infer_plan
        >>> mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        >>> infer_plan(mlp, 2, (torch.zeros(4, 8),))
        {
            '0': ColwiseParallel(),
            '2': RowwiseParallel(),
        }
    """
    # The tracer would add a fifth to the time that importing the styles takes.
    from dtensor.parallel._infer.tracing import trace, untraceable

    ranks, args = _ranks(mesh), _checked_arguments(model, example_args, example_kwargs)
    dense = {name: p for name, p in model.named_parameters() if p.layout is torch.strided}
    total = sum(p.nbytes for p in dense.values())
    large = min(_LARGE_BYTES, _LARGE_SHARE * total)
    with without_modes(), torch.inference_mode(False), _small_cpu_work():
        with bypassing_adapters(model):
            found = trace(model, args, example_kwargs or {})
        # On one rank every split is the same one, which would tell nothing.
        with pretended_mesh("cpu", (max(ranks, 2),)) as pretended:
            styles, reasons = _choose(model, Model.of(found, Planner(pretended)), total, large)
    if found.failure is not None and not styles:
        raise untraceable(model, found.failure) from found.failure

    styles = with_idle_modules(model, found, styles)
    sharded = {id(p) for module, style in styles.items() for p in _sharded_by(style, module)}
    left_whole = {
        name: reasons.get(id(weight)) or _reason(model, name, found)
        for name, weight in dense.items()
        if weight.ndim > 1 and weight.nbytes >= large and id(weight) not in sharded
    }
    named = dict(model.named_modules())
    names = {module: name for name, module in named.items()}
    ran = {call.module: None for call in found.calls} | dict.fromkeys(names)
    return InferredPlan({names[m]: styles[m] for m in ran if m in styles}, left_whole, named)


def _choose(
    model: nn.Module, traced: Model, total: int, large: float
) -> tuple[Styles, dict[int, str]]:
    """The styles, and by the `id` of other parameters why they have none."""
    mixtures, ranks = experts_in(traced.trace), traced.planner.mesh.size()
    by_expert = [module for module in mixtures if can_split_by_expert(module, traced.trace)]
    even = [module for module in by_expert if is_even(module, ranks)]
    pairs = Pairs(traced, closed=(id(p) for module in even for p in module.parameters()))
    pairs.find(may_reduce=False)
    tables = vocabularies(pairs, large)
    pairs.closed.update(id(weight_of(call.module)) for call in tables)
    pairs.find(may_reduce=True)
    share(pairs, total)
    styles, placed = styles_for(model, pairs, tables), pairs.placements()
    for module in mixtures:
        style = by_hidden_features(module, placed)
        if style is not None or module in by_expert:
            for part in module.modules():
                styles.pop(part, None)
            styles[module] = style or ExpertParallel()
    return styles, pairs.reasons


def _sharded_by(style: ParallelStyle, module: nn.Module) -> Iterable[Tensor | None]:
    if isinstance(style, ShardParameters):
        return map(module.get_parameter, style.placements)
    return stacks_of(module).values() if isinstance(style, ExpertParallel) else [weight_of(module)]


@contextlib.contextmanager
def _small_cpu_work() -> Iterator[None]:
    """On a busy machine, a pool's threads would wait for each other far longer than they work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_num_threads(threads)


def _ranks(mesh: Any) -> int:
    if type(mesh) is int:
        if mesh < 1:
            raise ShardingError(f"infer_plan got {mesh} ranks. Give a mesh, or 1 or more ranks.")
        return mesh
    mesh = as_mesh(mesh)
    names = mesh.mesh_dim_names or ()
    return int(mesh.shape[names.index("tp") if "tp" in names else -1])


def _checked_arguments(model: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    if not isinstance(model, nn.Module):
        raise ShardingError(f"infer_plan needs an nn.Module, but got a {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ShardingError(
                f"The parameter {name!r} is sharded already. Call infer_plan before "
                "parallelize_module and fully_shard."
            )
        if nn.parameter.is_lazy(parameter):
            raise ShardingError(f"The parameter {name!r} has no shape yet. Call the model once.")
    if not isinstance(args, Tensor | tuple | list) or not isinstance(kwargs, Mapping | None):
        raise ShardingError(
            f"example_args is a {type(args).__name__} and example_kwargs a "
            f"{type(kwargs).__name__}. Give a tuple and a dictionary, as in "
            "infer_plan(model, mesh, (), {'input_ids': ids})."
        )
    return (args,) if isinstance(args, Tensor) else tuple(args)


def _reason(model: nn.Module, name: str, found: Trace) -> str:
    """Why a weight is whole, if it was never tried."""
    weight, path = model.get_parameter(name), name.rpartition(".")[0]
    if uses := found.uses.get(id(weight)):
        is_layer = weight_of(model.get_submodule(path)) is weight
        if is_layer and any(weight_of(node.call.module) is not weight for node in uses):
            return "it is read outside the forward of a linear layer or an embedding"
        return uses[0].doubt or f"no split of features leads to it or from it, at {uses[0]}"
    around = (c for c in reversed(found.calls) if not c.name or name.startswith(f"{c.name}."))
    return next((call.doubt for call in around if call.doubt), "the example does not use it")
