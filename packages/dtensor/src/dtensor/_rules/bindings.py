"""Operators whose Python functions take the same arguments, and read them in half the time."""

import torch

from dtensor._planning.declaring import declare

aten = torch.ops.aten

for _op in (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.cat.default),
    *(aten.bmm.default, aten.sum.dim_IntList, aten.mean.dim),
    *(aten.t.default, aten.transpose.int, aten.permute.default),
):
    declare(_op, kernel=lambda *_, op=_op, **__: getattr(torch, op.overloadpacket.__name__))
