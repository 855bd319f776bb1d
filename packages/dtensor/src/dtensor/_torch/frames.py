"""What PyTorch is doing, read from its frames where it gives a subclass no hook (2.11 to 2.14).

Each function that we look for is a `Caller`, which refuses its feature on a release that lacks it.
"""

import sys
import threading
import traceback
from io import BufferedWriter
from typing import Any

from subclass_core._internals import TRACING_A_GRAPH, Caller, in_custom_forward

_AOT, _FAKES = "torch._functorch._aot_autograd", "torch._subclasses"
_DCP, _STATE_DICTS = "torch.distributed.checkpoint", "torch.distributed._state_dict_utils"
_PEFT = "peft.utils.save_and_load"
_PICKLERS = ("dtensor", "pickle")

REMAKING_A_VIEW = Caller(
    "Returning a view of a DTensor from a compiled function",
    _AOT,
    "gen_alias_from_base",
    reads=("aliased_base_tensor", "target_meta_tensor"),
    calls="as_strided",
    is_sole=True,
)
# It makes a fake copy of the view, with no base, only for its inner tensors, and passes it nowhere.
FAKING_A_VIEW = Caller(
    "Tracing with a view of a DTensor as an input",
    _FAKES,
    "view_from_base",
    reads=("fake_t", "storage_offset"),
)
_FAKING = Caller(
    "Tracing with DTensor inputs", _FAKES, "_empty_create_subclass", ("t",), "__tensor_unflatten__"
)
_RUNNING_A_GRAPH = Caller(
    "Differentiating a compiled function that returns a DTensor",
    _AOT,
    "CompiledFunction.forward",
    reads=("ctx",),
)
_UNWRAPPING = Caller(
    "Making an exported program of DTensors local",
    _AOT,
    "unwrap_tensor_subclasses.<locals>.flatten_subclass",
    calls="__tensor_flatten__",
)
# It copies the attributes next, and calls no hook of a subclass before its own thread does.
STAGING = Caller("`async_save` of DTensors", _DCP, "_offload_tensor", calls="data_ptr")
_VISITING_A_STATE = Caller(
    "Gathering or staging a state dict of DTensors",
    (_STATE_DICTS, f"{_DCP}.staging"),
    "_iterate_state_dict",
    reads=("dtensor_func",),
    calls="DTensor",
)
_GATHERING = Caller(
    _VISITING_A_STATE.feature, _STATE_DICTS, "_gather_state_dict.<locals>.dtensor_func"
)
_CONVERTING = Caller(
    "Converting a module with DTensor parameters",
    "torch.nn.modules.module",
    "Module._apply",
    reads=("p_should_use_set_data",),
    calls="is_traceable_wrapper_subclass",
)
_SAVING = Caller("`torch.save` of a DTensor's part", "torch.serialization", "save", reads=("f",))


def compiled_node() -> Any:
    """The autograd node of the compiled graph whose outputs are being wrapped, if there is one.

    The outputs do not point to it yet, and nothing of ours runs once they do.
    """
    found = _RUNNING_A_GRAPH.read(13) if in_custom_forward() else None
    return found and found[0]


def caller_unwraps_outputs() -> bool:
    """Whether AOTAutograd called our caller to take a graph's output apart."""
    return bool(_UNWRAPPING.find(2) and TRACING_A_GRAPH.find(4))


def storage_being_faked() -> int | None:
    """A number for a wrapper's storage, if our caller is unflattening a fake copy of the wrapper.

    From 2.14 on, PyTorch gives the copies of aliases separate storages unless they are views.
    """
    (described,) = _FAKING.read(2) or [None]
    if described is None or described.is_view or described.storage is None:
        return None
    return int(described.storage.id)


def stager_has_own_thread() -> bool:
    """Whether a stager with `use_async_staging=True` is calling, in a thread that lacks `stage`."""
    if threading.current_thread() is threading.main_thread():
        return False
    STAGING.verify()  # Else this may be the thread that writes a copy which was never settled.
    names = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe()))
    return STAGING.find() is not None and "DefaultStager.stage" not in names


def blocking_stager_copies() -> bool:
    """Whether the stager of a `FileSystemWriter` is copying a tensor, for `async_save`.

    It copies a 0-dimensional tensor of any subclass into a plain one.
    """
    return _VISITING_A_STATE.find() is not None


def module_assigns_data() -> bool:
    """Whether `Module._apply` is asking about a parameter that it could convert by `.data =`.

    It prefers to swap any tensor that has `__tensor_flatten__`. That drops the parameter's hooks,
    and fails while a graph holds it.
    """
    return any(_CONVERTING.read(4) or ())


def apparent_class(tensor: Any) -> Any:
    """A DTensor's `__class__`. It is PyTorch's own only while `full_state_dict=True` or PEFT asks.

    Those gather the instances of its class for saving, and pass all others on as they are.
    """
    try:
        caller = sys._getframe(1)
        module = caller.f_globals["__name__"]
    except (ValueError, KeyError):  # Autograd's threads have no frames, and `exec` no module.
        return type(tensor)
    # If PEFT renames it, saving raises in `storage`.
    if module == _PEFT and caller.f_code.co_qualname.startswith("_gather_state_dict_for_save"):
        return sys.modules["torch.distributed.tensor"].DTensor
    if module.startswith("torch.distributed.") and (frame := _VISITING_A_STATE.find(1)):
        _GATHERING.verify()
        if getattr(frame.f_locals["dtensor_func"], "__qualname__", "") == _GATHERING.name:
            return frame.f_globals["DTensor"]
    return type(tensor)


def pickling_caller() -> tuple[str, Any]:
    """The module that has called a pickler or `torch.save`, and the destination.

    `pickle.dump` has no frame, so a binary file that its caller is writing stands for that.
    """
    destination = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == _SAVING.packages:
            _SAVING.verify()
            destination = frame.f_locals["f"] if frame.f_code.co_name == "save" else destination
        elif module.partition(".")[0] not in _PICKLERS:
            files = (x for x in frame.f_locals.values() if type(x) is BufferedWriter)
            return module, destination or next((x for x in files if not x.closed), None)
    return "", destination
