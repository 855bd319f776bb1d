"""`explain`: run a call, really or on fake tensors, and account for what it sends and holds."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import funcol
from dtensor._errors import ShardingError
from dtensor._layout.launch import has_no_peers, is_present, pretending_a_job
from dtensor._layout.mesh import DeviceMesh
from dtensor._layout.meshes import root_of
from dtensor._moves.events import listening
from dtensor._moves.runs import predicting, run_of
from dtensor._tensor import DTensor
from dtensor._torch import FakeTensor, allow_foreach, is_faking
from dtensor.debug._explaining.holdings import bytes_by_rank, models_in_use, module_paths
from dtensor.debug._explaining.peaks import peak_by_rank
from dtensor.debug._explaining.recorder import Recorder
from dtensor.debug._explaining.stand_ins import StandIns
from dtensor.debug._origins import Origin, Origins
from dtensor.debug._report import Collective, Explanation
from dtensor.debug._torch import faking
from proxy_trace import PythonState


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Report every collective of `fn(*args, **kwargs)` on this rank, and each rank's memory.

    With real tensors on ranks that exist, `fn` really runs, so every rank must make the call. If
    its tensors are fake or meta, or the mesh's other ranks do not exist, it runs on fake stand-ins
    instead: nothing is sent, and its modules, optimizers and arguments are left as they were.

    Args:
        fn: A module, or any function. A backward pass that it starts is included.
        *args: For `fn`.
        **kwargs: For `fn`.

    Returns:
        An `Explanation`, which prints as a table.

    Raises:
        ShardingError: `fn` cannot be called. Or, on fake tensors: it needs their values, uses a
            parameter that cannot be found from `fn` and its arguments, or its mesh is of a device
            type that PyTorch does not find.

    Example:
        The cost of an MLP on 64 ranks, with neither the ranks nor the weights:

        >>> import torch
        >>> from torch import nn
        >>> from dtensor.debug import explain, pretended_mesh
        >>> from dtensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        >>> with pretended_mesh("cpu", (64,)) as mesh, torch.device("meta"):
        ...     mlp = nn.Sequential(nn.Linear(1024, 4096), nn.Linear(4096, 1024))
        ...     plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        ...     report = explain(parallelize_module(mlp, mesh, plan), torch.empty(8, 1024))
        >>> [(each.kind, each.bytes, each.module) for each in report.collectives]
        [('all_reduce', 32768, '1')]
        >>> print(report)
        Rank 0 of 64, predicted: 1 collective, 32.0 KiB. Parameters: 516.2 KiB a rank.
        ...
    """
    if not callable(fn):
        raise ShardingError(
            f"explain needs a function or a module, but got a {type(fn).__name__}. Pass it and its "
            "arguments apart, as in explain(model, tokens)."
        )
    state, origins = PythonState(fn, *args, **kwargs), Origins(sys._getframe())
    tensors = [tensor for _, tensor in state.find(Tensor)]
    modules = {module: name for name, module in state.find(nn.Module)}
    meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
    meshes += (mesh for _, mesh in state.find(DeviceMesh))
    meshes = list(dict.fromkeys(map(root_of, meshes)))
    given = [
        x
        for x in (getattr(fn, "__self__", fn), *args, *kwargs.values())
        if isinstance(x, nn.Module)
    ]
    with contextlib.ExitStack() as stack:
        stand_ins = None
        if _must_predict(tensors):
            stack.enter_context(state)
            stand_ins = stack.enter_context(_predicting(meshes))
        recorder = Recorder(origins, meshes, stand_ins)
        uses, loose = recorder.uses, _loose_parameters(tensors, modules)
        if stand_ins is not None:
            state.replace(stand_ins.of)
            fn, args = stand_ins.of(fn), stand_ins.of(args)
            kwargs = {name: stand_ins.of(value) for name, value in kwargs.items()}
            loose = list(map(stand_ins.of, loose))
            tensors = uses.lifetimes.see_stand_ins(stand_ins.hand_over())
        uses.see_held(tensors, [optimizer for _, optimizer in state.find(Optimizer)])
        del state, tensors  # What the call lets go of, such as old gradients, must be freed.
        # Autograd's own threads would have neither this rank nor these frames.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        with uses.lifetimes.following():
            with listening(recorder.hear), recorder:
                output = fn(*args, **kwargs)
            models = models_in_use(modules, {**origins.called, **dict.fromkeys(given)})
            parameters = [parameter for model in models for parameter in model.parameters()] + loose
            uses.see_end(output, parameters)
        return _report(recorder, models, parameters, output)


def _must_predict(tensors: Sequence[Tensor]) -> bool:
    if not funcol.is_initialized() or has_no_peers() or is_faking():
        return True
    return not all(run_of(getattr(t, "_local_tensor", t)).has_values for t in tensors)


@contextlib.contextmanager
def _predicting(meshes: Sequence[DeviceMesh]) -> Iterator[StandIns]:
    with contextlib.ExitStack() as stack:
        if not funcol.is_initialized():
            size = max((max(mesh.ranks) + 1 for mesh in meshes), default=1)
            stack.enter_context(pretending_a_job(size))
        device_type = meshes[0].device_type if meshes else "cpu"
        if not is_present(device_type):
            raise ShardingError(
                f"PyTorch finds no {device_type!r} device, which it needs even for fake tensors. "
                "Make the mesh with the device type 'cpu'."
            )
        stack.enter_context(predicting())
        stack.enter_context(allow_foreach(FakeTensor))  # As the plain tensors that they stand for.
        yield StandIns(stack.enter_context(faking()), device_type)


def _loose_parameters(tensors: Sequence[Tensor], modules: Iterable[nn.Module]) -> list[Tensor]:
    """Those that the function has got hold of and that belong to no module."""
    parameters = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter)]
    owned = {id(p) for module in modules for p in module.parameters(recurse=False)}
    return [parameter for parameter in parameters if id(parameter) not in owned]


def _report(
    recorder: Recorder, models: Mapping[nn.Module, str], parameters: list[Tensor], output: Any
) -> Explanation:
    paths, uses = module_paths(models), recorder.uses
    rank, ranks = funcol.get_rank(), range(funcol.get_world_size())
    notes = (
        f"A number that is read at {origin.lines[0]} has no value on fake tensors, so it was NaN."
        for origin in recorder.unknown_values
    )
    return Explanation(
        tuple(_with_path(*sent, paths) for sent in recorder.sent),
        rank,
        held := bytes_by_rank(parameters, ranks),
        recorder.stand_ins is not None,
        tuple(dict.fromkeys(notes)),
        output,
        peak_by_rank(uses.lifetimes.allocations, uses.phases, rank, held),
    )


def _with_path(
    collective: Collective, origin: Origin, paths: Mapping[nn.Module, str]
) -> Collective:
    known = (paths[module] for module, _ in origin.modules if module in paths)
    return dataclasses.replace(collective, module=next(known, collective.module))
