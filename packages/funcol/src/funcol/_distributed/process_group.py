"""The process group that `init_process_group("funcol")` and `new_group` make."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, final

import torch.distributed as dist
from torch import Tensor

from funcol import _torch
from funcol._async_tensor import wait_tensor
from funcol._backend import current_backend
from funcol._coordination.rendezvous import fresh_part
from funcol._distributed.in_place import InPlace
from funcol._distributed.options import read_options
from funcol._distributed.work import Work
from funcol._errors import CollectiveError
from funcol._world.context import find_group, leave_world
from funcol._world.flights import FlightQueue
from funcol._world.groups import Group
from subclass_core import _internals

NAME = "funcol"


def register() -> None:
    dist.Backend.register_backend(NAME, FuncolGroup, extended_api=True, devices=["cpu", "cuda"])


def _collective(name: str, steps: Callable[..., None], operands: int) -> Any:
    """Make the method `name`, which takes `operands` tensors or lists of them, and then options.

    One operand is both the output and the input.
    """
    operator = name if name == "barrier" else f"{name}_"  # As in `torch.ops.c10d`.

    def method(self: "FuncolGroup", *arguments: Any, **named: Any) -> Any:
        if len(arguments) >= operands:
            values = (*arguments, *named.values())
            outputs = _tensors(values[0]) if operands else []
            inputs = _tensors(values[1]) if operands > 1 else outputs
            if all(map(_is_served, outputs + inputs)) and _internals.active_proxy_mode() is None:
                # Split sizes follow the tensors. They are copied, as the caller may change them.
                sizes = [list(sizes) for sizes in values[2:operands]]
                if _internals.count_dispatch_modes():
                    _tell_modes(operator)
                if _torch.profiler_state._is_profiler_enabled:
                    # The job itself may run in a thread that the profiler does not follow.
                    with _torch.profiler_range(f"funcol_group::{steps.__name__}", inputs):
                        return self.submit(steps, outputs, inputs, sizes, values[operands:])
                return self.submit(steps, outputs, inputs, sizes, values[operands:])
        return getattr(self.beneath, name)(*arguments, **named)

    return method


@final
class FuncolGroup(dist.ProcessGroup):
    """Runs collectives of dense CPU tensors on funcol. What it does not define falls to gloo."""

    def __init__(self, settings: Any, device_options: Any) -> None:
        super().__init__(settings.group_rank, settings.group_size)  # type: ignore[call-arg]
        ranks = list(settings.global_ranks_in_group or range(settings.group_size))
        self._store = settings.store
        store = fresh_part(settings.store, tuple(ranks), settings.group_rank, settings.timeout)
        # funcol's own transports use this one, so that they never come back here.
        self.beneath = _torch.plain_process_group(settings, _torch.PrefixStore("beneath", store))
        _torch.add_cuda_backend(self.beneath, settings, device_options)
        _torch.share_backends(self.beneath, self)
        # Calls made here may run late, in another thread. So they get a funcol group, and a gloo
        # group under it, apart from those that funcol's functions use for the same ranks.
        self._private_name = f"{settings.group_id}/in-place"
        self._private = _torch.plain_process_group(settings, _torch.PrefixStore("in-place", store))
        _torch.publish_process_group(self._private, self._private_name, ranks)
        self._group: Group | None = None
        self._queue = FlightQueue(ranks)
        self._destroyed = False

    allreduce = _collective("allreduce", InPlace.all_reduce, 1)
    allreduce_coalesced = _collective("allreduce_coalesced", InPlace.all_reduce, 1)
    broadcast = _collective("broadcast", InPlace.broadcast, 1)
    reduce = _collective("reduce", InPlace.reduce, 1)
    allgather = _collective("allgather", InPlace.all_gather, 2)
    allgather_coalesced = _collective("allgather_coalesced", InPlace.all_gather, 2)
    gather = _collective("gather", InPlace.gather, 2)
    scatter = _collective("scatter", InPlace.scatter, 2)
    reduce_scatter = _collective("reduce_scatter", InPlace.reduce_scatter, 2)
    alltoall = _collective("alltoall", InPlace.all_to_all, 2)
    barrier = _collective("barrier", InPlace.barrier, 0)
    # Each has a name of torch 2.13, and one that torch 2.11 knows too.
    all_gather_single = _allgather_base = _collective(
        "_allgather_base", InPlace.all_gather_single, 2
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _collective(
        "allgather_into_tensor_coalesced", InPlace.all_gather_single, 2
    )
    reduce_scatter_single = _reduce_scatter_base = _collective(
        "_reduce_scatter_base", InPlace.reduce_scatter_single, 2
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter_tensor_coalesced", InPlace.reduce_scatter_single, 2
    )
    all_to_all_single = alltoall_base = _collective("alltoall_base", InPlace.all_to_all_single, 4)

    def submit(
        self,
        steps: Callable[..., None],
        outputs: list[Tensor],
        inputs: list[Tensor],
        sizes: list[list[int]],
        settings: tuple[Any, ...],
    ) -> _torch.Work:
        if self._destroyed:
            raise CollectiveError(
                f"The process group of ranks {self._queue.ranks} was destroyed. Make a new one."
            )
        if self._group is None:
            self._group = find_group(self._private_name)
        options = read_options(*settings)
        call = InPlace(self._group, current_backend(), options)
        job = functools.partial(steps, call, outputs, inputs, *sizes)
        return Work(self._queue, job, outputs, options.timeout, blocking=options.blocking)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self.beneath.set_timeout(timeout)
        self._private.set_timeout(timeout)

    def shutdown(self) -> None:
        self._queue.finish()
        self._leave()
        self.beneath.shutdown()

    def abort(self) -> None:
        self._leave()
        self.beneath.abort()

    def _leave(self) -> None:
        if self._destroyed:
            return
        self._destroyed = True
        if self._group is not None:
            self._group.close()
        _torch.withdraw_process_group(self._private, self._private_name)
        # A model or a mesh may keep this object alive for long, but should not keep the segments.
        if self is _torch.process_groups.default_pg:
            leave_world()


def _tell_modes(operator: str) -> None:
    """Name the operator that another back end would have called, to modes that count them."""
    for mode in _internals.dispatch_modes():
        if hasattr(mode, "on_undispatched_collective"):
            mode.on_undispatched_collective(operator)


def _tensors(operand: Any) -> list[Tensor]:
    """Flatten a tensor or nested lists of them, and complete any that are results in flight."""
    if not isinstance(operand, Tensor):
        return [tensor for item in operand for tensor in _tensors(item)]
    if type(operand) is Tensor:
        return [operand]
    # PyTorch's functional collectives have a wrapper like funcol's.
    return [wait_tensor(getattr(operand, "trigger_wait", lambda: operand)())]


def _is_served(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.is_cpu and _internals.has_storage(tensor) and not tensor.is_quantized
