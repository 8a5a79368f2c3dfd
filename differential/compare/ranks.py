"""rank-agreement: ranks and stages decide alike. Each has pools of its own, so slots and pages may differ."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from radixspec.differential.adapter.interface import Member
from radixspec.invariants import activities as around
from radixspec.invariants import traffic
from radixspec.invariants.observation import Observation, Snapshot
from radixspec.invariants.violation import Violation, contract
from radixspec.models import events as core
from radixspec.models.events import Event, NextVictim

from .behaviour import digests
from .differences import describe_call, field_differences, show, step_differences

_SIDES = ("rank 0", "rank 1")
_TIMING = (around.Landed, around.StorageWork, around.StorageFailure, around.PageLost, around.KeyChain)


# By event: its fields, or its result's, that every rank must have alike.
_DECIDED: dict[type[Event], tuple[str, ...]] = {
    around.Lookup: ("on_device", "host_hit"),
    around.Admission: ("admitted", "hit"),
    around.Prefetch: ("start",),
    around.PrefetchProgress: ("done",),
    traffic.Planned: ("prefilled", "decoded"),
    traffic.Received: ("shared", "output"),
    traffic.Sent: ("tokens", "ending"),
    core.Insert: (),
    core.InsertHost: (),
    core.NextVictim: ("leaf", "back_up_first"),
    core.CommitBackup: (),
    core.FinishBackup: ("nodes",),
    core.CommitLoad: (),
    core.FinishLoad: (),
}
PREEMPTED_TOGETHER = "they take up in another order requests that were preempted together"


class _Decision(NamedTuple):
    call: Event
    values: list[object]

    def told(self) -> str:
        values = zip(_DECIDED[type(self.call)], self.values[1:], strict=True)
        return ", ".join([describe_call(self.call), *(f"{name} {_shown(it)}" for name, it in values)])


def _shown(value: object) -> str:
    return show(value) if value != 0 else str(value)


class Agreement:
    """Ranks that are processes get to the same decision at different times, so each one's are compared in order."""

    def __init__(self) -> None:
        self.first: dict[int, list[tuple[int, _Decision]]] = defaultdict(list)  # by server: each with who made it
        self.made: dict[int, int] = defaultdict(int)  # by rank
        self.preempted: list[set[str]] = []

    def follow(self, members: list[Member], rank: int, calls: list[Event]) -> Iterator[Violation]:
        known, events = self.first[members[rank].leader], list(around.flatten(calls))
        retracted = {it.request for it in events if isinstance(it, around.Retract)}
        if len(retracted) > 1 and not any(isinstance(it, around.DecodeRoom | traffic.Paused) for it in events):
            self.preempted.append(retracted)
        # With tickets the first stage starts each prefetch for all.
        own_alone = around.Prefetch if members[rank].serving.uses_tickets else None
        for call in (it for it in events if type(it) in _DECIDED and type(it) is not own_alone):
            fields = vars(call) | (vars(call.result) if isinstance(call, NextVictim) else {})
            subject = [call.name, *(fields.get(name) for name in ("request", "key", "node"))]
            own = _Decision(call, [subject, *(fields[name] for name in _DECIDED[type(call)])])
            place, self.made[rank] = self.made[rank], self.made[rank] + 1
            if place == len(known):
                known.append((rank, own))
            elif known[place][1].values != own.values:
                yield self._apart(members, sorted([known[place], (rank, own)], key=lambda it: it[0]))
                return

    def _apart(self, members: list[Member], sides: list[tuple[int, _Decision]]) -> Violation:
        (one, first), (other, second) = sides
        summary = f"{members[one].name} and {members[other].name} decide differently"
        detail = "    ".join(f"{members[rank].name}: {decision.told()}" for rank, decision in sides)
        names = {getattr(it.call, "request", None) for it in (first, second)}
        is_reordered = len(names) == 2 and any(names <= group for group in self.preempted)
        return contract("rank-agreement", first.call.name, summary, detail, facts=[PREEMPTED_TOGETHER] * is_reordered)


def disagreement(ranks: list[Observation], before: list[Snapshot]) -> Violation | None:
    """Victims come first: another order can leave the same tree, and show only in a later step."""
    apart = next(filter(None, map(_other_victim, *map(_victims, ranks))), None)
    one, other = (digests(seen, earlier) | {"stored": 0} for seen, earlier in zip(ranks, before, strict=True))
    if apart is None and one != other:
        apart = next(step_differences("contract", _SIDES, *map(_decisions, ranks)), None)
    return apart and replace(apart, check="rank-agreement")


def _victims(seen: Observation) -> list[NextVictim]:
    return [call for call in around.flatten(seen.calls) if isinstance(call, NextVictim)]


def _other_victim(one: NextVictim, other: NextVictim) -> Violation | None:
    left, right = ({field: getattr(it.result, field) for field in ("leaf", "back_up_first")} for it in (one, other))
    return next(field_differences("contract", _SIDES, one, left, right), None)


def _decisions(seen: Observation) -> Observation:
    """A rank's step without what only its own timing decides."""
    return replace(seen, calls=[call for call in seen.calls if not isinstance(call, _TIMING)])
