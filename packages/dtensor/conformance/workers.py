"""Processes that answer questions, and that may hang or die without ending the run."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from multiprocessing.connection import wait

import torch

# A fork starts at once, where importing `op_db` again takes seconds. But where there is a GPU,
# that import starts CUDA, which a fork cannot use.
_CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")


class Lost(Exception):
    """A process died, or did not answer in time."""


class Team:
    """`size` processes, started when first needed. Each answers with `start(rank, folder)`."""

    def __init__(self, start, size):
        self._start, self._size = start, size
        self._members, self._folder = [], None

    def ask(self, question, patience, hurry=lambda answer: False):
        """Each process's answer. After one that `hurry` accepts, the others get two seconds."""
        if not self._members:
            self._launch()
        pipes, answers = [pipe for _, pipe in self._members], {}
        deadline = time.monotonic() + patience
        try:
            for pipe in pipes:
                pipe.send(question)
            while waiting := [pipe for pipe in pipes if pipe not in answers]:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                if not ready:
                    raise TimeoutError
                for pipe in ready:
                    answers[pipe] = pipe.recv()
                    if hurry(answers[pipe]):
                        deadline = min(deadline, time.monotonic() + 2)
        except (EOFError, OSError) as error:
            self.close()
            raise Lost("hung" if isinstance(error, TimeoutError) else "died") from None
        return [answers[pipe] for pipe in pipes]

    def close(self):
        for process, pipe in self._members:
            process.kill()
            process.join()
            pipe.close()
        if self._members:
            self._folder.cleanup()
        self._members = []

    def _launch(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self._size):
            near, far = _CONTEXT.Pipe()
            arguments = (self._start, rank, self._folder.name, far)
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            far.close()
            self._members.append((process, near))


def _serve(start, rank, folder, pipe):
    end_with_parent()
    answer = start(rank, folder)
    while True:
        pipe.send(answer(*pipe.recv()))


def end_with_parent():
    """Leave no process behind, even if the one that started this one is killed."""

    def watch(parent):
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, args=[multiprocessing.parent_process().pid], daemon=True).start()
