"""Real ranks that stay up between tests, because starting them takes longer than most tests."""

import contextlib
import io
import os
import signal
import socket
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection, wait

import torch

import funcol

TIME_LIMIT = 240


class ResidentRanks:
    """A job of `funcol.spawn` that runs the functions sent to it. Any failure ends the job."""

    def __init__(self, size):
        self.closed = False
        self._links, self._pids = {}, []
        self._executor = ThreadPoolExecutor(1)
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            address = os.path.join(folder, "ranks")
            listener.bind(address)
            listener.listen(size)
            listener.settimeout(0.1)
            self._job = self._executor.submit(funcol.spawn, _serve, size, args=(address,))
            with self._stopping_on_error():
                deadline = time.monotonic() + TIME_LIMIT
                while len(self._links) < size:
                    assert not self._job.done(), "the job ended before all ranks had connected"
                    assert time.monotonic() < deadline, "the ranks did not start"
                    with contextlib.suppress(TimeoutError):
                        link = Connection(listener.accept()[0].detach())
                        rank, pid = link.recv()
                        self._links[rank] = link
                        self._pids.append(pid)

    def run(self, backend, fn, *args):
        """Return every rank's `fn(*args)`."""
        request = _dumps((backend, fn, args))
        with self._stopping_on_error():
            for link in self._links.values():
                link.send_bytes(request)
            results = []
            for rank, link in sorted(self._links.items()):
                assert wait([link], TIME_LIMIT), f"rank {rank} did not finish {fn.__name__}"
                results.append(_loads(link.recv_bytes()))
            return results

    def close(self):
        """End the job, and raise the error of a rank that failed."""
        self.closed = True
        for link in self._links.values():
            link.close()
        self._executor.shutdown(wait=False)
        self._job.result(TIME_LIMIT)

    @contextlib.contextmanager
    def _stopping_on_error(self):
        try:
            yield
        except (EOFError, ConnectionError):
            self.close()
            raise
        except BaseException:
            # When one rank dies, `spawn` stops the others.
            if self._pids and not self._job.done():
                os.kill(self._pids[0], signal.SIGKILL)
            self.close()
            raise


class ResidentJobs:
    """One job of each size, started at its first use and again after a failure."""

    def __init__(self):
        self._jobs = {}

    def of_size(self, size):
        if size not in self._jobs or self._jobs[size].closed:
            self._jobs[size] = ResidentRanks(size)
        return self._jobs[size]

    def close(self):
        for job in self._jobs.values():
            if not job.closed:
                job.close()


def _serve(address):
    warnings.simplefilter("error")
    # Left open, so that the tests hear of a failure only once `spawn` has its traceback.
    link = _serve.link = Client(address)
    link.send((funcol.get_rank(), os.getpid()))
    while True:
        try:
            request = link.recv_bytes()
        except EOFError:
            return
        backend, fn, args = _loads(request)
        with funcol.use_backend(backend):
            link.send_bytes(_dumps(fn(*args)))


def _dumps(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loads(data):
    return torch.load(io.BytesIO(data), weights_only=False)
