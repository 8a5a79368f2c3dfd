"""mutate: plant one-line mutants in the target's cache code, and see which the gate's cases catch."""

from __future__ import annotations

import itertools
import statistics
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from radixspec.campaigns import changes
from radixspec.campaigns.targets import base_of, describe_run, head_of, start
from radixspec.differential.errors import CannotCheck
from radixspec.differential.generate.gate import gate_cases, numbered_case
from radixspec.differential.generate.mutants import mutants_of
from radixspec.differential.runner.messages import Ran, Refused, Run, Trial, Tried
from radixspec.differential.runner.target import Target
from radixspec.differential.runner.tracing import CACHE_FILES, point
from radixspec.reports.report import Report

CASES_BEYOND_THE_GATE = 300  # a change that only they show counts as missed
_PROGRESS_EVERY = 25


class Unmutated:
    """Each case's behaviour and cost without a mutant, and the cases that execute each statement."""

    def __init__(self, target: Target, report: Report, seed: int) -> None:
        self.gate_size = len(gate_cases(seed, target.setup.tiers))
        numbers = range(self.gate_size + CASES_BEYOND_THE_GATE)
        self.reach: dict[int, list[tuple[int, int]]] = {}
        self.on_device: set[int] = set()
        costs = []
        tasks = (Run(numbered_case(number, seed, target.setup.tiers), record=True) for number in numbers)
        for number, (task, reply) in enumerate(target.perform_all(tasks)):
            if isinstance(reply, Refused):
                raise CannotCheck(reply.reason)
            assert isinstance(reply, Ran)
            outcome = reply.outcome
            if (failure := outcome.worst()) and number < self.gate_size:
                raise CannotCheck(f"the gate fails without a mutant: {failure.violation.summary}. Run check first.")
            entry = number, outcome.digest()
            for each in outcome.points:
                self.reach.setdefault(each, []).append(entry)
            if task.case.config.tier == "device":
                self.on_device |= outcome.points
            costs.append(outcome.seconds)
            report.cases, report.steps = report.cases + 1, report.steps + outcome.steps
        # Cases that do not execute the line run as they do here, so a trial leaves them out and they are added back.
        self.seconds_through = list(itertools.accumulate(costs))


def mutate(options: Namespace, report: Report) -> None:
    report.seed, head = options.seed, head_of(options)
    if "python" not in options.cores:
        raise CannotCheck("mutants are planted in Python code, and need the Python core. Add it to --cores.")
    changed = changes.changed_statements(base_of(options, head), head) if options.base else None
    if changed == {}:
        raise CannotCheck("the change touches no statement of the cache code, so there is nothing to mutate.")
    files = tuple(changed or CACHE_FILES)
    with start(options, head, traced=files) as target:
        describe_run(report, target)
        package, unmutated = Path(target.about.location), Unmutated(target, report, seed=0)
        places = [
            (file, index)
            for file in files
            if (package / file).exists()
            for index, mutant in enumerate(mutants_of(package / file))
            if (not changed or mutant.line in changed[file])
            and options.lines in (None, "device" if point(file, mutant.line) in unmutated.on_device else "lower")
        ]
        Random(options.seed).shuffle(places)
        rows: list[dict[str, Any]] = []
        try:
            for row in _judged(target, package, unmutated, places, options.patience):
                rows.append(row)
                judged = sum(each["verdict"] in ("killed", "survived") for each in rows)
                if row["verdict"] == "survived" or (row["verdict"] == "killed" and judged % _PROGRESS_EVERY == 0):
                    print(f"{judged:4} judged, the last {row['verdict']}: {_told(row)}", file=sys.stderr)
                if judged >= options.count:
                    break
        finally:
            _summarise(report, rows, len(places), options.patience)
    if changed:
        report.unexecuted = changes.unexecuted(changed, unmutated.reach)
        report.other_failures = report.extra["survived"]


def _judged(
    target: Target, package: Path, unmutated: Unmutated, places: list[tuple[str, int]], patience: int
) -> Iterator[dict[str, Any]]:
    def trial(file: str, index: int) -> Trial:
        cases = unmutated.reach.get(point(file, mutants_of(package / file)[index].line), [])
        return Trial(file, index, cases, unmutated.gate_size, patience, seed=0)

    for task, tried in target.perform_all(itertools.starmap(trial, places)):
        if isinstance(tried, Refused):
            raise CannotCheck(tried.reason)
        assert isinstance(tried, Tried)
        mutant, caught, changed = mutants_of(package / task.file)[task.index], tried.failed_in, tried.changed_in
        quiet = "unchanged" if task.cases else "unreached"
        yield {
            "file": task.file,
            "line": getattr(mutant.original, "lineno", mutant.line),
            "function": mutant.function.name,
            "change": mutant.change,
            "index": task.index,
            "verdict": "killed" if caught is not None else quiet if changed is None else "survived",
            "check": tried.check or None,
            "seconds": None if caught is None else round(unmutated.seconds_through[caught], 2),
            "seen_by_diff": changed is not None and changed < unmutated.gate_size,
            "changed_in": changed,
            "cases": tried.cases,
        }


def _told(row: dict[str, Any]) -> str:
    return f"{row['file']}:{row['line']} {row['function']}: {row['change']}"


def _summarise(report: Report, rows: list[dict[str, Any]], possible: int, patience: int) -> None:
    tally = Counter(row["verdict"] for row in rows)
    judged, seen = tally["killed"] + tally["survived"], sum(row["seen_by_diff"] for row in rows)
    counts = {verdict: tally[verdict] for verdict in ("killed", "survived", "unchanged", "unreached")}
    report.extra |= counts | {"kill_rate": tally["killed"] / judged if judged else None, "mutants": rows}
    lines = [f"survived  {_told(row)}" for row in rows if row["verdict"] == "survived"]
    lines.append(f"{len(rows):,} of {possible:,} possible mutants were drawn, and {judged} changed behaviour")
    if judged:
        lines.append(
            f"check kills {tally['killed']} ({tally['killed'] / judged:.1%}), diff sees {seen} ({seen / judged:.1%})"
        )
    if times := sorted(row["seconds"] for row in rows if row["verdict"] == "killed"):
        lines.append(f"CPU time to a kill: median {statistics.median(times):.1f} s, longest {times[-1]:.1f} s")
    lines.append(
        f"not counted: {tally['unreached']} on lines that no case executes, and {tally['unchanged']} that changed "
        f"nothing in up to {patience + patience // 2} cases that execute their line"
    )
    report.sections.append("\n".join(lines))
