"""race: two accesses to one slot, of which one writes, are ordered by a wait or an event."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants.history import Step
from radixspec.invariants.observation import Access
from radixspec.invariants.violation import Violation, contract

CHECK = "race"


def check(step: Step) -> Iterator[Violation]:
    for first, second, tier, slot in step.seen.races:
        summary = f"{second.actor} {_verb(second)} {tier} slot {slot} without waiting for {first.actor} that {_verb(first)} it"
        yield contract(CHECK, f"{second.actor} after {first.actor}", summary)


def _verb(access: Access) -> str:
    return "writes" if access.writes else "reads"
