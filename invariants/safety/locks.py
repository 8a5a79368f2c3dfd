"""lock-holders: nothing that a lock covers is evicted, and locks last as long as their holders."""

from collections import Counter
from collections.abc import Iterator

from radixspec.invariants.history import Step
from radixspec.invariants.observation import LockView, Pool, Snapshot, describe
from radixspec.invariants.violation import LABELS, Violation, contract, pool_label
from radixspec.models.events import Lock, Pin
from radixspec.models.state import DEVICE, FULL, MAMBA, Prefix

CHECK = "lock-holders"


def check_counts(step: Step) -> Iterator[Violation]:
    holders_known = step.after.in_pipeline is not None or "staging" not in step.after.pending
    yield from _counts_follow_holders(step.after, holders_known)
    yield from _sizes_add_up(step.after, holders_known)


def _path(state: Snapshot, prefix: Prefix) -> Iterator[Prefix]:
    while (node := state.nodes.get(prefix)) is not None:
        yield prefix
        prefix = prefix.cut(max(len(prefix.units) - node.length, 0))


def _covered(state: Snapshot, lock: LockView, pool: Pool, span: int) -> dict[int, int]:
    """By position: the slots in the last `span` positions of the lock's prefix."""
    start = len(lock.node.units) - span
    slots: dict[int, int] = {}
    for prefix in _path(state, lock.node):
        if len(prefix.units) <= start:
            break
        own = state.nodes[prefix].slots.get(pool, ())
        slots.update(enumerate(own, len(prefix.units) - len(own)))
    return {position: slot for position, slot in slots.items() if position >= start}


def check_coverage(step: Step) -> Iterator[Violation]:
    before, after, settings = step.before, step.after, step.serving.tree
    if before.nodes == after.nodes:
        return
    # A lock that was dropped and taken again within the step covered nothing in between.
    retaken = {call.node for call in step.calls if isinstance(call, Lock | Pin)}
    for lock in set(before.locks) & set(after.locks):
        if lock.node in retaken and lock.holder.startswith(("a ", "request ")):
            continue
        spans = {
            FULL: len(lock.node.units) if lock.tier == DEVICE else settings.page,
            **settings.windows,
            MAMBA: 1,
        }
        for component in sorted(lock.components):
            pool = (lock.tier, component)
            kept = _covered(after, lock, pool, spans[component])
            if lost := _covered(before, lock, pool, spans[component]).items() - kept.items():
                yield contract(
                    CHECK,
                    f"{pool_label(pool)} evicted",
                    f"locked {pool_label(pool)} was evicted or replaced",
                    f"{lock.holder} holds {describe(lock.node)}, and position {min(lost)[0]} is gone",
                )
                return


def _counts_follow_holders(state: Snapshot, holders_known: bool) -> Iterator[Violation]:
    holders = Counter(prefix for lock in state.locks if lock.tier == DEVICE for prefix in _path(state, lock.node))
    for prefix, node in state.nodes.items():
        if node.full_locks < holders[prefix] or (holders_known and node.full_locks > holders[prefix]):
            field = "lock dropped" if node.full_locks < holders[prefix] else "lock left behind"
            summary = f"node {describe(prefix)} counts {node.full_locks} Full locks and has {holders[prefix]} holders"
            yield contract(CHECK, field, summary)
            return


def _sizes_add_up(state: Snapshot, holders_known: bool) -> Iterator[Violation]:
    for component, (evictable, protected) in state.sizes.items():
        label = LABELS[component]
        cached = sum(len(node.slots.get((DEVICE, component), ())) for node in state.nodes.values())
        held = any(lock.tier == DEVICE and component in lock.components for lock in state.locks)
        if evictable + protected != cached or min(evictable, protected) < 0:
            summary = f"{label} counts {evictable} evictable and {protected} protected slots, and caches {cached}"
            yield contract(CHECK, f"{label} sizes", summary)
        elif protected and holders_known and not held:
            yield contract(CHECK, f"{label} lock left behind", f"{protected} {label} slots stay locked with no holder")
