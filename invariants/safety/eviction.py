"""eviction: an eviction frees what was asked if it can, and says truly what it freed."""

from collections import Counter
from collections.abc import Iterator

from radixspec.invariants.activities import Eviction, HostEviction
from radixspec.invariants.causes import held_by_stuck_victims
from radixspec.invariants.history import Step
from radixspec.invariants.violation import LABELS, Violation, contract
from radixspec.models.events import FREES_ON_DEVICE, EvictHost
from radixspec.models.state import FULL, SWA
from radixspec.models.tree.insert import whole_pages

CHECK = "eviction"


def check(step: Step) -> Iterator[Violation]:
    yield from check_amounts(step)
    for room, lengths in step.rooms:
        needed = step.slots_to_decode(lengths)
        if room.fits and min(room.free.values()) < needed:
            summary = f"a decode step that needs {needed} slots goes on, with {room.free} free"
            yield contract(CHECK, "decode room", summary)
    for asked in step.of(HostEviction):
        freed = sum(len(call.result.freed_on_host.get(asked.component, ())) for call in asked.within(EvictHost))
        if asked.evicted != freed:
            summary = f"evict_host freed {freed} {LABELS[asked.component]} slots and reported {asked.evicted}"
            yield contract(CHECK, "host", summary)
    if step.operation == "drain" and step.after.nodes:
        yield contract(CHECK, "drain", f"{len(step.after.nodes)} nodes cannot be evicted although nobody holds them")


def check_amounts(step: Step) -> Iterator[Violation]:
    for eviction in step.of(Eviction):
        if not eviction.has_ended:
            continue
        freed: Counter[str] = Counter()
        for call in eviction.inner:
            if isinstance(call, FREES_ON_DEVICE):
                freed.update({name: len(slots) for name, slots in call.result.freed.items()})
        if eviction.fits is not None:
            if freed and not eviction.fits and any(eviction.evictable.values()):
                summary = "an eviction stopped with more evictable, and the allocation does not fit"
                yield contract(CHECK, "too little for an allocation", summary)
        elif step.serving.tree.evicts_jointly:
            # A Full page and an SWA page are of one size here, so either kind counts towards what was asked.
            asked = sum(whole_pages(count, step.serving.tree.page) for count in eviction.asked.values())
            if freed.total() < asked and (eviction.evictable[FULL] or eviction.evictable[SWA]):
                summary = f"asked for {asked} slots, it freed {freed.total()} with more evictable"
                yield contract(CHECK, "too little jointly", summary)
        else:
            yield from _frees_enough(step, eviction, freed)


def _frees_enough(step: Step, eviction: Eviction, freed: Counter[str]) -> Iterator[Violation]:
    if dict(freed) != eviction.evicted:
        yield contract(CHECK, "result", f"an eviction freed {dict(freed)} and reported {eviction.evicted}")
    for name, count in eviction.asked.items():
        # An ack that is seen on the way can unlock slots which were not evictable when it began.
        left = min(eviction.evictable.get(name, 0), eviction.evictable_before.get(name, 0) - freed[name])
        is_short = freed[name] < count and left > 0
        is_stuck = is_short and left <= held_by_stuck_victims(step, eviction)[name]
        step.history.tally.count("eviction: frees what was asked", not is_stuck)
        if is_short and not is_stuck:
            summary = f"asked for {count} {LABELS[name]} slots, it freed {freed[name]} with more evictable"
            yield contract(CHECK, f"too little {LABELS[name]}", summary)
