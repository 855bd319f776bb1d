"""Float8 weights with scales, which are converted, and other quantized ones, which are refused."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, final

import torch
from torch import Tensor

from dtensor._conversion.boxes import Region
from dtensor._errors import CheckpointError
from dtensor.checkpoint._errors import listed
from dtensor.checkpoint._lazy import Lazy
from dtensor.checkpoint._safetensors import Stored

# They say how to round a layer's input or its cache, which a model in a wider dtype does not do.
_OF_ACTIVATIONS = re.compile(r"(^|\.)((input|activation|output|[qkv]|kv)_scale(_ub)?|scale_input)$")
_OF_WEIGHTS = re.compile(r"scale|zero_?point|zeros$|absmax|quant_(map|state)|SCB$|g_idx$")
_PACKED = re.compile(r"(^|\.)(qweight|weight_packed|W_q)$|_proj_blocks$")
_ADVICE = "Load weights that are not quantized, or build a model that is quantized in that way."


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def scale_names(weight: str) -> list[str]:
    """Where the known formats put the factors of a weight. All multiply, whatever "inv" says."""
    module = weight.removesuffix("weight")
    beside = [f"{module}scale", f"{module}scale_weight"] if module != weight else []
    return [f"{weight}_scale_inv", f"{weight}_scale", *beside]


def has_scales(names: Collection[str]) -> bool:
    """Whether one of these tensors holds the scales of another."""
    return any(scale in names for name in names for scale in scale_names(name))


@final
class Scaled(Lazy):
    """A float8 weight times its scales, of which each serves a block of `block` elements."""

    dtype = torch.float32

    def __init__(self, weight: Stored, scales: Stored, stated: Sequence[Sequence[int]]) -> None:
        self._weight, self._scales, self.shape = weight, scales, weight.shape
        self._block = _block(weight, scales, stated)

    def read(self, region: Region) -> Tensor:
        scales = self._scales.read(self.operands(region)[1][1])
        if scales.dtype == torch.uint8:  # Exponents, from writers that lack the dtype for them.
            scales = scales.view(torch.float8_e8m0fnu)
        grid = self._grid(region)
        factors = scales.float().view([len(side) for side in grid])
        for dim, (side, blocks, size) in enumerate(zip(region, grid, self._block, strict=True)):
            if len(blocks) > 1 and size > 1:
                index = torch.arange(side.start, side.stop, device="cpu") // size - blocks.start
                factors = factors.index_select(dim, index)
        return self._weight.read(region).float().mul_(factors)

    def operands(self, region: Region) -> list[tuple[Lazy, Region]]:
        sizes = self._scales.shape
        grid = (range(1),) * len(sizes) if math.prod(sizes) == 1 else self._grid(region)
        return [(self._weight, region), (self._scales, grid[: len(sizes)])]

    def _grid(self, region: Region) -> Region:
        sides = zip(region, self._block, strict=True)
        return tuple(range(side.start // size, side[-1] // size + 1) for side, size in sides)


def dequantized(
    stored: Mapping[str, Stored], in_model: Callable[[str], bool], config: Callable[[], Any]
) -> dict[str, Lazy]:
    """`stored`, with scales applied wherever the model has no place for them."""
    scaled = {}
    foreign = [name for name in stored if not in_model(name) and _is_of_weights(name)]
    for name, weight in stored.items():
        if not weight.code.startswith("F8") or 0 in weight.shape or not in_model(name):
            continue
        names = [scale for scale in scale_names(name) if scale in stored]
        if names and not any(map(in_model, names)):
            scaled[name] = names[0]
        elif foreign and not names and not _is_of_weights(name):
            raise CheckpointError(
                f"{name!r} in {weight.file} is float8 and has no {scale_names(name)[0]!r}, though "
                f"there are scales such as {foreign[0]!r}. Load all files of the model, with the "
                "scales under that name."
            )
    if not scaled:
        return dict(stored)
    blocks, used = list(_stated_blocks(config())), set(scaled.values())
    return {
        name: Scaled(tensor, stored[scaled[name]], blocks) if name in scaled else tensor
        for name, tensor in stored.items()
        if name not in used and (in_model(name) or not _OF_ACTIVATIONS.search(name))
    }


def require_scales_kept(
    loaded: Mapping[str, torch.dtype], unused: Collection[str], listing: object
) -> None:
    """Raise if a tensor that is not loaded belongs to the values of one that is.

    `loaded` has the dtypes in the file. Beside a tensor of one byte an element, anything that is
    named like a scale counts. Beside a wider one, only what is named for that very weight.
    """
    suspects: dict[str, list[str]] = {}
    for name in unused:
        if _is_of_weights(name):
            module = _module(name)
            for owner in {module, _module(module), _module(_module(module))}:
                suspects.setdefault(owner, []).append(name)
    for name, dtype in loaded.items() if suspects else ():
        found = suspects.get(_module(name), [])
        if dtype.itemsize > 1 or dtype == torch.bool:
            own = scale_names(name)[:2] if name.endswith("weight") else ()
            found = [scale for scale in own if scale in unused]
        if found:
            raise CheckpointError(
                f"{name!r} in {listing} is quantized, and would be loaded without {listed(found)}. "
                f"{_ADVICE}"
            )


def require_unpacked(unused: Collection[str], listing: object) -> None:
    """For a load that lacks weights: say so if the files have them, in a form that is not read."""
    if packed := [name for name in unused if _PACKED.search(name)]:
        raise CheckpointError(
            f"{listing} has quantized weights, such as {packed[0]!r}, and only float8 ones are "
            f"converted. {_ADVICE}"
        )


def _is_of_weights(name: str) -> bool:
    return bool(_OF_WEIGHTS.search(name) and not _OF_ACTIVATIONS.search(name))


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _stated_blocks(config: Any) -> Iterator[Sequence[int]]:
    """The block sizes that a config.json names, at any depth."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if key in ("weight_block_size", "block_structure") and isinstance(value, list):
            if all(type(size) is int and size > 0 for size in value):
                yield value
        else:
            yield from _stated_blocks(value)


def _block(weight: Stored, scales: Stored, stated: Sequence[Sequence[int]]) -> tuple[int, ...]:
    shape, grid = weight.shape, scales.shape
    if math.prod(grid) == 1:
        grid = (1,) * len(shape)
    elif grid == shape[:1]:
        grid += (1,) * (len(shape) - 1)
    fits: set[tuple[int, ...]] = set()
    is_number = scales.dtype.is_floating_point or scales.dtype == torch.uint8
    if is_number and len(grid) == len(shape) and 0 not in grid:
        sides = list(zip(shape, grid, strict=True))
        even = tuple(-(-size // count) for size, count in sides)
        if all(count in (1, size) for size, count in sides):
            return even
        # A block at the edge may be cut short, so the number of blocks does not tell their size.
        usual = tuple(1 << (size - 1).bit_length() for size in even)
        divides = all(size % count == 0 for size, count in sides)
        named = [(1,) * (len(shape) - len(block)) + tuple(block) for block in stated]
        for block in named or ([usual, even] if divides else [usual]):
            if tuple(-(-size // step) for size, step in zip(shape, block, strict=False)) == grid:
                fits.add(tuple(map(min, shape, block)))
    if len(fits) != 1:
        raise CheckpointError(
            f"It is not clear which elements of {weight.name!r} {list(shape)} each of "
            f"{scales.name!r} ({scales.dtype} {list(scales.shape)}) scales, in {scales.file}. Put "
            'a config.json beside it, with "quantization_config": {"weight_block_size": [rows, '
            "columns]}."
        )
    return fits.pop()
