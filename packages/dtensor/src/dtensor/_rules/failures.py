"""The operators that refuse some values, and the arguments that hold those values."""

from typing import Any

import torch

from dtensor._planning.call import Call
from dtensor._planning.declaring import declare
from dtensor._planning.record import ValueCheck
from dtensor._rules.linalg import CHOLESKY

aten = torch.ops.aten


def may_refuse(ops: Any, arguments: str, **options: Any) -> None:
    declare(ops, value_check=ValueCheck(arguments, **options))


def _of_integers(call: Call) -> bool:
    return not any(x.dtype.is_floating_point or x.dtype.is_complex for x in call.results)


may_refuse(
    [
        *(aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.take, aten.put),
        *(aten.index_select, aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce),
    ],
    "index",
)
may_refuse([aten.index, aten.index_put, aten._index_put_impl, aten.embedding], "indices")
may_refuse([aten._unsafe_index, aten._unsafe_index_put], "indices")
may_refuse([aten._embedding_bag, aten._embedding_bag_forward_only], "indices offsets")
may_refuse([aten.max_unpool2d, aten.max_unpool3d], "indices")
may_refuse(aten.searchsorted, "sorter", when=lambda call: call["sorter"] is not None)

may_refuse([aten.nll_loss_forward, aten.nll_loss2d_forward], "target")
may_refuse([aten.multi_margin_loss, aten.multilabel_margin_loss_forward], "target")
may_refuse(aten.binary_cross_entropy, "self target")
may_refuse(aten._ctc_loss, "targets input_lengths target_lengths")

may_refuse([aten.div, aten.floor_divide, aten.remainder, aten.fmod], "other", when=_of_integers)

may_refuse(aten._linalg_check_errors, "info", on_any_device=True)
may_refuse(
    [
        *(*CHOLESKY, aten.cholesky_inverse, aten.linalg_pinv, aten._linalg_svd),
        *(aten._linalg_eigh, aten.linalg_eig, aten._linalg_eigvals),
    ],
    "self A",
    on_any_device=True,
)
may_refuse(
    [
        *(aten.linalg_cholesky_ex, aten.linalg_inv_ex, aten._linalg_solve_ex),
        *(aten.linalg_lu_factor_ex, aten.linalg_ldl_factor_ex),
    ],
    "self A",
    when=lambda call: call["check_errors"],
    on_any_device=True,
)
may_refuse([aten.linalg_lu_solve, aten.linalg_ldl_solve, aten.lu_unpack], "pivots LU_pivots")
