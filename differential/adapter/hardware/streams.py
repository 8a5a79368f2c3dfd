"""Stand-ins for CUDA streams and events. A copy runs only when awaited, or when the case lands it.

Each stream also knows what its waits put before its next work, so that a race shows whichever side ran first.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable


class Device:
    running = 0  # how many pieces of queued work are in progress, one within another
    catch_up: Callable[[], object] = int  # waits for what a real GPU was given outside the queues


class _Handle(int):
    """Real CUDA sees its default stream. SGLang, which wants streams of its own, sees one that equals no other."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


class Stream:
    def __init__(self, device: object = None, priority: int = 0, *, eager: bool = False) -> None:
        self.eager, self.cuda_stream = eager, _Handle()
        self.queue: deque[Callable[[], None]] = deque()
        self.submitted = 0
        self.completed = 0
        self.awaited = 0  # how much of its work the CPU knows to be done
        self.follows: dict[Stream, int] = {}  # how much of each other stream's work comes before its next

    def submit(self, work: Callable[[], None]) -> None:
        self.queue.append(work)
        self.submitted += 1
        if self.eager:
            self.run_until(self.submitted)

    def run_until(self, position: int) -> None:
        while self.completed < position:
            self.completed += 1
            Device.running += 1
            try:
                self.queue.popleft()()
            finally:
                Device.running -= 1

    def comes_after(self, other: Stream, position: int) -> bool:
        return other is self or position <= max(other.awaited, self.follows.get(other, 0))

    def record_event(self) -> Event:
        event = Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def wait_event(self, event: Event) -> None:
        # The wait is for the record made so far, even if the event is recorded again later.
        stream, position = event.stream, event.position
        for other, done in event.follows.items():
            self.follows[other] = max(self.follows.get(other, 0), done)
        if stream is not self and stream.completed < position:
            self.submit(lambda: stream.run_until(position))

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())


COMPUTE = Stream(eager=True)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.streams = [COMPUTE]


_entered = _Entered()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.stream, self.position = COMPUTE, 0
        self.follows: dict[Stream, int] = {}

    def record(self, stream: Stream | None = None) -> None:
        self.stream = stream or current_stream()
        self.position = self.stream.submitted
        self.follows = self.stream.follows | {self.stream: self.position}

    def query(self) -> bool:
        if is_done := has_landed(self):
            self.synchronize()
        return is_done

    def synchronize(self) -> None:
        land(self)
        Device.catch_up()
        for stream, position in self.follows.items():
            stream.awaited = max(stream.awaited, position)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def elapsed_time(self, end: Event) -> float:
        return 0.0


def land(event: Event) -> None:
    """Time passes. Unlike a wait, that tells SGLang nothing, and so orders nothing."""
    event.stream.run_until(event.position)


def has_landed(event: Event) -> bool:
    return event.stream.completed >= event.position


def current_stream(device: object = None) -> Stream:
    return _entered.streams[-1]


class StreamContext:
    """A class, since a scheduler enters the same one again and again."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        _entered.streams.append(self.stream or current_stream())

    def __exit__(self, *_: object) -> None:
        _entered.streams.pop()
