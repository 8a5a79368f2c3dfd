"""host-room: the controller evicts from the host only to make room, and gives each backup its turn."""

from collections.abc import Iterator
from itertools import accumulate, islice

from radixspec.invariants.activities import Eviction, HostEviction, flatten
from radixspec.invariants.history import Step, is_refusal
from radixspec.invariants.observation import Snapshot, describe
from radixspec.invariants.violation import LABELS, Violation, policy
from radixspec.models import events as on
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, Prefix

CHECK = "host-room"


def check(step: Step) -> Iterator[Violation]:
    settings = step.serving.tree
    if not step.before.pools and settings.gated and not step.serving.shares_an_arena:
        yield from _pools_follow_the_ratio(step)
    if settings.buffer_only:
        return
    yield from _evictions_are_needed(step)
    # Behind a missing window, the match that looks for the state stops short of it.
    for insert in step.of(on.Insert) if settings.host_only_states and not settings.window else ():
        if insert.state and insert.result.state_existed and insert.key.units:
            summary = f"the state of {describe(insert.key)} is copied to the host, which has it"
            yield policy(CHECK, "needless copy", summary)
    for eviction in step.of(Eviction) if settings.write_back else ():
        yield from _demotions_are_batched(eviction)


def _pools_follow_the_ratio(step: Step) -> Iterator[Violation]:
    """A host pool is the device's times the ratio, cut to whole pages, and one page more."""
    pools = step.after.pools
    for component in (component for tier, component in pools if tier == HOST):
        device, pages = pools[DEVICE, component], len(pools[HOST, component].pages)
        if pages != (expected := int(len(device.pages) * device.page * step.serving.host_ratio) // device.page + 1):
            summary = f"the host {LABELS[component]} pool has {pages} pages, and its ratio gives {expected}"
            yield policy(CHECK, "pool size", summary)


def _evictions_are_needed(step: Step) -> Iterator[Violation]:
    """Before a backup of Full KV the shortfall is evicted. Otherwise it is the whole amount, once that does not fit."""
    asked_for = {id(call) for eviction in step.of(HostEviction) for call in eviction.inner}
    planned: list[int] = []
    previous: on.Event | None = None
    for call in step.calls if step.has(on.EvictHost, on.FinishInner) else ():
        inner = previous if isinstance(previous, on.NextVictim) and previous.result.back_up_first else None
        inner_size = 0 if inner is None else 1 if inner.component == MAMBA else inner.result.swa_backup_size
        if isinstance(call, on.PlanBackup):
            planned.insert(0, len(call.result.sources.get(FULL, ())))
        if isinstance(call, on.EvictHost) and id(call) not in asked_for:
            component, quota, room = call.component, call.quota, call.host_room
            batches = (size for first in range(len(planned)) for size in accumulate(planned[first:]))
            is_for_backup = component == FULL and isinstance(previous, on.PlanBackup)
            is_needed = (room < quota and not is_for_backup) or (component == FULL and room + quota in batches)
            if not is_needed or (inner and quota != inner_size):
                summary = f"{quota} host {LABELS[component]} slots are evicted although {room} are free"
                yield policy(CHECK, "needless eviction", summary)
        elif inner and inner.host_room < inner_size:
            yield policy(CHECK, "no room made", "no host room is made for an inner victim")
        previous = call


def check_turns(step: Step) -> Iterator[Violation]:
    """If a batch of backups does not fit, each is tried alone, as long as its parent is on the host."""
    calls = [call for call in step.calls if isinstance(call, on.PlanBackup | on.CommitBackup) or is_refusal(call)]
    for index, plan in enumerate(calls):
        if not (isinstance(plan, on.PlanBackup) and plan.result.sources):
            continue
        following = islice(calls, index + 1, None)
        is_tried = any(not isinstance(it, on.PlanBackup | on.CommitBackup) or it.node == plan.node for it in following)
        if not is_tried and _parent_is_on_host(step.after, plan.node):
            yield policy(CHECK, "backup not tried", f"the backup of {describe(plan.node)} was planned and never tried")


def _parent_is_on_host(state: Snapshot, name: Prefix) -> bool:
    if name not in state.nodes:
        return False
    parent = state.nodes.get(name.cut(len(name.units) - state.nodes[name].length))
    return parent is None or (HOST, FULL) in parent.slots


def _demotions_are_batched(eviction: Eviction) -> Iterator[Violation]:
    """Victims of a Full eviction wait for one ack together, unless the host is full or a window's copy overlaps."""
    queued, freed, may_flush = 0, 0, True
    copied: set[Prefix] = set()
    for call in flatten(eviction.inner):
        match call:
            case on.StartEviction() if call.component != FULL:
                return
            case on.QueueDemotion():
                queued, may_flush = queued + call.result.tokens, False
            case on.NextVictim():
                may_flush = call.result.leaf is None or call.result.leaf in copied
            case on.MarkPending():
                copied.update(call.nodes)
            case on.Demote() if queued:
                if not may_flush and freed + queued < eviction.asked.get(FULL, 0):
                    summary = f"it waits for the backup of {queued} tokens with more still to evict"
                    yield policy(CHECK, "write-back not batched", summary)
                queued = 0
        may_flush |= is_refusal(call)
        if isinstance(call, on.FREES_ON_DEVICE):
            freed += len(call.result.freed.get(FULL, ()))
