"""hits-kept: a request looks up all that it can, and is given its whole hit without a needless wait."""

from collections.abc import Iterator

from radixspec.invariants.activities import Admission, Eviction, LoadPutOff, Lookup
from radixspec.invariants.history import Step
from radixspec.invariants.observation import describe
from radixspec.invariants.violation import Violation, policy
from radixspec.models.events import Match, PlanLoad
from radixspec.models.state import FULL

CHECK = "hits-kept"


def check(step: Step) -> Iterator[Violation]:
    for lookup, key in step.lookups:
        used = [match.key for match in lookup.within(Match)[:1]]
        # A streaming session has its own prefix, and does not ask the tree.
        if used != [key] and (used or lookup.request not in step.history.in_sessions):
            summary = (
                f"request {lookup.request} should look up {describe(key)}, not {describe(*used) if used else 'nothing'}"
            )
            yield policy(CHECK, "lookup key", summary)
    latest = None
    for call in step.calls if step.has(Admission) else ():
        if isinstance(call, Lookup):
            latest = call
        elif isinstance(call, Admission) and latest:
            yield from _gets_its_hit(step, latest, call)


def _gets_its_hit(step: Step, lookup: Lookup, admission: Admission) -> Iterator[Violation]:
    settings, name, hit = step.serving.tree, admission.request, admission.hit
    for put_off in admission.within(LoadPutOff):
        # Only a request whose state must come from the host cannot go on without its load.
        if not (settings.host_only_states and (put_off.is_shared or _load_may_be_refused(step, admission))):
            yield policy(CHECK, "load-back put off", f"request {name} is made to wait for its host hit without cause")
    if not admission.admitted or settings.buffer_only:
        return
    promised = lookup.on_device + lookup.host_hit
    if not settings.linked:
        promised = max((len(match.result.best.units) for match in lookup.within(Match)), default=promised)
    if hit != promised and not (hit == lookup.on_device and _load_may_be_refused(step, admission)):
        yield policy(CHECK, "load-back", f"request {name} was promised {promised} tokens and admitted with {hit}")


def _load_may_be_refused(step: Step, admission: Admission) -> bool:
    plans = (plan.result.sources for plan in admission.within(PlanLoad))
    is_tiny = any(it.keys() <= {FULL} and len(it.get(FULL, ())) < step.serving.load_back_threshold for it in plans)
    return is_tiny or any(eviction.shortfall for eviction in admission.within(Eviction))
