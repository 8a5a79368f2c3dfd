"""eviction: nothing is evicted, and no request retracted, beyond what an allocation needs."""

from collections import Counter
from collections.abc import Iterator

from radixspec.invariants.activities import Checkpoint, Eviction, HostEviction
from radixspec.invariants.history import Step
from radixspec.invariants.violation import LABELS, Violation, policy
from radixspec.models.events import FREES_ON_DEVICE, Demote, EvictHost, NextVictim, QueueDemotion
from radixspec.models.state import FULL, MAMBA
from radixspec.models.tree.insert import whole_pages

CHECK = "eviction"


def check(step: Step) -> Iterator[Violation]:
    settings = step.serving.tree
    for eviction in step.of(Eviction):
        if eviction.went_on:
            yield policy(CHECK, "too much for an allocation", "an eviction went on although the allocation fitted")
        elif eviction.fits is None:
            yield from _stops_jointly(eviction, settings.page) if settings.evicts_jointly else _stops(eviction)
    for checkpoint in step.of(Checkpoint):
        for eviction in checkpoint.within(Eviction):
            if (count := eviction.asked.get(MAMBA, 0)) > 1:
                yield policy(CHECK, "room for a state", f"a checkpoint evicts {count} states to save one")
    for needed, free in step.needless_refusals():
        summary = f"a decode step that needs {needed} slots retracts a request, with {free} free"
        yield policy(CHECK, "decode room", summary)
    for asked in step.of(HostEviction):
        passed_on = [(call.component, call.quota) for call in asked.within(EvictHost)]
        if passed_on != ([] if settings.buffer_only else [(asked.component, asked.count)]):
            summary = f"evict_host did not pass on its {asked.count} {LABELS[asked.component]} slots"
            yield policy(CHECK, "host", summary)


def _stops_jointly(eviction: Eviction, page: int) -> Iterator[Violation]:
    asked = sum(whole_pages(count, page) for count in eviction.asked.values())
    sizes = [sum(map(len, call.result.freed.values())) for call in eviction.inner if isinstance(call, FREES_ON_DEVICE)]
    if sizes and sum(sizes[:-1]) >= asked:
        yield policy(CHECK, "too much jointly", f"asked for {asked} slots, it went on after {sum(sizes[:-1])}")


def _stops(eviction: Eviction) -> Iterator[Violation]:
    freed: Counter[str] = Counter()
    queued = 0
    for call in eviction.inner:
        if isinstance(call, NextVictim) and call.result.progress:
            name, asked = call.component, eviction.asked.get(call.component, 0)
            if freed[name] + (queued if name == FULL else 0) >= asked:
                summary = f"asked for {asked} {LABELS[name]} slots, it went on after {freed[name]}"
                yield policy(CHECK, f"too much {LABELS[name]}", summary)
                return
        elif isinstance(call, QueueDemotion):
            queued += call.result.tokens
        if isinstance(call, FREES_ON_DEVICE):
            freed.update({name: len(slots) for name, slots in call.result.freed.items()})
            queued = 0 if isinstance(call, Demote) else queued
