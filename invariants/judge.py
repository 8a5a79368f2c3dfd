"""Every invariant, applied to one rank's steps in order."""

from radixspec.models.requests import Serving

from . import checkpoints, content, eviction, hits, locks, ownership, structure, transfers
from .events import EventMirror
from .history import History, Step
from .observation import Observation
from .storage import StorageDuties
from .violation import Violation


class Judge:
    def __init__(self, serving: Serving, kv_events: bool, storage: StorageDuties | None) -> None:
        self.history = History(serving)
        # Causes come before their symptoms, since the first violation is the one that is told.
        self.checks = [module.check for module in (ownership, locks, content, hits, checkpoints, eviction, transfers)]
        if kv_events:
            self.checks.append(EventMirror().check)
        if storage:
            self.checks.append(storage.check)
        self.checks.append(structure.check)

    def judge(self, seen: Observation, operation: str) -> tuple[Step, list[Violation]]:
        step = self.history.advance(seen, operation)
        return step, [violation for check in self.checks for violation in check(step)]
