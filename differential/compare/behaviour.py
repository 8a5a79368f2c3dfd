"""A step as a user of the cache could tell it: results and state, without slot numbers or inner calls."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from radixspec.invariants import activities as around
from radixspec.invariants import traffic
from radixspec.invariants.observation import Observation, Snapshot
from radixspec.invariants.violation import pool_label
from radixspec.models import events as core
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, Prefix

Digests = dict[str, int]  # by aspect
_RESULTS: dict[type[core.Event], tuple[str, ...]] = {
    core.Match: ("device_length", "host_hit", "swa_host_hit", "mamba_host_hit", "swa_branch", "mamba_branch"),
    around.Lookup: ("on_device", "host_hit"),
    around.Admission: ("admitted", "hit"),
    around.PrefetchProgress: ("done",),
    around.Eviction: ("evicted",),
    around.HostEviction: ("evicted",),
    traffic.Planned: ("prefilled", "decoded"),
    traffic.Sent: ("tokens", "ending", "cached", "cached_by_tier"),
}


class Fact(NamedTuple):
    aspect: str
    subject: object
    value: object


def _victims(seen: Observation, before: Snapshot) -> Iterator[Prefix]:
    """The tree after an eviction of everything does not show the order. An inner victim is known by its slots."""
    owners: dict[tuple[str, str, int], Prefix] = {}
    for call in around.flatten(seen.calls):
        if isinstance(call, core.EvictLeaf):
            yield call.node
        elif isinstance(call, core.NextVictim | core.FinishInner | core.EvictHost):
            owners = owners or {
                (*pool, own[0]): name for name, it in before.nodes.items() for pool, own in it.slots.items() if own
            }
            freed = [(DEVICE, MAMBA if part == MAMBA else FULL, own) for part, own in call.result.freed.items()]
            freed += [(HOST, part, own) for part, own in call.result.freed_on_host.items()]
            names = {owners.get((tier, part, slot)) for tier, part, own in freed for slot in own}
            yield from sorted(filter(None, names), key=repr)


def facts(seen: Observation, before: Snapshot) -> Iterator[Fact]:
    """Causes come before their effects, since the first difference is the one that is told."""
    state = seen.snapshot
    # A check for room that finds enough of it is no event.
    calls = (it for it in seen.calls if not isinstance(it, around.Eviction) or it.asked or it.evicted)
    for number, call in enumerate((call for call in calls if type(call) in _RESULTS), 1):
        subject = getattr(call, "request", None) or getattr(call, "key", None) or f"no. {number}"
        result = call.result if isinstance(call, core.Call) else call
        yield Fact(call.name.replace("_", " "), subject, {name: getattr(result, name) for name in _RESULTS[type(call)]})
    if victims := list(_victims(seen, before)):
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


def digests(seen: Observation, before: Snapshot) -> Digests:
    """Sums, so that the order of siblings does not matter."""
    sums: Digests = {}
    for fact in facts(seen, before):
        sums[fact.aspect] = sums.get(fact.aspect, 0) + zlib.crc32(repr(fact).encode())
    return sums


def state_digest(seen: Observation, before: Snapshot, operation: str) -> int:
    """The same for states that differ only in slot numbers and request names."""
    state = seen.snapshot
    nodes = sorted(repr((name, sorted(node.slots), node.full_locks)) for name, node in state.nodes.items())
    requests = [(len(view.row), view.shared, view.floor) for view in state.requests.values()]
    locks = sorted(repr((lock.node, lock.tier, sorted(lock.components))) for lock in state.locks)
    drained = (
        [fact for fact in facts(seen, before) if fact.aspect in ("victims", "eviction")] if operation == "drain" else []
    )
    return int(hashlib.sha256(repr([nodes, requests, locks, state.pending, drained]).encode()).hexdigest()[:15], 16)
