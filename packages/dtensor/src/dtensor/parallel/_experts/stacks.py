"""Which parameters of a module hold a part for each expert, and where their hidden features are."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._layout.placement import Shard

_DOWN = re.compile(r"down|out|(w|fc|linear)_?2")


def stacks_of(module: nn.Module) -> dict[str, Tensor]:
    """The stacked matrices by name, and the stacked vectors beside them, such as biases."""
    named = dict(module.named_parameters(remove_duplicate=False))
    matrices = {name: weight for name, weight in named.items() if weight.ndim == 3}
    counts = {weight.shape[0] for weight in matrices.values()}
    if len(counts) != 1 or 0 in counts:
        found = {name: list(weight.shape) for name, weight in matrices.items()}
        raise ShardingError(
            "ExpertParallel needs weights of shape [experts, rows, columns] for one number of "
            f"experts, but this {type(module).__name__} has {found or 'none'}. Name the module "
            "that holds the stacked weights, such as 'layers.*.mlp.experts'."
        )
    owners = {name.rpartition(".")[0] for name in matrices}
    return {
        name: weight
        for name, weight in named.items()
        if weight.ndim in (2, 3) and weight.shape[0] in counts and name.rpartition(".")[0] in owners
    }


def guess_hidden_splits(module: nn.Module, stacks: Mapping[str, Tensor]) -> dict[str, Shard]:
    """Splits under which the experts need one all-reduce. Any others give the same values.

    The first matrix is taken to read the tokens.
    """
    matrices = {name: weight.shape for name, weight in stacks.items() if weight.ndim == 3}
    reads, writes = (1, 2) if getattr(module, "is_transposed", False) else (2, 1)
    first = next(iter(matrices.values()))
    if not all(first[reads] in shape[1:] for shape in matrices.values()):
        reads, writes = writes, reads
    width = first[reads]
    down = [
        name
        for name, shape in matrices.items()
        if shape[writes] == width and (shape[reads] != width or _DOWN.search(name))
    ]
    hidden = matrices[down[0]][reads] if down else first[writes]
    splits = {name: Shard(reads) for name in down}
    for name, shape in matrices.items():
        if name not in down:
            splits[name] = split = _fused(module, shape[writes], hidden).along(writes)
            for bias, vector in stacks.items():
                is_alike = vector.shape[1:] == (shape[writes],)
                if is_alike and (shape[writes] != width or bias.startswith(name)):
                    splits[bias] = split.along(1)
    return splits


def _fused(module: nn.Module, features: int, hidden: int) -> Shard:
    if features == hidden or not hidden or features % hidden:
        return Shard(0)
    if getattr(module, "is_concatenated", True):
        return Shard(0, period=hidden)
    return Shard(0, unit=features // hidden)
