"""Turns the failures of many cases into a few findings, each confirmed, shrunk and saved."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from msgspec import structs

from radixspec.differential.compare.outcome import ACCEPTED_CHECK, FATAL_CHECKS, Failure, Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import Case, case_digest, load_case, save_case, weight_of
from radixspec.differential.generate.shrink import shrink
from radixspec.differential.runner.messages import Run, Shrink
from radixspec.differential.runner.target import Runner
from radixspec.options import Options
from radixspec.reports.page import write_page
from radixspec.reports.report import Finding, Report
from radixspec.reports.story import INDENT, Shown, finding_of

from .blame import Blamer

MOST_FINDINGS = 24  # one bad change can break everything in many ways
RUNS_TO_CONFIRM = 4
RUNS_TO_DOUBT = 16  # before a failure is said never to repeat
SLOW_SHRINK_ATTEMPTS = 150


class Again(Protocol):
    """Runs a case and judges it. With a layout, it runs in a new worker."""

    def __call__(self, case: Case, layout: int = 0, explain: bool = False) -> Outcome: ...


@dataclass
class Cause:
    finding: Finding
    shown: Shown
    signatures: set[str]  # everything that its smallest case shows

    def confirm(self, refutation: Finding) -> None:
        """A failed proof is told by the case that bears it out."""
        self.finding.refutes.append(refutation)
        self.finding.story += f"\n{INDENT}{refutation.check} also {refutation.summary}"


def _shown_with(failure: Failure, outcome: Outcome) -> set[str]:
    """The signatures that share its cause. From another step, only a difference from the spec is taken to."""
    return {each.signature for each in outcome.new if each.step == failure.step or each.violation.kind == "spec"}


class Findings:
    def __init__(self, target: Runner, report: Report, options: Options) -> None:
        self.target, self.report, self.options = target, report, options
        self.causes: list[Cause] = []
        self.unsaved: dict[Finding, Shown] = {}
        self.unrepeated = 0
        self.blamer: Blamer | None = None

    def layouts(self, case: Case, runs: int, fatal: bool = False) -> range:
        """Fewer where each run takes seconds. On CUDA a new worker must import SGLang."""
        is_slow = fatal or weight_of(case) > 1 or self.target.setup.device == "cuda"
        return range(1, 1 + (runs // RUNS_TO_CONFIRM if is_slow else runs))

    def pointed(self, shown: Shown, outcome: Outcome) -> Shown:
        return self.blamer.pointed(shown, outcome) if self.blamer and not shown.failure.known else shown

    def told(self, shown: Shown, path: Path, remark: str = "", options: Options | None = None) -> Finding:
        rerun = (options or self.options).rerun(path)
        return finding_of(shown, path, self.target.about.tree.version, rerun, remark)

    def known(self, shown: Shown, reason: str, path: Path | None) -> Finding:
        """It is told by its entry's case, if it has one, and so without this case's steps."""
        if path:
            finding = self.told(shown._replace(case=load_case(path), has_steps=False), path, reason)
        else:
            finding = self.told(shown, self._path(shown), reason)
            self.unsaved[finding] = shown
        finding.cases, finding.generated = 0, False
        self.report.findings.append(finding)
        return finding

    def returned(self, name: str, shown: Shown, cases: int) -> None:
        """A known finding that base does not show."""
        frames = self.target.outcome(Run(shown.case, explain=weight_of(shown.case) == 1)).frames
        shown = Shown(shown.case, structs.replace(shown.failure, known=None), frames)
        remark = f"This is the known finding {name}, but base has mended it."
        finding = self.told(
            shown, self._path(shown), remark, replace(self.options, strike=(*self.options.strike, name))
        )
        finding.cases, self.unsaved[finding] = cases, shown
        self.report.findings.append(finding)

    def add(self, case: Case, outcome: Outcome, again: Again) -> None:
        failure = outcome.worst()
        if failure is None:
            return
        related = self._related(_shown_with(failure, outcome))
        # A broken contract is worth more than the difference from the spec that foretold it, so it takes its place.
        if related and not failure.violation.kind == "contract" != related.finding.kind:
            related.finding.cases += 1
            related.signatures.add(failure.signature)
        elif related or len(self.causes) < MOST_FINDINGS:
            self._add(Shown(case, failure), again, related)
        elif (
            note := f"there are more than {MOST_FINDINGS} findings, and the rest are left out"
        ) not in self.report.notes:
            self.report.notes.append(note)

    def _related(self, signatures: set[str]) -> Cause | None:
        return next((cause for cause in self.causes if cause.signatures & signatures), None)

    def _add(self, shown: Shown, again: Again, outranked: Cause | None) -> None:
        # It is listed while it is confirmed and shrunk, so that an interrupt loses nothing.
        rough = self._listed(Cause(self.told(shown, self._path(shown), "It has not been run again yet."), shown, set()))
        rough.finding.repeats = "unknown"
        cause = self.confirmed(shown, again)
        self._drop(rough)
        if cause is None:
            self.doubt(shown)
        elif outranked:
            cause.finding.cases += outranked.finding.cases
            for refutation in outranked.finding.refutes:
                cause.confirm(refutation)
            cause.signatures |= outranked.signatures
            self._drop(outranked)
            self._listed(cause)
        elif related := self._related(cause.signatures):
            related.finding.cases += 1
            related.signatures |= cause.signatures
        else:
            self._listed(cause)

    def _listed(self, cause: Cause, is_saved: bool = False) -> Cause:
        self.causes.append(cause)
        self.report.findings.append(cause.finding)
        if not is_saved:
            self.unsaved[cause.finding] = cause.shown
        return cause

    def _drop(self, cause: Cause) -> None:
        self.causes.remove(cause)
        self.report.findings.remove(cause.finding)
        self.unsaved.pop(cause.finding, None)

    def doubt(self, shown: Shown) -> None:
        self.unrepeated += 1
        path = self._save(shown)
        self.report.add_error(
            f"{path} failed once ({shown.failure.violation.summary}), and never again when run alone. It may depend on "
            "the machine's load, or on what an earlier case left in the process. Run this again."
        )

    def confirmed(self, shown: Shown, again: Again, path: Path | None = None) -> Cause | None:
        """Runs it again in new workers. If it always fails, and has no file yet, it is shrunk too."""
        case, signature = shown.case, shown.failure.signature
        fatal = shown.failure.violation.check in FATAL_CHECKS
        failing: list[Outcome] = []
        for runs in self.layouts(case, RUNS_TO_DOUBT, fatal):
            if (outcome := again(case, runs, explain=not failing)).find(signature):
                failing.append(outcome)
            if failing and runs >= len(self.layouts(case, RUNS_TO_CONFIRM, fatal)):
                break
        if not failing:
            return None
        always, outcome, begun = len(failing) == runs, failing[0], time.monotonic()
        if always and not path and shown.failure.violation.check != ACCEPTED_CHECK:
            case, outcome = self._shrunk(shown, again, fatal) or (case, outcome)
        failure = outcome.find(signature) or shown.failure
        seconds, shown = time.monotonic() - begun, Shown(case, failure, outcome.frames)
        if failure.violation.kind == "contract" or not self._related(_shown_with(failure, outcome)):
            shown = self.pointed(shown, outcome)
        remark = "" if always else f"It does not always repeat: {len(failing)} of {runs} further runs showed it."
        finding = self.told(shown, path or self._path(shown), remark)
        finding.repeats = "always" if always else "sometimes"
        finding.shrink_seconds = round(seconds, 2)
        return Cause(finding, shown, _shown_with(failure, outcome))

    def _shrunk(self, shown: Shown, again: Again, fatal: bool) -> tuple[Case, Outcome] | None:
        signature = shown.failure.signature

        def step_of(case: Case) -> int | None:
            with suppress(CannotCheck):
                if failure := again(case).find(signature):
                    return failure.step
            return None

        smallest = self.target.shrink(Shrink(shown.case, signature, tuple(shown.failure.core.split(" and ")), fatal))
        if not fatal and step_of(smallest) is None:
            # The worker knows neither base nor what was accepted, and has slid into a case that one of them explains.
            smallest = shrink(shown.case, step_of, SLOW_SHRINK_ATTEMPTS)
        outcomes = [
            again(smallest, layout, explain=True) for layout in self.layouts(smallest, RUNS_TO_CONFIRM, fatal)[:2]
        ]
        return (smallest, outcomes[0]) if all(outcome.find(signature) for outcome in outcomes) else None

    def restore(self, path: Path, again: Again) -> bool:
        """An earlier run's finding stays one, as it is, if its case still fails."""
        case = load_case(path)
        failure = next(
            filter(None, (again(case, layout).worst() for layout in self.layouts(case, RUNS_TO_DOUBT))), None
        )
        cause = self.confirmed(Shown(case, failure), again, path) if failure else None
        if cause and not self._related(cause.signatures):
            self._listed(cause, is_saved=True)
        return cause is not None

    def _path(self, shown: Shown) -> Path:
        return self.options.out / f"{shown.failure.violation.check}-{case_digest(shown.case)[:8]}.json"

    def _save(self, shown: Shown) -> Path:
        violation, path = shown.failure.violation, self._path(shown)
        note = f"{violation.kind} / {violation.check}: {violation.summary}"
        save_case(structs.replace(shown.case, note=note), path)
        return path

    def save(self) -> None:
        """No file is ever removed, since another run may share the folder."""
        while self.unsaved:
            finding, shown = self.unsaved.popitem()
            path = self._save(shown)
            if not finding.known:
                write_page(shown, finding, self.target.about.tree.version, path.with_suffix(".html"))
                self.report.notes.append(f"{path.with_suffix('.html')} draws the trees, step by step")
