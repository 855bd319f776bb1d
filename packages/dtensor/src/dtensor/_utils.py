"""`torch.distributed.tensor._utils`, as far as training libraries call it."""

from dtensor._api.shapes import compute_local_shape_and_global_offset

__all__ = ["compute_local_shape_and_global_offset"]
