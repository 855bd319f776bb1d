"""A tensor-parallel plan for a Transformers model: inferred, or from the names in a `tp_plan`."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dtensor._errors import ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.placement import REPLICATE
from dtensor.parallel import (
    ColwiseParallel,
    ExpertParallel,
    ParallelStyle,
    RowwiseParallel,
    infer_plan,
)
from dtensor.parallel._infer.experts import can_split_by_expert, experts_in
from dtensor.parallel._infer.styling import structure_of
from dtensor.parallel._infer.tracing import trace
from dtensor.parallel._tensor.linear import output_dim
from dtensor.parallel._tensor.plans import matches

Plan = dict[str, ParallelStyle]


def plan_for(model: Any, ranks: int, given: Any, example: Mapping[str, Any] | None) -> Plan:
    heads = getattr(model.config.get_text_config(), "num_attention_heads", None)
    if given is None and isinstance(heads, int) and ranks > heads:
        raise ShardingError(
            f"{type(model).__name__} has {heads} heads, so {ranks} ranks of tensor parallelism "
            "cannot share it. Give the mesh a smaller 'tp', and the other ranks to 'dp'."
        )
    given = model.tp_plan if given == "auto" else given
    if given is None:
        plan = _inferred(model, ranks, example)
    elif not isinstance(given, Mapping):
        raise ShardingError(f"The plan is {given!r}. Give a dictionary of styles, or 'auto'.")
    elif any(isinstance(style, str) for style in given.values()):
        plan = _translated(model, given, ranks, example)
    else:
        plan = dict(given)
    if not plan:
        raise ShardingError(
            f"The plan splits no layer of {type(model).__name__}. Pass a plan= of your own, or "
            "name the mesh's dimension 'dp'."
        )
    return plan


def experts_of(model: Any, example: Mapping[str, Any] | None) -> list[str]:
    """The names of the modules that can be split by expert."""
    if not any(parameter.ndim == 3 for parameter in model.parameters()):
        return []
    with _one_block_of_each_kind(model) as copies, torch.device("cpu"):
        found = trace(model, (), example_for(model) if example is None else example)
        names = {module: name for name, module in model.named_modules()}
        fit = (names[module] for module in experts_in(found) if can_split_by_expert(module, found))
        return [new for name in fit for new in _in_all(name, copies)]


def with_experts(plan: Plan, names: list[str], mesh: DeviceMesh) -> Plan:
    """The experts go along `mesh`. Where `plan` had split them, it now splits their features."""
    (along,), found = mesh.mesh_dim_names or (), dict(plan)
    for name in names:
        style = next((plan[key] for key in reversed(plan) if matches(name, key)), None)
        if isinstance(style, ExpertParallel):
            splits = style.hidden_splits
            found[name] = ExpertParallel(experts=along, hidden=True, hidden_splits=splits)
        else:
            found[name] = ExpertParallel(experts=along)
    return found


def _inferred(model: Any, ranks: int, example: Mapping[str, Any] | None) -> Plan:
    example = example_for(model) if example is None else example
    # A model that counts on all of its blocks fails here, and is traced whole.
    with contextlib.suppress(ShardingError), _one_block_of_each_kind(model) as copies:
        # A trace holds what it ran until it is collected, and sharding would search for holders.
        found = infer_plan(copy.deepcopy(model), ranks, (), example)
        return {new: style for name, style in found.items() for new in _in_all(name, copies)}
    try:
        return dict(infer_plan(model, ranks, (), example))
    except ShardingError as error:
        error.add_note("Pass example_inputs= or plan=, or name the mesh's dimension 'dp'.")
        raise


@contextlib.contextmanager
def _one_block_of_each_kind(model: nn.Module) -> Iterator[dict[str, list[str]]]:
    """Shorten the lists of blocks. Yields, for each block that is left, those it stands for."""
    copies: dict[str, list[str]] = {}
    with contextlib.ExitStack() as stack:
        for path, blocks in lists_of_blocks(model, ""):
            kinds: dict[Any, list[int]] = {}
            for index, block in enumerate(blocks):
                kinds.setdefault(structure_of(block), []).append(index)
            whole = list(blocks)
            stack.callback(_refill, blocks, whole)
            _refill(blocks, [whole[indices[0]] for indices in kinds.values()])
            for place, indices in enumerate(kinds.values()):
                copies[f"{path}.{place}"] = [f"{path}.{index}" for index in indices]
        yield copies


def _refill(blocks: nn.ModuleList, modules: list[nn.Module]) -> None:
    del blocks[:]
    blocks.extend(modules)


def lists_of_blocks(module: nn.Module, path: str) -> Iterator[tuple[str, nn.ModuleList]]:
    """The outermost lists of modules that have modules of their own."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from lists_of_blocks(child, f"{path}{name}.")
        elif all(block is not None and list(block.children()) for block in child):
            yield path + name, child


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return list(
        dict.fromkeys(block for _, blocks in lists_of_blocks(model, "") for block in blocks)
    )


def _in_all(name: str, copies: dict[str, list[str]]) -> list[str]:
    block = next((block for block in copies if f"{name}.".startswith(f"{block}.")), "")
    return [other + name.removeprefix(block) for other in copies.get(block, [""])]


def example_for(model: Any) -> dict[str, Any]:
    config, name = model.config, model.main_input_name
    tokens = torch.zeros(1, 2, dtype=torch.long, device="cpu")
    inputs = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    if name == "input_ids":
        return inputs | {name: tokens}
    if name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        shape = [1, config.num_channels, side, side]
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = [1, config.num_mel_bins, 2 * config.max_source_positions]
    else:
        raise ShardingError(
            f"To infer a plan, {type(model).__name__} needs an example of its {name}. Pass "
            f"example_inputs={{{name!r}: ...}} or plan=, or name the mesh's dimension 'dp'."
        )
    return inputs | {name: torch.zeros(shape, dtype=model.dtype, device="cpu")}


def _translated(
    model: Any, given: Mapping[str, Any], ranks: int, example: Mapping[str, Any] | None
) -> Plan:
    """A name says how to split a layer. Only the graph tells the size of a head."""
    inferred: Plan = {}
    with contextlib.suppress(ShardingError):
        inferred = _inferred(model, ranks, example)
    known, plan = set((model.tp_plan or {}).values()), Plan()
    # Transformers has a plan of another kind for experts, which are most of a mixture's weights.
    if given == model.tp_plan:
        plan = {name: style for name, style in inferred.items() if type(style) is ExpertParallel}
    layers = [name for name, layer in model.named_modules() if output_dim(layer) is not None]
    for key, style in given.items():
        if not isinstance(style, str):
            plan[key] = style
            continue
        words = style.split("_")
        kind = ColwiseParallel if "colwise" in words else RowwiseParallel
        if "colwise" not in words and "rowwise" not in words:
            if style in known:  # Such as those of experts.
                plan |= {name: each for name, each in inferred.items() if matches(name, key)}
                continue
            raise ShardingError(f"The plan has {style!r}. Give 'colwise', 'rowwise' or a style.")
        names = [name for name in layers if matches(name, key)]
        if not names and key not in (model.tp_plan or ()):
            raise ShardingError(f"The plan's key {key!r} matches no linear layer or embedding.")
        for name in names:
            if kind is ColwiseParallel and {"gather", "rep"} & set(words):
                plan[name] = kind(output_layouts=REPLICATE)
            else:
                plan[name] = inferred[name] if type(inferred.get(name)) is kind else kind()
    return plan
