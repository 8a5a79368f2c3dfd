"""checkpoint: a checkpoint's key, floor, prev_prefix_len and lock follow from the request's history."""

from collections.abc import Iterator
from typing import Any

from radixspec.models.state import ROOT, Prefix

from .history import Checkpoint, Step, published_by
from .observation import describe
from .violation import Kind, Violation

CHECK = "checkpoint"
# A wrong key or prev_prefix_len corrupts the cache. The others are policy, which may change on purpose.
_FIELDS: dict[str, tuple[str, Kind]] = {
    "key": ("key", "contract"),
    "shared": ("prev_prefix_len", "contract"),
    "floor": ("SWA floor", "spec"),
    "counted": ("inserted_len", "spec"),
    "priority": ("priority", "spec"),
}


def check(step: Step) -> Iterator[Violation]:
    for checkpoint in step.checkpoints:
        yield from _inserts(checkpoint)
    held = {lock.holder: lock for lock in step.after.locks}
    for name, view in step.after.requests.items():
        request, lock = step.requests[name], held.get(f"request {name}")
        shared = request.key(step.serving, request.shared + step.serving.bigram)
        yield from _differs(name, "prev_prefix_len", "contract", request.shared, view.shared)
        yield from _differs(name, "lock", "contract", shared, lock.node if lock else ROOT)
        yield from _differs(
            name, "locked components", "spec", sorted(request.locked), sorted(lock.components if lock else ())
        )
        yield from _differs(name, "SWA floor", "spec", request.floor, view.floor)


def _inserts(checkpoint: Checkpoint) -> Iterator[Violation]:
    name = checkpoint.call.args["request"]
    made = published_by(checkpoint.call)
    if checkpoint.call.args["finished"] and not checkpoint.expected:
        # With no new state to publish, a finishing request may touch the prefix that it published before.
        made = [published for published in made if len(published.key.units) != checkpoint.request.shared]
    longest = [
        max((p.key for p in some), key=lambda key: len(key.units), default=ROOT) for some in (checkpoint.expected, made)
    ]
    yield from _differs(name, "key", "contract", *longest)
    lengths = [[len(published.key.units) for published in some] for some in (checkpoint.expected, made)]
    if lengths[0] != lengths[1]:
        yield from _differs(name, "insert lengths", "spec", *lengths)
        return
    for expected, actual in zip(checkpoint.expected, made, strict=True):
        for field, (label, kind) in _FIELDS.items():
            yield from _differs(name, label, kind, getattr(expected, field), getattr(actual, field))


def _differs(request: str, label: str, kind: Kind, expected: Any, actual: Any) -> Iterator[Violation]:
    if expected != actual:
        shown = [describe(value) if isinstance(value, Prefix) else value for value in (expected, actual)]
        details = (f"{label}    by its history: {shown[0]}    SGLang: {shown[1]}",)
        yield Violation(CHECK, label, f"request {request} has the wrong {label}", details, kind)
