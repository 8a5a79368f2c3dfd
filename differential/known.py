"""Faults that a release already has. They are reported, and do not fail the gate."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from radixspec.invariants.violation import Kind, Violation

from .config import Config, Record
from .files import read_versioned

FORMAT = 1
BUNDLED = Path(__file__).with_name("known-findings.json")


class Known(Record, frozen=True):
    """Every condition must hold, so that an entry hides only the fault that it was written for."""

    id: str
    reason: str
    case: str  # relative to the file
    kind: Kind
    check: str
    fields: tuple[str, ...]
    config: dict[str, Any] = {}  # noqa: RUF012
    situations: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if unknown := self.config.keys() - set(Config.__struct_fields__):
            raise ValueError(f"`{min(unknown)}` is not a configuration field")

    def covers(self, violation: Violation, config: Config, situations: Collection[str]) -> bool:
        return (
            (violation.kind, violation.check) == (self.kind, self.check)
            and violation.field in self.fields
            and all(getattr(config, name) == value for name, value in self.config.items())
            and all(name in situations or name in violation.facts for name in self.situations)
        )


class KnownFile(Record, frozen=True):
    format: Literal[1]
    findings: tuple[Known, ...]


def load_known(path: Path = BUNDLED) -> list[Known]:
    entries = read_versioned(path, KnownFile, "known-findings file", FORMAT).findings
    return [structs.replace(entry, case=str(path.parent / entry.case)) for entry in entries]
