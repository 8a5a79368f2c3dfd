"""race: two accesses to one slot, of which one writes, are ordered by a wait or an event."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants import causes
from radixspec.invariants.history import Step
from radixspec.invariants.observation import Access
from radixspec.invariants.violation import LABELS, Violation, contract

CHECK = "race"
TWO_WRITERS = "both accesses write"


def check(step: Step) -> Iterator[Violation]:
    for race in step.seen.races:
        first, second = race.first, race.second
        place = f"{race.tier} {LABELS[race.component]}" if race.component else race.tier
        summary = f"{second.actor} {_verb(second)} {place} slot {race.slot}"
        summary += f" without waiting for {first.actor} that {_verb(first)} it"
        facts = [*causes.of_a_race(step, race), *[TWO_WRITERS] * (first.writes and second.writes)]
        yield contract(CHECK, f"{second.actor} after {first.actor}", summary, facts=facts)


def _verb(access: Access) -> str:
    return "writes" if access.writes else "reads"
