"""The collectives of `torch.distributed`, which fill their outputs, in terms of funcol's five.

Those with a root are uneven exchanges, so no data goes where it is not needed, and the call check
sees ranks that name different roots.
"""

import math
from collections.abc import Sequence
from typing import final

import torch
from torch import Tensor

from funcol import _calls
from funcol._backend import Backend
from funcol._distributed.options import Options
from funcol._transports.arithmetic import concatenate
from funcol._transports.interface import can_share
from funcol._world.groups import Group, Request


@final
class InPlace:
    """One call's group, back end and options. Every method takes the outputs, then the inputs."""

    def __init__(self, group: Group, backend: Backend, options: Options) -> None:
        self._group = group
        self._backend = backend
        self._options = options

    def all_reduce(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        request = (_calls.all_reduce, self._options.reduction)
        for output, tensor in zip(outputs, inputs, strict=True):
            self._run_into(request, self._scaled(tensor), output)

    def broadcast(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        (tensor,) = inputs
        result = self._run((_calls.broadcast, self._root()), tensor)
        if self._group.rank != self._root():
            _fill(outputs, result)

    def reduce(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        (tensor,) = inputs
        request = (_calls.reduce_scatter, self._options.reduction, 0, self._at_root(1))
        result = self._run(request, self._scaled(tensor).unsqueeze(0))
        if self._group.rank == self._root():
            _fill(outputs, result)

    def all_gather(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        """`outputs` has one tensor for each input, for each rank."""
        self._check_count("output", outputs, len(inputs))
        for index, tensor in enumerate(inputs):
            parts = outputs[index :: len(inputs)]
            _check_dtypes(tensor, *parts)
            _fill(parts, self._run((_calls.all_gather, 0, _counts(parts)), tensor.reshape(-1)))

    def all_gather_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._check_piece("output", output, tensor)
            self._run_into((_calls.all_gather, 0, None), tensor.reshape(-1), output)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        self._check_count("input", inputs)
        _check_dtypes(*outputs, *inputs)
        request = (_calls.reduce_scatter, self._options.reduction, 0, _counts(inputs))
        _fill(outputs, self._run(request, self._scaled(_joined(inputs))))

    def reduce_scatter_single(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        request = (_calls.reduce_scatter, self._options.reduction, 0, None)
        for output, tensor in zip(outputs, inputs, strict=True):
            self._check_piece("input", tensor, output)
            self._run_into(request, self._scaled(tensor).reshape(-1), output)

    def gather(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        (tensor,) = inputs
        received = (0,) * self._group.size
        if self._group.rank == self._root():
            self._check_count("output", outputs)
            received = _counts(outputs)
        self._exchange(outputs, received, tensor, self._at_root(tensor.numel()))

    def scatter(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        (output,) = outputs
        tensor, sent = output.new_empty(0), (0,) * self._group.size
        if self._group.rank == self._root():
            self._check_count("input", inputs)
            tensor, sent = _joined(inputs), _counts(inputs)
        self._exchange(outputs, self._at_root(output.numel()), tensor, sent)

    def all_to_all(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        self._check_count("output", outputs)
        self._check_count("input", inputs)
        self._exchange(outputs, _counts(outputs), _joined(inputs), _counts(inputs))

    def all_to_all_single(
        self, outputs: list[Tensor], inputs: list[Tensor], received: list[int], sent: list[int]
    ) -> None:
        (output,), (tensor,) = outputs, inputs
        self._exchange(
            outputs,
            self._split("output", output, received),
            tensor,
            self._split("input", tensor, sent),
        )

    def barrier(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        # A dtype and a reduction that no user's call is likely to be mistaken for.
        self._run((_calls.all_reduce, "bxor"), torch.zeros(1, dtype=torch.bool, device="cpu"))

    def _run(self, request: Request, tensor: Tensor) -> Tensor:
        # The engine reads memory, which knows nothing of a pending conjugation or negation.
        tensor = tensor.resolve_conj().resolve_neg()
        if self._backend == "native":
            return self._group.run(request, tensor)
        return self._group.start(request, tensor)[1]()

    def _run_into(self, request: Request, tensor: Tensor, output: Tensor) -> None:
        is_plain = all(
            each.is_contiguous() and not each.is_conj() and not each.is_neg()
            for each in (tensor, output)
        )
        if self._backend == "native" and is_plain and can_share(tensor, output, self._group.rank):
            shape = tensor.shape if request[0] is _calls.all_reduce else (output.numel(),)
            self._group.run_into(request, tensor.detach(), output.data.view(shape))
        else:
            _fill([output], self._run(request, tensor))

    def _exchange(
        self,
        outputs: list[Tensor],
        received: tuple[int, ...],
        tensor: Tensor,
        sent: tuple[int, ...],
    ) -> None:
        _check_dtypes(tensor, *outputs)
        _fill(outputs, self._run((_calls.all_to_all, received, sent), tensor.reshape(-1)))

    def _scaled(self, tensor: Tensor) -> Tensor:
        factor = self._options.factor
        if factor is None:
            return tensor
        if not tensor.is_floating_point():
            raise TypeError(f"PREMUL_SUM is not defined for {tensor.dtype}. Cast it to float32.")
        return tensor * (factor.item() if isinstance(factor, Tensor) else factor)

    def _root(self) -> int:
        root, size = self._options.root, self._group.size
        if not 0 <= root < size:
            raise ValueError(f"The root, {root}, is not in the group. Pass 0 to {size - 1}.")
        return root

    def _at_root(self, count: int) -> tuple[int, ...]:
        root = self._root()
        return tuple(count if rank == root else 0 for rank in range(self._group.size))

    def _split(self, name: str, tensor: Tensor, rows: list[int]) -> tuple[int, ...]:
        """Count in elements, because the rows of the input and of the output need not be alike."""
        size, length = self._group.size, len(tensor)
        rows = rows or [length // size] * size
        if len(rows) != size or sum(rows) != length:
            raise ValueError(
                f"The {name}'s {length} rows do not split into {rows}. Pass {name}_split_sizes "
                f"with a size for each of the {size} ranks, that add up to {length}."
            )
        return tuple(count * math.prod(tensor.shape[1:]) for count in rows)

    def _check_count(self, name: str, tensors: list[Tensor], each: int = 1) -> None:
        if len(tensors) != each * self._group.size:
            raise ValueError(
                f"The {name} list has {len(tensors)} tensors, in a group of {self._group.size}. "
                f"Pass {each} for each rank."
            )

    def _check_piece(self, name: str, whole: Tensor, piece: Tensor) -> None:
        _check_dtypes(whole, piece)
        if whole.numel() != piece.numel() * self._group.size:
            raise ValueError(
                f"The {name} has {whole.numel()} elements. Pass one with {piece.numel()} for each "
                f"of the {self._group.size} ranks."
            )


def _counts(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.numel() for tensor in tensors)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    _check_dtypes(*tensors)
    return concatenate([tensor.reshape(-1) for tensor in tensors])


def _check_dtypes(*tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(
            f"A collective's tensors have the dtypes {[tensor.dtype for tensor in tensors]}. "
            "Give the inputs and the outputs the same one."
        )


def _fill(outputs: list[Tensor], result: Tensor) -> None:
    """Deal the result's elements out to the outputs, whose version counters stay, as on gloo."""
    counts = _counts(outputs)
    if sum(counts) != result.numel():
        raise ValueError(
            f"The output has {sum(counts)} elements, but the result has {result.numel()}. "
            "Pass an output of the result's size."
        )
    pieces = [result] if len(outputs) == 1 else result.view(-1).split_with_sizes(counts)
    for output, piece in zip(outputs, pieces, strict=True):
        output.data.copy_(piece if piece.shape == output.shape else piece.view(output.shape))
