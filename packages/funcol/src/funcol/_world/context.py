"""Which rank this thread is: a simulated one if it has been told so, else the process's."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import final

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from funcol._agreement.ledger import here
from funcol._errors import NotInitializedError
from funcol._torch import constant_when_compiling, process_groups, set_autograd_threads
from funcol._world import errands
from funcol._world.groups import Group, GroupLike, World
from funcol._world.process import ProcessWorld
from subclass_core._internals import in_backward_pass


@final
class _ThreadContext(threading.local):
    def __init__(self) -> None:
        # Not a default of the class, which Dynamo would take for every thread's value on 2.11.
        self.world: World | None = None


thread = _ThreadContext()
_thread_ranks: set[int] = set()  # The threads that have a world of their own.

# The process's world, and the default process group that it was made for.
_process: tuple[World, weakref.ref[dist.ProcessGroup]] | None = None
_joining = threading.RLock()


def current_world() -> World:
    world = thread.world
    if world is not None:
        set_autograd_threads(False)  # `torch.inference_mode(False)` turns them on. See `being`.
        return world
    if _thread_ranks:
        _refuse_autograds_thread()
    process = _process
    if process is not None and process[1]() is process_groups.default_pg:
        return process[0]
    return _join()


@contextlib.contextmanager
def being(world: World) -> Iterator[None]:
    """Make this thread a rank of `world`, and keep its backward passes in this thread."""
    before = thread.world
    _become(world)
    try:
        # Autograd would hand a GPU's part to one thread for that device, which is no rank.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _become(before)


def _become(world: World | None) -> None:
    thread.world = world
    if world is None:
        _thread_ranks.discard(threading.get_ident())
        del here.ledger
    else:
        _thread_ranks.add(threading.get_ident())
        here.ledger = world.ledger


def _refuse_autograds_thread() -> None:
    """It must not pass for the process's rank while it works for a simulated one."""
    if in_backward_pass() and threading.current_thread().daemon:
        raise NotInitializedError(
            "A simulated or pretended rank has let autograd run its backward pass in another "
            "thread, as torch.inference_mode(False) does, and that thread is no rank. Call "
            "backward under `with torch.autograd.set_multithreading_enabled(False):`."
        )


def is_initialized() -> bool:
    """Tell whether this thread is a rank, simulated or of a default process group."""
    return thread.world is not None or dist.is_initialized()


def get_rank() -> int:
    """Return the global rank of the caller, simulated or real.

    Raises:
        NotInitializedError: This thread is not a rank.
    """
    return (_traced_world() if is_dynamo_compiling() else current_world()).rank


def get_world_size() -> int:
    """Return the number of ranks in the caller's job.

    Raises:
        NotInitializedError: This thread is not a rank.
    """
    return (_traced_world() if is_dynamo_compiling() else current_world()).size


def get_group_ranks(group: GroupLike) -> tuple[int, ...]:
    """Return the global ranks of one of the caller's groups, in the group's order.

    Args:
        group: A group in any form of `GroupLike`.

    Raises:
        ValueError: `group` is not a group of this rank.
        TypeError: `group` has none of those forms.
        NotInitializedError: This thread is not a rank.

    Example:
        >>> import funcol
        >>> funcol.simulate(lambda: funcol.get_group_ranks([[0, 2], [3, 1]]), 4)
        [(0, 2), (3, 1), (0, 2), (3, 1)]
    """
    return find_group(group).ranks


def process_group(group: GroupLike, tag: str = "") -> dist.ProcessGroup:
    """Return a `torch.distributed` process group with the ranks of `group`, in the same order.

    The first call for a list of ranks makes it, so all its members must call; no other rank need.
    A simulated rank gets a stand-in that only funcol's collectives take.

    Args:
        group: A group in any form of `GroupLike`.
        tag: Lists of the same ranks with different tags get different process groups.

    Raises:
        ValueError: `group` is not a group of this rank.
        TypeError: `group` has none of those forms.
        CollectiveError: This thread is not a rank, or a member is lost or late.
    """
    if is_dynamo_compiling():
        name = _publish(group, tag, get_rank(), get_world_size())
        return getattr(_traced_world().in_graphs, name)()  # type: ignore[no-any-return]
    found = find_group(group, tag)
    return found.world.process_group(found)


def find_group(group: GroupLike, tag: str = "") -> Group:
    # `current_world`, written out: every collective comes this way.
    world, process = thread.world, _process
    if world is None and not _thread_ranks:
        world = process[0] if process and process[1]() is process_groups._default_pg else _join()
    else:
        world = current_world()
    if type(group) is not tuple and (entry := world.by_identity.get(id(group))):
        return entry[0]
    if not tag:
        try:
            return world.groups[tuple(group) if type(group) is list else group]
        except (KeyError, TypeError):
            pass
    return world.find(group, tag)


def leave_world(_: object = None) -> None:
    """Drop all that was set up for the default process group."""
    global _process
    errands.join(None)
    process, _process, type(here).ledger = _process, None, None
    if process is not None:
        process[0].close()


@constant_when_compiling
def _publish(group: GroupLike, tag: str, *guarded: int) -> str:
    """Put a process group where Dynamo can find it again, as it must after a graph."""
    found = find_group(group, tag)
    name = f"group_{found.name.encode().hex()}"
    setattr(found.world.in_graphs, name, weakref.ref(found.world.process_group(found)))
    return name


def _traced_world() -> World:
    """Return the world by a way that Dynamo can follow, and so guard."""
    _join_outside_the_trace()
    world = thread.world
    if world is not None:
        return world
    assert _process is not None, "joining either sets the process's world or raises"
    return _process[0]


@constant_when_compiling
def _join_outside_the_trace() -> None:
    current_world()


def _join() -> World:
    global _process
    with _joining:
        default = process_groups.default_pg
        if _process is not None and _process[1]() is default:
            return _process[0]
        leave_world()
        if default is None:
            raise NotInitializedError(
                "There is no process group, so this thread is not a rank. Start the ranks with "
                "funcol.spawn(fn, world_size); or with torchrun, and call "
                "torch.distributed.init_process_group() in each; or try them all in this process "
                "with funcol.simulate(fn, world_size)."
            )
        world = ProcessWorld(default)
        _process = (world, weakref.ref(default, leave_world))
        type(here).ledger = world.ledger
        return world


# A forked child, such as a data loader's worker, must not write to its parent's segments.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=leave_world)
