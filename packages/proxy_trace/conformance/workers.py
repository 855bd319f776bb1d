"""Runs tasks in processes that may hang or die without ending the sweep."""

import multiprocessing
import signal
from multiprocessing.connection import wait

# A fork starts at once, where importing `op_db` again would take seconds.
_CONTEXT = multiprocessing.get_context("fork")


def run_all(work, batches, jobs, patience):
    """Yield each task with `work(*task)`, or with `Lost` if its process did not answer.

    The tasks of a batch go to one process in turn, so they can share what it has prepared.
    """
    waiting, busy = [list(batch) for batch in reversed(batches)], {}

    def start(batch):
        near, far = _CONTEXT.Pipe()
        arguments = (work, far, [near, *busy], patience)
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
            for pipe in wait(list(busy)):
                process, batch = busy[pipe]
                try:
                    answer = pipe.recv()
                except (EOFError, OSError):
                    process.join()
                    answer = Lost(process.exitcode)
                yield batch.pop(0), answer
                if not batch and waiting:
                    batch += waiting.pop()
                if batch and not isinstance(answer, Lost):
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


def _serve(work, pipe, parents_ends, patience):
    # With these closed, the pipe ends when the parent does, and so does this process.
    for end in parents_ends:
        end.close()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while True:
        try:
            task = pipe.recv()
        except EOFError:
            return
        signal.alarm(patience)
        answer = work(*task)
        signal.alarm(0)
        pipe.send(answer)
