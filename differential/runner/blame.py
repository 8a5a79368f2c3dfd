"""Which line of SGLang is likeliest to cause a failure.

It is in a function whose change, once undone, takes the failure along. It runs when a case fails, and seldom otherwise.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType

from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.formats.case import Case
from radixspec.differential.generate.shrink import neighbours

from . import tracing
from .messages import Blame, Blamed, Place
from .reverting import reverted
from .tracing import CACHE_CODE

NEIGHBOURS = {"directed": 40, "served": 10}
MOST_REVERTED = 60
MOST_STEPS_TRACED = 400  # a neighbour may run far longer than its case, and tracing is slow
CLEARED, UNTRIED, CONFIRMED = range(3)
Line = tuple[str, int, str]
Function = tuple[str, str]  # its file and its name
Tracer = Callable[[FrameType, str, object], "Tracer | None"]
# Runs a case, and says whenever a step begins.
Runner = Callable[[Case, Callable[[int], None]], Outcome]


@dataclass
class Trace:
    by_step: dict[int, dict[Line, None]] = field(default_factory=dict)  # each in the order of first execution

    def begin(self, step: int) -> None:
        tracing.lines = self.by_step.setdefault(step, {})

    def lines(self) -> dict[Line, None]:
        return {line: None for step in self.by_step.values() for line in step}


@contextmanager
def _traced(package: Path, is_suspect: Callable[[str], bool]) -> Iterator[Trace]:
    trace, prefix = Trace(), f"{package}/"

    @cache
    def suspect_named(path: str) -> str | None:
        file = path.removeprefix(prefix)
        return file if file != path and is_suspect(file) else None

    def on_line(frame: FrameType, event: str, _: object) -> Tracer:
        if event == "line":
            name = frame.f_code.co_qualname.partition(".<locals>")[0]
            tracing.lines[frame.f_code.co_filename[len(prefix) :], frame.f_lineno, name] = None
        return on_line

    def on_call(frame: FrameType, event: str, _: object) -> Tracer | None:
        return on_line if suspect_named(frame.f_code.co_filename) else None

    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        yield trace
    finally:
        tracing.lines = {}
        sys.settrace(None)
        threading.settrace(None)


@dataclass
class Spectrum:
    failing: Counter[Line] = field(default_factory=Counter)
    passing: Counter[Line] = field(default_factory=Counter)
    failures: int = 0
    steps: int = 0

    def add(self, lines: dict[Line, None], has_failed: bool) -> None:
        (self.failing if has_failed else self.passing).update(lines.keys())
        self.failures += has_failed

    def suspicion(self, line: Line) -> float:
        """Ochiai's coefficient."""
        return self.failing[line] / (math.sqrt(self.failures * (self.failing[line] + self.passing[line])) or 1)


def _verdicts(task: Blame, package: Path, functions: list[Function], run: Runner) -> dict[Function, int]:
    """What becomes of the failure when each function alone is as in base."""
    verdicts, helpers, after = dict.fromkeys(functions, UNTRIED), [], {}
    broken = {failure.signature for failure in run(task.case, lambda _: None).new}
    for file, name in functions[:MOST_REVERTED] if task.base else ():
        with reverted(package / file, Path(task.base or "", file), name) as is_reverted:
            if not is_reverted:
                helpers.append((file, name))
                continue
            with _traced(package, task.changed.__contains__) as trace:
                outcome = run(task.case, trace.begin)
        if outcome.find(task.signature):
            verdicts[file, name] = CLEARED
        elif outcome.steps and all(it.signature in broken or it.violation.kind != "contract" for it in outcome.new):
            verdicts[file, name], after[file, name] = CONFIRMED, {(it[0], it[2]) for it in trace.lines()}
    # A new function goes with the one that calls it.
    return verdicts | {it: CONFIRMED for it in helpers if any(it not in ran for ran in after.values())}


def likeliest_place(task: Blame, package: Path, run: Runner) -> Blamed:
    """Each run is a sample, and so is each step. Of a change, only its own statements are suspected."""
    runs, steps = Spectrum(), Spectrum()

    def sample(case: Case, first_wrong: int | None = None) -> Trace:
        with _traced(package, lambda file: file in task.changed if task.changed else file.startswith(CACHE_CODE)) as it:
            outcome = run(case, it.begin)
        failure = outcome.find(task.signature)
        runs.steps += outcome.steps * case.processes
        if failure or not outcome.new:  # another failure may have the same cause, or not
            runs.add(it.lines(), bool(failure))
            wrong = min(each.step for each in outcome.new or [failure] if each) if failure else math.inf
            wrong = wrong if first_wrong is None else first_wrong
            for step in (step for step in it.by_step if step <= wrong):
                steps.add(it.by_step[step], step == wrong)
        return it

    own = sample(task.case, task.step)
    suspects = [line for line in own.lines() if not task.changed or line[1] in task.changed[line[0]]]
    sizes = Counter((file, function) for file, _, function in suspects)
    verdicts = _verdicts(task, package, list(sizes), run)
    suspects = [line for line in suspects if verdicts[line[0], line[2]] == max(verdicts.values())]
    if len(suspects) > 1:
        for case in neighbours(task.case, NEIGHBOURS[task.case.driver]):
            if runs.steps < MOST_STEPS_TRACED:
                sample(case)
    best = max(suspects, key=lambda it: (runs.suspicion(it) + steps.suspicion(it), sizes[it[0], it[2]]), default=None)
    if best:
        ran_in = (step for step, lines in own.by_step.items() if best in lines and step <= task.step)
        place = Place(*best, bool(task.changed), verdicts[best[0], best[2]] == CONFIRMED)
        return Blamed(place, max(ran_in, default=task.step))
    return Blamed()
