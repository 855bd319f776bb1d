"""Calls on a fully sharded parameter, or on what comes from one, outside its unit's call.

Such a tensor names its data mesh, and so do the results. Beside it, a number, or a tensor that does
not lie across that mesh, may come from its rank's own batch, and so cannot count as replicated.
Unless the ranks find theirs equal, each gathers the global operands and computes a result of its
own. The gradients that come back from those results are averaged.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtensor._conversion.optimizer_state import is_stepping
from dtensor._conversion.own import averaged, is_own, own_copy
from dtensor._errors import EagerOnlyError, ShardingError
from dtensor._layout.mesh import DeviceMesh
from dtensor._moves.control import Control, digest
from dtensor._moves.runs import Run, refuse_capture, run_of
from dtensor._planning.call import flattened, map_nested
from dtensor._planning.record import Handler, record_of
from dtensor._runtime.plain import hook_once, is_plain, keep_gradient_plain
from dtensor._runtime.sharded import Sharded
from dtensor._torch import PARAMETER_MARK, Operator, in_autograd_function, unrecorded
from dtensor._torch.dynamo import in_compiler, is_dynamo_tracing

_SAMPLE = 4096


def data_mesh_of(args: Any) -> DeviceMesh | None:
    cls = Sharded._public
    for arg in args:
        if type(arg) is cls:
            if arg._data_mesh is not None:
                return arg._data_mesh
        elif type(arg) is list and (found := data_mesh_of(arg)) is not None:
            return found
    return None


def run_beside_batches(
    handler: Handler,
    data: DeviceMesh,
    op: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    refuse_capture("It uses a fully sharded parameter.")
    schema = record_of(op).schema
    if schema.is_inplace and type(args[0]) is list and is_stepping() and _are_parameters(args[0]):
        return handler(op, args, kwargs)  # As below, without a look at each of many tensors.
    if schema.is_view and vars(args[0]).get(PARAMETER_MARK):
        args[0]._shared_memory().is_parameter = True
    arguments = flattened((args, kwargs))
    tensors = [arg for arg in arguments if isinstance(arg, Tensor)]
    is_blank = record_of(op).is_blank
    compute = next(filter(None, map(_compute_dtype, tensors)), None)
    # Beside activations in `param_dtype`, a parameter is cast to that.
    if record_of(op).needs_one_dtype and any(tensor.dtype == compute for tensor in tensors):
        args, kwargs = map_nested(_in_compute_dtype, (args, kwargs))
    if data.size() > 1 and data.get_coordinate() is not None:
        own = [tensor for tensor in tensors if is_own(tensor, data)]
        # A fused loss adds up its weight's gradient in `zeros_like(weight)`.
        is_scratch = is_blank and in_autograd_function() and not in_compiler()
        numbers = _numbers(arguments) if _is_recorded(tensors) else []
        run = run_of(getattr(tensors[0], "_local_tensor", tensors[0]))
        if is_scratch or (
            (own or numbers)
            and _goes_apart(op, own, numbers, _written(op, args, kwargs), data, run)
        ):
            for tensor in tensors:
                _prepare_gradient(tensor, data)
            copy = functools.partial(own_copy, data=data, cause=str(op))
            args, kwargs = map_nested(copy, (args, kwargs))
            return op(*args, **kwargs)
    result = handler(op, args, kwargs)
    # An optimizer's state meets no batch, and keeps the fast ways.
    if not (is_blank and _is_being_stepped(args[0])):
        given = set(map(id, tensors))
        for made in flattened(result):
            if isinstance(made, Sharded) and id(made) not in given:
                made._data_mesh, made._compute_dtype = data, compute
    return result


def _are_parameters(tensors: list[Tensor]) -> bool:
    return all(type(t) is nn.Parameter or vars(t).get(PARAMETER_MARK) for t in tensors)


def _compute_dtype(arg: Any) -> torch.dtype | None:
    return arg._compute_dtype if isinstance(arg, Sharded) else None


def _in_compute_dtype(arg: Any) -> Any:
    dtype = _compute_dtype(arg)
    return arg if dtype is None else arg.to(dtype)


def _is_being_stepped(tensor: Tensor) -> bool:
    is_parameter = vars(tensor).get(PARAMETER_MARK) and tensor.is_leaf
    return bool(is_parameter) and tensor.grad is not None and not torch.is_grad_enabled()


def _is_recorded(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _numbers(arguments: list[Any]) -> list[Any]:
    """They may come from a rank's batch too, as in `weight[task]` or `token.expand(len(x), -1)`."""
    return [] if in_compiler() else [arg for arg in arguments if type(arg) in (int, float, complex)]


def _written(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    schema = record_of(op).schema
    given = schema.named(args, kwargs)
    return [t for t in flattened([given.get(name) for name in schema.written]) if t is not None]


def _goes_apart(
    op: Operator,
    own: list[Tensor],
    numbers: list[Any],
    written: list[Any],
    data: DeviceMesh,
    run: Run,
) -> bool:
    """Whether each rank is to run the call by itself. All ranks find the same."""
    shared = [tensor for tensor in written if not is_own(tensor, data)]
    if shared and not any(map(_is_derived, shared)):
        return False  # What loads, initialises or steps a parameter is the same for all.
    if in_compiler():
        # torchao's optimizers compile a part of their step, with the rate as a tensor.
        if is_dynamo_tracing() and not is_stepping():
            raise EagerOnlyError(
                f"In {op}, a fully sharded parameter meets a tensor that may be this rank's own, "
                "and a graph cannot tell. Allow a graph break, or read the parameter inside the "
                "forward of its unit."
            )
        return False  # Dynamo has seen this call, as a write to a parameter.
    parts = [getattr(tensor, "_local_tensor", tensor) for tensor in own]
    is_known = run.may_branch and all(is_plain(part) and not part.is_meta for part in parts)
    if not (own or is_known):
        return False  # A trace holds this rank's numbers.
    if shared:
        if is_known and run is Run.REAL and _differ(own, numbers, data, run):
            raise ShardingError(
                f"{op} writes values that differ between ranks into a DTensor that comes from a "
                f"fully sharded parameter, and is one tensor on {data}. Use the form that makes a "
                "new tensor, or call unshard() on the module before you read the parameter."
            )
        return False
    # Equal values may still have different histories, each of which needs its own gradient.
    has_history = torch.is_grad_enabled() and any(
        tensor.requires_grad and not isinstance(tensor, nn.Parameter) for tensor in own
    )
    return bool(written) or has_history or not is_known or _differ(own, numbers, data, run)


def _is_derived(tensor: Sharded) -> bool:
    is_alias = tensor._memory is not None and tensor._memory.is_parameter
    return tensor._data_mesh is not None and not (vars(tensor).get(PARAMETER_MARK) or is_alias)


def _prepare_gradient(tensor: Tensor, data: DeviceMesh) -> None:
    if not tensor.requires_grad:
        return
    if not isinstance(tensor, Sharded):
        keep_gradient_plain(tensor)
    elif not is_own(tensor, data):
        tensor._data_mesh = data  # The backward pass meets it with a rank's own gradient.
        if not vars(tensor).get(PARAMETER_MARK):  # A parameter's hook averages.
            hook = functools.partial(averaged, tensor._layout, data)
            hook_once(tensor, torch.utils.hooks.unserializable_hook(hook))


def _differ(tensors: Sequence[Tensor], numbers: list[Any], data: DeviceMesh, run: Run) -> bool:
    """Batches that differ nearly always do so in a sample, which spares reading them whole."""
    parts = [t._current() if isinstance(t, Sharded) else t for t in tensors]
    control = Control("comparing batches", data.ranks, run)
    if run is Run.PREDICTED:  # Tensors are taken to differ, and numbers not to.
        return control.differ(0) or bool(tensors)
    with unrecorded():
        flat = [(p.to_dense() if p.is_sparse else p).detach().reshape(-1) for p in parts]
        samples = [values[:: len(values) // _SAMPLE + 1] for values in flat]
        if control.differ(digest([*numbers, *(tuple(part.shape) for part in parts)], samples)):
            return True
        return any(len(values) >= _SAMPLE for values in flat) and control.differ(digest((), flat))
