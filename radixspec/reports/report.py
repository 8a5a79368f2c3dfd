"""A command's result as data. It is worded elsewhere."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from radixspec.differential.compare.frames import Frame
from radixspec.differential.compare.outcome import Failure
from radixspec.differential.formats.case import Case, load_case
from radixspec.differential.runner.messages import Ready
from radixspec.invariants.proofs.evidence import Counterexample
from radixspec.invariants.situations import SITUATIONS

from .forecast import Forecast

EXIT_STATUS = {"pass": 0, "fail": 1, "error": 2}


class Shard(NamedTuple):
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.index + 1}/{self.count}"


WHOLE = Shard(0, 1)


@dataclass(eq=False)
class Finding:
    failure: Failure
    case: Case
    path: Path
    cases: int = 1  # how many cases showed it
    frames: list[Frame] = field(default_factory=list)
    shrink_seconds: float = 0.0
    reason: str = ""  # for a known finding
    generated: bool = True  # False: only its saved case showed it

    def as_json(self) -> dict[str, Any]:
        violation = self.failure.violation
        return {
            "kind": violation.kind,
            "check": violation.check,
            "field": violation.field,
            "known": bool(self.failure.known),
            "id": self.failure.known,
            "summary": violation.summary,
            "details": list(violation.details),
            "core": self.failure.core,
            "ops": len(self.case.ops),
            "case": str(self.path),
            "cases": self.cases,
            "generated": self.generated,
            "shrink_seconds": round(self.shrink_seconds, 2),
        }


class Settled(NamedTuple):
    name: str
    status: str  # proved, known, failed or undecided
    method: str
    bounds: str


class Refuted(NamedTuple):
    obligation: str
    where: str  # the first counterexample, in words
    counterexamples: Sequence[Counterexample]

    @property
    def lines(self) -> list[str]:
        more = len(self.counterexamples) - 1
        return [self.where + f" (and {more:,} more)" * bool(more), *filter(None, self.counterexamples[0].details)]


@dataclass(eq=False)
class Refutation:
    """Obligations on one subject that fail together. The first is the one to tell."""

    refuted: list[Refuted]
    known: str | None = None
    reason: str = ""
    case: Path | None = None
    witness: Callable[[], Finding] | None = None  # the finding of a case that confirms it, which then tells it

    def as_json(self) -> dict[str, Any]:
        first = self.refuted[0]
        found = first.counterexamples[0]
        return {
            "kind": found.kind,
            "check": first.obligation,
            "field": found.field,
            "known": bool(self.known),
            "id": self.known,
            "summary": f"fails for {first.where}",
            "details": first.lines[1:],
            "inputs": found.inputs,
            "obligations": [each.obligation for each in self.refuted],
            "ops": len(load_case(self.case).ops) if self.case else 0,
            "case": self.case and str(self.case),
        }


@dataclass
class Report:
    cores: tuple[str, ...] = ()
    tiers: tuple[str, ...] = ()
    device: str = "cpu"
    about: Ready | None = None
    seed: int | None = None
    cases: int = 0
    steps: int = 0
    seconds: float = 0.0
    findings: list[Finding] = field(default_factory=list)
    obligations: list[Settled] = field(default_factory=list)
    refutations: list[Refutation] = field(default_factory=list)
    forecast: Forecast | None = None
    notes: list[str] = field(default_factory=list)
    situations: Counter[str] = field(default_factory=Counter)
    stale: list[str] = field(default_factory=list)  # known findings that no longer reproduce
    errors: list[str] = field(default_factory=list)
    interrupted: bool = False
    shard: Shard = WHOLE
    skipped: Counter[str] = field(default_factory=Counter)  # cases, by the feature that the target lacks
    unexercised: dict[str, list[str]] = field(default_factory=dict)
    unexecuted: dict[str, list[int]] | None = None  # changed lines, by file
    # What only one command has: its fields in the JSON, its paragraphs in the text, and its failures without a case.
    extra: dict[str, Any] = field(default_factory=dict)
    sections: list[str] = field(default_factory=list)
    other_failures: int = 0

    @property
    def version(self) -> str:
        return self.about.version if self.about else "unknown"

    def note_unexercised(self, called: set[str]) -> None:
        if self.about:
            methods = [name for name in self.about.core_methods if name not in called]
            self.unexercised = {"core methods": methods, "cache options": self.about.unset_options}

    @property
    def new(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.failure.known]

    @property
    def unwitnessed(self) -> list[Refutation]:
        return [refutation for refutation in self.refutations if not refutation.witness]

    def witnessed_by(self, finding: Finding) -> list[Refutation]:
        return [each for each in self.refutations if each.witness and each.witness() is finding]

    @property
    def failures(self) -> int:
        return len(self.new) + self.other_failures + sum(not refutation.known for refutation in self.unwitnessed)

    @property
    def verdict(self) -> str:
        return "fail" if self.failures else "error" if self.errors else "pass"

    def as_json(self) -> dict[str, Any]:
        findings = [
            finding.as_json() | {"refutes": [refutation.as_json() for refutation in self.witnessed_by(finding)]}
            for finding in self.findings
        ]
        return {
            "verdict": self.verdict,
            **(self.forecast.as_json() if self.forecast else {}),
            "sglang": self.about and self.about.version,
            "torch": self.about and self.about.torch,
            "rust_binary": self.about and self.about.rust_binary,
            "cores": list(self.cores),
            "tiers": list(self.tiers),
            "device": self.device,
            "seed": self.seed,
            "shard": [self.shard.index + 1, self.shard.count],
            "cases": self.cases,
            "skipped": self.skipped,
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "findings": findings + [refutation.as_json() for refutation in self.unwitnessed],
            "obligations": [obligation._asdict() for obligation in self.obligations],
            "stale_known_findings": self.stale,
            "situations": dict.fromkeys(SITUATIONS, 0) | self.situations,
            "interrupted": self.interrupted,
            "notes": self.notes,
            "errors": self.errors,
            "unexercised": self.unexercised,
            "unexecuted_lines": self.unexecuted,
            **self.extra,
        }
