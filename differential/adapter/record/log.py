"""The events of the step in progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from radixspec.invariants.activities import E, Stage
from radixspec.models.events import Event

S = TypeVar("S", bound=Stage)


class CallLog:
    def __init__(self) -> None:
        self.open: list[list[Event]] = [[]]
        self.was_active = False

    def note(self, event: E) -> E:
        self.open[-1].append(event)
        self.was_active = True
        return event

    @contextmanager
    def span(self, stage: S) -> Iterator[S]:
        """The events that are noted meanwhile are nested under this one."""
        self.open.append(self.note(stage).inner)
        try:
            yield stage
        finally:
            self.open.pop()

    def take(self) -> list[Event]:
        events, self.open = self.open[0], [[]]
        return events

    def take_activity(self) -> bool:
        was_active, self.was_active = self.was_active, False
        return was_active
