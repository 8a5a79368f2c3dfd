"""progress: a request that the server took is served. nothing-left: once it has ended, no table or queue names it."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.invariants import causes, stalls
from radixspec.invariants.activities import Retract
from radixspec.invariants.history import Step
from radixspec.invariants.traffic import Asked, Leftover, Sent, Stalled
from radixspec.invariants.violation import Violation, contract
from radixspec.models.state import DEVICE, FULL

CHECK = "progress"
RULE = "progress: a request is served"


def check(step: Step) -> Iterator[Violation]:
    for stalled in step.of(Stalled):
        name = stalled.request
        if stalled.keeps_running:
            yield contract(CHECK, "never ends", f"request {name} is computed again and again, and never ends")
        elif _counts(step):
            summary = f"request {name} is never served, although the server is otherwise idle"
            details = stalls.describe_room(step, stalled)
            yield contract(CHECK, "never served", summary, *details, facts=stalls.causes(step, stalled))
    for sent in step.of(Sent):
        if sent.ending == "abort" and "Out of memory" in (sent.reason or "") and step.needless_refusals():
            step.history.tally.count(RULE, False)  # headroom is policy, and `eviction` tells of it
        elif sent.ending == "abort" and not _may_be_dropped(step, sent.request) and _counts(step):
            summary = f"request {sent.request} was taken, and is dropped although nobody aborted it"
            yield contract(
                CHECK,
                "dropped",
                summary,
                f"the server says: {sent.reason}",
                facts=causes.of_a_drop(step, sent.request, sent.reason or ""),
            )
        elif sent.ending in ("length", "stop"):
            step.history.tally.count(RULE, True)
    for left in step.of(Leftover):
        yield contract("nothing-left", left.place, f"request {left.request} has ended, and {left.place} still names it")


def _counts(step: Step) -> bool:
    """A streaming session may keep the memory that the request needs, for as long as it is open."""
    is_judged = not any(name.startswith("session ") for state in (step.before, step.after) for name in state.requests)
    step.history.tally.count(RULE, is_judged)
    return is_judged


def _may_be_dropped(step: Step, name: str) -> bool:
    """Whether a queue was really full is for the policy to say."""
    history, scheduling = step.history, step.serving.scheduling
    may_overflow = bool(scheduling and scheduling.most_queued) and step.has(Asked, Retract)
    is_refused = history.asked[name].granted is None or _is_too_long_to_prefill(step, name)
    return name in history.cancelled or is_refused or may_overflow


def _is_too_long_to_prefill(step: Step, name: str) -> bool:
    """A prefill server refuses, as it arrives, a prompt that leaves less than two pages spare."""
    if step.serving.role != "prefill" or not any(it.request == name for it in step.of(Asked)):
        return False
    pool = step.after.pools[DEVICE, FULL]
    return step.history.requests[name].prompt_length > (len(pool.pages) - 2) * pool.page
