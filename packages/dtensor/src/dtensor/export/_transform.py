"""From an exported single-device program to one rank's program."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule

from dtensor._api.pretend import pretended_mesh
from dtensor._errors import ShardingError
from dtensor._tensor import DTensor
from dtensor.export._assembly import assembled
from dtensor.export._builder import Builder, Part
from dtensor.export._layers import sharded_outline
from dtensor.export._torch import assumptions_of, is_mutating, number_for
from dtensor.export._walk import Walk
from dtensor.parallel import ParallelStyle

aten = torch.ops.aten

_Strategy = ParallelStyle | type[ParallelStyle]

# In training these write to their running statistics, and their schemas do not say so.
_NORMS = (aten.batch_norm.default, aten.native_batch_norm.default, aten.instance_norm.default)


def tensor_parallel_transformation(
    exported_program: ExportedProgram,
    rank: int,
    world_size: int,
    device_type: str,
    parallel_strategies: Mapping[str, _Strategy] | _Strategy,
) -> ExportedProgram:
    """The program of one rank: its part of the weights, local operators, and collectives.

    It takes and returns whole tensors, as `exported_program` does, which is left unchanged. The
    call needs no process group and sends nothing, so all ranks must start from the same weights.

    Args:
        exported_program: A program for one device, before or after `run_decompositions()`.
        rank: The global rank that will run the result.
        world_size: Ranks 0 to `world_size - 1` run their programs together.
        device_type: Where the program's weights are, such as "cpu" or "cuda".
        parallel_strategies: Styles or their classes, by module name, as for `parallelize_module`.

    Raises:
        ShardingError: The rank is out of range, a name matches no module, or a style does not fit
            its module or needs a dynamic size to be fixed. Or `exported_program` is not a program,
            is on another device, or is sharded already.

    Example:
        >>> import torch, funcol
        >>> from torch import nn
        >>> from dtensor.export import tensor_parallel_transformation
        >>> from dtensor.parallel import ColwiseParallel, RowwiseParallel
        >>> mlp, x = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)), torch.ones(2, 4)
        >>> whole = torch.export.export(mlp, (x,))
        >>> plan = {"0": ColwiseParallel, "1": RowwiseParallel}
        >>> parts = [tensor_parallel_transformation(whole, r, 2, "cpu", plan) for r in range(2)]
        >>> parts[0].state_dict["0.weight"].shape
        torch.Size([3, 4])
        >>> modules = [part.module() for part in parts]
        >>> outputs = funcol.simulate(lambda: modules[funcol.get_rank()](x), 2)
        >>> [torch.allclose(output, mlp(x), atol=1e-6) for output in outputs]
        [True, True]
    """
    with (
        pretended_mesh(device_type, (world_size,), rank) as mesh,
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        _check(exported_program, device_type)
        outline = sharded_outline(exported_program, mesh, parallel_strategies)
        program = _functional(exported_program)
        weights = dict(outline.named_parameters(remove_duplicate=False))
        builder = Builder(program.graph, mesh)
        walk = Walk(builder, outline)
        inputs = _add_inputs(builder, program, weights)
        known = len(assumptions_of(builder.sizes.mode))
        values = walk.run(program.graph_module, inputs)
        outputs = [
            walk.local(value, _layout_written(spec, weights))
            for spec, value in zip(program.graph_signature.output_specs, values, strict=True)
        ]
        _assert_assumptions(builder, known)
        builder.graph.output(tuple(outputs))
        return assembled(program, builder, walk.attributes, weights)


def _check(program: Any, device_type: str) -> None:
    if not isinstance(program, ExportedProgram):
        raise ShardingError(
            f"Expected an ExportedProgram, but got a {type(program).__name__}. Make one with "
            "torch.export.export(), or shard a module with parallelize_module()."
        )
    spaces = {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    if "shardwise" in spaces or any(isinstance(w, DTensor) for w in program.state_dict.values()):
        raise ShardingError("The program is sharded already. Pass the single-device program.")
    for name, weight in program.named_parameters():
        if weight.ndim and weight.device.type not in (device_type, "meta"):
            raise ShardingError(
                f"device_type is {device_type!r}, but the program has {name} on {weight.device}. "
                "Move it first, with torch.export.passes.move_to_device_pass()."
            )


def _functional(program: ExportedProgram) -> ExportedProgram:
    """`program` with no write to a tensor that may have aliases, and with autocast spelled out."""
    modules = [m for m in program.graph_module.modules() if isinstance(m, GraphModule)]
    for node in (node for module in modules for node in module.graph.nodes):
        if (
            is_mutating(node.target)
            or node.target is torch.ops.higher_order.wrap_with_autocast
            or (node.target in _NORMS and node.args[3] is not None and node.args[5])
        ):
            functional: ExportedProgram = program.run_decompositions({})
            return functional
    return program


def _add_inputs(
    builder: Builder, program: ExportedProgram, weights: Mapping[str, Any]
) -> list[Any]:
    inputs: list[Any] = []
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, source in zip(program.graph_signature.input_specs, placeholders, strict=True):
        node = builder.graph.placeholder(source.name)
        node.name = source.name  # FX would rename one that is called `input`.
        node.meta = {key: value for key, value in source.meta.items() if key != "tensor_meta"}
        weight = weights.get(spec.target or "") if spec.kind is InputKind.PARAMETER else None
        if isinstance(weight, DTensor):
            node.meta["val"] = builder.sizes.copied(weight._local_tensor)
        else:
            node.meta["val"] = builder.sizes.copied(source.meta.get("val"))
        is_part = isinstance(weight, DTensor) and not weight._layout.is_replicated
        inputs.append(Part(node, weight._layout) if is_part else node)  # type: ignore[union-attr]
    for node in builder.graph.find_nodes(op="placeholder"):
        builder.sizes.define(node)
    return inputs


def _layout_written(spec: Any, weights: Mapping[str, Any]) -> Any:
    weight = weights.get(spec.target) if spec.kind is OutputKind.PARAMETER_MUTATION else None
    return weight._layout if isinstance(weight, DTensor) else None


def _assert_assumptions(builder: Builder, known: int) -> None:
    """Check, before any collective, what sharding has assumed about dynamic sizes."""
    mode, builder.origin = builder.sizes.mode, None
    for condition in assumptions_of(mode)[known:]:
        if condition.is_Equality and any(side.is_Symbol for side in condition.args):
            raise ShardingError(
                f"These strategies need the dynamic size {condition.lhs} to be {condition.rhs}. "
                "Export that dimension as static, or leave it unsharded."
            )
        last = max(builder.sizes.nodes[symbol] for symbol in condition.free_symbols)
        while last.next.op == "placeholder":
            last = last.next
        with builder.graph.inserting_before(last.next):
            holds = builder.run(lambda: number_for(mode, condition))  # noqa: B023
            message = (
                f"This sharded program needs {condition}. Transform one exported for such sizes."
            )
            check = builder.graph.call_function(aten._assert_scalar.default, (holds, message))
            check.meta["val"] = None
