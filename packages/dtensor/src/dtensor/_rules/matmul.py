"""Products of matrices and vectors. `matmul`, `linear` and `einsum` come down to these."""

import torch

from dtensor._planning.call import Call
from dtensor._planning.signature import SEPARATE, Signature
from dtensor._planning.table import rule

aten = torch.ops.aten

rule(aten.mm, "m k, k n -> m n", linear=SEPARATE)
rule(aten.bmm, "b m k, b k n -> b m n", linear=SEPARATE)
rule(aten.mv, "m k, k -> m", linear=SEPARATE)
rule([aten.dot, aten.vdot], "k, k ->", linear=SEPARATE)
rule(aten.linear.default, "... k, n k, n -> ... n", linear=SEPARATE, added="bias")


def _added_to(op: object, first: str, second: str, result: str) -> None:
    """An operator that adds its first operand, which broadcasts, to a product."""

    @rule(op)
    def signature(call: Call) -> Signature:
        dims = result.split()
        bias = dims[len(dims) - call["self"].ndim :]
        return Signature([bias, first, second], [result], linear=SEPARATE, added="self")


_added_to(aten.addmm, "m k", "k n", "m n")
_added_to(aten.addmv, "m k", "k", "m")
_added_to(aten.addbmm, "b m k", "b k n", "m n")
_added_to(aten.baddbmm, "b m k", "b k n", "b m n")
_added_to(aten.addr, "m", "n", "m n")
