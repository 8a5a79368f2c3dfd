"""mutate: plant one-line mutants in the target's cache code, and see which the gate's cases catch."""

from __future__ import annotations

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Literal

from msgspec import Struct
from tqdm import tqdm

from radixspec.campaigns import changes
from radixspec.campaigns.campaign import Campaign, campaign_on
from radixspec.campaigns.targets import acceptance_of, base_of, head_of, start
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import spacing_for
from radixspec.differential.formats.config import DRIVERS
from radixspec.differential.generate.gate import gate_cases, numbered_case
from radixspec.differential.generate.mutants import mutants_of
from radixspec.differential.runner.messages import Run, Trial, Tried
from radixspec.differential.runner.target import Target, expect
from radixspec.differential.runner.tracing import CACHE_FILES, SCHEDULER_FILES, point
from radixspec.options import MutateOptions
from radixspec.reports.report import Report

Verdict = Literal["killed", "survived", "unchanged", "unreached"]


class Row(Struct):
    file: str
    line: int
    function: str
    change: str
    index: int
    verdict: Verdict
    check: str | None
    seconds: float | None
    seen_by_diff: bool
    changed_in: int | None
    cases: int


class Unmutated:
    """Each case's behaviour and cost without a mutant, and the cases that execute each statement."""

    def __init__(self, campaign: Campaign) -> None:
        scope, report = (campaign.options.tiers, campaign.options.drivers), campaign.report
        self.gate_size = len(gate_cases(0, *scope))
        self.reach: dict[int, list[tuple[int, int]]] = {}
        self.on_device: set[int] = set()
        self.accepted: set[int] = set()
        # Half as many again come after the gate's. A change that only they show counts as missed.
        cases = [numbered_case(number, 0, *scope) for number in range(self.gate_size * 3 // 2)]
        self.drivers = [case.driver for case in cases]
        costs, runs = [], (Run(case, record=True, spacing=spacing_for(case)) for case in cases)
        for number, outcome in enumerate(campaign.target.outcomes(runs)):
            case, entry = cases[number], (number, outcome.digest())  # as a worker sees it, which knows no snapshot
            campaign.acceptance.review(case, outcome, fresh=False)
            if (failure := outcome.worst()) and number < self.gate_size:
                raise CannotCheck(f"the gate fails without a mutant: {failure.violation.summary}. Run check first.")
            for each in outcome.points:
                self.reach.setdefault(each, []).append(entry)
            if case.config.tier == "device":
                self.on_device |= outcome.points
            if campaign.acceptance.recorded(case):
                self.accepted.add(number)
            costs.append(outcome.seconds)
            report.count(outcome)
            report.cover(case, outcome)
        # Cases that do not execute the line run as they do here, so a trial leaves them out and they are added back.
        self.seconds_through = list(itertools.accumulate(costs))

    def in_turn(self, statement: int) -> list[tuple[int, int]]:
        """The drivers alternate, or the many directed cases would use up a trial's patience."""
        own = ([it for it in self.reach.get(statement, ()) if self.drivers[it[0]] == driver] for driver in DRIVERS)
        return [case for turn in itertools.zip_longest(*own) for case in turn if case]

    def kind_of(self, file: str, line: int) -> str:
        return "scheduler" if file in SCHEDULER_FILES else "device" if point(file, line) in self.on_device else "lower"


def mutate(options: MutateOptions, report: Report) -> None:
    report.seed, head = options.seed, head_of(options)
    if "python" not in options.cores:
        raise CannotCheck("mutants are planted in Python code, and need the Python core. Add it to --cores.")
    changed = None
    if options.base:
        changed = changes.change_between(*map(changes.package_of, (base_of(options, head), head))).statements
    if changed == {}:
        raise CannotCheck("the change touches no statement of a function, so there is nothing to mutate.")
    files = tuple(changed or (*CACHE_FILES, *(SCHEDULER_FILES if "served" in options.drivers else ())))
    with (
        start(options, head, traced=files) as target,
        campaign_on(target, report, options, acceptance_of(options, head)) as campaign,
        tqdm(total=options.count, unit=" mutants", disable=None, leave=False) as bar,
    ):
        package, unmutated = Path(target.about.tree.folder), Unmutated(campaign)
        places = [
            (file, index)
            for file in files
            if (package / file).exists()
            for index, mutant in enumerate(mutants_of(package / file))
            if (
                mutant.line in changed[file]
                if changed
                else re.fullmatch(SCHEDULER_FILES.get(file, ".*"), mutant.function.name)
            )
            and options.lines in (None, unmutated.kind_of(file, mutant.line))
        ]
        Random(options.seed).shuffle(places)
        statements = {point(file, mutants_of(package / file)[index].line) for file, index in places}
        reached = sum(any(case < unmutated.gate_size for case, _ in unmutated.reach.get(it, ())) for it in statements)
        report.extra |= {"statements": len(statements), "statements_reached": reached}
        rows: list[Row] = []
        try:
            for row in _judged(target, package, unmutated, places, options.patience):
                rows.append(row)
                bar.update(row.verdict in ("killed", "survived"))
                if sum(each.verdict in ("killed", "survived") for each in rows) >= options.count:
                    break
        finally:
            _summarise(report, rows, len(places), options.patience)
    if changed:
        report.unexecuted_lines = changes.unexecuted(changed, unmutated.reach)
        report.other_failures = sum(row.verdict == "survived" for row in rows)


def _judged(
    target: Target, package: Path, unmutated: Unmutated, places: list[tuple[str, int]], patience: int
) -> Iterator[Row]:
    def trial(file: str, index: int) -> Trial:
        cases = unmutated.in_turn(point(file, mutants_of(package / file)[index].line))
        return Trial(file, index, cases, unmutated.accepted, unmutated.gate_size, patience, seed=0)

    for task, reply in target.perform_all(itertools.starmap(trial, places)):
        tried = expect(Tried, reply)
        mutant, caught, changed = mutants_of(package / task.file)[task.index], tried.failed_in, tried.changed_in
        quiet: Verdict = "unchanged" if task.cases else "unreached"
        yield Row(
            file=task.file,
            line=getattr(mutant.original, "lineno", mutant.line),
            function=mutant.function.name,
            change=mutant.change,
            index=task.index,
            verdict="killed" if caught is not None else quiet if changed is None else "survived",
            check=tried.check or None,
            seconds=None if caught is None else round(unmutated.seconds_through[caught], 2),
            seen_by_diff=changed is not None and changed < unmutated.gate_size,
            changed_in=changed,
            cases=tried.cases,
        )


def _summarise(report: Report, rows: list[Row], possible: int, patience: int) -> None:
    tally = Counter[str](row.verdict for row in rows)
    judged, seen = tally["killed"] + tally["survived"], sum(row.seen_by_diff for row in rows)
    counts = {verdict: tally[verdict] for verdict in ("killed", "survived", "unchanged", "unreached")}
    report.extra |= {**counts, "kill_rate": tally["killed"] / judged if judged else None, "mutants": rows}
    lines = [f"survived  {it.file}:{it.line} {it.function}: {it.change}" for it in rows if it.verdict == "survived"]
    lines.append(f"{len(rows):,} of {possible:,} possible mutants were drawn, and {judged} changed behaviour")
    lines.append("the gate executes {statements_reached:,} of their {statements:,} statements".format(**report.extra))
    if judged:
        lines.append(
            f"check kills {tally['killed']} ({tally['killed'] / judged:.1%}), diff sees {seen} ({seen / judged:.1%})"
        )
    if times := sorted(row.seconds for row in rows if row.seconds is not None):
        lines.append(f"CPU time to a kill: median {statistics.median(times):.1f} s, longest {times[-1]:.1f} s")
    lines.append(
        f"not counted: {tally['unreached']} on lines that no case executes, and {tally['unchanged']} that changed "
        f"nothing in up to {patience + patience // 2} cases that execute their line"
    )
    report.sections.append("\n".join(lines))
