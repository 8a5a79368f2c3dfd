"""rank-agreement: two ranks decide alike. Each has pools and storage of its own, so slots and pages may differ."""

from dataclasses import replace

from radixspec.invariants.observation import Call, Observation, flatten
from radixspec.invariants.violation import Violation

from .behaviour import digests
from .differences import call_difference, step_differences

_SIDES = ("rank 0", "rank 1")
_TIMING = ("landed", "storage_work", "storage_failure", "page_lost", "key_chain")


def disagreement(one: Observation, other: Observation) -> Violation | None:
    """Victims come first: another order can leave the same tree, and show only in a later step."""
    apart = next(filter(None, map(_other_victim, _victims(one), _victims(other))), None)
    if apart is None and digests(one) | {"stored": 0} != digests(other) | {"stored": 0}:
        apart = next(step_differences("contract", _SIDES, _decisions(one), _decisions(other)), None)
    return apart and replace(apart, check="rank-agreement")


def _victims(seen: Observation) -> list[Call]:
    return [call for call in flatten(seen.calls) if call.name == "next_victim"]


def _other_victim(one: Call, other: Call) -> Violation | None:
    named = ({field: call.result[field] for field in ("leaf", "back_up_first")} for call in (one, other))
    return call_difference("contract", _SIDES, one, *named)


def _decisions(seen: Observation) -> Observation:
    """A rank's step without what only its own timing decides."""
    return replace(seen, calls=[call for call in seen.calls if call.name not in _TIMING])
