"""Making the ranks' copies of a module's tensors equal, and keeping them so."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

import funcol
from dtensor._errors import ShardingError
from dtensor._layout.launch import has_no_peers
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import dims_in, lifted, shared_root
from dtensor._moves.control import Control
from dtensor._moves.packed import inner_tensors, is_packed
from dtensor._moves.pieces import copy_into
from dtensor._rng.generators import adopt
from dtensor._runtime.labels import active_ledger
from dtensor._runtime.sharded import Sharded
from dtensor._torch import is_faking, unrecorded
from funcol._internals import are_near, summary_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The modules whose unsharded parameters each rank of a mesh trains for itself.
_replicated: weakref.WeakKeyDictionary[nn.Module, DeviceMesh] = weakref.WeakKeyDictionary()
# For an optimizer: how often each set of ranks had drifted apart when it last looked.
_seen: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()


def has_peers(mesh: DeviceMesh) -> bool:
    """Whether the mesh's other ranks really make this call too."""
    is_pretended = has_no_peers() or is_faking()
    return mesh.size() > 1 and not is_pretended and mesh.get_coordinate() is not None


def check_source(source: Any, mesh: DeviceMesh) -> None:
    if source is not None and source not in range(mesh.size()):
        raise ShardingError(
            f"src_data_rank is {source!r}, but {mesh} has {mesh.size()} ranks. Give a "
            "position in it, or None to use each rank's own values."
        )


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if not isinstance(tensor, Sharded)}


def make_alike(tensors: Mapping[str, Tensor], mesh: DeviceMesh, source: int | None) -> None:
    """Give `tensors` the values of the rank at `source`; or with None, check that all have them.

    Only those that differ are sent. Of a DTensor the part counts. A tensor that some rank lacks,
    or has in another shape or on the meta device, is left alone.
    """
    if not has_peers(mesh) or (source is None and active_ledger() is None):
        return
    parts = {name: t._current() if isinstance(t, Sharded) else t for name, t in tensors.items()}
    for name, part in list(parts.items()):
        if is_packed(part):
            inner = {f"{name}.{field}": value for field, value in inner_tensors(part).items()}
            parts, tensors = parts | inner, {**tensors, **inner}
    with unrecorded():
        own = {
            name: (part.shape, part.dtype, summary_of(part if source is None else _bits(part)))
            for name, part in parts.items()
            if type(part) in (Tensor, nn.Parameter) and part.layout is torch.strided
            if not (part.is_meta or part.is_quantized or part.is_nested)
        }
    everyone = Control("comparing a module's tensors", mesh.ranks).values(own)
    for name, (*form, first) in everyone[0].items():
        if not all(name in each and list(each[name][:2]) == form for each in everyone):
            continue
        others = dict(zip(mesh.ranks, (each[name][2] for each in everyone), strict=True))
        if source is not None:
            if any(other != first for other in others.values()):
                _receive(tensors[name], parts[name], mesh, source)
        elif odd := [rank for rank, other in others.items() if not are_near(first, other)]:
            raise ShardingError(
                f"src_data_rank=None says that all ranks have the same values, but {name!r} "
                f"differs between ranks {mesh.ranks[0]} and {odd[0]}. Leave it out to use the "
                "first rank's, give all ranks one seed, or shard on the meta device and fill the "
                "model afterwards."
            )


def _bits(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def _receive(tensor: Tensor, part: Tensor, mesh: DeviceMesh, source: int) -> None:
    with torch.inference_mode(part.is_inference()), torch.no_grad():
        copy_into(part, funcol.wait_tensor(funcol.broadcast(part.detach(), source, mesh.ranks)))
        if isinstance(tensor, Sharded):
            tensor._note_write()


def share_generators(mesh: DeviceMesh) -> None:
    """Give all ranks the first one's default generators: the CPU's, and the mesh's device's."""
    if has_peers(mesh):
        for device in dict.fromkeys(("cpu", mesh.device_type)):
            adopt(mesh, None, torch.empty(0, device=device))


def keep_alike(module: nn.Module, mesh: DeviceMesh) -> None:
    """Undo the drift of those parameters of `module` that every rank of the 1-D `mesh` has whole.

    Ranks whose arithmetic differs in its last bits train them to values that move ever further
    apart. Once that shows in the claims, an optimizer's step ends with the first rank's values.
    """
    if has_peers(mesh):
        _replicated[module] = mesh
        _watch_steps()


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    if is_dynamo_compiling() or (ledger := active_ledger()) is None or not ledger.drifts:
        return
    before, _seen[optimizer] = _seen.get(optimizer, {}), dict(ledger.drifts)
    drifted = [ranks for ranks, count in ledger.drifts.items() if count != before.get(ranks)]
    meshes = {
        id(parameter): mesh
        for module, mesh in list(_replicated.items())
        if any(ranks.issuperset(mesh.ranks) for ranks in drifted)
        for parameter in module.parameters()
    }
    found: dict[DeviceMesh, dict[str, Tensor]] = {}
    for index, parameter in enumerate(_parameters(optimizer)):
        if (mesh := meshes.get(id(parameter))) is not None and _is_replica(parameter, mesh):
            state = {"": parameter, **optimizer.state.get(parameter, {})}
            found.setdefault(mesh, {}).update(
                (f"{index} {name}", value)
                for name, value in state.items()
                if isinstance(value, Tensor) and _is_replica(value, mesh)
            )
    for mesh, tensors in found.items():
        make_alike(tensors, mesh, 0)


def _parameters(optimizer: Optimizer) -> Iterable[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _is_replica(tensor: Tensor, mesh: DeviceMesh) -> bool:
    if not isinstance(tensor, Sharded):
        return True
    if (root := shared_root((tensor._layout.mesh, mesh))) is None:
        return False
    placements = lifted(tensor._layout, root).placements
    return all(placements[dim].is_replicate() for dim in dims_in(mesh, root) or ())
