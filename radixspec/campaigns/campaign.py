"""Runs cases on a target and judges what comes of them: known, accepted, also in base, or new."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec.structs import replace
from tqdm import tqdm

from radixspec.differential.compare.outcome import Failure, Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import Case, case_digest, load_case, spacing_for
from radixspec.differential.runner.messages import Ran, Refused, Run
from radixspec.differential.runner.target import Runner, expect
from radixspec.options import Options
from radixspec.reports.report import Finding, Report
from radixspec.reports.story import Shown, plural
from radixspec.reports.work import judged_whole

from .acceptance import Acceptance
from .baseline import INHERITED, Baseline
from .blame import Blamer
from .changes import Change
from .findings import Findings
from .targets import describe_run

MOST_REFUSALS = 25
MOST_DEATHS = 5  # each hang costs seconds
MOST_UNREPEATED = 5
RUST_EVERY = 4
_RUST_ADAPTER = "rust_tree_core/"
# A fresh case is one that `accept` never saw. A saved one may be there for the crash that ends it.
# An aimed one is fresh too, and varies a case that came near the change.
Origin = Literal["fresh", "aimed", "gate", "saved", "emulated"]


class Campaign:
    def __init__(
        self,
        target: Runner,
        report: Report,
        options: Options,
        acceptance: Acceptance | None = None,
        base: Baseline | None = None,
    ) -> None:
        self.target, self.report, self.options, self.base = target, report, options, base
        self.acceptance = acceptance or Acceptance()
        self.sides, self.change = [target, base.target] if base else [target], Change()
        self.findings = Findings(target, report, options)
        self.known = {entry.id: entry for entry in target.setup.known.findings}
        self.known_in: dict[str, list[Shown]] = defaultdict(list)  # only with a base, which must show each too
        self.listed: dict[str, Finding] = {}  # the known, accepted and inherited findings
        self.whole: set[Case] = set()  # the saved cases that were judged to their end
        self.points: set[int] = set()
        self.methods: set[str] = set()
        self.flags: set[str] = set()  # that a served case gave
        self.on_points: Callable[[Case, set[int]], None] = lambda case, points: None
        self.deaths = self.refusals = 0

    @property
    def is_over(self) -> bool:
        """Each of these comes with a finding or an error, so a run that ends early never passes."""
        too_many = self.refusals >= MOST_REFUSALS or self.findings.unrepeated >= MOST_UNREPEATED
        return too_many or self.deaths >= MOST_DEATHS or bool(self.options.fail_fast and self.report.failures)

    def task(self, case: Case, spacing: int | None = None) -> Run:
        if self.acceptance.needs_behaviour(case):
            return Run(case, record=True, spacing=spacing_for(case))
        return Run(case, spacing=spacing if spacing and not case.launch else spacing_for(case))

    @cached_property
    def has_the_released_rust(self) -> bool:
        """It is the newest release's binary, or the base's, under an adapter that the change leaves alone."""
        about = self.target.about
        binaries = {(it.about.rust_binary or "").rpartition(" ")[2] for it in self.sides}
        is_unchanged = len(binaries) == 1 and bool(self.base or (about.rust_binary or "").startswith("bundled"))
        is_adapter_changed = any(_RUST_ADAPTER in file for file in (*self.change.statements, *self.change.outside))
        return is_unchanged and not is_adapter_changed and "spec" in about.kinds

    def sparing_rust(self, cases: list[Case]) -> list[Run]:
        """An unchanged Rust core runs beside Python in only some cases."""
        tasks = list(map(self.task, cases))
        if len(self.target.setup.cores) == 1 or not self.has_the_released_rust:
            return tasks
        return [
            task
            if task.record or int(case_digest(task.case), 16) % RUST_EVERY == 0
            else replace(task, cores=("python",))
            for task in tasks
        ]

    def run(
        self, cases: Iterable[Case | Run], origin: Origin = "fresh", stop: Callable[[], bool] = lambda: False
    ) -> None:
        total = len(cases) if isinstance(cases, list) else None
        for _ in self.judged((it if isinstance(it, Run) else self.task(it) for it in cases), origin, total):
            if stop():
                break
        self.findings.save()

    def judged(
        self, tasks: Iterable[Run], origin: Origin = "fresh", total: int | None = None
    ) -> Iterator[tuple[Case, Outcome]]:
        if self.is_over:
            return
        # The bar is shown only on a terminal.
        with tqdm(self.target.perform_all(tasks), total=total, unit=" cases", disable=None, leave=False) as replies:
            for task, reply in replies:
                if isinstance(reply, Refused):
                    self.refusals += 1
                    self.report.add_error(reply.reason)
                    outcome = Outcome()
                else:
                    outcome = expect(Ran, reply).outcome
                    self._take(task.case, outcome, origin)
                    self.report.without_rust += bool(task.cores and not task.case.config.python_only)
                replies.set_postfix_str(plural(self.report.failures, "new finding"), refresh=False)
                yield task.case, outcome
                if self.is_over:
                    return

    def _review(self, case: Case, outcome: Outcome, fresh: bool) -> bool:
        self._let_python_mend_first(case, outcome)
        by_pattern = self.acceptance.review(case, outcome, fresh)
        if self.base and outcome.new:
            self.base.mark_inherited(case, outcome, self.target)
        if self.acceptance.set_aside(case, outcome):
            self.report.add_error(self.acceptance.renewal)
        return by_pattern

    def _let_python_mend_first(self, case: Case, outcome: Outcome) -> None:
        """Rust does what it always did, and that is a known finding. Python is still held to the spec and contracts."""
        for failure in [failure for failure in outcome.new if failure.only_rust_shows]:
            if self.has_the_released_rust or (self.base and self.base.has_the_same_rust(case, self.target)):
                outcome.failures.remove(failure)
                if (note := f"{failure.only_rust_shows} is mended in Python, and not in Rust") not in self.report.notes:
                    self.report.notes.append(note)

    def again(self, case: Case, layout: int = 0, explain: bool = False) -> Outcome:
        """The case as `replay` judges it, and as the base does."""
        task = self.task(case)
        outcome = self.target.outcome(replace(task, layout=layout, explain=explain and task.spacing == 1))
        self._review(case, outcome, fresh=False)
        return outcome

    def _take(self, case: Case, outcome: Outcome, origin: Origin) -> None:
        if origin == "emulated":
            outcome.failures = [failure for failure in outcome.failures if failure.violation.kind != "spec"]
        elif origin == "aimed" or (origin == "gate" and self.options.device != "cpu"):  # `accept` never saw these
            self.report.accepted_by_pattern += self.acceptance.leave_to_the_contracts(outcome)
        self.report.accepted_by_pattern += self._review(case, outcome, origin == "fresh")
        self.on_points(case, outcome.points)
        self.report.count(outcome)
        self.points |= outcome.points
        self.methods |= outcome.methods
        self.flags.update(case.launch.arguments if case.launch and not outcome.skipped else ())
        if origin in ("fresh", "gate"):
            self.report.cover(case, outcome)
        elif origin == "saved" and judged_whole(case, outcome):
            self.whole.add(case)
        for failure in outcome.failures:
            if failure.known:
                self._list(Shown(case, failure), origin)
        if outcome.new:
            self.findings.add(case, outcome, self.again)
        if outcome.died:
            self._take_death(case, outcome.failures[0], origin)

    def _take_death(self, case: Case, death: Failure, origin: Origin) -> None:
        # A campaign goes on past one cause of death until its time is spent.
        self.deaths += self.options.command != "fuzz"
        if self.deaths >= MOST_DEATHS and not self.report.failures:
            self.report.add_error(f"SGLang hung or died in {MOST_DEATHS} cases, so the rest were not run. Mend that.")
        elif death.known and 0 < death.step < len(case.ops):
            # What the process had found died with it, and its death is no finding to stand in for that.
            before = replace(case, ops=case.ops[: death.step])
            if (outcome := self.again(before)).new:
                self.findings.add(before, outcome, self.again)

    def reason_for(self, known: str | None) -> str:
        entries = (*self.known.values(), *self.acceptance.file.findings)
        return next((it.reason for it in entries if it.id == known), "The base does this too." if known else "")

    def _list(self, shown: Shown, origin: Origin) -> None:
        failure, entry = shown.failure, self.known.get(shown.failure.signature)
        name = failure.violation.signature if failure.known == INHERITED else failure.signature
        if name not in self.listed:
            accepted = (self.acceptance.folder / it.case for it in self.acceptance.file.findings if it.id == name)
            path = Path(entry.case) if entry else next(accepted, None)
            self.listed[name] = self.findings.known(shown, self.reason_for(failure.known), path)
        self.listed[name].cases += 1
        self.listed[name].generated |= origin != "saved"
        if entry and self.base:
            self.known_in[name].append(shown)

    def report_what_base_mended(self) -> None:
        """By entry and not by case, since a change of policy may move a known fault to other cases."""
        for name, sightings in self.known_in.items():
            entry, base = self.known[name], self.base
            can_tell = base and entry.kind in base.target.about.kinds
            if base and can_tell and base.has_mended(name, load_case(Path(entry.case)), sightings):
                self.report.findings.remove(self.listed[name])
                self.findings.returned(name, min(sightings, key=lambda shown: len(shown.case.ops)), len(sightings))


@contextmanager
def campaign_on(
    target: Runner,
    report: Report,
    options: Options,
    acceptance: Acceptance,
    base: Baseline | None = None,
    change: Change | None = None,
) -> Iterator[Campaign]:
    if options.out.exists() and not options.out.is_dir():
        raise CannotCheck(f"{options.out} is not a folder. Choose another with --out.")
    describe_run(report, target, base.target if base else None)
    if base and set(base.target.about.kinds) - set(target.about.kinds):
        raise CannotCheck(
            "head looks older than the spec and base does not, so the spec would not judge the change. "
            "Swap them if they are the wrong way round, or supply what head lacks in .radixspec/adapter.py."
        )
    campaign = Campaign(target, report, options, acceptance, base)
    campaign.change = change or Change()
    if options.command != "diff" and options.device != "cuda":
        campaign.findings.blamer = Blamer(target, base.target if base else None, change if base else None)
    try:
        yield campaign
    finally:
        campaign.findings.save()
    require_enough(report)


def require_enough(report: Report) -> None:
    if report.failures or report.errors:
        return
    lacking = f"This SGLang lacks {min(report.skipped)}." if report.skipped else ""
    if not (report.steps or report.obligations or (report.findings and not report.coverage)):
        report.add_error(f"no step was checked, so there is no verdict. {lacking or 'Give it a case or more time.'}")
    elif shortfall := report.shortfall():
        ending = (each for each in report.findings if each.kind == "contract")
        commonest = max(ending, key=lambda finding: finding.cases, default=None)
        cause = f"The commonest fault is {commonest.id}: {commonest.summary}." if commonest else ""
        report.add_error(f"too little was checked for a verdict: {shortfall}. {cause} {lacking}".strip())
