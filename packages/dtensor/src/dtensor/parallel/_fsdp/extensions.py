"""FSDP2's protocol for tensor subclasses, by which quantized weights travel as they are stored.

A subclass splits itself into rows. `fsdp_pre_all_gather` names the tensors to gather, and
`fsdp_post_all_gather` makes the whole weight of them.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._layout.placement import Shard
from dtensor._moves.batch import Batch, Transfer, dealt
from dtensor._moves.packed import copied, inner_tensors
from dtensor._moves.runs import run_of
from dtensor._runtime.labels import sending_all
from dtensor._tensor import DTensor
from dtensor._torch import assert_on_device
from dtensor.parallel._fsdp.policies import MixedPrecisionPolicy

_APART = (
    "The ranks' parts of a quantized weight were quantized apart, and do not "
    "make one tensor. Load the weights, then quantize them, and then call fully_shard."
)


def rows_of(whole: Tensor, layout: Layout) -> list[Tensor]:
    """Each rank's part of `whole`, as views, or an error if it cannot be split as `layout` says."""
    ways, kind, count = layout.mesh.shape[-1], type(whole).__name__, len(whole)
    fix = "Quantize it in smaller blocks, or list it in ignored_params."
    if layout.placements[-1] != Shard(0) or not hasattr(whole, "__tensor_flatten__"):
        raise ShardingError(f"A {kind} is split only into rows. Let it have Shard(0).")
    try:
        parts = list(whole.detach().chunk(ways))
    except (AssertionError, RuntimeError, ArithmeticError) as error:
        raise ShardingError(f"Its {kind} does not split in {ways}: {error}. {fix}") from error
    if (len(parts), len(parts[0]), sum(map(len, parts))) != (ways, -(-count // ways), count):
        raise ShardingError(f"Its {kind} does not split {count} rows in {ways} parts. {fix}")
    return parts


def own_rows(whole: Tensor, layout: Layout, data: DeviceMesh) -> Tensor:
    part = rows_of(whole, layout)[data.get_local_rank(-1)]
    return copied(part if part.is_meta else part.to(data.device_type))


def start_gather(
    parameters: Sequence[DTensor],
    owners: Sequence[nn.Module],
    dtypes: Sequence[torch.dtype],
    data: DeviceMesh,
    precision: MixedPrecisionPolicy,
) -> tuple[Transfer, Callable[[Tensor], list[Tensor]]]:
    """One collective for all their bytes, and what makes the whole weights of its result."""
    ways, own = data.shape[-1], data.get_local_rank(-1)
    line = data.ranks_along(data.get_coordinate() or (), [data.ndim - 1])
    mesh = data if data.ndim == 1 else rebuild_mesh(data.device_type, line, (ways,))
    offers = [
        _Offer(parameter, owner, mesh, _policy_for(dtype, precision))
        for parameter, owner, dtype in zip(parameters, owners, dtypes, strict=True)
    ]
    sent = [x.contiguous().view(-1).view(torch.uint8) for offer in offers for x in offer.sent]
    batch = Batch([dealt((ways, len(x)), Shard(0), ways, own) for x in sent], data, torch.uint8)

    def finish(buffer: Tensor) -> list[Tensor]:
        wholes = iter(batch.wholes(buffer))
        return [offer.whole([next(wholes) for _ in offer.sent]) for offer in offers]

    return sending_all(parameters, data, batch.all_gather, batch.pack(sent)), finish


def _policy_for(dtype: torch.dtype, precision: MixedPrecisionPolicy) -> MixedPrecisionPolicy:
    """A subclass reads its dtype off the policy."""
    is_uniform = precision.param_dtype_override_fn is None
    return precision if is_uniform else dataclasses.replace(precision, param_dtype=dtype)


class _Offer:
    """What one parameter sends: the pieces that it names, and then what it may keep to itself."""

    def __init__(
        self, parameter: DTensor, owner: nn.Module, mesh: DeviceMesh, precision: Any
    ) -> None:
        self.part = cast(Any, parameter._local_tensor)
        self.shape, self.dtype = parameter.shape, precision.param_dtype or parameter.dtype
        before = self.part.fsdp_pre_all_gather
        more = parameter.shape, parameter.stride(), owner, precision
        pieces, self.notes = before(mesh, *more[: len(inspect.signature(before).parameters) - 1])
        most = -(-len(parameter) // mesh.size())
        self.pieces = [
            _padded(x, most) if x.shape[:1] == self.part.shape[:1] else x for x in pieces
        ]
        notes = self.notes if isinstance(self.notes, tuple | list) else [self.notes]
        inner = set(map(id, inner_tensors(self.part).values()))
        self.sent = [*self.pieces, *(note for note in notes if id(note) in inner)]

    def whole(self, received: list[Tensor]) -> Tensor:
        """`received` has a row of bytes for each rank."""
        for copies in received[len(self.pieces) :]:
            if not copies.is_cpu:
                assert_on_device((copies == copies[0]).all(), _APART)
            elif run_of(copies).has_values and not (copies == copies[0]).all():
                raise ShardingError(_APART)
        pairs = zip(received, self.pieces, strict=False)
        outputs = tuple(x.view(-1).view(like.dtype).view(-1, *like.shape[1:]) for x, like in pairs)
        whole: Tensor = self.part.fsdp_post_all_gather(outputs, self.notes, self.dtype)[0]
        return whole if whole.shape == self.shape else whole[: self.shape[0]]


def _padded(piece: Tensor, rows: int) -> Tensor:
    missing = rows - len(piece)
    return torch.cat([piece, piece.new_zeros(missing, *piece.shape[1:])]) if missing else piece
