"""What `torch.cuda` asks of its compiled half, so that PyTorch's own Python runs above it."""

import contextlib
import ctypes
import itertools
import os
import types
import warnings

import torch

COUNT = int(os.environ.get("PRETEND_GPUS", "8"))
NAME = "Pretend GPU (host memory and CPU kernels)"

_native = ctypes.CDLL(os.path.join(os.environ["PRETEND_GPU"], "devices.so"))
_native.exchange_in_kernel.restype = ctypes.c_bool
_libraries = []  # Kernels stay registered for as long as their library lives.


def install():
    _native.install_devices(COUNT)
    _native.install_operators()
    # Dynamo keeps a table of these, so each is a Python function of its own.
    compiled = {
        "_cuda_init": _initialize,
        "_cuda_getDeviceCount": lambda: COUNT,
        "_cuda_getDevice": lambda: _native.get_device(),
        "_cuda_setDevice": lambda index: _exchange_device(index),
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_getArchFlags": lambda: "sm_90",
        "_cuda_synchronize": lambda: torch.accelerator.synchronize(),
        "_cuda_getCurrentRawStream": lambda index: 0,
        "_cuda_get_sync_debug_mode": lambda: _native.get_sync_mode(),
        "_cuda_set_sync_debug_mode": lambda mode: _native.set_sync_mode(mode),
        "_cuda_emptyCache": lambda: None,
        "_cuda_memoryStats": lambda index: {"allocated_bytes": {"all": _read_memory(False)}},
        "_cuda_resetPeakMemoryStats": lambda index: _read_memory(True),
    }
    vars(torch._C).update(compiled)
    # `torch.cuda` has bound these as it was imported.
    vars(torch.cuda).update(
        _cudart=types.SimpleNamespace(),
        _device_count_nvml=lambda: -1,
        _get_device_properties=_properties,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),
        is_current_stream_capturing=lambda: False,
        Event=Event,
        Stream=Stream,
        current_stream=_only_stream,
        default_stream=_only_stream,
        set_stream=lambda stream: None,
    )
    _install_storages()


def register(namespace, kernels):
    """Make Python functions the CUDA kernels of operators, by their names."""
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That they replace other kernels.
        for name, kernel in kernels.items():
            library.impl(name, _within_a_kernel()(kernel), "CUDA")


@contextlib.contextmanager
def _within_a_kernel():
    """Reading a tensor here is no synchronization, nothing casts, and no mode looks on."""
    before = _native.exchange_in_kernel(True)
    try:
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield
    finally:
        _native.exchange_in_kernel(before)


def note_synchronization():
    """For a kernel that does make the host wait."""
    before = _native.exchange_in_kernel(False)
    try:
        torch.cuda.synchronize()
    finally:
        _native.exchange_in_kernel(before)


def on_host(tensor):
    """A CPU tensor over the memory of a contiguous one, which must outlive it."""
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


class Stream(torch.Stream):
    """All are a device's one stream. Only the kernel's emulation tells their addresses apart."""

    _addresses = itertools.count(1)

    def __new__(cls, device=None, priority=0):
        torch.cuda.init()
        index = torch.cuda._get_device_index(device, optional=True)
        stream = super().__new__(cls, torch.device("cuda", index))
        stream.cuda_stream = next(cls._addresses)
        return stream


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "cuda", **options)


def _only_stream(device=None):
    stream = Stream(device)
    stream.cuda_stream = 0
    return stream


def _initialize():
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(COUNT))
    for generator in generators:
        _native.add_default_generator(ctypes.c_void_p(generator._cdata))
    torch.cuda.default_generators = generators


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda.init()
    if index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _native.exchange_device(index)


def _properties(index):
    return types.SimpleNamespace(
        name=NAME,
        uuid=f"pretend-{index}",
        major=9,
        minor=0,
        multi_processor_count=1,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    )


def _read_memory(resets_peak):
    counts = (ctypes.c_int64 * 2)()
    _native.read_memory(counts, resets_peak)
    return {"current": counts[0], "peak": counts[1]}


def _install_storages():
    """A storage's own methods name CUDA's allocator, so these go through tensors."""
    base = torch._C.StorageBase

    def new(cls, *arguments, **options):
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return base.__new__(cls, *arguments, **options)
        return torch.empty(*arguments or [0], dtype=torch.uint8, **options).untyped_storage()

    torch.UntypedStorage.__new__ = new
