"""eviction: an eviction frees what was asked if it can, and then stops."""

from collections import Counter
from collections.abc import Iterator

from radixspec.models.state import FULL, MAMBA, SWA, Settings

from .history import Step
from .observation import Call, flatten
from .violation import LABELS, Violation

CHECK = "eviction"
_FREE_ON_DEVICE = ("next_victim", "evict_leaf", "finish_inner", "demote", "drop_subtree")


def check(step: Step) -> Iterator[Violation]:
    for eviction in step.named("eviction"):
        yield from _judge_making_room(eviction) if "fits" in eviction.result else _judge(eviction, step.serving.tree)
    for checkpoint in step.named("checkpoint"):
        for asked in (call.args["asked"] for call in checkpoint.inner if call.name == "eviction"):
            if asked.get(MAMBA, 0) > 1:
                yield Violation(CHECK, "room for a state", f"a checkpoint evicts {asked[MAMBA]} states to save one")
    for room, lengths in step.rooms:
        page = step.serving.tree.page
        needed, free = page * sum(length % page == 0 for length in lengths), room.result["free"]
        if room.result["fits"] != all(count >= needed for count in free.values()):
            verb = "goes on" if room.result["fits"] else "retracts a request"
            yield Violation(CHECK, "decode room", f"a decode step that needs {needed} slots {verb}, with {free} free")
    for eviction in step.named("host_eviction"):
        component, count = eviction.args["component"], eviction.args["count"]
        inner = [call for call in eviction.inner if call.name == "evict_host"]
        freed = sum(len(call.result["freed_on_host"].get(component, ())) for call in inner)
        asked_for = [] if step.serving.tree.buffer_only else [{"component": component, "quota": count}]
        if [call.args for call in inner] != asked_for or eviction.result["evicted"] != freed:
            yield Violation(
                CHECK, "host", f"evict_host did not pass on, or report, its {count} {LABELS[component]} slots"
            )
    if step.operation == "drain" and step.after.nodes:
        yield Violation(CHECK, "drain", f"{len(step.after.nodes)} nodes cannot be evicted although nobody holds them")


def _judge_making_room(eviction: Call) -> Iterator[Violation]:
    """In one arena any victim helps, so there is no amount to meet. There is only the allocation that must fit."""
    victims = [call for call in eviction.inner if call.name in _FREE_ON_DEVICE and call.result["freed"]]
    if any(call.extra["fitted_before"] for call in victims):
        yield Violation(CHECK, "too much for an allocation", "an eviction went on although the allocation fitted")
    elif victims and not eviction.result["fits"] and any(eviction.result["evictable"].values()):
        summary = "an eviction stopped with more evictable, and the allocation does not fit"
        yield Violation(CHECK, "too little for an allocation", summary)


def _judge_jointly(eviction: Call, page: int) -> Iterator[Violation]:
    """A Full page and an SWA page are of one size here, so either kind counts towards what was asked."""
    asked = sum(-(-count // page) * page for count in eviction.args["asked"].values())
    victims = [call for call in eviction.inner if call.name in _FREE_ON_DEVICE]
    sizes = [sum(map(len, call.result["freed"].values())) for call in victims]
    if sizes and sum(sizes[:-1]) >= asked:
        yield Violation(CHECK, "too much jointly", f"asked for {asked} slots, it went on after {sum(sizes[:-1])}")
    elif sum(sizes) < asked and any(eviction.result["evictable"][name] for name in (FULL, SWA)):
        yield Violation(
            CHECK, "too little jointly", f"asked for {asked} slots, it freed {sum(sizes)} with more evictable"
        )


def _judge(eviction: Call, settings: Settings) -> Iterator[Violation]:
    if settings.evicts_jointly:
        yield from _judge_jointly(eviction, settings.page)
        return
    asked, reported = eviction.args["asked"], eviction.result["evicted"]
    freed: Counter[str] = Counter()
    component, queued, stuck = FULL, 0, False
    for call in flatten(eviction.inner):
        if call.name == "start_eviction":
            component = call.args["component"]
        elif call.name == "next_victim" and call.result["progress"]:
            if freed[component] + queued * (component == FULL) >= asked.get(component, 0):
                label = LABELS[component]
                summary = f"asked for {asked.get(component, 0)} {label} slots, it went on after {freed[component]}"
                yield Violation(CHECK, f"too much {label}", summary)
                return
        elif call.name == "queue_demotion":
            queued += call.result["tokens"]
        if call.name in _FREE_ON_DEVICE:
            freed.update({name: len(slots) for name, slots in call.result["freed"].items()})
            queued = 0 if call.name == "demote" else queued
            stuck |= not call.result.get("dropped", True) or (call.name == "finish_inner" and not call.result["freed"])

    if dict(freed) != reported:
        yield Violation(CHECK, "result", f"an eviction freed {dict(freed)} and reported {reported}")
    for name, count in asked.items():
        # An ack that is seen on the way can unlock slots which were not evictable when it began.
        left = min(
            eviction.result["evictable"].get(name, 0), eviction.result["evictable_before"].get(name, 0) - freed[name]
        )
        if freed[name] < count and left > 0 and not stuck:
            summary = f"asked for {count} {LABELS[name]} slots, it freed {freed[name]} with more evictable"
            yield Violation(CHECK, f"too little {LABELS[name]}", summary)
