"""hits-kept: a match finds all that is usable and no more, and what a request left behind can be matched."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from radixspec.invariants import causes
from radixspec.invariants.activities import Checkpoint
from radixspec.invariants.history import Step
from radixspec.invariants.observation import describe
from radixspec.invariants.positions import cached_positions, leads_to, usable_length
from radixspec.invariants.violation import Violation, contract
from radixspec.models import events as on
from radixspec.models.events import Match
from radixspec.models.state import DEVICE, HOST, Prefix

CHECK = "hits-kept"
# After one of these, the snapshot taken before the step no longer shows what is cached.
_CHANGES_CONTENT = (
    on.Insert, on.NextVictim, on.EvictHost, on.CommitBackup, on.CommitLoad, on.InsertHost, on.FillWindow, on.Reset,
)  # fmt: skip


def check(step: Step) -> Iterator[Violation]:
    yield from _lookups_use_the_request(step)
    is_current = True
    for call in step.calls if step.has(Match) else ():
        is_current = is_current and not isinstance(call, _CHANGES_CONTENT)
        if isinstance(call, Match):
            step.history.tally.count("hits-kept: a match finds what is cached", is_current)
            yield from _finds_what_is_cached(step, call) if is_current else ()
    yield from _finished_requests_stay_matchable(step)


def _lookups_use_the_request(step: Step) -> Iterator[Violation]:
    for lookup, key in step.lookups:
        name = lookup.request
        for match in lookup.within(Match)[:1]:
            if not leads_to(match.key, key):
                summary = f"request {name} should look up {describe(key)}, not {describe(match.key)}"
                yield contract(CHECK, "lookup key", summary)
            elif lookup.on_device != match.result.device_length or (
                lookup.host_hit != match.result.host_hit and not step.serving.tree.linked
            ):
                yield contract(CHECK, "lookup result", f"request {name} was not told the hit that the tree found")


def _finds_what_is_cached(step: Step, match: Match) -> Iterator[Violation]:
    settings, key = step.serving.tree, match.key
    usable = usable_length(cached_positions(step.before, key, (DEVICE, HOST)), settings, len(key.units))
    hit, ready = len(match.result.best.units), match.result.device_length
    if usable_length(cached_positions(step.before, key, (DEVICE,)), replace(settings, state_grid=None), ready) < ready:
        yield contract(CHECK, "device hit too long", f"{describe(key)} is said to have {ready} tokens on the device")
    if hit != usable:
        field = "hit too short" if hit < usable else "hit too long"
        summary = f"{describe(key)} hits {hit} tokens, where {usable} are usable"
        yield contract(CHECK, field, summary, facts=causes.of_a_short_hit(step, key, hit))


def _finished_requests_stay_matchable(step: Step) -> Iterator[Violation]:
    # A later checkpoint in the batch may evict, so only the last is judged.
    for checkpoint, request, _, made in step.publications[-1:]:
        settings, name = step.serving.tree, checkpoint.request
        locked = [lock.components for lock in step.before.locks if lock.holder == f"request {name}"]
        windows_were_held = all(held.issuperset(settings.windows) for held in [request.locked, *locked])
        if not (checkpoint.finished and made and windows_were_held):
            continue
        key = max((published.key for published in made), key=lambda prefix: len(prefix.units))
        if settings.state_grid and len(key.units) == request.shared:
            continue  # it only touches what it published before, whose state it may have given up
        if step.serving.role == "decode" and any(
            _takes_from(victim, key) for victim in _victims_after(step, checkpoint)
        ):
            continue
        usable = usable_length(cached_positions(step.after, key, (DEVICE, HOST)), settings, len(key.units))
        if usable < len(key.units):
            summary = f"a follow-up to request {name} would hit {usable} of its {len(key.units)} tokens"
            yield contract(CHECK, "finished request", summary)


def _victims_after(step: Step, checkpoint: Checkpoint) -> Iterator[on.NextVictim]:
    """A decode server ends some requests before it makes room for the others."""
    later = dropwhile(lambda call: call is not checkpoint, step.calls)
    own = set(map(id, checkpoint.within(on.NextVictim)))
    return (call for call in later if isinstance(call, on.NextVictim) and id(call) not in own)


def _takes_from(victim: on.NextVictim, key: Prefix) -> bool:
    """An inner victim has no name."""
    return leads_to(victim.result.leaf, key) if victim.result.leaf else bool(victim.result.freed)
