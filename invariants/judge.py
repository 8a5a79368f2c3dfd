"""Every invariant, applied to one rank's steps in order."""

from collections.abc import Callable, Iterator, Sequence

from radixspec.models.serving.requests import Serving

from . import checkpoints, content, eviction, hits, host_room, locks, ownership, structure, transfers
from .history import History, Step
from .observation import Observation
from .violation import Violation

Duty = Callable[[Step], Iterator[Violation]]


class Judge:
    def __init__(self, serving: Serving, duties: Sequence[Duty], predates_spec: bool, every_step: bool) -> None:
        """Some duties compare the states before and after one operation, so they need `every_step`."""
        self.history = History(serving, predates_spec)
        # Causes come before their symptoms, since the first violation is the one that is told.
        self.checks: list[Duty] = [
            ownership.check,
            *[locks.check_coverage] * every_step,
            locks.check_counts,
            content.check,
        ]
        self.checks += [hits.check] * every_step + [checkpoints.check] * (not predates_spec)
        self.checks += [eviction.check, *[transfers.check] * every_step]
        self.checks += duties
        if not predates_spec:
            self.checks += [host_room.check, *[host_room.check_turns] * every_step]
        self.checks.append(structure.check)

    def judge(self, seen: Observation, operation: str) -> tuple[Step, list[Violation]]:
        step = self.history.advance(seen, operation)
        return step, [violation for check in self.checks for violation in check(step)]
