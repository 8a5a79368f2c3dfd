"""What a check reports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

Kind = Literal["contract", "parity", "spec", "change"]  # a change is what `diff` finds


@dataclass(frozen=True)
class Violation:
    check: str
    field: str  # what differed or broke, without any value that varies between cases
    summary: str
    details: tuple[str, ...]
    kind: Kind
    facts: frozenset[str] = frozenset()  # the known causes that explain it exactly
    aliases: tuple[str, ...] = ()  # other fields by which a known-findings entry may name it

    @property
    def signature(self) -> str:
        return f"{self.kind}/{self.check}/{self.field}"


def contract(check: str, field: str, summary: str, *details: str, facts: Iterable[str] = ()) -> Violation:
    return Violation(check, field, summary, details, "contract", frozenset(facts))


def policy(check: str, field: str, summary: str, *details: str, facts: Iterable[str] = ()) -> Violation:
    return replace(contract(check, field, summary, *details, facts=facts), kind="spec")


LABELS = {"full": "Full", "swa": "SWA", "short_swa": "short SWA", "mamba": "Mamba"}


def pool_label(pool: tuple[str, str]) -> str:
    return LABELS[pool[1]] if pool[0] == "device" else f"{pool[0]} {LABELS[pool[1]]}"
