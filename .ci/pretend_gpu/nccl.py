"""A back end called "nccl" that keeps NCCL's rules and arithmetic, and moves its bytes by gloo.

The rules are those of PyTorch's `ProcessGroupNCCL.cpp`, and the arithmetic that of NCCL's
`reduce_kernel.h`. A group whose back end is gloo takes CUDA tensors too, and makes the host wait.
"""

import contextlib
import functools
import os
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as compiled

from pretend_gpu.runtime import note_synchronization, on_host, register

_Op = dist.ReduceOp.RedOpType
_COMBINE = {
    _Op.SUM: torch.add,
    _Op.AVG: torch.add,
    _Op.PRODUCT: torch.mul,
    _Op.MIN: torch.fmin,  # A NaN gives way to any number.
    _Op.MAX: torch.fmax,
}
_DTYPES = (
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
_LACKING = """
    allgather_coalesced_ allreduce_coalesced_ alltoall_ gather_ recv_ recv_any_source_ reduce_
    reduce_scatter_ scatter_ send
"""
_SECONDS_TO_SPLIT = 20


class Record(NamedTuple):
    """One call, by NCCL's name. The bytes are those of this rank's two buffers."""

    name: str
    dtype: torch.dtype
    reduction: str | None
    sent_bytes: int
    received_bytes: int


_recordings = []


@contextlib.contextmanager
def recording():
    """Yields a list of the calls that this process makes."""
    _recordings.append(calls := [])
    try:
        yield calls
    finally:
        _recordings.pop()


class ProcessGroupNCCL(compiled.ProcessGroupGloo):
    class Options:
        _timeout = dist.default_pg_timeout
        split_from = None

    supports_splitting = True
    _all = []  # noqa: RUF012 (C++ holds only the gloo part, and Python would drop the rest)

    def __init__(self, store, rank, size, options):
        if options.split_from is not None:
            options.split_from.perform_nocolor_split(None)
        super().__init__(store, rank, size, options._timeout)
        self._all.append(self)
        self.devices = set()

    def name(self):
        return "nccl"

    def perform_nocolor_split(self, device):
        """`ncclCommSplit` waits for every rank of the parent, and here only for a while."""
        options = compiled.BarrierOptions()
        options.timeout = timedelta(seconds=_SECONDS_TO_SPLIT)
        self.barrier(options).wait()

    def eager_connect_single_device(self, device):
        if device in self.devices:
            return
        own = f"{os.environ.get('NCCL_HOSTID', '')} {device}".encode().ljust(256)
        rows = _gather(self, torch.tensor(list(own), dtype=torch.uint8, device="cpu"))
        if len(rows.unique(dim=0)) < self.size():
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        self.devices.add(device)

    def _is_initialized(self):
        return bool(self.devices)


def install():
    dist.ProcessGroupNCCL = compiled.ProcessGroupNCCL = ProcessGroupNCCL
    vars(dist.distributed_c10d).update(
        ProcessGroupNCCL=ProcessGroupNCCL,
        _NCCL_AVAILABLE=True,
        default_pg_nccl_timeout=timedelta(minutes=10),
    )
    torch.cuda.nccl.version = lambda: ("pretend",)
    kernels = {
        "allreduce_": _all_reduce,
        "_allgather_base_": _all_gather,
        "allgather_": _all_gather_list,
        "_reduce_scatter_base_": _reduce_scatter,
        "alltoall_base_": _all_to_all,
        "broadcast_": _broadcast,
        "barrier": _barrier,
        "allgather_into_tensor_coalesced_": _coalesced(_all_gather),
        "reduce_scatter_tensor_coalesced_": _coalesced(_reduce_scatter),
    }
    # gloo's own code would take the memory for a real GPU's.
    for name in _LACKING.split():
        kernels[name] = functools.partial(_refuse, name)
    register("c10d", kernels)


def _begin(group, name, sent, received, reduction=None):
    """Check and record a call. Returns the back end, and its buffers as the host sees them."""
    backend = dist.ProcessGroup.unbox(group)._get_backend(torch.device("cuda"))
    if not isinstance(backend, ProcessGroupNCCL):
        note_synchronization()
        return backend, _flat(sent), _flat(received)
    if not (sent.is_cuda and received.device == sent.device):
        raise ValueError("Tensors must be CUDA and dense, and on one device")
    if sent.dtype not in _DTYPES or received.dtype != sent.dtype:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {sent.dtype}")
    op = None if reduction is None else _Op(reduction.op())
    if op is not None and (op not in _COMBINE or (op, sent.dtype) == (_Op.AVG, torch.bool)):
        raise ValueError(f"Cannot use ReduceOp.{op.name} with NCCL and {sent.dtype}")
    backend.eager_connect_single_device(sent.device)
    reducing = None if op is None else op.name
    for calls in _recordings:
        calls.append(Record(name, sent.dtype, reducing, sent.nbytes, received.nbytes))
    return backend, _flat(sent), _flat(received)


def _flat(tensor):
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return on_host(tensor)


def _done():
    (future := torch.futures.Future()).set_result(None)
    return compiled._create_work_from_future(future).boxed()


def _exchange(backend, sent, received, sent_sizes=(), received_sizes=()):
    """An all-to-all of vectors."""
    sizes = [[size * sent.itemsize for size in each] for each in (received_sizes, sent_sizes)]
    buffers = [x.view(torch.uint8) for x in (received, sent)]
    backend.alltoall_base(*buffers, *sizes, compiled.AllToAllOptions()).wait()


def _gather(backend, vector):
    rows = vector.new_empty(backend.size(), len(vector))
    _exchange(backend, vector.repeat(backend.size()), rows.view(-1))
    return rows


def _reduce(rows, reduction):
    """In the rows' own dtype, so that each step rounds. An average of floats scales first."""
    op = _Op(reduction.op())
    if op == _Op.AVG and rows.is_floating_point():
        return functools.reduce(torch.add, rows * rows.new_tensor(1 / len(rows)))
    total = functools.reduce(_COMBINE[op], rows)
    return total.div(len(rows), rounding_mode="trunc") if op == _Op.AVG else total


def _all_reduce(tensors, group, reduction, *_):
    backend, sent, received = _begin(group, "ncclAllReduce", *tensors, *tensors, reduction)
    size, lengths = backend.size(), [len(share) for share in sent.tensor_split(backend.size())]
    own = [lengths[backend.rank()]] * size
    _exchange(backend, sent, rows := sent.new_empty(sum(own)), lengths, own)
    share = _reduce(rows.view(size, own[0]), reduction)
    _exchange(backend, share.repeat(size), received, own, lengths)
    return tensors, _done()


def _all_gather(result, tensor, group, *_):
    backend, sent, received = _begin(group, "ncclAllGather", tensor, result)
    received.copy_(_gather(backend, sent).view(received.shape))
    return result, _done()


def _all_gather_list(results, tensors, group, *_):
    """As in PyTorch, the parts pass through a buffer of their whole size."""
    (parts,), (tensor,) = results, tensors
    rows = _all_gather(tensor.new_empty(len(parts), *tensor.shape), tensor, group)[0]
    for part, row in zip(parts, rows, strict=True):
        part.copy_(row)
    return results, _done()


def _reduce_scatter(result, tensor, group, reduction, *_):
    backend, sent, received = _begin(group, "ncclReduceScatter", tensor, result, reduction)
    rows = torch.empty_like(sent).view(backend.size(), len(received))
    _exchange(backend, sent, rows.view(-1))
    received.copy_(_reduce(rows, reduction))
    return result, _done()


def _all_to_all(result, tensor, group, received_rows, sent_rows, *_):
    backend, sent, received = _begin(group, "ncclAlltoAll", tensor, result)
    width = tensor.shape[1:].numel()
    sizes = [[rows * width for rows in each] for each in (sent_rows, received_rows)]
    _exchange(backend, sent, received, *sizes)
    return _done()


def _broadcast(tensors, group, root, *_):
    backend, vector, _ = _begin(group, "ncclBroadcast", *tensors, *tensors)
    backend.broadcast(vector.view(torch.uint8), root).wait()
    return tensors, _done()


def _coalesced(collective):
    def kernel(results, tensors, *rest):
        for result, tensor in zip(results, tensors, strict=True):
            collective(result, tensor, *rest)
        return _done()

    return kernel


def _refuse(name, *_):
    raise NotImplementedError(f"The pretend GPU lacks c10d::{name}.")


def _barrier(tensor, group, *_):
    note_synchronization()
    dist.ProcessGroup.unbox(group)._get_backend(torch.device("cuda")).barrier().wait()
    return _done()
