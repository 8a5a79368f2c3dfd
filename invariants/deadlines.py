"""Under the timeout policy, a prefetch's time runs from when its request is first found waiting."""

from enum import Enum, auto

from .activities import Poll, Prefetch, PrefetchProgress, StorageWork
from .history import Step


class _Wait(Enum):
    BEGUN = auto()
    TIMED = auto()
    LATE = auto()
    SEEN_LATE = auto()  # by a poll


class Deadlines:
    def __init__(self) -> None:
        self.waits: dict[str, _Wait] = {}
        self.have_waited: set[str] = set()
        self.may_be_late: set[str] = set()  # the clock has moved since they first waited

    def is_overdue(self, request: str) -> bool:
        return self.waits.get(request) is _Wait.SEEN_LATE

    def follow(self, step: Step) -> None:
        if step.operation == "wait":
            self.may_be_late |= self.have_waited
            self._move(_Wait.TIMED, _Wait.LATE)
        elif step.has(Poll):
            self._move(_Wait.LATE, _Wait.SEEN_LATE)
        for call in step.calls:
            if isinstance(call, Prefetch):
                self.waits[call.request] = _Wait.BEGUN
            elif isinstance(call, PrefetchProgress) and not call.done and self.waits.get(call.request) is _Wait.BEGUN:
                self.waits[call.request] = _Wait.TIMED
        self.have_waited.update(call.request for call in step.of(PrefetchProgress) if not call.done)
        if any(work.worker == "read" for work in step.of(StorageWork)):
            self.waits.clear()  # a prefetch that has been read is let finish

    def _move(self, old: _Wait, new: _Wait) -> None:
        self.waits = {name: new if wait is old else wait for name, wait in self.waits.items()}
