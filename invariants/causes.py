"""Recognises the causes of SGLang's known findings. Each says so only if it explains the very thing that went wrong.

A known-findings entry names these among its `situations`, so that another fault with the same symptom is new.
"""

import re
from collections import Counter
from collections.abc import Iterator

from radixspec.models.events import (
    CommitLoad,
    DropSubtree,
    EvictHost,
    FinishInner,
    Insert,
    InsertHost,
    Match,
    StartEviction,
    Unlock,
)
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Prefix
from radixspec.models.tree.match import window_step

from .activities import Admission, Checkpoint, Content, DecodeRoom, Eviction, Forward, Lookup, Prefetch
from .history import Step
from .observation import CHECKPOINTS, Pool, Race
from .positions import cached_positions, leads_to
from .stamps import stamps_of
from .traffic import HeldBack, Planned, Planning, Releasing


def of_a_short_hit(step: Step, key: Prefix, hit: int) -> Iterator[str]:
    settings, deepest, start = step.serving.tree, 0, 0
    if settings.gated or not settings.window:
        return
    run = settings.window
    for end, node in step.before.path(key):
        end = end // settings.page * settings.page
        has_swa = any(component != FULL for _, component in node.slots)
        run, may_end = window_step(run, has_swa, end - start, settings.window, gated=False, refuses_short_run=True)
        deepest, start = end if may_end and end > start else deepest, end
    if hit == deepest:
        yield "live SWA shorter than a window"


def of_a_wrong_state(step: Step, content: Content, key: Prefix | None = None) -> Iterator[str]:
    """A stored page does not show the `key` that it is cached under."""
    if isinstance(content, int) and content in step.history.stripped_states:
        yield "the only state is the one after the thinking that was stripped"
    if isinstance(content, int) and content in step.history.overrun_states:
        yield "state saved after a request's end, over one whose step overlapped no decode step"
    if isinstance(content, int) and content in step.history.out_of_turn:
        yield "another state of a request that passed a boundary in a mixed batch, and ended short of its latest"
    if isinstance(content, int) and content in step.history.dropped_states:
        yield "the state after a step that a decode server's retraction dropped"
    for last in (it for own in step.history.ended_mixed.values() for it in own):
        text = step.text(last.request)
        if content == stamps_of(text)[last.start] and key in (None, text.cut(last.start)):
            yield "with drafts, the state after a last step in a mixed batch, which the key leaves out"
    for name in step.history.saved_twice:
        is_its_key = key is not None and key.units and stamps_of(key)[-1] in step.history.saved_states[name]
        if is_its_key or (isinstance(content, int) and content in step.history.saved_states[name]):
            yield "a state of a request whose drafts passed two boundaries in steps that overlap"
    if isinstance(content, int) and content in step.history.off_grid_states:
        text, position = step.history.writers[content]
        page = step.serving.tree.page
        if key in (None, text.cut((position + 1) // page * page)):
            yield f"state saved after {step.history.off_grid_states[content]} inside a page"


def _published_thinking(step: Step) -> dict[str, slice]:
    """By request that is released: the positions of its thinking that are the tree's, and are to be stripped."""
    strips = step.serving.scheduling and step.serving.scheduling.strips_thinking
    return {
        name: slice(request.prompt_length, request.shared)
        for name, request in step.released.items()
        if strips and step.history.asked[name].thinks and request.prompt_length < request.shared
    }


def of_a_second_owner(step: Step, pool: Pool, page: int) -> Iterator[str]:
    for name, positions in _published_thinking(step).items():
        slots = step.before.requests[name].row[positions] if name in step.before.requests else ()
        if pool == (DEVICE, FULL) and page * step.serving.tree.page in slots:
            yield "a retraction frees thinking that the request has already published"


def of_a_wrong_window(step: Step, reader: str, position: int, content: Content) -> Iterator[str]:
    for forward in (it for it in step.of(Forward) if it.request == reader and position < it.start):
        at_the_full_slot = step.after.pools[DEVICE, SWA].content[forward.slots[FULL][position] :][:1]
        own = forward.slots[SWA][position - forward.start]
        if at_the_full_slot == [content] and own != forward.slots[FULL][position]:
            yield "the window is read at the Full slot"


def of_an_unsent_window(step: Step, prefix: Prefix, position: int) -> Iterator[str]:
    serving, page = step.serving, step.serving.tree.page
    for request in step.history.requests.values() if serving.role == "decode" else ():
        window = serving.tree.window or 0
        sent, kept = (max(request.prompt_length - tail, 0) // page * page for tail in (window, max(window, page) + 1))
        is_kept = position >= kept or (page == 1 and not serving.prefill_frees_window)
        if is_kept and position < sent and stamps_of(request.text(serving))[position] == stamps_of(prefix)[position]:
            yield "a decode server keeps more of a prompt's window than it is sent"


def of_a_wrong_draft(step: Step, stamp: int, wrong_lanes: list[str]) -> Iterator[str]:
    if stamp in step.history.offloaded and all("draft" in lane for lane in wrong_lanes):
        yield "only the draft's KV is wrong, of a request that a decode server retracted"


def of_a_drop(step: Step, name: str, reason: str) -> Iterator[str]:
    """A request in mid-prefill cannot be retracted, whatever it holds."""
    is_last = any(room.requests == [name] and not room.fits for room in step.of(DecodeRoom))
    prefilling = (step.history.requests[it] for it, view in step.after.requests.items() if view.row)
    if is_last and any(0 < it.computed < it.prompt_length for it in prefilling):
        yield "no room to decode alone, beside a request in mid-prefill"
    if step.serving.role == "decode" and step.serving.tree.page == 1 and "SWA eviction insufficient" in reason:
        yield "a decode server with a page of 1 admits a request without counting its SWA"
    if "restore failed" in reason and _lacks_its_promised_prefix(step, name):
        yield "the prefetch of a prefix that prefill was told to leave out fell short"
    scheduling, others = step.serving.scheduling, [it for it in step.after.requests.values() if it.row]
    if is_last and scheduling and scheduling.stages > 1 and others:
        yield "no room for the last request of one micro-batch, beside those of another"
    elif is_last and step.serving.role == "decode" and others:
        yield "no room to decode alone, beside requests whose KV is on its way"
    elif is_last and scheduling and scheduling.drafts and not others and _lacks_room_for_drafts(step, name):
        yield "the only request has no room for its drafts"


def _lacks_its_promised_prefix(step: Step, name: str) -> bool:
    """No tier has its KV up to the promised end, or with Mamba, a state there."""
    if not (end := step.history.promised.get(name)):
        return False
    path = list(step.after.path(step.history.requests[name].text(step.serving)))
    if MAMBA in step.serving.tree.components:
        return not any(at == end and any(part == MAMBA for _, part in node.slots) for at, node in path)
    return max((at for at, _ in path), default=0) < end


def _lacks_room_for_drafts(step: Step, name: str) -> bool:
    """Slots are set aside for two steps. A window's pool holds at most what is above the request's floor."""
    request, scheduling = step.history.requests[name], step.serving.scheduling
    assert scheduling is not None
    needed = len(request.tokens) + 2 * (scheduling.drafts + 1) + step.serving.tree.page
    sizes = {part: len(it.pages) * it.page for (tier, part), it in step.after.pools.items() if tier == DEVICE}
    return needed > sizes[FULL] or needed - request.floor > sizes.get(SWA, needed)


def of_a_race(step: Step, race: Race) -> Iterator[str]:
    saving = (it.request for it in step.of(Checkpoint) if any(insert.state for insert in it.within(Insert)))
    own = (slot for name in saving if name in step.before.requests for slot in step.before.requests[name].states)
    if step.serving.tree.host_only_states and race.component == MAMBA and race.slot in own:
        yield "a checkpoint copies its state straight to the host"
    its = step.serving.scheduling
    if its and its.async_depth and its.stage == its.stages - 1 and not step.serving.tracks_states:
        prefilling = (
            it.request for it in step.of(Checkpoint) if not it.finished and it.request in step.before.requests
        )
        if any(race.slot in step.before.requests[name].states for name in prefilling):
            yield "the last stage of an asynchronous pipeline copies the live state of a request that goes on"
    if step.serving.role == "decode" and race.component == MAMBA and race.first.writes and race.second.writes:
        holders = (*step.before.requests.values(), *step.after.requests.values())
        if any(race.slot in view.states[:1] for view in holders):
            yield "a decode server loads a prefix's state into the slot that awaits the prompt's"


def _is_loading(step: Step, node: Prefix) -> bool:
    loads = step.history.loading.items()
    return any(leads_to(node, end) and len(node.units) > len(end.units) - tokens for end, tokens in loads)


def of_a_complaint(step: Step, complaint: str) -> Iterator[str]:
    """The Rust core lists nodes by numbers that nothing else shows, so they are only counted."""
    listed = len(re.findall(r"\d+", complaint.partition("[")[2]))
    if not step.serving.tree.write_back and 0 < listed <= sum(_is_loading(step, node) for node in step.after.nodes):
        yield "no more nodes than are being loaded back"


def of_a_lost_part(component: str, on_host: set[str]) -> Iterator[str]:
    """An SWA eviction took it from an inner node, and asked for no backup. The node had these on the host."""
    if on_host & {FULL, SWA} - {component}:
        yield "inner SWA dropped without a backup request"


def of_a_forgotten_page(step: Step, page: Prefix) -> Iterator[str]:
    texts = (step.text(name) for name in step.history.requests)
    same = (
        text for text in texts if (text.namespace[1], text.units[: len(page.units)]) == (page.namespace[1], page.units)
    )
    if len({text.namespace for text in same}) > 1:
        yield "same page under two extra keys"


def of_a_missing_state(step: Step, key: Prefix) -> Iterator[str]:
    for insert in step.of(Insert):
        if insert.key == key and insert.result.overlap == len(key.units) and not insert.result.state_existed:
            yield "state added to a cached node"


def of_a_wasted_fetch(step: Step, fetched: InsertHost) -> Iterator[str]:
    result, last = fetched.result, len(fetched.key.units) - 1
    was_on_host = all(last in cached_positions(it, fetched.key, (HOST,))[FULL] for it in (step.before, step.after))
    is_dropped = result.filled is None and result.already_cached == result.length > 0
    if step.serving.tree.write_back and is_dropped and not was_on_host:
        yield "fetched Full is already on the device"


def of_a_misplaced_prefetch(step: Step, prefetch: Prefetch) -> Iterator[str]:
    lookup = [it for it in step.of(Lookup) if it.request == prefetch.request][-1]
    for found in (match.result for match in lookup.within(Match)):
        on_host = cached_positions(step.before, found.best, (HOST,))[FULL]
        left_out = set(range(found.device_length, len(found.best.units))) - on_host
        if step.serving.tree.write_back and left_out and prefetch.start + len(left_out) == len(found.best.units):
            yield "the host hit leaves out Full KV that is on the device alone"


def of_a_gap_in_the_keys(anchors: set[tuple[int, int]], told: int, place: int, page: int) -> Iterator[str]:
    """`told` keys came before the query's own. `anchors` are the pages of each node that a prefetch continued."""
    if place >= told and any(start <= told and end - start == page - place for start, end in anchors):
        yield "the keys stop above the node that the query starts at"


def held_by_stuck_victims(step: Step, eviction: Eviction) -> Counter[str]:
    """The most that could not be freed because a victim stayed. A leaf that stays keeps its ancestors' Full KV."""
    stuck: Counter[str] = Counter()
    leaves = [call.node for call in eviction.within(DropSubtree) if not call.result.dropped]
    inner = [call.node for call in eviction.within(FinishInner) if not call.result.freed]
    for name in {*leaves, *inner}:
        node = step.before.nodes.get(name)
        stuck.update(dict.fromkeys(step.serving.tree.windows, node.length if node else len(name.units)))
        stuck.update({MAMBA: 1, FULL: len(name.units) if name in leaves else 0})
    return stuck


def of_an_exception(step: Step) -> Iterator[str]:
    """`step` holds the events up to the exception."""
    if evictions := step.of(Eviction):
        if evictions[-1].has_ended:
            yield from _of_a_shortfall(step, evictions[-1])
            if CHECKPOINTS in step.before.pools and not evictions[-1].evicted.get(MAMBA):
                yield "no int8 checkpoint slot is free or can be evicted"
        else:
            yield from _of_a_broken_eviction(step, evictions[-1])
    last = step.calls[-1] if step.calls else None
    if isinstance(last, Lookup) and last.request in step.history.in_sessions and not last.inner:
        yield "a streaming session's turn has just been looked up"
    for checkpoint, request, *_ in step.publications[-1:]:
        if checkpoint.request in step.history.in_sessions & step.history.cancelled and last is checkpoint:
            yield "an aborted turn of a streaming session is being checkpointed"
        if checkpoint.stop == request.prompt_length < request.shared:
            yield "thinking is stripped that the request has already published"
    before_its_unlock = step.calls[-2] if isinstance(last, Unlock) and len(step.calls) > 1 else last
    if isinstance(before_its_unlock, Releasing) and before_its_unlock.request in _published_thinking(step):
        yield "a retraction frees thinking that the request has already published"
    if isinstance(last, HeldBack) and step.serving.tree.state_grid:
        yield "a chunk with a state is held back from the tree"
    if _outgrows_a_rank(step):
        yield "a batch has more tokens than one rank's share of the pool"
    if _sorts_a_streaming_turn(step):
        yield "dfs-weight sorts a queue that holds a later turn of a streaming session"
    if isinstance(last, EvictHost) and last.component == MAMBA and last.fell_short and not last.host_room:
        yield "no host state is free or can be evicted"


def _outgrows_a_rank(step: Step) -> bool:
    share = step.serving.scheduling and step.serving.scheduling.share_of_the_pool
    requests = [step.history.requests[name] for plan in step.of(Planned)[-1:] for name in plan.prefilled]
    return bool(share and sum(len(it.tokens) - it.computed for it in requests) > share)


def _sorts_a_streaming_turn(step: Step) -> bool:
    scheduling, held = step.serving.scheduling, step.before.requests
    is_sorting = scheduling and scheduling.queue_policy == "dfs-weight" and step.has(Planning)
    waits = any(not step.history.requests[name].computed for name in step.history.in_sessions)
    return bool(is_sorting and waits and not step.has(Admission) and any(it.startswith("session ") for it in held))


def _of_a_shortfall(step: Step, eviction: Eviction) -> Iterator[str]:
    if not eviction.shortfall:
        return
    stuck, shortfall = held_by_stuck_victims(step, eviction), eviction.shortfall.items()
    if all(count <= eviction.evictable.get(name, 0) <= stuck[name] for name, count in shortfall):
        if any(not call.result.dropped for call in eviction.within(DropSubtree)):
            yield "short by what a victim that cannot be dropped holds"
        if any(not call.result.freed and _is_loading(step, call.node) for call in eviction.within(FinishInner)):
            yield "short by a state that stays above a load-back"
    # Admission locks the device hit before it counts. Such a load-back then locks the rest of the prefix.
    locked_late = sum(
        admission.hit - step.history.on_device[admission.request]
        for admission in step.of(Admission)
        if any(load.slots.keys() == {MAMBA} for load in admission.within(CommitLoad))
    )
    if all(count <= locked_late + stuck[name] for name, count in shortfall) and locked_late:
        yield "short by what the load-back of a state alone has locked"


def _of_a_broken_eviction(step: Step, eviction: Eviction) -> Iterator[str]:
    walk = next(reversed(eviction.within(StartEviction)), None)
    if not walk or walk.component not in step.serving.tree.windows:
        return
    for request in step.history.requests.values():
        node = step.before.nodes.get(request.key(step.serving, request.shared + step.serving.bigram))
        has_both = node and {(DEVICE, walk.component), (DEVICE, MAMBA)} <= node.slots.keys()
        if has_both and MAMBA in request.locked and walk.component not in request.locked:
            yield "a window is evicted beside a locked state"
