"""Runs tasks in processes that may hang or die without ending the sweep."""

import multiprocessing
import signal
import time
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch

# A fork starts at once, where importing `op_db` again takes seconds. But where there is a GPU,
# that import starts CUDA, which a fork cannot use.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")


class Spent(NamedTuple):
    """An answer after which its process must be replaced."""

    answer: Any
    ends_batch: bool = False
    """It is also the answer to the batch's other tasks."""


def run_all(make_work, batches, jobs, timeout, time_limit=None):
    """Yield each task with `work(*task)`, or with `Lost` if its process did not answer.

    Each process gets its `work` from `make_work()`. The tasks of a batch go to one process in
    turn, so they can share what it has prepared. Those that miss the time limit are not yielded.
    """
    began = time.monotonic()
    waiting, busy = [list(batch) for batch in reversed(batches)], {}

    def start(batch):
        near, far = _CONTEXT.Pipe()
        inherited = [near, *busy] if _CONTEXT.get_start_method() == "fork" else []
        arguments = (make_work, far, inherited, timeout)
        process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        far.close()
        busy[near] = process, batch
        near.send(batch[0])

    def stop(pipe):
        process, _ = busy.pop(pipe)
        pipe.close()
        process.kill()
        process.join()

    try:
        while waiting and len(busy) < jobs:
            start(waiting.pop())
        while busy:
            left = time_limit and began + time_limit - time.monotonic()
            if left is not None and left <= 0:
                return
            for pipe in wait(list(busy), left):
                process, batch = busy[pipe]
                try:
                    answer = pipe.recv()
                except (EOFError, OSError):
                    process.join()
                    answer = Lost(process.exitcode)
                usable, count = not isinstance(answer, Lost | Spent), 1
                if isinstance(answer, Spent):
                    answer, count = answer.answer, len(batch) if answer.ends_batch else 1
                for _ in range(count):
                    yield batch.pop(0), answer
                if not batch and waiting:
                    batch += waiting.pop()
                if batch and usable:
                    pipe.send(batch[0])
                    continue
                stop(pipe)
                if batch:
                    start(batch)
    finally:
        for pipe in list(busy):
            stop(pipe)


class Lost:
    def __init__(self, code):
        self.reason = "hung" if code == -signal.SIGALRM else f"died with code {code}"


def _serve(make_work, pipe, parents_ends, timeout):
    # With these closed, the pipe ends when the parent does, and so does this process.
    for end in parents_ends:
        end.close()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    work = make_work()
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        signal.alarm(timeout)
        answer = work(*task)
        signal.alarm(0)
        pipe.send(answer)
