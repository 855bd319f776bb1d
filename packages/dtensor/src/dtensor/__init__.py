"""Tensors sharded over a mesh of ranks, which give the answers of one device."""

import dtensor._rules  # noqa: F401 (fills the table of rules)
from dtensor._distribute import distribute_tensor
from dtensor._errors import GatherWarning, ShardingError
from dtensor._layout.mesh import DeviceMesh, init_device_mesh
from dtensor._layout.placement import Partial, Placement, Replicate, Shard
from dtensor._local import implicit_replication, local_map, register_sharding
from dtensor._planning.call import Call
from dtensor._planning.signature import JOINT, SEPARATE, Signature, Window
from dtensor._planning.table import rule
from dtensor._runtime.oversight import strict
from dtensor._runtime.share import Share
from dtensor._tensor import DTensor

__version__ = "0.1.0"

__all__ = [
    "JOINT",
    "SEPARATE",
    "Call",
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
    "distribute_tensor",
    "implicit_replication",
    "init_device_mesh",
    "local_map",
    "register_sharding",
    "rule",
    "strict",
]
