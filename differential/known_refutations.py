"""Obligations that a release already breaks. They are reported, and do not fail the gate."""

from pathlib import Path
from typing import Any, Literal

from radixspec.invariants.proofs.evidence import Counterexample

from .config import Record
from .files import read_versioned

FORMAT = 1
BUNDLED = Path(__file__).with_name("known-refutations.json")


class KnownRefutation(Record, frozen=True):
    """Every condition must hold, so that an entry hides only the fault that it was written for."""

    id: str
    reason: str
    check: str  # the obligation
    field: str
    inputs: dict[str, tuple[Any, ...]]  # the values that each of these inputs may have
    case: str | None = None  # relative to the file

    def covers(self, obligation: str, found: Counterexample) -> bool:
        return (obligation, found.field) == (self.check, self.field) and all(
            found.inputs.get(name) in values for name, values in self.inputs.items()
        )


class KnownRefutations(Record, frozen=True):
    format: Literal[1]
    findings: tuple[KnownRefutation, ...]


def load_known_refutations() -> tuple[KnownRefutation, ...]:
    return read_versioned(BUNDLED, KnownRefutations, "known-findings file", FORMAT).findings
