"""A step as a user of the cache could tell it: results and state, without slot numbers or inner calls."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from radixspec.invariants.observation import Observation, flatten
from radixspec.invariants.violation import pool_label

Digests = dict[str, int]  # by aspect
_RESULTS = {
    "match": ("device_length", "host_hit", "swa_host_hit", "mamba_host_hit", "mamba_branch"),
    "lookup": ("on_device", "host_hit"),
    "admission": ("admitted", "hit"),
    "prefetch_progress": ("done",),
    "eviction": ("evicted",),
    "host_eviction": ("evicted",),
}


class Fact(NamedTuple):
    aspect: str
    subject: Any
    value: Any


def facts(seen: Observation) -> Iterator[Fact]:
    """Causes come before their effects, since the first difference is the one that is told."""
    state = seen.snapshot
    # A check for room that finds enough of it is no event.
    calls = (call for call in seen.calls if call.name != "eviction" or call.args["asked"] or call.result["evicted"])
    for number, call in enumerate((call for call in calls if call.name in _RESULTS), 1):
        subject = call.args.get("request") or call.args.get("key") or f"no. {number}"
        yield Fact(call.name.replace("_", " "), subject, {name: call.result[name] for name in _RESULTS[call.name]})
    # The tree after an eviction of everything does not show the order.
    if victims := [call.args["node"] for call in flatten(seen.calls) if call.name == "evict_leaf"]:
        yield Fact("victims", "in order", victims)
    for name, node in state.nodes.items():
        pools = " + ".join(sorted(map(pool_label, node.slots)))
        yield Fact("node", name, {"length": node.length, "holds": pools, "locks": node.full_locks})
    for request, view in state.requests.items():
        yield Fact("request", request, {"length": len(view.row), "shared": view.shared, "floor": view.floor})
    yield Fact("evictable and protected", "slots", state.sizes)
    yield Fact("free", "slots", {pool_label(pool): view.available for pool, view in state.pools.items()})
    yield Fact("stored", "pages", sorted(name[:6] for name in state.stored))
    yield Fact("KV", "events", sorted(f"{event.action} {event.tier} {event.block:x}"[:24] for event in seen.events))


def digests(seen: Observation) -> Digests:
    """Sums, so that the order of siblings does not matter."""
    sums: Digests = {}
    for fact in facts(seen):
        sums[fact.aspect] = sums.get(fact.aspect, 0) + zlib.crc32(repr(fact).encode())
    return sums


def state_digest(seen: Observation, operation: str) -> int:
    """The same for states that differ only in slot numbers and request names."""
    state = seen.snapshot
    nodes = sorted(repr((name, sorted(node.slots), node.full_locks)) for name, node in state.nodes.items())
    requests = [(len(view.row), view.shared, view.floor) for view in state.requests.values()]
    locks = sorted(repr((lock.node, lock.tier, sorted(lock.components))) for lock in state.locks)
    drained = [fact for fact in facts(seen) if fact.aspect in ("victims", "eviction")] if operation == "drain" else []
    return int(hashlib.sha256(repr([nodes, requests, locks, state.pending, drained]).encode()).hexdigest()[:15], 16)
