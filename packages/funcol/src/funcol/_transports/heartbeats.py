"""Heartbeats, over a TCP connection between every two members of a group that spans hosts.

These carry no tensors. The process group cannot say which rank died or stalls, and only leaders
are in it. Here the kernel reports a death by closing the connection, and ranks post short notes.
"""

import contextlib
import json
import os
import secrets
import selectors
import socket
import struct
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, final

from funcol._coordination.rendezvous import Rendezvous

if sys.platform != "win32":
    import fcntl

_SECONDS_TO_CONNECT = 20.0
_SIOCGIFADDR = 0x8915
# The listener's secret, and the caller's position in the group.
_GREETING = struct.Struct("!16sI")

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class HeartbeatError(Exception):
    """Some members cannot connect to each other."""


@final
class Heartbeats:
    def __init__(self, meeting: Rendezvous) -> None:
        """Connect all members, or raise the same error on every member."""
        self._links: dict[int, socket.socket] = {}
        weakref.finalize(self, _close, self._links.values())
        try:
            self._connect(meeting)
        except BaseException:
            self.close()
            raise
        self._unread = dict.fromkeys(self._links, b"")
        self._unsent = dict.fromkeys(self._links, b"")
        # The members whose end has closed. `receive` has given all their notes by then.
        self.ended: set[int] = set()

    def post(self, note: Any, peers: Iterable[int], *, droppable: bool = False) -> None:
        """Send without blocking. A droppable note does not queue for a peer that reads nothing."""
        line = json.dumps(note).encode() + b"\n"
        for peer in peers:
            if peer in self._links and peer not in self.ended:
                data = self._unsent[peer]
                if not (data and droppable):
                    data += line
                # `receive` reports a broken connection.
                with contextlib.suppress(OSError):
                    data = data[self._links[peer].send(data, socket.MSG_NOSIGNAL) :]
                self._unsent[peer] = data

    def receive(self) -> Iterator[tuple[int, Any]]:
        """Yield the notes that have come, each with its sender."""
        for peer, link in self._links.items():
            while peer not in self.ended:
                try:
                    data = link.recv(65536)
                except BlockingIOError:
                    break
                except OSError:
                    data = b""
                if not data:
                    self.ended.add(peer)
                *lines, self._unread[peer] = (self._unread[peer] + data).split(b"\n")
                yield from ((peer, json.loads(line)) for line in lines)

    def close(self) -> None:
        _close(self._links.values())

    def _connect(self, meeting: Rendezvous) -> None:
        size, secret = len(meeting.ranks), secrets.token_bytes(16)
        with contextlib.ExitStack() as stack:
            place, problem = None, ""
            try:
                listener = stack.enter_context(_listen(size))
                place = [*listener.getsockname()[:2], secret.hex()]
            except OSError as error:
                problem = str(error)
            places, problems = zip(*meeting.exchange([place, problem]), strict=True)
            meeting.raise_any(problems, HeartbeatError)
            try:
                for peer, (host, port, theirs) in enumerate(places[: meeting.rank]):
                    self._links[peer] = socket.create_connection((host, port), _SECONDS_TO_CONNECT)
                    self._links[peer].sendall(_GREETING.pack(bytes.fromhex(theirs), meeting.rank))
            except OSError as error:
                problem = f"no connection to {host}, port {port}: {error}"
            meeting.raise_any(meeting.exchange(problem), HeartbeatError)
            try:
                self._accept(listener, secret, size - 1)
            except OSError as error:
                problem = str(error)
        for link in self._links.values():
            link.setblocking(False)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _open.add(link)
        meeting.raise_any(meeting.exchange(problem), HeartbeatError)

    def _accept(self, listener: socket.socket, secret: bytes, count: int) -> None:
        """Take the members' connections. One that stays silent or lacks the secret delays none."""
        deadline = time.monotonic() + _SECONDS_TO_CONNECT
        greetings: dict[socket.socket, bytes] = {}
        with selectors.PollSelector() as selector, contextlib.ExitStack() as stack:
            stack.callback(_close, greetings)
            selector.register(listener, selectors.EVENT_READ)
            while len(self._links) < count:
                if time.monotonic() > deadline:
                    raise TimeoutError("not every member's connection arrived")
                ready = [key.fileobj for key, _ in selector.select(0.1)]
                for link in [link for link in greetings if link in ready]:
                    data = b""
                    with contextlib.suppress(OSError):
                        data = link.recv(_GREETING.size - len(greetings[link]))
                    greetings[link] += data
                    if data and len(greetings[link]) < _GREETING.size:
                        continue
                    selector.unregister(link)
                    if data and secrets.compare_digest(greetings[link][:16], secret):
                        self._links[_GREETING.unpack(greetings.pop(link))[1]] = link
                if listener in ready:
                    link = listener.accept()[0]
                    greetings[link] = b""
                    selector.register(link, selectors.EVENT_READ)


def _listen(backlog: int) -> socket.socket:
    """Listen where gloo does: on its interface, else at the host name, else on the loopback."""
    hosts = [socket.gethostname(), "127.0.0.1"]
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        with socket.socket() as probe, contextlib.suppress(OSError):
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
            hosts.insert(0, socket.inet_ntoa(answer[20:24]))
    for host in hosts:
        with contextlib.suppress(socket.gaierror):
            for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
                with contextlib.suppress(OSError):
                    return socket.create_server(address, family=family, backlog=2 * backlog)
    raise OSError(f"cannot listen on any of {hosts}")


def _close(links: Iterable[socket.socket]) -> None:
    for link in list(links):
        link.close()


if hasattr(os, "register_at_fork"):
    # A data loader's worker would otherwise keep a dead rank's connections open.
    os.register_at_fork(after_in_child=lambda: _close(_open))
