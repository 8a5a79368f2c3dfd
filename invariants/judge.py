"""Every invariant, applied to one rank's steps in order."""

from radixspec.models.requests import Serving

from . import checkpoints, content, eviction, hits, locks, ownership, structure, transfers
from .events import EventMirror
from .history import History, Step
from .linker import LinkerDuties
from .observation import Observation
from .storage import StorageDuties
from .violation import Violation


class Judge:
    def __init__(
        self,
        serving: Serving,
        kv_events: bool,
        storage: StorageDuties | LinkerDuties | None,
        predates_spec: bool,
        every_step: bool,
    ) -> None:
        """Some duties compare the states before and after one operation, so they need `every_step`."""
        self.history = History(serving, predates_spec)
        # Causes come before their symptoms, since the first violation is the one that is told.
        self.checks = [ownership.check, *[locks.check_coverage] * every_step, locks.check_counts, content.check]
        self.checks += [hits.check] * every_step + [checkpoints.check] * (not predates_spec)
        self.checks += [eviction.check, *[transfers.check] * every_step]
        if kv_events:
            self.checks.append(EventMirror().check)
        if storage and every_step:
            self.checks.append(storage.check)
        self.checks.append(structure.check)

    def judge(self, seen: Observation, operation: str) -> tuple[Step, list[Violation]]:
        step = self.history.advance(seen, operation)
        return step, [violation for check in self.checks for violation in check(step)]
