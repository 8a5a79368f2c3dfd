"""CPU stand-ins for CUDA streams and events: a copy runs only when awaited, or when the case lands it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stream:
    def __init__(self, eager: bool = False) -> None:
        self.eager = eager
        self.queue: deque[Callable[[], None]] = deque()
        self.submitted = 0
        self.completed = 0

    def submit(self, work: Callable[[], None]) -> None:
        self.queue.append(work)
        self.submitted += 1
        if self.eager:
            self.synchronize()

    def run_until(self, position: int) -> None:
        while self.completed < position:
            self.completed += 1
            self.queue.popleft()()

    def synchronize(self) -> None:
        self.run_until(self.submitted)

    def wait_event(self, event: Event) -> None:
        # The wait is for the record made so far, even if the event is recorded again later.
        self._follow(event.stream, event.position)

    def wait_stream(self, stream: Stream) -> None:
        self._follow(stream, stream.submitted)

    def _follow(self, stream: Stream, position: int) -> None:
        if stream is not self and stream.completed < position:
            self.submit(lambda: stream.run_until(position))


COMPUTE = Stream(eager=True)
_entered = [COMPUTE]


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self.stream, self.position = COMPUTE, 0

    def record(self, stream: Stream | None = None) -> None:
        self.stream = stream or current_stream()
        self.position = self.stream.submitted

    def query(self) -> bool:
        return self.stream.completed >= self.position

    def synchronize(self) -> None:
        self.stream.run_until(self.position)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def elapsed_time(self, end: Event) -> float:
        return 0.0


def current_stream(device: object = None) -> Stream:
    return _entered[-1]


@contextmanager
def stream(entered: Stream) -> Iterator[None]:
    _entered.append(entered)
    try:
        yield
    finally:
        _entered.pop()
