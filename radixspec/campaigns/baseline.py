"""The SGLang that a change started from. What it does too is not the change's fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.formats.case import Case, spacing_for
from radixspec.differential.runner.messages import Run
from radixspec.differential.runner.target import Runner
from radixspec.reports.story import Shown
from radixspec.reports.work import judged_whole

from .acceptance import Acceptance

INHERITED = "also-in-base"


@dataclass
class Baseline:
    target: Runner
    acceptance: Acceptance = field(default_factory=Acceptance)

    def mark_inherited(self, case: Case, outcome: Outcome, head: Runner) -> None:
        """A broken contract ends its case. Any other finding could hide a change later on, so all must be the same."""
        task = Run(case, record=True, spacing=spacing_for(case))
        theirs = self.target.outcome(task)
        self.acceptance.review(case, theirs, fresh=False)
        shown = {(failure.signature, failure.step, failure.core) for failure in theirs.new}
        shared = [failure for failure in outcome.new if (failure.signature, failure.step, failure.core) in shown]
        if any(failure.violation.kind != "contract" for failure in shared):
            ours = outcome if outcome.behaviour else head.outcome(task)
            if ours.behaviour != theirs.behaviour:
                shared = [failure for failure in shared if failure.violation.kind == "contract"]
        for failure in shared:
            failure.known = INHERITED

    def has_the_same_rust(self, case: Case, head: Runner) -> bool:
        task = Run(case, record=True, spacing=spacing_for(case), cores=("rust",))
        return self.target.outcome(task).behaviour == head.outcome(task).behaviour

    def has_mended(self, known: str, own: Case, sightings: Sequence[Shown]) -> bool:
        """A base that breaks before it gets as far, as when head is the repair, has not shown that it is free of it."""
        if (outcome := self._plain(own)).find(known):
            return False
        is_sure, all_got_as_far = bool(outcome.skipped) or judged_whole(own, outcome), True
        for shown in sightings:
            if (outcome := self._plain(shown.case)).find(known):
                return False
            all_got_as_far &= outcome.operations > shown.failure.step and not outcome.new
        return is_sure or all_got_as_far

    def _plain(self, case: Case) -> Outcome:
        return self.target.outcome(Run(case, spacing=spacing_for(case)))
