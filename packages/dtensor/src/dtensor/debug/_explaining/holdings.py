"""The models that a call has used: the paths of their modules, and each rank's parameter bytes."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor, nn

from dtensor._layout.layout import Layout
from dtensor._layout.meshes import lifted
from dtensor._tensor import DTensor


def models_in_use(
    found: Mapping[nn.Module, str], used: Collection[nn.Module]
) -> dict[nn.Module, str]:
    """The outermost modules around those in `used`, or all if there are none, with their names."""
    known = {**found, **{module: found.get(module, "") for module in used}}
    inner = {child for module in known for child in list(module.modules())[1:]}
    return {
        module: name
        for module, name in known.items()
        if module not in inner and (not used or any(each in used for each in module.modules()))
    }


def module_paths(models: Mapping[nn.Module, str]) -> dict[nn.Module, str]:
    """As in `named_modules()`. With several models, paths start with the variable or the class.

    A loss or the like, with no parameters, is no second model.
    """
    models = {m: name for m, name in models.items() if list(m.parameters())} or models
    paths: dict[nn.Module, str] = {}
    taken: Counter[str] = Counter()
    for model, variable in models.items():
        name = variable or type(model).__name__
        taken[name] += 1
        prefix = "" if len(models) == 1 else name if taken[name] == 1 else f"{name}#{taken[name]}"
        for path, module in model.named_modules(prefix=prefix):
            paths.setdefault(module, path)
    return paths


def bytes_by_rank(parameters: Iterable[Tensor], ranks: Sequence[int]) -> dict[int, int]:
    """Every rank holds a plain parameter whole. One that has several owners counts once."""
    layouts: Counter[Layout] = Counter()
    whole = 0
    for parameter in {id(parameter): parameter for parameter in parameters}.values():
        if isinstance(parameter, DTensor):
            layouts[lifted(parameter._layout)] += 1
        elif not nn.parameter.is_lazy(parameter):
            whole += parameter.numel() * parameter.element_size()
    held = dict.fromkeys(ranks, whole)
    for layout, count in layouts.items():
        for rank in layout.mesh.ranks:
            shape = layout.local_shape(layout.mesh.coordinate_of(rank) or ())
            held[rank] = held.get(rank, whole) + count * math.prod(shape) * layout.dtype.itemsize
    return held
