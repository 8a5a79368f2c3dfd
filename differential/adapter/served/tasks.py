"""A thread that runs only while another waits for it, so that their order is the case's."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch


class _Ended(BaseException):
    """Leaves an endless loop."""


_own = threading.local()


def current() -> Task:
    task: Task = _own.task
    return task


class Task:
    def __init__(self, name: str, body: Callable[[], None]) -> None:
        self.name = name
        self.turns = threading.Semaphore(0), threading.Semaphore(0)  # its own and the caller's
        self.error: BaseException | None = None
        self.is_over = False
        self.thread = threading.Thread(target=self._run, args=(body,), daemon=True)
        self.thread.start()

    def go_on(self) -> None:
        """Up to its next wait, or its end. Whatever it raises is raised here."""
        self.turns[0].release()
        self.turns[1].acquire()
        if self.error:
            raise self.error

    def wait_for_its_turn(self) -> None:
        self.turns[1].release()
        self.turns[0].acquire()
        if self.is_over:
            raise _Ended

    def end(self) -> None:
        self.is_over = True
        self.turns[0].release()
        self.thread.join()

    def _run(self, body: Callable[[], None]) -> None:
        self.turns[0].acquire()
        _own.task = self
        try:
            with torch.inference_mode():
                body()
        except _Ended:
            pass
        except BaseException as error:
            self.error = error
        self.is_over = True
        self.turns[1].release()
