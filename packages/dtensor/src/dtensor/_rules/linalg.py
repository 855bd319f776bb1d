"""Linear algebra and Fourier transforms: whole matrices and signals, divided by batch."""

from typing import Any

import torch
from torch import Tensor

from dtensor._layout.layout import Layout
from dtensor._moves.pieces import put
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.declaring import rule
from dtensor._planning.record import ValueCheck
from dtensor._planning.signature import SEPARATE, Signature, Term, parse
from dtensor._rules.dims import along

aten = torch.ops.aten

_CHOLESKY = [aten.cholesky] if hasattr(aten, "cholesky") else []  # Torch 2.14 has removed it.

_BAD_MATRIX = ValueCheck("self A", on_any_device=True)
_IF_ASKED = _BAD_MATRIX._replace(when=lambda call: call["check_errors"])
_BAD_PIVOTS = ValueCheck("pivots LU_pivots")


def _batched(call: Call, cores: str, **options: Any) -> Signature | None:
    """`cores` has each tensor's last dimensions. Those before them are a batch that broadcasts."""

    def terms(tensor: Layout, core: Any) -> list[Term]:
        return [*range(tensor.ndim - len(core), 0, -1), *core]

    given, returned = parse(cores)
    by_name = dict(zip(call.schema.tensors, given, strict=False))
    inputs = [
        terms(operand, by_name[slot.name])
        for slot, operand in zip(call.slots, call.operands, strict=True)
    ]
    factors: set[Any] = {term for dims in inputs for term in dims} - {None}
    outputs: list[list[Term]] = []
    whole: set[Any] = set()
    for result, core in zip(call.results, returned, strict=True):
        if tuple(result.shape) in ((0,), (0, 0)):  # Stands for a result that was not asked for.
            outputs.append([None] * result.ndim)
        else:
            outputs.append(terms(result, core))
            # A rank with no part of such a factor would still have to compute this result.
            whole |= factors - set(outputs[-1])
    return Signature(inputs, outputs, reduce=None, whole=whole, **options)


def batched(ops: Any, cores: str, **options: Any) -> None:
    rule(ops, cores=cores, **options)(_batched)


batched([*_CHOLESKY, aten.cholesky_inverse], "_ _ -> _ _", value_check=_BAD_MATRIX)
batched(aten.linalg_matrix_exp, "_ _ -> _ _")
batched([aten.linalg_cholesky_ex, aten.linalg_inv_ex], "_ _ -> _ _, ", value_check=_IF_ASKED)
batched(
    [aten.linalg_lu_factor_ex, aten.linalg_ldl_factor_ex], "_ _ -> _ _, _, ", value_check=_IF_ASKED
)
batched([aten._linalg_eigh, aten.linalg_eig], "_ _ -> _, _ _", value_check=_BAD_MATRIX)
batched(aten._linalg_eigvals, "_ _ -> _", value_check=_BAD_MATRIX)
batched(aten._linalg_det, "_ _ -> , _ _, _")
batched(aten._linalg_slogdet, "_ _ -> , , _ _, _")
batched(aten._linalg_svd, "_ _ -> _ _, _, _ _", value_check=_BAD_MATRIX)
batched(aten.linalg_qr, "_ _ -> _ _, _ _")
batched(aten.geqrf, "_ _ -> _ _, _")
batched(aten.linalg_lu, "_ _ -> _ _, _ _, _ _")
batched(aten.lu_unpack, "_ _, _ -> _ _, _ _, _ _", value_check=_BAD_PIVOTS)
batched(aten.linalg_pinv.atol_rtol_tensor, "_ _, , -> _ _", value_check=_BAD_MATRIX)
batched(aten.linalg_householder_product, "_ _, _ -> _ _")
batched(aten.triangular_solve, "_ _, _ _ -> _ _, _ _")
batched([aten.cholesky_solve, aten._cholesky_solve_helper], "_ k, _ _ -> _ k", linear="self")
batched(aten.linalg_ldl_solve, "_ _, _, _ k -> _ k", linear="B", value_check=_BAD_PIVOTS)


@rule([aten.linalg_solve_triangular, aten.ormqr])
@rule(aten.linalg_lu_solve, value_check=_BAD_PIVOTS)
def _applied(call: Call) -> Signature | None:
    """A factored matrix acts on each column, or each row, of the last operand by itself."""
    sides = "_ k" if call["left"] else "k _"
    factored = "_ _, _" if len(call.operands) == 3 else "_ _"
    return _batched(call, f"{factored}, {sides} -> {sides}", linear=call.slots[-1].name)


@rule(aten._linalg_solve_ex, value_check=_IF_ASKED)
def _solve(call: Call) -> Signature | None:
    matrix, sides = call.operands
    if sides.ndim == 1 or tuple(sides.shape) == tuple(matrix.shape[:-1]):
        return _batched(call, "_ _, _ -> _, _ _, _, ")
    if sides.ndim != matrix.ndim - 1:
        return _batched(call, "_ _, _ _ -> _ _, _ _, _, ")

    def solve(share: Share, matrix: Tensor, sides: Tensor, **options: Any) -> Any:
        # By their local shapes alone, these could pass for a batch of vectors.
        return share.op(matrix, sides.unsqueeze(0), **options)

    return _batched(call, "_ _, _ _ -> _ _, _ _, _, ", local=solve)


@rule(aten._linalg_check_errors, value_check=ValueCheck("info", on_any_device=True))
def _check_errors(call: Call) -> Signature:
    dims = range(call["info"].ndim)

    def check(share: Share, info: Tensor, *args: Any, **kwargs: Any) -> None:
        # The message names the bad matrix by its place in the batch.
        whole = info.new_zeros([share.size(dim) for dim in dims])
        put(whole, {dim: share.positions(dim) for dim in dims}, info)
        share.op(whole, *args, **kwargs)

    return Signature([list(dims)], [[]], reduce=None, local=check, when=dims)


rule(aten.linalg_cross, linear=SEPARATE)(along)
rule([aten._fft_c2c, aten._fft_r2c, aten._fft_c2r], linear="self")(along)
