"""The calls of the step in progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from radixspec.invariants.observation import Call


class CallLog:
    def __init__(self) -> None:
        self.open: list[list[Call]] = [[]]
        self.was_active = False

    def note(self, name: str, /, **args: Any) -> Call:
        call = Call(name, args)
        self.open[-1].append(call)
        self.was_active = True
        return call

    @contextmanager
    def span(self, name: str, /, **args: Any) -> Iterator[dict[str, Any]]:
        """Calls made meanwhile are nested under this one. Yields its result, to be filled in."""
        call = self.note(name, **args)
        self.open.append(call.inner)
        try:
            yield call.result
        finally:
            self.open.pop()

    def take(self) -> list[Call]:
        calls, self.open = self.open[0], [[]]
        return calls

    def take_activity(self) -> bool:
        was_active, self.was_active = self.was_active, False
        return was_active
