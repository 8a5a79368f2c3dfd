"""Every check, applied to one rank's steps in order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from radixspec.models.events import Event
from radixspec.models.serving.requests import Serving

from .history import History, Step
from .observation import Observation
from .policy import (
    admission,
    copies,
    evictions,
    host_room,
    linked_store,
    offers,
    publishing,
    reuse,
    scheduling,
    staging,
    tracking,
)
from .safety import (
    checkpoints,
    content,
    events,
    eviction,
    hits,
    linker,
    locks,
    output,
    ownership,
    prefetches,
    progress,
    races,
    storage,
    structure,
    transfers,
    write_back,
)
from .traffic import ClocksApart, StorageSwitched
from .violation import Violation

Check = Callable[[Step], Iterator[Violation]]
_OF_STORAGE = (storage.CHECK, staging.CHECK)


class Scope(NamedTuple):
    """What decides which checks apply, beyond the cache's own options."""

    every_step: bool = True  # some checks compare the states before and after one operation
    has_spec: bool = True  # older releases have other policies, and publish otherwise
    kv_events: bool = False
    storage: bool = False
    linker: str | None = None
    prefetch_policy: str = "wait_complete"
    knows_write_policy: bool = True


def _checks(serving: Serving, scope: Scope) -> Iterator[tuple[str, Check]]:
    """Causes come before their symptoms, since the first violation is the one that is told."""
    settings, single = serving.tree, scope.every_step
    has_host_cache = bool(settings.write_policy) and not settings.buffer_only
    writes = single and scope.knows_write_policy
    only_decodes = serving.role == "decode"
    has_storage, waits = single and scope.storage, scope.prefetch_policy
    safety: list[tuple[object, str, Check]] = [
        (settings.write_policy or serving.scheduling, races.CHECK, races.check),
        (True, ownership.CHECK, ownership.check),
        (single, locks.CHECK, locks.check_coverage),
        (True, locks.CHECK, locks.check_counts),
        (True, content.CHECK, content.check),
        (single, hits.CHECK, hits.check),
        (scope.has_spec, checkpoints.CHECK, checkpoints.check),
        (True, eviction.CHECK, eviction.check),
        (single, transfers.DRAIN, transfers.check_drain),
        (writes and has_host_cache and not settings.write_back, transfers.POLICY, transfers.check_write_through),
        (writes and settings.write_back, write_back.CHECK, write_back.check),
        (scope.kv_events, events.CHECK, events.EventMirror().check),
        (has_storage, storage.CHECK, storage.Writes().check),
        (has_storage, prefetches.CHECK, prefetches.Prefetches(waits).check),
        (single and scope.linker, linker.CHECK, linker.LinkedStore(scope.linker, waits).check),
        (True, structure.CHECK, structure.check),
        (serving.scheduling, output.CHECK, output.Outputs().check),
        (True, progress.CHECK, progress.check),
    ]
    policy: list[tuple[object, str, Check]] = [
        (not only_decodes, publishing.CHECK, publishing.check),
        (True, evictions.CHECK, evictions.check),
        (single, reuse.CHECK, reuse.check),
        (single and settings.write_policy, copies.CHECK, copies.check),
        (settings.write_policy, host_room.CHECK, host_room.check),
        (single and has_host_cache, host_room.CHECK, host_room.check_turns),
        (has_storage, staging.CHECK, staging.Staging(waits).check),
        (single and scope.linker, linked_store.CHECK, linked_store.Fetches().check),
        (has_storage and serving.scheduling, staging.CHECK, scheduling.check_prefetches),
    ]
    if (rules := serving.scheduling) and rules.is_plain:
        policy += [
            (True, scheduling.CHECK, scheduling.Moves(rules).check),
            (True, admission.CHECK, admission.Admissions(rules, scope.storage).check),
            (True, admission.CHECK, offers.Offers(rules).check),
            (serving.tracks_states, publishing.CHECK, tracking.check),
        ]
    for applies, name, check in safety + policy if scope.has_spec else safety:
        if applies:
            yield name, check


class Judge:
    def __init__(self, serving: Serving, scope: Scope) -> None:
        self.history = History(serving)
        self.checks = list(_checks(serving, scope))
        self.names = {name for name, _ in self.checks}

    def judge(self, seen: Observation, operation: str) -> tuple[Step, list[Violation]]:
        step = self.history.advance(seen, operation)
        if step.has(StorageSwitched, ClocksApart):
            # What is owed to storage, and from it, is stated for one backend that stays, and for one clock.
            self.checks = [(name, check) for name, check in self.checks if name not in _OF_STORAGE]
        self.history.tally.judged.update({name for name, _ in self.checks})
        self.history.tally.excused.update(self.names.difference(name for name, _ in self.checks))
        return step, [violation for _, check in self.checks for violation in check(step)]

    def judge_up_to_an_exception(self, calls: list[Event], operation: str) -> tuple[Step, list[Violation]]:
        """The state cannot be read, but a known cause of the exception must not hide an eviction that went wrong."""
        step = self.history.advance(Observation(calls, self.history.latest), operation)
        return step, list(eviction.check_amounts(step))
