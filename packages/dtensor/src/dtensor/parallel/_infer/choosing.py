"""`infer_plan`: trace the model, pair its layers, pick its vocabularies and explain the rest."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._api.pretend import pretended_mesh
from dtensor._errors import ShardingError
from dtensor._layout.mesh_sources import as_mesh
from dtensor._tensor import DTensor
from dtensor._torch import without_modes
from dtensor.parallel._infer.graph import Trace
from dtensor.parallel._infer.pairs import Pairs, weight_of
from dtensor.parallel._infer.plan import InferredPlan
from dtensor.parallel._infer.vocabulary import vocabularies
from dtensor.parallel._tensor.adapters import bypassing_adapters
from dtensor.parallel._tensor.linear import ColwiseParallel, RowwiseParallel, output_dim
from dtensor.parallel._tensor.style import ParallelStyle

# A weight is large from this many bytes, or from this share of all the parameters' bytes.
_LARGE_BYTES, _LARGE_SHARE = 2**20, 0.005


def infer_plan(
    model: nn.Module, mesh: Any, example_args: Any, example_kwargs: Mapping[str, Any] | None = None
) -> InferredPlan:
    """A tensor-parallel plan for `parallelize_module`, found in the model's graph.

    The model runs once, in evaluation mode and on tensors without data, so it may be on the meta
    device. It is not changed, and nothing is communicated. The plan holds for other sizes too.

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
            or cannot be traced, as when it branches on a tensor's values. In that case the error
            is also a `proxy_trace.TraceError`, and its message says where.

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
    from dtensor.parallel._infer.tracing import trace

    ranks, args = _ranks(mesh), _checked_arguments(model, example_args, example_kwargs)
    with without_modes(), torch.inference_mode(False):
        with bypassing_adapters(model):
            found = trace(model, args, example_kwargs or {})
        # On one rank every split is the same one, which would tell nothing.
        with _small_cpu_work(), pretended_mesh("cpu", (max(ranks, 2),)) as pretended:
            pairs = Pairs(found, pretended)

    dense = {name: p for name, p in model.named_parameters() if p.layout is torch.strided}
    large = min(_LARGE_BYTES, _LARGE_SHARE * sum(p.nbytes for p in dense.values()))
    paired = {id(weight_of(call.layer)) for call in pairs.roles}
    unpaired = [call for call in found.calls if id(weight_of(call.layer)) not in paired]
    tables, reasons = vocabularies(found, unpaired, large)
    styles: dict[str, ParallelStyle] = {}
    for call in found.calls:
        if (role := pairs.roles.get(call)) is not None:
            style = RowwiseParallel if role.is_row else ColwiseParallel
            styles[call.name] = style(unit=role.split.unit, period=role.split.period)
        elif call in tables:
            is_table = isinstance(call.layer, nn.Embedding)
            styles[call.name] = RowwiseParallel() if is_table else ColwiseParallel()

    sharded = paired | {id(weight_of(call.layer)) for call in tables}
    reasons = pairs.reasons | reasons
    left_whole = {
        name: reasons.get(id(weight)) or _reason(model, name, found)
        for name, weight in dense.items()
        if weight.ndim > 1 and weight.nbytes >= large and id(weight) not in sharded
    }
    return InferredPlan(styles, left_whole, dict(model.named_modules()))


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
    weight, owner = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
    if output_dim(owner) is None or weight_of(owner) is not weight:
        return f"no style shards this parameter of a {type(owner).__name__}"
    if any(weight_of(call.layer) is weight for call in found.calls):
        return "no column-parallel layer can feed it"
    if id(weight) in found.read_elsewhere:
        return "it is read outside the forward of a linear layer or an embedding"
    return "the example does not use it"
