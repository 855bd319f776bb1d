"""A rank's finished graph as an `ExportedProgram`, with its own weights and signature."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from dtensor._tensor import DTensor
from dtensor.export._builder import Builder
from dtensor.export._torch import keep_input_checks


def assembled(
    program: ExportedProgram,
    builder: Builder,
    attributes: dict[str, Any],
    weights: Mapping[str, Any],
) -> ExportedProgram:
    graph, signature = builder.graph, copy.deepcopy(program.graph_signature)
    graph.eliminate_dead_code()
    state = {name: weights.get(name, value) for name, value in program.state_dict.items()}
    distinct = {id(value): value for value in (*state.values(), *program.constants.values())}
    own = {key: _copy(value) for key, value in distinct.items()}  # Tied tensors stay tied.
    state = {name: own[id(value)] for name, value in state.items()}
    constants = {name: own[id(value)] for name, value in program.constants.items()}

    input_specs = list(signature.input_specs)
    placeholders = [n for n in graph.find_nodes(op="placeholder") if n not in builder.constants]
    place = sum(spec.kind is not InputKind.USER_INPUT for spec in input_specs)
    for node, tensor in builder.constants.items():
        placeholders[place - 1].append(node)
        constants[name := node.name.removeprefix("c_")] = tensor
        input_specs.insert(
            place, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name)
        )
    for spec, output in zip(signature.output_specs, graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(output, Node):
            spec.arg = dataclasses.replace(spec.arg, name=output.name)
        elif not isinstance(spec.arg, ConstantArgument):
            spec.arg = ConstantArgument("", output)  # type: ignore[arg-type]

    module = GraphModule(attributes, graph)
    module.meta.update(program.graph_module.meta)
    result = ExportedProgram(
        module,
        graph,
        ExportGraphSignature(input_specs, signature.output_specs),
        state,
        dict(program.range_constraints),
        # A submodule's preserved signature names nodes that may now be parts.
        [
            dataclasses.replace(entry, signature=None if entry.fqn else copy.copy(entry.signature))
            for entry in program.module_call_graph
        ],
        program.example_inputs,
        constants,
        verifiers=program.verifiers,
    )
    keep_input_checks(program, result)
    return result


def _copy(value: Any) -> Any:
    """A rank's own tensor, with no memory around it."""
    if not isinstance(value, Tensor):
        return value
    tensor = value._local_tensor if isinstance(value, DTensor) else value.detach().clone()
    return nn.Parameter(tensor, value.requires_grad) if isinstance(value, nn.Parameter) else tensor
