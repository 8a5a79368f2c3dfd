"""Faults that a release already has. They are reported, and do not fail the gate."""

from collections.abc import Collection
from os.path import normpath
from pathlib import Path
from typing import Any, Literal

from msgspec import structs

from radixspec.differential.errors import CannotCheck
from radixspec.invariants.proofs.evidence import Counterexample
from radixspec.invariants.violation import Kind, Violation

from .config import Config, Record
from .files import read_versioned

FORMAT: Literal[1] = 1
BUNDLED = Path(__file__).parents[1] / "data" / "known-findings.json"
BUNDLED_CASES = Path(__file__).parents[1] / "cases"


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
            and not {violation.field, *violation.aliases}.isdisjoint(self.fields)
            and all(getattr(config, name) == value for name, value in self.config.items())
            and all(name in situations or name in violation.facts for name in self.situations)
        )


class KnownRefutation(Record, frozen=True):
    """The like for a proof obligation."""

    id: str
    reason: str
    kind: Kind
    check: str  # the obligation
    field: str
    inputs: dict[str, tuple[Any, ...]]  # the values that each of these inputs may have
    case: str | None = None  # relative to the file

    def covers(self, obligation: str, found: Counterexample) -> bool:
        return (found.kind, obligation, found.field) == (self.kind, self.check, self.field) and all(
            found.inputs.get(name) in values for name, values in self.inputs.items()
        )


class KnownFile(Record, frozen=True):
    format: Literal[1]
    findings: tuple[Known, ...] = ()
    obligations: tuple[KnownRefutation, ...] = ()

    def __post_init__(self) -> None:
        names = [entry.id for entry in self.entries]
        if len(set(names)) < len(names):
            raise ValueError(f"the id `{max(names, key=names.count)}` is used twice")

    @property
    def entries(self) -> list[Known | KnownRefutation]:
        return [*self.findings, *self.obligations]


def read_known(path: Path) -> KnownFile:
    return read_versioned(path, KnownFile, "known-findings file", FORMAT)


def load_known(*extra: Path, accepted: Path | None = None) -> KnownFile:
    """The bundled entries and those of the files given, with the paths of their cases resolved."""
    findings: list[Known] = []
    obligations: list[KnownRefutation] = []
    for path in dict.fromkeys((BUNDLED, *extra, *([accepted] if accepted and accepted.exists() else []))):
        file = read_known(path)
        if path == accepted and (entry := next((each for each in file.entries if each.kind != "spec"), None)):
            raise CannotCheck(
                f"{path} accepts the {entry.kind} finding `{entry.id}`, and only spec findings can be accepted. "
                "Remove the entry, and fix the change."
            )
        findings += [structs.replace(entry, case=normpath(path.parent / entry.case)) for entry in file.findings]
        obligations += [
            structs.replace(it, case=it.case and normpath(path.parent / it.case)) for it in file.obligations
        ]
    try:
        return KnownFile(FORMAT, tuple(findings), tuple(obligations))
    except ValueError as error:
        raise CannotCheck(f"among the known-findings files {error}. Rename one.") from None
