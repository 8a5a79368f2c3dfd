"""A scheduler's event loop, one round at a time. It has a thread, which runs only while the caller waits for it."""

from __future__ import annotations

import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import torch
import zmq.error

from radixspec.differential.adapter.hardware.standins import Clock
from radixspec.differential.adapter.theirs import Message, Params

TICK = 1e-7  # each reading of the clock is later than the last, and no number of rounds passes a deadline


class _Ended(BaseException):
    """Leaves the endless loop."""


class Socket:
    """The loop polls its input once a round, and that is where it waits for the next."""

    def __init__(self, loop: Loop, is_input: bool) -> None:
        self.loop, self.is_input, self.is_polling = loop, is_input, False

    def send_pyobj(self, message: Message, **_: Params) -> None:
        self.loop.hear(message)

    def recv_pyobj(self, **_: Params) -> Message:
        if self.is_input and not self.is_polling:
            self.loop.wait_for_its_turn()
        self.is_polling = self.is_input and bool(self.loop.inbox)
        if not self.is_polling:
            raise zmq.error.Again
        return self.loop.inbox.popleft()


class Loop(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.inbox: deque[Message] = deque()
        self.hear: Callable[[Message], None] = lambda message: None
        self.turns = threading.Semaphore(0), threading.Semaphore(0)  # the loop's and the caller's
        self.error: BaseException | None = None
        self.is_over = False
        self.readings, self.chance = itertools.count(1), random.Random(0)

    def socket(self, is_input: bool) -> Socket:
        return Socket(self, is_input)

    def start(self, body: Callable[[], None]) -> None:
        """It runs up to its first poll."""
        thread = threading.Thread(target=self._run, args=(body,), daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._end)
        self.go_round()

    def go_round(self) -> None:
        """Whatever kills the scheduler is raised here."""
        real = time.monotonic, time.perf_counter, time.sleep, random.shuffle
        time.monotonic, time.perf_counter, time.sleep, random.shuffle = (
            self._now,
            self._now,
            _no_wait,
            self.chance.shuffle,
        )
        try:
            self.turns[0].release()
            self.turns[1].acquire()
        finally:
            time.monotonic, time.perf_counter, time.sleep, random.shuffle = real
        if self.error:
            raise self.error

    def wait_for_its_turn(self) -> None:
        self.turns[1].release()
        self.turns[0].acquire()
        if self.is_over:
            raise _Ended

    def _now(self) -> float:
        return Clock.now + TICK * next(self.readings)

    def _run(self, body: Callable[[], None]) -> None:
        self.turns[0].acquire()
        try:
            with torch.inference_mode():
                body()
            raise RuntimeError("the scheduler's event loop has returned")
        except _Ended:
            pass
        except BaseException as error:
            self.error = error
        self.turns[1].release()

    def _end(self) -> None:
        self.is_over = True
        self.turns[0].release()


def _no_wait(seconds: object, /) -> None:
    pass
