"""The memory that a group shares, and how its members come to share it.

A segment is an anonymous file. It has no name in any mount, so the kernel frees it with its last
user however the job ends, and the size of `/dev/shm` does not matter. The group's first rank hands
it to the others over an abstract Unix socket, which `hosts` has found that they all can reach.
"""

import contextlib
import mmap
import os
import secrets
import socket
import struct
import sys
import weakref
from typing import final

from funcol._world.rendezvous import Rendezvous

if sys.platform != "win32":
    import fcntl

_CREDENTIALS = struct.Struct("iII")  # struct ucred: process, user, group


class SegmentError(Exception):
    """The system refused a member the memory, the socket or the lock."""


@final
class Segment:
    """A mapping of the group's file, and this rank's sign of life.

    Rank `i` holds a lock on byte `i`. The kernel drops such a lock when its process ends, does not
    pass it to forked children, and shows it across PID namespaces: process ids do none of that.
    """

    def __init__(self, descriptor: int, size: int, rank: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor = descriptor
        self._rank = rank
        self.memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def is_present(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def leave(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, self._rank)


def share_segment(meeting: Rendezvous, size: int) -> Segment:
    """Map one zeroed segment on every member, or raise the same error on every member."""
    first = meeting.rank == 0
    with contextlib.ExitStack() as stack:
        address, problem = f"\0funcol-{secrets.token_hex(16)}", ""
        try:
            link = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            link.settimeout(meeting.patience.timeout)
            if first:
                link.bind(address)
                link.listen(len(meeting.ranks))
                descriptor = _allocate(size, stack)
        except OSError as error:
            problem = str(error)
        addresses, problems = zip(*meeting.exchange([address, problem]), strict=True)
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
            descriptor = os.dup(descriptor) if first else _receive(link)
            # Before the lock is taken: closing any descriptor of a file drops a process's locks.
            stack.close()
            segment = Segment(descriptor, size, meeting.rank)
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
