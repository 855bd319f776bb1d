"""The memory that a group shares, and how its members come to share it.

A segment is an anonymous file. It has no name in any mount, so the kernel frees it with its last
user however the job ends, and the size of `/dev/shm` does not matter. The group's first rank hands
it to the others over an abstract Unix socket, which `hosts` has found that they all can reach.
"""

import contextlib
import ctypes
import mmap
import os
import socket
import struct
import weakref
from collections.abc import Sequence
from typing import final

from funcol._coordination.rendezvous import Rendezvous
from funcol._transports.presence import has_ended, new_address, own_address

_CREDENTIALS = struct.Struct("iII")  # struct ucred: process, user, group


class SegmentError(Exception):
    """The system refused a member the memory or a socket."""


@final
class Segment:
    """A mapping of the group's file, and which members still use it. It holds no descriptor.

    The file ends with a byte for each member, which it sets when it leaves. One that is killed
    cannot, so its sign of life counts too.
    """

    def __init__(self, descriptor: int, size: int, rank: int, signs: Sequence[str]) -> None:
        self.memory = _map(descriptor, size + len(signs))
        self._size, self._signs = size, signs
        self._leave = weakref.finalize(self, _mark, self.memory, size + rank, os.getpid())
        self._leave.atexit = False  # Other exit handlers may still run collectives.

    def is_present(self, rank: int) -> bool:
        return not self.memory[self._size + rank] and not has_ended(self._signs[rank])

    def leave(self) -> None:
        self._leave()


def share_segment(meeting: Rendezvous, size: int) -> Segment:
    """Map one zeroed segment on every member, or raise the same error on every member."""
    first = meeting.rank == 0
    with contextlib.ExitStack() as stack:
        address, sign, problem = new_address(), "", ""
        try:
            sign = own_address()
            link = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            link.settimeout(meeting.deadline.timeout)
            if first:
                link.bind(address)
                link.listen(len(meeting.ranks))
                descriptor = _allocate(size + len(meeting.ranks), stack)
        except OSError as error:
            problem = str(error)
        addresses, signs, problems = zip(*meeting.exchange([address, sign, problem]), strict=True)
        meeting.raise_any(problems, SegmentError)

        try:
            if not first:
                link.connect(addresses[0])
                if not same_user(link):
                    problem = "the group's first rank belongs to another user"
        except OSError as error:
            problem = str(error)
        meeting.raise_any(meeting.exchange(problem), SegmentError)

        try:
            if first:
                _hand_out(link, descriptor, len(meeting.ranks) - 1)
            else:
                descriptor = _receive(link)
                stack.callback(os.close, descriptor)
            segment = Segment(descriptor, size, meeting.rank, signs)
        except OSError as error:
            problem = str(error)
    meeting.raise_any(meeting.exchange(problem), SegmentError)
    return segment


def _allocate(size: int, stack: contextlib.ExitStack) -> int:
    # Some portable builds of Python lack the call, although the kernel has it.
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("funcol")
    else:
        descriptor = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
    stack.callback(os.close, descriptor)
    os.fchmod(descriptor, 0o600)
    # With every page reserved now, a shortage is an error here and not a SIGBUS later.
    os.posix_fallocate(descriptor, 0, size)
    return descriptor


def _map(descriptor: int, size: int) -> "ctypes.Array[ctypes.c_uint8]":
    """Map a file while the result lives. Before Python 3.13, `mmap.mmap` keeps a descriptor."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
    length = ctypes.c_size_t(size)
    address = libc.mmap(None, length, access, flags, descriptor, ctypes.c_long(0))
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memory


def _mark(memory: "ctypes.Array[ctypes.c_uint8]", index: int, process: int) -> None:
    # A forked child drops its copy of the group, but the rank stays in it.
    if os.getpid() == process:
        memory[index] = 1


def _hand_out(listener: socket.socket, descriptor: int, count: int) -> None:
    while count:
        with listener.accept()[0] as link:
            if same_user(link):
                socket.send_fds(link, [b"."], [descriptor])
                count -= 1


def same_user(link: socket.socket) -> bool:
    # An abstract socket has no permissions of its own.
    peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


def _receive(link: socket.socket) -> int:
    _, descriptors, _, _ = socket.recv_fds(link, 1, 1)
    if not descriptors:
        raise OSError("the group's first rank sent no segment")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]
