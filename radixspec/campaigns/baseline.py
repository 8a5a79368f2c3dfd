"""The SGLang that a change started from. What it shows too is not the change's fault."""

from collections.abc import Callable
from functools import cached_property

from radixspec.differential.compare.outcome import Outcome
from radixspec.differential.formats.case import Case, spacing_for
from radixspec.differential.runner.messages import Run
from radixspec.differential.runner.target import Target

INHERITED = "also-in-base"


class Baseline:
    def __init__(self, start: Callable[[], Target]) -> None:
        self.start = start

    @cached_property
    def target(self) -> Target:
        """Most changes have no finding, and then the base is never loaded."""
        return self.start()

    def mark_inherited(self, case: Case, outcome: Outcome) -> None:
        theirs: Outcome = self.target.perform(Run(case, spacing=spacing_for(case))).outcome
        shown = {(failure.violation.signature, failure.step) for failure in theirs.failures}
        for failure in outcome.new:
            if (failure.violation.signature, failure.step) in shown:
                failure.known = INHERITED
