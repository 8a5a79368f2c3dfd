"""Faults that a release already has. They are reported, and do not fail the gate."""

from collections.abc import Collection
from os.path import normpath
from pathlib import Path
from typing import Literal

from msgspec import structs

from radixspec.differential.errors import CannotCheck
from radixspec.invariants.proofs.evidence import Counterexample
from radixspec.invariants.violation import Kind, Violation

from .config import Config, Record
from .files import read_text_only, repeated

FORMAT: Literal[2] = 2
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
    config: dict[str, object] = {}  # noqa: RUF012
    situations: tuple[str, ...] = ()
    served: str | None = None  # a case in which SGLang's own scheduler shows it, relative to the file

    def __post_init__(self) -> None:
        if unknown := self.config.keys() - set(Config.__struct_fields__):
            raise ValueError(f"`{min(unknown)}` is not a configuration field")

    def covers(self, violation: Violation, config: Config, situations: Collection[str]) -> bool:
        return (
            violation.check == self.check
            # A check that was a contract when the entry was written may be a policy now.
            and (violation.kind == self.kind or (violation.kind, self.kind) == ("spec", "contract"))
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
    inputs: dict[str, tuple[object, ...]] = {}  # the values that each of these inputs may have  # noqa: RUF012
    case: str | None = None  # relative to the file
    # In accepted.json: a digest of each counterexample, by the cores and tiers of the run that met it.
    snapshot: dict[str, tuple[str, ...]] = {}  # noqa: RUF012

    def covers(self, obligation: str, found: Counterexample) -> bool:
        return (found.kind, obligation, found.field) == (self.kind, self.check, self.field) and all(
            found.inputs.get(name) in values for name, values in self.inputs.items()
        )


class Recorded(Record, frozen=True):
    """What one case did when its differences from the spec were accepted."""

    accepted: dict[str, str]  # the entry's id, by the signature of the difference
    behaviour: dict[str, list[str]]  # by core; several if another core's crash can cut the case short


class KnownFile(Record, frozen=True):
    format: Literal[1, 2]
    findings: tuple[Known, ...] = ()
    obligations: tuple[KnownRefutation, ...] = ()
    # Only accepted.json has the rest.
    mended: tuple[str, ...] = ()  # known findings that this checkout must not show
    recorded_by: str = ""  # a digest of radixspec's source
    snapshot: dict[str, Recorded] = {}  # by the case's digest  # noqa: RUF012

    def __post_init__(self) -> None:
        if name := repeated(entry.id for entry in self.entries):
            raise ValueError(f"the id `{name}` is used twice")
        if not all(entry.id for entry in self.entries):
            raise ValueError("an id is empty")
        if lost := {it for each in self.snapshot.values() for it in each.accepted.values()} - self.ids:
            raise ValueError(f"its snapshot refers to the entry `{min(lost)}`, which it lacks")

    @property
    def entries(self) -> list[Known | KnownRefutation]:
        return [*self.findings, *self.obligations]

    @property
    def ids(self) -> set[str]:
        return {entry.id for entry in self.entries}

    def without(self, ids: Collection[str]) -> "KnownFile":
        findings = tuple(entry for entry in self.findings if entry.id not in ids)
        obligations = tuple(entry for entry in self.obligations if entry.id not in ids)
        return structs.replace(self, findings=findings, obligations=obligations)


def read_known(path: Path) -> KnownFile:
    return read_text_only(path, KnownFile, "known-findings file", FORMAT)


def load_known(*extra: Path) -> KnownFile:
    """The bundled entries and those of the files given, with the paths of their cases resolved."""
    findings: list[Known] = []
    obligations: list[KnownRefutation] = []
    for path in dict.fromkeys((BUNDLED, *extra)):
        file = read_known(path)
        findings += [
            structs.replace(
                it, case=normpath(path.parent / it.case), served=it.served and normpath(path.parent / it.served)
            )
            for it in file.findings
        ]
        obligations += [
            structs.replace(it, case=it.case and normpath(path.parent / it.case)) for it in file.obligations
        ]
    try:
        return KnownFile(FORMAT, tuple(findings), tuple(obligations))
    except ValueError as error:
        raise CannotCheck(f"among the known-findings files {error}. Rename one.") from None
