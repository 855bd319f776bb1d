"""Which members of a group can share memory. Host names do not tell: containers copy them."""

import contextlib
import os
import socket

from funcol._coordination.rendezvous import Rendezvous
from funcol._transports.presence import new_address
from funcol._transports.segment import SegmentError, same_user

# Positions in the group, by host. Both levels rise, so a host's first member is its leader.
Hosts = list[list[int]]


def find_hosts(meeting: Rendezvous) -> Hosts:
    """Put together the members that could hand each other a segment. All get the same answer."""
    label = os.environ.get("FUNCOL_HOST", "")
    address, problem = new_address(), ""
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen(len(meeting.ranks))
        except OSError as error:
            problem = str(error)
        labels, addresses, problems = zip(*meeting.exchange([label, address, problem]), strict=True)
        meeting.raise_any(problems, SegmentError)
        near = (i for i in range(meeting.rank) if labels[i] == label and _reaches(addresses[i]))
        leaders = meeting.exchange(next(near, meeting.rank))
    hosts: dict[int, list[int]] = {}
    for member, leader in enumerate(leaders):
        hosts.setdefault(leader, []).append(member)
    return list(hosts.values())


def _reaches(address: str) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.setblocking(False)
            link.connect(address)
            return same_user(link)
    except OSError:
        return False
