"""checkpoint: a decode step saves its Mamba state on the track grid, and lazy tracking holds a spare slot only then."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants.activities import Forward
from radixspec.invariants.history import Step
from radixspec.invariants.traffic import Planned
from radixspec.invariants.violation import Violation, policy
from radixspec.models.state import DEVICE, MAMBA

from .publishing import CHECK

RULE = "checkpoint: a decode step saves its state"
LAZY_STATES = 2  # the live one, and the one that was last saved


def check(step: Step) -> Iterator[Violation]:
    scheduling = step.serving.scheduling
    is_lazy = bool(scheduling and scheduling.tracks_lazily)
    for planned in (it for it in step.of(Planned) if not it.prefilled):
        for forward in (it for it in step.of(Forward) if it.request in planned.decoded):
            if forward.end % step.serving.track_grid == 0:
                is_owed = not (is_lazy and _may_lack_a_slot(step, forward, len(planned.decoded)))
                step.history.tally.count(RULE, is_owed)
                if is_owed and not forward.tracked:
                    summary = f"request {forward.request} decodes to {forward.end} tokens, and saves no state there"
                    yield policy(CHECK, "state not saved", summary)
    for name, view in step.after.requests.items() if is_lazy else ():
        unread = step.history.unread.get(name, ())
        # A streaming session keeps the spare of its last turn.
        if (
            unread
            and name not in step.history.in_sessions
            and len(view.states) > LAZY_STATES + any(forward.tracked for forward in unread)
        ):
            yield policy(CHECK, "spare state", f"request {name} holds a spare state slot, and no step of it saves one")


def _may_lack_a_slot(step: Step, forward: Forward, batch: int) -> bool:
    """Its spare is still taken by the step before, or the pool may have none for it."""
    before = step.before
    room = before.pools[DEVICE, MAMBA].available + before.sizes[MAMBA][0]
    return room < batch or len(before.requests[forward.request].states) > LAZY_STATES
