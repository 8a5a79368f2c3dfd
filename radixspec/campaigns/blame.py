"""Where a finding comes from: the operation at which things first went wrong, and the likeliest line of SGLang."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from radixspec.differential.compare.outcome import FATAL_CHECKS, Outcome
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.case import spacing_for, weight_of
from radixspec.differential.runner.messages import Blame, Blamed, Place, Run
from radixspec.differential.runner.sources import installed
from radixspec.differential.runner.target import Runner
from radixspec.reports.story import Shown

from .changes import Change, change_between, package_of

MOST_WEIGHT = 2
MOST_BLAMED = 6  # findings of one run, since each takes seconds


@dataclass
class Blamer:
    head: Runner
    base: Runner | None = None
    change: Change | None = None
    blamed: int = 0

    @cached_property
    def suspects(self) -> Change:
        """With no base, what differs from the installed release stands in for the change, if that is little."""
        if self.change is not None:
            return self.change
        with suppress(CannotCheck):
            return change_between(package_of(installed()), Path(self.head.about.tree.folder), only_if_small=True)
        return Change()

    def pointed(self, shown: Shown, outcome: Outcome) -> Shown:
        case, failure = shown.case, shown.failure
        is_fatal = failure.violation.check in FATAL_CHECKS  # its details say where the process was
        if self.blamed >= MOST_BLAMED or weight_of(case) > MOST_WEIGHT or spacing_for(case) > 1 or is_fatal:
            return shown
        self.blamed += 1
        cores, suspects = tuple(failure.core.split(" and ")), self.suspects
        step = min([each.step for each in outcome.new] + self._first_change(Run(case, record=True, cores=cores)))
        kernel = next((place for file, place in suspects.kernels.items() if file in outcome.kernels), None)
        if suspects.statements:
            base = str(suspects.base) if suspects.base else None
            blamed = self._blamed(Blame(case, failure.signature, cores, step, suspects.statements, base))
            if blamed.place and (blamed.place.is_confirmed or not kernel):
                return shown._replace(first_wrong=blamed.step, place=blamed.place)
        constants = (Place(file, lines[0], "the module", True) for file, lines in suspects.outside.items())
        place = kernel or next(constants, None)
        if not place and cores != ("rust",):  # no line of Rust is traced
            place = self._blamed(Blame(case, failure.signature, cores, step, {})).place
        return shown._replace(first_wrong=step, place=place)

    def _first_change(self, task: Run) -> list[int]:
        if not self.base:
            return []
        old, new = (side.outcome(task).behaviour.get(task.cores[0], []) for side in (self.base, self.head))
        return [step for step, (before, after) in enumerate(zip(old, new, strict=False)) if before != after][:1]

    def _blamed(self, task: Blame) -> Blamed:
        ((_, reply),) = self.head.perform_all([task])
        return reply if isinstance(reply, Blamed) else Blamed()
