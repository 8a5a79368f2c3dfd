"""checkpoint: a request publishes only what it has computed, and knows what it then shares with the tree."""

from collections.abc import Iterator

from radixspec.invariants.history import Publication, Step
from radixspec.invariants.observation import describe
from radixspec.invariants.positions import leads_to
from radixspec.invariants.violation import Violation, contract
from radixspec.models.state import ROOT

CHECK = "checkpoint"


def check(step: Step) -> Iterator[Violation]:
    for publication in step.publications:
        yield from _inserts(step, publication)
    held = {lock.holder: lock.node for lock in step.after.locks}
    for name, view in step.after.requests.items():
        if step.history.is_awaited(name):
            continue
        request, locked = step.history.requests[name], held.get(f"request {name}", ROOT)
        if view.shared != request.shared:
            yield _wrong(name, "prev_prefix_len", request.shared, view.shared)
        if locked != (shared := request.key(step.serving, request.shared + step.serving.bigram)):
            yield _wrong(name, "lock", describe(shared), describe(locked))


def _inserts(step: Step, publication: Publication) -> Iterator[Violation]:
    request, name = publication.request, publication.checkpoint.request
    computed, shared = request.text(step.serving).cut(request.computed), request.shared
    for published in publication.made:
        if not leads_to(published.key, computed):
            yield _wrong(name, "key", f"a prefix of {describe(computed)}", describe(published.key))
        length = len(published.key.units)
        if min(published.shared, length) != min(shared, length):
            yield _wrong(name, "prev_prefix_len", shared, published.shared)
        shared = max(shared, length)


def _wrong(request: str, label: str, expected: object, actual: object) -> Violation:
    detail = f"{label}    by its history: {expected}    SGLang: {actual}"
    return contract(CHECK, label, f"request {request} has the wrong {label}", detail)
