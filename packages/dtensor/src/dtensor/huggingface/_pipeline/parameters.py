"""A pipeline's parameters: at rest as all ranks see them, and in use as a stage's ranks do.

At rest a parameter is a DTensor on the ranks of the stages that need it, and empty elsewhere. So
every rank has the whole model's list of them, and optimizers, clipping and checkpoints need know
nothing of stages. Its mesh starts with the dimension "copies", for all that does not split it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard, final

import torch
from torch import Tensor, nn

import funcol
from dtensor._api.parameters import Slot, refill
from dtensor._conversion import boundary
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh, rebuild_mesh
from dtensor._layout.meshes import root_dims, root_of
from dtensor._layout.placement import REPLICATE
from dtensor._runtime.labels import born, label_of
from dtensor._tensor import DTensor
from dtensor._torch import buffers_of, parameters_of
from dtensor.checkpoint._torch import unsaved_buffers
from dtensor.huggingface._pipeline.cutting import Cut
from dtensor.parallel._experts.calls import standing_in
from funcol._internals import derive

_COPIES = "copies"
_GRADIENTS = "pipeline gradients"


class Held(NamedTuple):
    """A parameter or a block's buffer, the places that have it, and the stages that need it."""

    tensor: Any
    slots: list[Slot]
    owners: tuple[int, ...]


@final
class Parameters:
    """`stages` has each stage's ranks, in one order. `own` is this rank's stage as a mesh."""

    def __init__(
        self, model: nn.Module, cut: Cut, stages: list[tuple[int, ...]], own: DeviceMesh
    ) -> None:
        self._model, self._cut, self._stages, self._own = model, cut, stages, own
        self._stage = stages.index(own.ranks)
        # By a mesh at rest, the one in use; None for a plain tensor.
        self._in_use: dict[DeviceMesh, DeviceMesh | None] = {}

    def settle(self) -> list[Held]:
        """All of them, at rest. Those that are new stay the same objects, for an optimizer."""
        found: dict[int, Held] = {}
        for name, slot, tensor in self._named():
            held = found.get(id(tensor), Held(tensor, [], ()))
            owners = tuple(sorted({*held.owners, *self._cut.owners_of(name)}))
            found[id(tensor)] = Held(tensor, [*held.slots, slot], owners)
        return [self._at_rest(held) for held in found.values()]

    def _named(self) -> Iterator[tuple[str, Slot, Tensor]]:
        for path, module in self._model.named_modules(remove_duplicate=False):
            tensors = dict(parameters_of(module))
            if path.startswith(f"{self._cut.path}.") and buffers_of(module):  # It may change them.
                unsaved = unsaved_buffers(module)
                tensors |= {n: x for n, x in buffers_of(module).items() if n not in unsaved}
            for name, tensor in tensors.items():
                if tensor is not None:
                    yield f"{path}.{name}".removeprefix("."), (module, name), tensor

    def _at_rest(self, held: Held) -> Held:
        tensor, (module, name) = held.tensor, held.slots[0]
        if self._is_at_rest(tensor):
            ranks = set(tensor.device_mesh.ranks)
            owners = tuple(at for at, own in enumerate(self._stages) if own[0] in ranks)
            if set(held.owners) <= set(owners):
                return held._replace(owners=owners)
        elif not isinstance(tensor, DTensor) or self._is_on_the_stage(tensor):
            with torch.inference_mode(False), torch.no_grad():
                return self._put_to_rest(held)
        raise ShardingError(
            f"{type(module).__name__}.{name} lies on {tensor.device_mesh}, but the stages "
            f"{list(held.owners)} need it. Tie or change weights before the model is saved, and "
            "load that; or give the module a plain parameter."
        )

    def _is_at_rest(self, tensor: Tensor) -> TypeGuard[DTensor]:
        return isinstance(tensor, DTensor) and tensor.device_mesh in self._in_use

    def _is_on_the_stage(self, tensor: DTensor) -> bool:
        return set(root_of(tensor.device_mesh).ranks) == set(self._own.ranks)

    def _put_to_rest(self, held: Held) -> Held:
        tensor = held.tensor
        is_plain = not isinstance(tensor, DTensor)
        used = None if is_plain else tensor.device_mesh
        self._in_use[mesh := self._mesh_at_rest(used, held.owners)] = used
        placements, order = ((), ()) if is_plain else (tensor.placements, tensor._layout.order)
        order = [0, *(m + 1 for m in order)]
        layout = Layout.of(mesh, [REPLICATE, *placements], tensor.shape, tensor.dtype, order=order)
        local = tensor.detach() if is_plain else tensor._current()
        local = local if local.is_meta else local.to(mesh.device_type)
        local = local.contiguous() if self._stage in held.owners else local.new_empty(0)
        value = DTensor._wrap(local, layout)
        if isinstance(tensor, nn.Parameter):
            refill(tensor, value)
            # To `fully_shard`, it is now only what stands for this one in use.
            held.tensor._data_mesh = held.tensor._compute_dtype = None
            return held
        for module, name in held.slots:
            buffers_of(module)[name] = value
        return held._replace(tensor=born(value))

    def _mesh_at_rest(self, used: DeviceMesh | None, owners: tuple[int, ...]) -> DeviceMesh:
        root, dims = (self._own, ()) if used is None else (root_of(used), root_dims(used))
        others = [dim for dim in range(root.ndim) if dim not in dims]
        places = {rank: place for place, rank in enumerate(self._own.ranks)}
        order = [places[rank] for rank in root.ranks_along((0,) * root.ndim, [*others, *dims])]
        ranks = tuple(self._stages[stage][place] for stage in owners for place in order)
        shape, names = ((), ()) if used is None else (used.shape, tuple(used._lines_from()))
        copies = len(ranks) // (1 if used is None else used.size())
        return rebuild_mesh(root.device_type, ranks, (copies, *shape), (_COPIES, *names))

    def _layout_in_use(self, tensor: DTensor) -> Layout | None:
        layout = tensor._layout
        if (mesh := self._in_use[layout.mesh]) is None:
            return None
        return layout.placed(layout.placements[1:], [m - 1 for m in layout.order if m], mesh)

    @contextlib.contextmanager
    def in_use(self, everything: list[Held], zeros: Any) -> Iterator[list[Tensor | None]]:
        """Give the modules this stage's tensors, and `zeros(tensor)` for those that it lacks.

        Yields the former, which get the gradients. Other stages' blocks are left alone.
        """
        blocks = self._model.get_submodule(self._cut.path)
        inside = set(blocks.modules())
        with contextlib.ExitStack() as stack:
            used: list[Tensor | None] = []
            for held in everything:
                used.append(self._used(held.tensor) if self._stage in held.owners else None)
                for slot in held.slots:
                    if used[-1] is not None:
                        stack.enter_context(_holding(slot, used[-1]))
                    elif slot[0] not in inside:
                        stack.enter_context(_lacking(slot, zeros(held.tensor)))
            yield used

    def _used(self, tensor: DTensor) -> Tensor:
        used = tensor._current().detach()
        if (layout := self._layout_in_use(tensor)) is not None:
            used = DTensor._wrap(used, layout)
        if isinstance(tensor, nn.Parameter):
            used = nn.Parameter(used, tensor.requires_grad)
        if isinstance(used, DTensor):
            used._label = label_of(tensor)
        return used

    def gradient(self, held: Held, used: Tensor | None, line: tuple[int, ...]) -> DTensor:
        """That of a parameter at rest, from what the stages that need it have in `used`."""
        tensor = held.tensor
        if used is None:
            local = tensor._local_tensor.new_empty(0)
        elif used.grad is None:
            local = torch.zeros_like(tensor._local_tensor)
        else:
            grad, used.grad = used.grad.to_dense() if used.grad.is_sparse else used.grad, None
            if (layout := self._layout_in_use(tensor)) is None:
                local = boundary.as_plain(grad)
            else:
                local = boundary.like_gradient_of(layout, grad)._current()
        if used is not None and len(held.owners) > 1:
            ranks = [line[stage] for stage in held.owners]
            local = funcol.wait_tensor(funcol.all_reduce(local, "sum", ranks, _GRADIENTS))
        grad = DTensor._wrap(local.contiguous(), tensor._layout.dense())
        grad._label = derive(1, label_of(tensor))
        return grad


@contextlib.contextmanager
def _holding(slot: Slot, used: Tensor) -> Iterator[None]:
    module, name = slot
    with standing_in(module, {name: used}):
        yield
        latest = buffers_of(module).get(name, used)
    if latest is not used:  # A buffer was assigned to.
        used.copy_(boundary.as_plain(latest.detach()))


@contextlib.contextmanager
def _lacking(slot: Slot, zeros: Tensor) -> Iterator[None]:
    """The module runs its class's own code on a tensor that is no parameter, and so in no unit."""
    module, name = slot
    table, attributes = parameters_of(module), vars(module)
    order, style = dict(table), None if any(module.children()) else attributes.pop("forward", None)
    del table[name]
    attributes[name] = zeros
    try:
        yield
    finally:
        del attributes[name]
        table.clear()
        table.update(order)
        if style is not None:
            attributes["forward"] = style
