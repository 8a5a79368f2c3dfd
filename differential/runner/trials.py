"""Whether a planted mutant changes behaviour, and whether the gate then fails."""

from collections.abc import Callable

from radixspec.differential.compare.outcome import ACCEPTED_CHECK, Outcome
from radixspec.differential.errors import CannotCheck

from .messages import Trial, Tried


def try_mutant(trial: Trial, run: Callable[[int], Outcome]) -> Tried:
    """Once some case shows a change, every gate case that executes the line gets its turn."""
    tried = Tried(None, None)
    gate, others = ([case for case in trial.cases if (case[0] < trial.gate_size) == side] for side in (True, False))

    def fails(number: int, unmutated: int) -> bool:
        tried.cases += 1
        try:
            outcome = run(number)
        except CannotCheck:
            outcome = Outcome()  # exit status 2 stops a merge too, but it is not counted as a catch
        changed = outcome.digest() != unmutated
        if changed and (tried.changed_in is None or number < tried.changed_in):
            tried.changed_in = number
        failure = outcome.worst()
        if number in trial.accepted:
            if changed and (failure or outcome.behaviour):
                tried.failed_in, tried.check = number, failure.violation.check if failure else ACCEPTED_CHECK
        elif failure and number < trial.gate_size:
            tried.failed_in, tried.check = number, failure.violation.check
        return tried.failed_in is not None

    if any(fails(*case) for case in gate[: trial.patience]):
        return tried
    for case in others[: trial.patience // 2]:
        if tried.changed_in is None:
            fails(*case)
    if tried.changed_in is not None:
        any(fails(*case) for case in gate[trial.patience :])
    return tried
