"""Which line of SGLang is likeliest to cause a failure: one that runs when a case fails, and seldom when it passes."""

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

from .messages import Blame, Blamed, Place
from .tracing import SCHEDULER_FILES

NEIGHBOURS = {"directed": 40, "served": 10}
_SUSPECTS = ("srt/mem_cache/", "srt/session/", "srt/managers/cache_controller.py", *SCHEDULER_FILES)
Line = tuple[str, int, str]
Tracer = Callable[[FrameType, str, object], "Tracer | None"]
# Runs a case, and says whenever a step begins.
Runner = Callable[[Case, Callable[[int], None]], Outcome]


@dataclass
class Trace:
    by_step: dict[int, dict[Line, None]] = field(default_factory=dict)  # each in the order of first execution
    current: dict[Line, None] = field(default_factory=dict)

    def begin(self, step: int) -> None:
        self.current = self.by_step.setdefault(step, {})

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
            trace.current[frame.f_code.co_filename[len(prefix) :], frame.f_lineno, frame.f_code.co_qualname] = None
        return on_line

    def on_call(frame: FrameType, event: str, _: object) -> Tracer | None:
        return on_line if suspect_named(frame.f_code.co_filename) else None

    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        yield trace
    finally:
        sys.settrace(None)
        threading.settrace(None)


@dataclass
class Spectrum:
    failing: Counter[Line] = field(default_factory=Counter)
    passing: Counter[Line] = field(default_factory=Counter)
    failures: int = 0

    def add(self, lines: dict[Line, None], has_failed: bool) -> None:
        (self.failing if has_failed else self.passing).update(lines.keys())
        self.failures += has_failed

    def suspicion(self, line: Line) -> float:
        """Ochiai's coefficient."""
        return self.failing[line] / (math.sqrt(self.failures * (self.failing[line] + self.passing[line])) or 1)


def likeliest_place(task: Blame, package: Path, run: Runner) -> Blamed:
    """Each run is a sample, and so is each step. Of a change, only its own statements are suspected."""
    runs, steps = Spectrum(), Spectrum()

    def sample(case: Case, first_wrong: int | None = None) -> Trace:
        with _traced(package, lambda file: file in task.changed if task.changed else file.startswith(_SUSPECTS)) as it:
            outcome = run(case, it.begin)
        failure = outcome.find(task.signature)
        if failure or not outcome.new:  # another failure may have the same cause, or not
            runs.add(it.lines(), bool(failure))
            wrong = min(each.step for each in outcome.new or [failure] if each) if failure else math.inf
            wrong = wrong if first_wrong is None else first_wrong
            for step in (step for step in it.by_step if step <= wrong):
                steps.add(it.by_step[step], step == wrong)
        return it

    own = sample(task.case, task.step)
    suspects = [line for line in own.lines() if not task.changed or line[1] in task.changed[line[0]]]
    if len({(file, function) for file, _, function in suspects}) > 1:
        for case in neighbours(task.case, NEIGHBOURS[task.case.driver]):
            sample(case)
    if best := max(suspects, key=lambda line: runs.suspicion(line) + steps.suspicion(line), default=None):
        ran_in = (step for step, lines in own.by_step.items() if best in lines and step <= task.step)
        place = Place(best[0], best[1], best[2].partition(".<locals>")[0], bool(task.changed))
        return Blamed(place, max(ran_in, default=task.step))
    return Blamed()
