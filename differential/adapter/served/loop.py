"""A scheduler's event loop, one round at a time."""

from __future__ import annotations

import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import zmq.error

from radixspec.differential.adapter.hardware.standins import Clock
from radixspec.differential.adapter.theirs import Message, Params

from .tasks import Task

SCHEDULER = "scheduler"
TICK = 1e-7  # each reading of the clock is later than the last, and no number of rounds passes a deadline


class Socket:
    """The loop polls its input once a round, and that is where it waits for the next."""

    def __init__(self, loop: Loop, is_input: bool) -> None:
        self.loop, self.is_input, self.is_polling = loop, is_input, False

    def send_pyobj(self, message: Message, **_: Params) -> None:
        self.loop.hear(message)

    def recv_pyobj(self, **_: Params) -> Message:
        if self.is_input and not self.is_polling:
            self.loop.task.wait_for_its_turn()
        self.is_polling = self.is_input and bool(self.loop.inbox)
        if not self.is_polling:
            raise zmq.error.Again
        return self.loop.inbox.popleft()


class Loop(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.inbox: deque[Message] = deque()
        self.hear: Callable[[Message], None] = lambda message: None
        self.readings, self.chance = itertools.count(1), random.Random(0)

    def socket(self, is_input: bool) -> Socket:
        return Socket(self, is_input)

    def start(self, body: Callable[[], None]) -> None:
        """It runs up to its first poll."""
        self.task = Task(SCHEDULER, body)
        self.callback(self.task.end)
        self.go_on()

    def go_on(self) -> None:
        """Up to its next poll, or to a wait for another rank. Whatever kills the scheduler is raised here."""
        real = time.monotonic, time.perf_counter, time.sleep, random.shuffle
        time.monotonic, time.perf_counter, time.sleep, random.shuffle = (
            self._now,
            self._now,
            _no_wait,
            self.chance.shuffle,
        )
        try:
            self.task.go_on()
        finally:
            time.monotonic, time.perf_counter, time.sleep, random.shuffle = real
        if self.task.is_over:
            raise RuntimeError("the scheduler's event loop has returned")

    def _now(self) -> float:
        return Clock.now + TICK * next(self.readings)


def _no_wait(seconds: object, /) -> None:
    pass
