"""checkpoint: where a request checkpoints, with which floor and priority, and which of its locks it keeps."""

from collections.abc import Iterator

from radixspec.invariants.history import Publication, Step
from radixspec.invariants.violation import Violation, policy

CHECK = "checkpoint"
_LABELS = {"floor": "SWA floor", "counted": "inserted_len", "priority": "priority", "shared": "prev_prefix_len"}


def check(step: Step) -> Iterator[Violation]:
    for publication in step.publications:
        yield from _inserts(publication) if _is_stated_for(step, publication.checkpoint.request) else ()
    held = {lock.holder: lock.components for lock in step.after.locks}
    for name, view in step.after.requests.items():
        request = step.history.requests[name]
        if not _is_stated_for(step, name):
            continue
        yield from _differs(name, "locked components", sorted(request.locked), sorted(held.get(f"request {name}", ())))
        yield from _differs(name, "SWA floor", request.floor, view.floor)


def _is_stated_for(step: Step, name: str) -> bool:
    """The spec does not say when a streaming session or an optimistic prefill publishes, or moves its window."""
    is_stated = name not in step.history.in_sessions | step.history.held_back and not name.startswith("session ")
    step.history.tally.count("checkpoint: as the spec publishes", is_stated)
    return is_stated


def _inserts(publication: Publication) -> Iterator[Violation]:
    checkpoint, request, expected, made = publication
    if checkpoint.finished and not expected:
        # With no new state to publish, a finishing request may touch the prefix that it published before.
        made = [published for published in made if len(published.key.units) != request.shared]
    lengths = [[len(published.key.units) for published in some] for some in (expected, made)]
    if lengths[0] != lengths[1]:
        yield from _differs(checkpoint.request, "insert lengths", *lengths)
        return
    for one, other in zip(expected, made, strict=True):
        for field, label in _LABELS.items():
            yield from _differs(checkpoint.request, label, getattr(one, field), getattr(other, field))


def _differs(request: str, label: str, expected: object, actual: object) -> Iterator[Violation]:
    if expected != actual:
        detail = f"{label}    by its history: {expected}    SGLang: {actual}"
        yield policy(CHECK, label, f"request {request} has the wrong {label}", detail)
