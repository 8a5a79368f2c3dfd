"""hits-kept: what a request left behind can be matched, and what is restorable is restored."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SHORT_SWA, SWA, Prefix, Settings

from .history import Step
from .observation import Call, Snapshot, describe, flatten
from .violation import Owed, Violation

CHECK = "hits-kept"
# After one of these, the snapshot taken before the step no longer shows what is cached.
CHANGES_CONTENT = frozenset(
    ("insert", "next_victim", "evict_host", "commit_backup", "commit_load", "insert_host", "fill_window", "reset")
)


def check(step: Step) -> Iterator[Violation]:
    yield from _lookups_use_the_request(step)
    yield from _matches_find_what_is_cached(step)
    yield from _finished_requests_stay_matchable(step)
    if not step.serving.tree.linked:
        yield from _host_hits_are_loaded(step)


def cached_positions(state: Snapshot, key: Prefix, tiers: Collection[str]) -> dict[str, set[int]]:
    """Per component, the positions of `key` that it holds. A state counts for its last position."""
    held: dict[str, set[int]] = {FULL: set(), SWA: set(), SHORT_SWA: set(), MAMBA: set()}
    start = 0
    for end, node in state.path(key):
        for tier, component in node.slots:
            if tier in tiers and component != MAMBA:
                held[component].update(range(start, end))
            elif tier in tiers and end == start + node.length:
                held[MAMBA].add(end - 1)
        start = end
    return held


def usable_length(held: dict[str, set[int]], settings: Settings, limit: int) -> int:
    """The longest prefix that a request could run on, worked out by position and not by node."""
    reach = next((position for position in range(limit) if position not in held[FULL]), limit)
    windows = settings.windows.items() if settings.gated else ()
    for end in range(reach // settings.page * settings.page, 0, -settings.page):
        has_state = not settings.state_grid or end - 1 in held[MAMBA]
        if has_state and all(held[name].issuperset(range(max(end - size, 0), end)) for name, size in windows):
            return end
    return 0


def _lookups_use_the_request(step: Step) -> Iterator[Violation]:
    for lookup, key in step.lookups:
        name = lookup.args["request"]
        match = next((call for call in lookup.inner if call.name == "match"), None)
        if match is None or match.args["key"] != key:
            used = describe(match.args["key"]) if match else "nothing"
            yield Violation(CHECK, "lookup key", f"request {name} should look up {describe(key)}, not {used}")
        elif lookup.result["on_device"] != match.result["device_length"] or (
            lookup.result["host_hit"] != match.result["host_hit"] and not step.serving.tree.linked
        ):
            yield Violation(CHECK, "lookup result", f"request {name} was not told the hit that the tree found")


def _matches_find_what_is_cached(step: Step) -> Iterator[Violation]:
    settings = step.serving.tree
    for call in step.calls:
        if call.name in CHANGES_CONTENT:
            return
        if call.name != "match":
            continue
        key = call.args["key"]
        held = cached_positions(step.before, key, (DEVICE, HOST))
        usable, hit = usable_length(held, settings, len(key.units)), len(call.result["best"].units)
        on_device, ready = cached_positions(step.before, key, (DEVICE,)), call.result["device_length"]
        if usable_length(on_device, replace(settings, state_grid=None), ready) < ready:
            yield Violation(
                CHECK, "device hit too long", f"{describe(key)} is said to have {ready} tokens on the device"
            )
        if hit != usable:
            field = "hit too short" if hit < usable else "hit too long"
            short_run = 0 < usable - hit < (settings.window or 0) and held[SWA].issuperset(range(hit, usable))
            facts = frozenset(["live SWA shorter than a window"] if short_run and hit - 1 not in held[SWA] else [])
            summary = f"{describe(key)} hits {hit} tokens, where {usable} are usable"
            yield Violation(CHECK, field, summary, facts=facts, owed=Owed(key, FULL, usable))


def _finished_requests_stay_matchable(step: Step) -> Iterator[Violation]:
    if not step.checkpoints:
        return
    # A later checkpoint in the batch may evict, so only the last is judged.
    last, settings = step.checkpoints[-1], step.serving.tree
    if not (last.call.args["finished"] and last.expected and last.windows_were_held):
        return
    key = max((published.key for published in last.expected), key=lambda prefix: len(prefix.units))
    usable = usable_length(cached_positions(step.after, key, (DEVICE, HOST)), settings, len(key.units))
    if usable < len(key.units):
        name = last.call.args["request"]
        summary = f"a follow-up to request {name} would hit {usable} of its {len(key.units)} tokens"
        yield Violation(CHECK, "finished request", summary, owed=Owed(key, FULL, len(key.units)))


def _host_hits_are_loaded(step: Step) -> Iterator[Violation]:
    found: dict[str, Call] = {}
    for call in step.named("lookup", "admission"):
        name = call.args["request"]
        if call.name == "lookup":
            found[name] = next((inner for inner in call.inner if inner.name == "match"), call)
        elif any(inner.name == "load_put_off" and not _may_put_off(step, call, inner) for inner in call.inner):
            yield Violation(
                CHECK, "load-back put off", f"request {name} is made to wait for its host hit without cause"
            )
        elif call.result["admitted"] and found[name].name == "match" and not step.serving.tree.buffer_only:
            match, hit = found[name].result, call.result["hit"]
            promised = len(match["best"].units)
            if hit != promised and not (hit == match["device_length"] and _load_may_be_refused(step, call)):
                summary = f"request {name} was promised {promised} tokens and admitted with {hit}"
                yield Violation(CHECK, "load-back", summary)


def _may_put_off(step: Step, admission: Call, put_off: Call) -> bool:
    """Only a request whose state must come from the host cannot go on without its load."""
    return step.serving.tree.host_only_states and (put_off.args["is_shared"] or _load_may_be_refused(step, admission))


def _load_may_be_refused(step: Step, admission: Call) -> bool:
    for call in flatten(admission.inner):
        if call.name == "plan_load" and call.result["sources"].keys() <= {FULL}:
            if len(call.result["sources"].get(FULL, ())) < step.serving.load_back_threshold:
                return True
        elif call.name == "eviction" and fell_short(call):
            return True
    return False


def fell_short(eviction: Call) -> bool:
    return any(eviction.result["evicted"].get(name, 0) < count for name, count in eviction.args["asked"].items())
