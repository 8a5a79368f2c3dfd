"""host-room: the controller evicts from the host only to make room, and gives each backup its turn."""

from collections.abc import Iterator
from itertools import accumulate, islice

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, Prefix

from .history import Step
from .observation import Call, Snapshot, describe, flatten
from .transfers import host_fell_short
from .violation import LABELS, Violation

CHECK = "host-room"


def check(step: Step) -> Iterator[Violation]:
    if not step.before.pools:
        yield from _pools_follow_the_ratio(step)
    if not step.serving.tree.write_policy or step.serving.tree.buffer_only:
        return
    yield from _evictions_are_needed(step)
    # Behind a missing window, the match that looks for the state stops short of it.
    for insert in step.named("insert") if step.serving.tree.host_only_states and not step.serving.tree.window else ():
        if insert.args["state"] and insert.result["state_existed"] and insert.args["key"].units:
            summary = f"the state of {describe(insert.args['key'])} is copied to the host, which has it"
            yield Violation(CHECK, "needless copy", summary, kind="spec")
    for eviction in step.named("eviction") if step.serving.tree.write_back else ():
        yield from _demotions_are_batched(eviction)


def _pools_follow_the_ratio(step: Step) -> Iterator[Violation]:
    """A host pool is the device's times the ratio, cut to whole pages, and one page more."""
    pools = step.after.pools
    for component in (component for tier, component in pools if tier == HOST and step.serving.tree.gated):
        device, pages = pools[DEVICE, component], len(pools[HOST, component].pages)
        if pages != (expected := int(len(device.pages) * device.page * step.serving.host_ratio) // device.page + 1):
            summary = f"the host {LABELS[component]} pool has {pages} pages, and its ratio gives {expected}"
            yield Violation(CHECK, "pool size", summary, kind="spec")


def _is_refusal(call: Call) -> bool:
    return (call.name == "evict_host" and host_fell_short(call)) or (
        call.name == "queue_write" and not call.result["queued"]
    )


def _evictions_are_needed(step: Step) -> Iterator[Violation]:
    """Before a backup of Full KV the shortfall is evicted. Otherwise it is the whole amount, once that does not fit."""
    asked_for = {id(call) for eviction in step.named("host_eviction") for call in eviction.inner}
    planned: list[int] = []
    previous = None
    for call in step.calls:
        if call.name == "plan_backup":
            planned.insert(0, len(call.result["sources"].get(FULL, ())))
        elif call.name == "evict_host" and id(call) not in asked_for:
            component, quota, room = call.args["component"], call.args["quota"], call.extra["room"]
            batches = (size for first in range(len(planned)) for size in accumulate(planned[first:]))
            is_for_backup = component == FULL and previous is not None and previous.name == "plan_backup"
            is_needed = (room < quota and not is_for_backup) or (component == FULL and room + quota in batches)
            if previous and previous.name == "next_victim":
                is_needed &= quota == (1 if component == MAMBA else previous.result["swa_backup_size"])
            if not is_needed:
                summary = f"{quota} host {LABELS[component]} slots are evicted although {room} are free"
                yield Violation(CHECK, "needless eviction", summary, kind="spec")
        elif previous and previous.name == "next_victim" and _lacks_room(previous):
            yield Violation(CHECK, "no room made", "no host room is made for an inner victim", kind="spec")
        previous = call


def _lacks_room(victim: Call) -> bool:
    return "room" in victim.extra and victim.extra["room"] < (victim.result["swa_backup_size"] or 1)


def check_turns(step: Step) -> Iterator[Violation]:
    """If a batch of backups does not fit, each is tried alone, as long as its parent is on the host."""
    if step.serving.tree.buffer_only:
        return
    calls = [call for call in step.calls if call.name in ("plan_backup", "commit_backup") or _is_refusal(call)]
    for index, call in enumerate(calls):
        if call.name != "plan_backup" or not call.result["sources"]:
            continue
        node, following = call.args["node"], islice(calls, index + 1, None)
        is_tried = any(_is_refusal(later) or later.args["node"] == node for later in following)
        if not is_tried and _parent_is_on_host(step.after, node):
            yield Violation(
                CHECK, "backup not tried", f"the backup of {describe(node)} was planned and never tried", kind="spec"
            )


def _parent_is_on_host(state: Snapshot, name: Prefix) -> bool:
    if name not in state.nodes:
        return False
    parent = state.nodes.get(name.cut(len(name.units) - state.nodes[name].length))
    return parent is None or (HOST, FULL) in parent.slots


def _demotions_are_batched(eviction: Call) -> Iterator[Violation]:
    """Victims of a Full eviction wait for one ack together, unless the host is full or a window's copy overlaps."""
    queued, freed, may_flush = 0, 0, True
    copied: set[Prefix] = set()
    for call in flatten(eviction.inner):
        if call.name == "start_eviction" and call.args["component"] != FULL:
            return
        if call.name == "queue_demotion":
            queued, may_flush = queued + call.result["tokens"], False
        elif call.name == "next_victim":
            may_flush = call.result["leaf"] is None or call.result["leaf"] in copied
        elif call.name == "mark_pending":
            copied.update(call.args["nodes"])
        elif _is_refusal(call):
            may_flush = True
        elif call.name == "demote" and queued:
            if not may_flush and freed + queued < eviction.args["asked"].get(FULL, 0):
                summary = f"it waits for the backup of {queued} tokens with more still to evict"
                yield Violation(CHECK, "write-back not batched", summary, kind="spec")
            queued = 0
        if call.name in ("demote", "evict_leaf", "drop_subtree"):
            freed += len(call.result["freed"].get(FULL, ()))
