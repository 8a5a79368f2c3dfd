"""A command's result as data. It is worded elsewhere."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from radixspec.differential.case import Case
from radixspec.differential.messages import Ready
from radixspec.differential.outcome import Failure
from radixspec.invariants.situations import SITUATIONS

EXIT_STATUS = {"pass": 0, "fail": 1, "error": 2}


@dataclass(eq=False)
class Finding:
    failure: Failure
    case: Case
    path: Path
    cases: int = 1  # how many cases showed it
    remarks: list[str] = field(default_factory=list)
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
    situations: Counter[str] = field(default_factory=Counter)
    stale: list[str] = field(default_factory=list)  # known findings that no longer reproduce
    errors: list[str] = field(default_factory=list)
    interrupted: bool = False

    @property
    def new(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.failure.known]

    @property
    def verdict(self) -> str:
        return "fail" if self.new else "error" if self.errors else "pass"

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "sglang": self.about and self.about.version,
            "torch": self.about and self.about.torch,
            "cores": list(self.cores),
            "tiers": list(self.tiers),
            "device": self.device,
            "seed": self.seed,
            "cases": self.cases,
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "findings": [finding.as_json() for finding in self.findings],
            "stale_known_findings": self.stale,
            "situations": dict.fromkeys(SITUATIONS, 0) | self.situations,
            "interrupted": self.interrupted,
            "errors": self.errors,
        }
