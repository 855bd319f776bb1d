"""The operators whose half-precision terms are added up in float32, as on one device."""

import torch

from dtensor._planning.declaring import declare
from dtensor._planning.terms import HALVES

aten = torch.ops.aten

declare(
    [
        *(aten.sum, aten.nansum, aten.mean, aten.prod, aten.trace, aten.dot, aten.vdot),
        *(aten.linalg_vector_norm, aten.norm, aten.dist),
    ],
    accumulates=HALVES,
)

# A model spends its time in these. bfloat16 has the range of float32, so there a term is only
# rounded, which is not worth a float32 copy of each weight.
declare(
    [
        *(aten.mm, aten.bmm, aten.mv, aten._trilinear),
        *(aten.addmm, aten.addmv, aten.addbmm, aten.baddbmm),
        *(aten.convolution, aten.convolution_backward),
        *(aten._embedding_bag, aten._embedding_bag_forward_only),
        *(aten.native_layer_norm_backward, aten.native_group_norm_backward),
    ],
    accumulates=(torch.float16,),
)
