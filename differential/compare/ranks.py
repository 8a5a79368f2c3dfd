"""rank-agreement: two ranks decide alike. Each has pools and storage of its own, so slots and pages may differ."""

from dataclasses import replace

from radixspec.invariants import activities as around
from radixspec.invariants.observation import Observation, Snapshot
from radixspec.invariants.violation import Violation
from radixspec.models.events import NextVictim

from .behaviour import digests
from .differences import field_differences, step_differences

_SIDES = ("rank 0", "rank 1")
_TIMING = (around.Landed, around.StorageWork, around.StorageFailure, around.PageLost, around.KeyChain)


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
