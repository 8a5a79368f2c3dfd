"""Where a finding comes from: the operation at which things first went wrong, and the likeliest line of SGLang."""

from dataclasses import dataclass, field

from radixspec.differential.compare.outcome import FATAL_CHECKS, Outcome
from radixspec.differential.formats.case import spacing_for, weight_of
from radixspec.differential.runner.messages import Blame, Blamed, Place, Run
from radixspec.differential.runner.target import Runner
from radixspec.reports.story import Shown

from .changes import Change

MOST_BLAMED = 6  # findings of one run, since each takes seconds


@dataclass
class Blamer:
    head: Runner
    base: Runner | None = None
    change: Change = field(default_factory=Change)
    blamed: int = 0

    def pointed(self, shown: Shown, outcome: Outcome) -> Shown:
        case, failure = shown.case, shown.failure
        if self.blamed >= MOST_BLAMED or weight_of(case) > 1 or spacing_for(case) > 1:
            return shown
        self.blamed += 1
        if failure.violation.check in FATAL_CHECKS:
            return shown  # its details say where the process was
        cores = tuple(failure.core.split(" and "))
        step = min([each.step for each in outcome.new] + self._first_change(Run(case, record=True, cores=cores)))
        blamed = self._blamed(Blame(case, failure.signature, cores, step, self.change.statements))
        if self.change.statements and blamed.place:
            return shown._replace(first_wrong=blamed.step, place=blamed.place)
        if self.change.statements:  # the case runs none of them
            blamed = self._blamed(Blame(case, failure.signature, cores, step, {}))
        return shown._replace(first_wrong=step, place=self._first_outside_functions() or blamed.place)

    def _first_change(self, task: Run) -> list[int]:
        if not self.base:
            return []
        old, new = (side.outcome(task).behaviour.get(task.cores[0], []) for side in (self.base, self.head))
        return [step for step, (before, after) in enumerate(zip(old, new, strict=False)) if before != after][:1]

    def _blamed(self, task: Blame) -> Blamed:
        ((_, reply),) = self.head.perform_all([task])
        return reply if isinstance(reply, Blamed) else Blamed()

    def _first_outside_functions(self) -> Place | None:
        return next((Place(file, lines[0], "the module") for file, lines in self.change.outside.items()), None)
