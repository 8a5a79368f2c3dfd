"""Runs cases on a target, and turns their failures into a few shrunk findings."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from radixspec.differential.compare.outcome import FATAL_CHECKS, Failure, Outcome
from radixspec.differential.formats.case import Case, load_case, save_case, spacing_for
from radixspec.differential.runner.messages import Ran, Refused, Run, Shrink
from radixspec.differential.runner.target import Target
from radixspec.reports.report import Finding, Report

from .baseline import Baseline

MOST_FINDINGS = 24  # one bad change can break everything in many ways; past this they are only counted
MOST_ERRORS = 25
MOST_SIGHTINGS = 1000
MOST_DEATHS = 5  # each hang costs seconds


@dataclass
class Cause:
    finding: Finding
    signatures: set[str]  # everything that its smallest case shows


def _shown_with(failure: Failure, outcome: Outcome) -> set[str]:
    """The signatures that share its cause. From another step, only a difference from the spec is taken to."""
    return {each.signature for each in outcome.new if each.step == failure.step or each.violation.kind == "spec"}


class Campaign:
    def __init__(
        self, target: Target, report: Report, out: Path, announce: Callable[[], None], base: Baseline | None = None
    ) -> None:
        self.target, self.report, self.out, self.announce, self.base = target, report, out, announce, base
        self.known = {entry.id: entry for entry in target.setup.known.findings}
        self.known_seen: dict[str, Finding] = {}
        self.causes: list[Cause] = []
        self.sightings: dict[str, list[tuple[Case, Failure]]] = {}  # of new failures, by signature
        self.points: set[int] = set()
        self.methods: set[str] = set()
        self.deaths = 0
        self.refusals = 0

    def run(self, cases: Iterable[Case], stop: Callable[[], bool] = lambda: False, saved: bool = False) -> None:
        self.run_tasks((Run(case, spacing=spacing_for(case)) for case in cases), stop, saved=saved)

    def run_tasks(
        self,
        tasks: Iterable[Run],
        stop: Callable[[], bool],
        learn: Callable[[Case, Outcome], None] = lambda case, outcome: None,
        saved: bool = False,
    ) -> None:
        for task, reply in self.target.perform_all(tasks):
            outcome = reply.outcome if isinstance(reply, Ran) else Outcome()
            if isinstance(reply, Refused):
                self.refusals += 1
                if reply.reason not in self.report.errors:
                    self.report.errors.append(reply.reason)
            self._take(task.case, outcome, saved)
            learn(task.case, outcome)
            self.announce()
            if stop() or self.refusals >= MOST_ERRORS:
                return

    def _explained(self, case: Case) -> Outcome:
        spacing = spacing_for(case)
        outcome: Outcome = self.target.perform(Run(case, explain=spacing == 1, spacing=spacing)).outcome
        return outcome

    def replay(self, path: Path, case: Case) -> None:
        outcome = self._explained(case)
        self._count(outcome)
        main = outcome.main()
        for failure in filter(None, [main, *(each for each in outcome.failures if each.known and each is not main)]):
            reason = self.known[failure.known].reason if failure.known else ""
            self.report.findings.append(Finding(failure, case, path, frames=outcome.frames, reason=reason))

    def restore(self, path: Path) -> None:
        """An earlier run's finding stays one, as it is, if its case still fails."""
        case = load_case(path)
        outcome = self._explained(case)
        if failure := outcome.worst():
            self.report.findings.append(Finding(failure, case, path, frames=outcome.frames))
            self.causes.append(Cause(self.report.findings[-1], _shown_with(failure, outcome)))

    def _count(self, outcome: Outcome) -> None:
        self.report.skipped.update(filter(None, [outcome.skipped]))
        self.points |= outcome.points
        self.methods |= outcome.methods
        self.report.cases += not outcome.skipped
        self.report.steps += outcome.steps
        self.report.situations.update(outcome.situations)

    def _take(self, case: Case, outcome: Outcome, saved: bool) -> None:
        self._count(outcome)
        if self.base and outcome.new:
            self.base.mark_inherited(case, outcome)
        for listed in outcome.failures:
            if listed.known:
                self._take_known(case, listed, saved)
            elif len(seen := self.sightings.setdefault(listed.signature, [])) < MOST_SIGHTINGS:
                seen.append((case, listed))
        if (failure := outcome.worst()) is None:
            return
        self.deaths += failure.violation.check in FATAL_CHECKS
        signatures = _shown_with(failure, outcome)
        related = next((cause for cause in self.causes if cause.signatures & signatures), None)
        # A broken contract is worth more than the spec mismatch that foretold it, so it takes its place.
        outranks = related and failure.violation.kind == "contract" != related.finding.failure.violation.kind
        if related and not outranks:
            related.finding.cases += 1
            related.signatures.add(failure.signature)
        elif related or len(self.causes) < MOST_FINDINGS:
            self._add(case, failure, related)

    def _take_known(self, case: Case, failure: Failure, saved: bool) -> None:
        entry = self.known.get(failure.signature)
        name = entry.id if entry else failure.violation.signature
        if name not in self.known_seen:
            path = Path(entry.case) if entry else self._save(case, failure)
            reason = entry.reason if entry else "The base shows it too."
            self.known_seen[name] = Finding(failure, load_case(path), path, 0, reason=reason, generated=False)
            self.report.findings.append(self.known_seen[name])
        self.known_seen[name].cases += 1
        self.known_seen[name].generated |= not saved

    def _add(self, case: Case, failure: Failure, replaced: Cause | None) -> None:
        # It is saved before it is shrunk, so that an interrupt loses nothing.
        finding = Finding(failure, case, self._save(case, failure))
        self.report.findings.append(finding)
        started, rough = time.monotonic(), finding.path
        cores = tuple(failure.core.split(" and "))
        task = Shrink(case, failure.signature, cores, fatal=failure.violation.check in FATAL_CHECKS)
        smallest: Case = self.target.perform(task).case
        finding.shrink_seconds = time.monotonic() - started
        outcome = self._explained(smallest)
        signatures = {failure.signature}
        if again := outcome.find(failure.signature):
            finding.failure, finding.case, finding.frames = again, smallest, outcome.frames
            finding.path = self._save(smallest, again)
            signatures = _shown_with(again, outcome)
            if rough != finding.path:
                rough.unlink()

        related = replaced or next((cause for cause in self.causes if cause.signatures & signatures), None)
        if related is None:
            self.causes.append(Cause(finding, signatures))
            return
        kept, dropped = (finding, related.finding) if replaced else (related.finding, finding)
        kept.cases += dropped.cases
        related.finding, related.signatures = kept, related.signatures | signatures
        self.report.findings.remove(dropped)
        if dropped.path != kept.path:
            dropped.path.unlink()

    def _save(self, case: Case, failure: Failure) -> Path:
        violation = failure.violation
        digest = hashlib.sha256(msgspec.json.encode(case)).hexdigest()[:8]
        path = self.out / f"{violation.check}-{digest}.json"
        save_case(
            msgspec.structs.replace(case, note=f"{violation.kind} / {violation.check}: {violation.summary}"), path
        )
        return path
