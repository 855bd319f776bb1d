"""The process that `spawn` starts. It forks the ranks, and outlives none of them.

Forking the caller would be unsafe, with its threads and devices, and starting every rank afresh
would import PyTorch once a rank. This process has imported PyTorch and done nothing else.
"""

import contextlib
import io
import json
import multiprocessing.spawn
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import torch
import torch.distributed as dist

from funcol._backend import Backend, switch
from funcol._coordination.rendezvous import departure_key
from funcol._torch import FileStore
from funcol._transports.gpu.watch import raise_faults
from funcol._world import errands
from funcol._world.context import leave_world
from subclass_core._internals import default_store

# Set while a rank imports the user's modules, where another `spawn` would recurse for ever.
LOADING = "FUNCOL_SPAWN_LOADING"

_SECONDS_TO_LINGER = 2.0


class Job(NamedTuple):
    world_size: int
    threads: int
    backend: Backend | None
    preparation: dict[str, Any]
    payload: bytes


class Failure(NamedTuple):
    rank: int
    time: float
    traceback: str
    pickled: bytes

    def exception(self) -> BaseException | None:
        """Return the rank's exception, if it survives the journey: many classes do not."""
        try:
            return cast(BaseException, pickle.loads(self.pickled))
        except Exception:
            return None


def main(name: str) -> NoReturn:
    folder = Path(name)
    job: Job = pickle.loads((folder / "job").read_bytes())
    read_end, held_end = os.pipe()
    running: dict[int, int] = {}
    for rank in range(job.world_size):
        if pid := os.fork():
            running[pid] = rank
        else:
            os.close(held_end)
            _rank_main(folder, job, rank, read_end)
    abandoned = threading.Event()

    def stop_ranks() -> None:
        for pid in list(running):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def watch_caller() -> None:
        os.read(0, 1)
        abandoned.set()
        stop_ranks()

    threading.Thread(target=watch_caller, daemon=True).start()
    # Ranks in the order of their ends, up to the first failure: the rest are stopped from here.
    exits: list[tuple[int, int]] = []
    failed = False
    while running:
        pid, status = os.wait()
        rank = running.pop(pid)
        if not failed:
            exits.append((rank, os.waitstatus_to_exitcode(status)))
            failed = status != 0 or not (folder / f"result-{rank}").exists()
            if failed:
                stop_ranks()
    if abandoned.is_set():
        shutil.rmtree(folder, ignore_errors=True)
    else:
        _publish(folder / "exits", json.dumps(exits).encode())
    _end_session()


def _rank_main(folder: Path, job: Job, rank: int, read_end: int) -> NoReturn:
    def watch_launcher() -> None:
        os.read(read_end, 1)
        _end_session()

    code = 1
    try:
        threading.Thread(target=watch_launcher, daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _run(folder, job, rank)
        code = 0
    except BaseException as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        failure = Failure(rank, time.monotonic(), traceback.format_exc(), pickled)
        _publish(folder / f"error-{rank}", pickle.dumps(failure))
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        # A normal exit would run gloo's destructors, which can hang or abort once a peer is gone.
        os._exit(code)


def _run(folder: Path, job: Job, rank: int) -> None:
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.world_size)))
    torch.set_num_threads(job.threads)
    switch.chosen = job.backend
    store = FileStore(str(folder / "store"), -1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=job.world_size)
    # The function may destroy the process group.
    shared = default_store()

    os.environ[LOADING] = "1"
    multiprocessing.spawn.prepare(job.preparation)
    fn, args = torch.load(io.BytesIO(job.payload), weights_only=False)
    del os.environ[LOADING]

    result, buffer = fn(*args), io.BytesIO()
    errands.finish(None)
    try:
        torch.save(result, buffer)
    except Exception as error:
        error.add_note("The result of a spawned function must be something that torch.save takes.")
        raise
    # Saving has waited for the GPU, and a result that a fault there spoiled must not pass.
    raise_faults()
    _publish(folder / f"result-{rank}", buffer.getvalue())

    # Peers that wait for this rank in the engine or in a set-up learn now that it will not come.
    leave_world()
    shared.set(departure_key(rank), "")
    # gloo treats a closed connection as a failure, even on a peer that is only finishing. But a
    # peer that waits in gloo for a call that never comes can learn that in no other way.
    everyone = [departure_key(peer) for peer in range(job.world_size)]
    deadline = time.monotonic() + _SECONDS_TO_LINGER
    while not shared.check(everyone) and time.monotonic() < deadline:
        time.sleep(0.005)


def _publish(path: Path, data: bytes) -> None:
    """Write a file that is whole or absent, whenever this process is killed."""
    draft = path.with_name(f"draft-{path.name}")
    draft.write_bytes(data)
    draft.rename(path)


def _end_session() -> NoReturn:
    """End this process and its process group, which holds the job and what its ranks started."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)
