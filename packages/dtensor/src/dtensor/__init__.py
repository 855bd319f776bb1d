"""Tensors sharded over a mesh of ranks, which give the answers of one device."""

import dtensor._api.exported  # Defines operators that exported programs hold.
import dtensor._random
import dtensor._rules  # noqa: F401 (fills the table of rules)
from dtensor._api.capture import capture
from dtensor._api.distribute import distribute_tensor
from dtensor._api.factories import empty, full, ones, rand, randn, zeros
from dtensor._api.local_map import local_map
from dtensor._api.modules import distribute_module
from dtensor._api.register_sharding import register_sharding, rule
from dtensor._api.shapes import compute_local_shape_and_global_offset
from dtensor._conversion.pickling import saving_parts
from dtensor._errors import CaptureWarning, GatherWarning, ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import init_device_mesh
from dtensor._layout.placement import Partial, Placement, Replicate, Shard
from dtensor._moves.events import strict
from dtensor._moves.share import Share
from dtensor._planning.call import Call
from dtensor._planning.signature import JOINT, SEPARATE, Signature, Window
from dtensor._rng.mode import counter_based_rng
from dtensor._runtime.plain import implicit_replication
from dtensor._tensor import DTensor

__version__ = "0.3.0"

__all__ = [
    "JOINT",
    "SEPARATE",
    "Call",
    "CaptureWarning",
    "DTensor",
    "DeviceMesh",
    "GatherWarning",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "ShardingError",
    "Share",
    "Signature",
    "Window",
    "capture",
    "compute_local_shape_and_global_offset",
    "counter_based_rng",
    "distribute_module",
    "distribute_tensor",
    "empty",
    "full",
    "implicit_replication",
    "init_device_mesh",
    "local_map",
    "ones",
    "rand",
    "randn",
    "register_sharding",
    "rule",
    "saving_parts",
    "strict",
    "zeros",
]
