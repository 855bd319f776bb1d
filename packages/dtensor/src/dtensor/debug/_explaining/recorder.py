"""The mode under which `explain` runs a function, and notes each collective and each storage."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, final

import torch
from torch import Tensor
from torch.distributed import device_mesh as torch_mesh

import funcol
from dtensor._errors import ShardingError
from dtensor._layout.layout import Layout
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.mesh_sources import as_mesh
from dtensor._layout.meshes import root_of
from dtensor._moves.events import ControlCollective, Event, announce
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.record import record_of
from dtensor._planning.route import Hop
from dtensor._planning.schema import describe
from dtensor._tensor import DTensor
from dtensor._torch import READ_DEVICE, DispatchMode, FakeTensor, Operator, is_faking
from dtensor.debug._explaining.stand_ins import StandIns
from dtensor.debug._explaining.uses import Uses
from dtensor.debug._origins import Origin, Origins, locals_of
from dtensor.debug._report import Collective
from dtensor.debug._torch import GROUPED_MM, READ_VALUE, ranks_of_boxed_group
from subclass_core._internals import NEEDS_DATA

_FUNCOL = ("funcol_native", "funcol_legacy")
_FROM_DATA = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)
# Under a mode a wait copies its collective's result. That copy counts, and not the original, whose
# storage the engine may keep for another result.
_WAITS = tuple(getattr(torch.ops, namespace).wait_tensor.default for namespace in _FUNCOL)
# What the operators of `torch.distributed` call the tensors that a rank contributes.
_C10D_INPUTS = ("input_tensors", "input_tensor", "input_list", "inputs", "input", "tensors")


@final
class Recorder(DispatchMode):
    """With `stand_ins` it predicts, and keeps every operator away from the caller's tensors."""

    only_counts = True

    def __init__(
        self, origins: Origins, meshes: Sequence[DeviceMesh], stand_ins: StandIns | None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.origins, self.stand_ins = origins, stand_ins
        self.meshes = dict.fromkeys(meshes)
        # Modules go by their class for now: their paths depend on all that the call uses.
        self.sent: list[tuple[Collective, Origin]] = []
        self.unknown_values: list[Origin] = []
        self.uses = Uses()
        # The frame that has announced a last resort. What it sends is that gather.
        self._gathering: FrameType | None = None

    def hear(self, event: Event) -> None:
        if isinstance(event, ControlCollective):
            ranks = funcol.get_group_ranks(event.group)
            self._add(event.kind, event.shape, event.dtype, ranks, event.purpose)
        else:
            frames = itertools.dropwhile(
                lambda f: f.f_code is not announce.__code__, self.origins.frames()
            )
            self._gathering = next(frames).f_back if event.is_last_resort else None

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is READ_DEVICE and type(args[0]) is FakeTensor:  # Half of all calls.
            return args[0].fake_device
        operands = flattened((args, kwargs))
        phase = self.origins.note_operator(func, operands).phase
        if self._gathering is not None and self._gathering not in self.origins.frames():
            self._gathering = None  # A frame that has returned still holds its tensors.
        is_faked = self.stand_ins is not None and is_faking()
        if is_faked and func not in _FROM_DATA:
            args, kwargs = map_nested(self._fake, (args, kwargs))
            operands = flattened((args, kwargs))
        is_uncounted = func in _FROM_DATA or func in _WAITS
        self.uses.see_operands([] if is_uncounted else operands, phase, self.origins.frames())
        if DTensor in types:
            tensors = (x for x in operands if isinstance(x, DTensor))
            self.meshes.update((root_of(tensor.device_mesh), None) for tensor in tensors)
            return NotImplemented  # The DTensor then runs with this mode still on.
        if func.namespace in (*_FUNCOL, "c10d"):
            self._note_collective(func, describe(func).named(args, kwargs))
        try:
            kernel = _fake_grouped_mm if is_faked and func is GROUPED_MM else func
            result = kernel(*args, **kwargs)
        except NEEDS_DATA:
            return self._without_values(func, args)
        if func.namespace not in _FUNCOL or func in _WAITS:
            self.uses.see_results(flattened([result]))
        return result

    def _fake(self, value: Any) -> Any:
        """A constant that the search has not found gets a stand-in here, below autograd."""
        assert self.stand_ins is not None, "only a prediction has fakes"
        if not isinstance(value, Tensor) or self.stand_ins.owns(value):
            return value
        if value.requires_grad or isinstance(value, DTensor):
            raise ShardingError(
                f"explain has no fake stand-in for a tensor of shape {list(value.shape)} that is "
                f"used at {self.origins.locate('').lines[0]}. Pass it, or its module, as an "
                "argument: explain(fn, model, ...)."
            )
        return self.stand_ins.of(value)

    def _without_values(self, func: Operator, args: Sequence[Any]) -> float:
        origin = self.origins.locate(str(func))
        if func is READ_VALUE and args[0].is_floating_point():
            self.unknown_values.append(origin)
            return math.nan
        raise ShardingError(
            f"{origin.operator} at {origin.lines[0]} needs values, which fake tensors do not have. "
            "Leave it out of the function, or call explain with real tensors on every rank, as "
            "under funcol.simulate."
        ) from None

    def _note_collective(self, func: Operator, given: dict[str, Any]) -> None:
        kind = func.overloadpacket.__name__
        if "group_name" in given:
            tensor, ranks = given["input"], funcol.get_group_ranks(given["group_name"])
            self._add(kind, tuple(tensor.shape), tensor.dtype, ranks)
        elif "process_group" in given:
            tensors = flattened([given[name] for name in _C10D_INPUTS if name in given])
            dtype = tensors[0].dtype if tensors else torch.uint8
            length = sum(tensor.nbytes for tensor in tensors) // dtype.itemsize
            shape = tuple(tensors[0].shape) if len(tensors) == 1 else (length,)
            self._add(kind, shape, dtype, ranks_of_boxed_group(given["process_group"]))

    def _add(
        self,
        kind: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        ranks: Sequence[int],
        purpose: str | None = None,
    ) -> None:
        spans = ((mesh, _dims_spanned(mesh, ranks)) for mesh in self._likely_meshes())
        mesh, dims = next((pair for pair in spans if pair[1]), (None, ()))
        if mesh is not None:
            self.meshes[mesh] = None
        origin = self.origins.locate(kind)
        gathers = purpose is None and any(f is self._gathering for f in self.origins.frames())
        names = mesh and mesh.mesh_dim_names
        labels = [str(names[dim] if names else dim) for dim in dims]
        collective = Collective(
            kind=kind,
            bytes=math.prod(shape) * dtype.itemsize,
            dtype=str(dtype).removeprefix("torch."),
            shape=shape,
            mesh_dim="+".join(labels) or f"({len(ranks)} ranks)",
            mesh_dims=dims,
            ranks=tuple(ranks),
            phase="forward" if origin.phase == "forward" else "backward",
            operator=origin.operator,
            module=type(origin.modules[0][0]).__name__ if origin.modules else None,
            file=origin.lines[0].file,
            line=origin.lines[0].line,
            stack=origin.lines,
            is_last_resort=gathers,
            upkeep=purpose,
        )
        self.sent.append((collective, origin))

    def _likely_meshes(self) -> Iterator[DeviceMesh]:
        """A group is only its ranks. Of the meshes that have it, the nearest at hand counts."""
        # A list of the frames would hold this one, and that cycle would keep all their tensors.
        for frame in (f for f in self.origins.frames() if f.f_globals is not globals()):
            for value in locals_of(frame).values():
                if type(value) is Hop:
                    value = value.source
                if type(value) is DTensor:
                    value = value._layout
                if type(value) is Layout:
                    value = value.mesh
                if type(value) in (DeviceMesh, torch_mesh.DeviceMesh):
                    yield root_of(as_mesh(value))
        yield from self.meshes


def _fake_grouped_mm(*args: Any, **kwargs: Any) -> Any:
    meta = record_of(GROUPED_MM).meta
    assert meta is not None, "its rule needs one for the same reason"
    try:
        return meta(*args, **kwargs)
    except ValueError:  # For a faulty call, PyTorch's kernel has the message.
        return GROUPED_MM(*args, **kwargs)


def _dims_spanned(mesh: DeviceMesh, ranks: Sequence[int]) -> tuple[int, ...]:
    """The dimensions of `mesh` along which `ranks` are all of the ranks; or none."""
    coordinates = [at for rank in ranks if (at := mesh.coordinate_of(rank)) is not None]
    if len(coordinates) < len(ranks):
        return ()
    if len(ranks) == 1:
        return tuple(dim for dim, size in enumerate(mesh.shape) if size == 1)[:1]
    dims = tuple(dim for dim in range(mesh.ndim) if len({at[dim] for at in coordinates}) > 1)
    return dims if math.prod(mesh.shape[dim] for dim in dims) == len(ranks) else ()
