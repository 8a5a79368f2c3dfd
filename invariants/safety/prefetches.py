"""storage: what is stored gets restored, and a request waits for its prefetch as long as the prefetch policy says."""

from collections.abc import Iterator
from dataclasses import dataclass

from radixspec.invariants import activities as on
from radixspec.invariants import causes
from radixspec.invariants.deadlines import Deadlines
from radixspec.invariants.history import Step
from radixspec.invariants.observation import Snapshot, describe
from radixspec.invariants.positions import (
    cached_positions,
    leads_to,
    restorable,
    stored_positions,
    usable_length,
)
from radixspec.invariants.violation import Violation, contract
from radixspec.models.events import EvictHost, InsertHost, Match
from radixspec.models.state import DEVICE, FULL, HOST, Prefix

CHECK = "storage"
RULE = "storage: a stored prefix is restored"


@dataclass
class Owed:
    """A prefix that storage holds, and that a waiting request is therefore to hit."""

    key: Prefix
    start: int  # what the tree had of it
    has_ended: bool = False
    facts: tuple[str, ...] = ()

    def is_cached_in(self, state: Snapshot, step: Step) -> bool:
        held, length = cached_positions(state, self.key, (DEVICE, HOST)), len(self.key.units)
        return usable_length(held, step.serving.tree, length) == length


class Prefetches:
    def __init__(self, prefetch_policy: str) -> None:
        self.policy = prefetch_policy
        self.owed: dict[str, Owed] = {}
        self.deadlines = Deadlines()

    def check(self, step: Step) -> Iterator[Violation]:
        yield from self._waits(step)
        self.deadlines.follow(step)
        for call in step.calls:
            if isinstance(call, on.Prefetch):
                self._promise(step, call)
            elif self.owed:
                yield from self._follow(step, call)
        for name, owed in list(self.owed.items()):
            if not step.serving.tree.buffer_only and owed.is_cached_in(step.after, step):
                self._settle(step, name, is_judged=True)  # hits-kept judges the rest
            elif self._is_defeated(step, name, owed):
                self._settle(step, name, is_judged=False)
            elif step.operation == "settle" and "prefetches" not in step.after.pending:
                owed.has_ended = True

    def _settle(self, step: Step, name: str, is_judged: bool) -> None:
        del self.owed[name]
        step.history.tally.count(RULE, is_judged)

    def _promise(self, step: Step, prefetch: on.Prefetch) -> None:
        key, start = step.history.keys[prefetch.request], prefetch.start
        # A retry reads as far as an earlier query found, without asking again, and gets all of it or nothing.
        if is_trusting := start < (prefetch.trusted_end or 0) <= len(key.units):
            key = key.cut(prefetch.trusted_end or 0)
        length = restorable(step, step.before, key, start)
        pool = step.after.pools[HOST, FULL]
        can_be_staged = not step.serving.tree.buffer_only or length - start <= len(pool.pages) * pool.page
        if length > start and not (is_trusting and length < len(key.units)) and prefetch.request not in self.owed:
            self.owed[prefetch.request] = Owed(key.cut(length), start)
            if prefetch.throttled or not can_be_staged:
                self._settle(step, prefetch.request, is_judged=False)

    def _follow(self, step: Step, call: object) -> Iterator[Violation]:
        match call:
            case on.Lookup() if call.request in self.owed and not step.serving.tree.buffer_only:
                if any(leads_to(self.owed[call.request].key, match.result.best) for match in call.within(Match)):
                    self._settle(step, call.request, is_judged=True)
            case on.Admission(admitted=True) if call.request in self.owed:
                yield from self._collect(step, call, self.owed[call.request])
            case on.Abort():
                self.owed.pop(call.request, None)
            case on.StorageFailure(access="read"):
                # All that one read was to bring is lost, also for a request that counts on only the head of it.
                page = step.page_of(call.stamps)
                for name in list(self.owed):
                    if page is None or leads_to(page, step.history.keys[name]):
                        self._settle(step, name, is_judged=False)
            case on.Poll():
                self._excuse_what_found_no_room(step, call)
            case InsertHost():
                for name, owed in list(self.owed.items()):
                    if leads_to(owed.key, call.key) and _is_evicted_at_once(step, call):
                        self._settle(step, name, is_judged=False)
                    elif leads_to(owed.key, call.key):
                        owed.facts = tuple(causes.of_a_wasted_fetch(step, call))

    def _collect(self, step: Step, admission: on.Admission, owed: Owed) -> Iterator[Violation]:
        name, length = admission.request, len(owed.key.units)
        is_restored = admission.hit >= length
        has_waited = owed.has_ended or self.policy != "best_effort"
        lacked_room = any(eviction.shortfall for eviction in admission.within(on.Eviction))
        is_judged = is_restored or (has_waited and not lacked_room and not self._is_defeated(step, name, owed))
        self._settle(step, name, is_judged)
        if is_judged and not is_restored:
            summary = f"request {name} hits {admission.hit} tokens of {describe(owed.key)}; {length} are stored"
            yield contract(CHECK, "not restored", summary, facts=owed.facts)

    def _is_defeated(self, step: Step, name: str, owed: Owed) -> bool:
        """Its deadline passed, or storage or the tree lost a part of this very prefix."""
        if self.policy == "timeout" and step.operation == "wait" and not owed.has_ended:
            return True
        key = step.history.keys[name]  # a read fails as a whole if a page beyond what is owed goes missing
        if step.has(on.PageLost):
            gone = [page for file, page in step.before.stored.items() if file not in step.after.stored]
            return any(stored_positions(gone, key, step.serving.tree.page).values())
        if step.before.nodes == step.after.nodes:
            return False
        before, after = (cached_positions(it, owed.key, (DEVICE, HOST)) for it in (step.before, step.after))
        return any(before[component] - after[component] for component in before)

    def _excuse_what_found_no_room(self, step: Step, poll: on.Poll) -> None:
        if any(call.fell_short for call in poll.within(EvictHost)):
            staged = {call.request: call.end for call in poll.within(on.StagePrefetch)}
            for name, owed in list(self.owed.items()):
                if staged.get(name, 0) < len(owed.key.units):
                    self._settle(step, name, is_judged=False)

    def _waits(self, step: Step) -> Iterator[Violation]:
        is_fetching = "prefetches" in step.before.pending or step.has(on.Prefetch)
        renewed = {call.request for call in step.of(on.Prefetch)}
        for call in step.of(on.PrefetchProgress):
            name, is_timed = call.request, self.policy == "timeout"
            may_stop = self.policy == "best_effort" or (is_timed and self.deadlines.clock_has_moved)
            if call.done and (call.is_fetching or (call.was_fetching and not may_stop)):
                yield contract("staging", "wait cut short", f"request {name} goes on while its prefetch is under way")
            reasons = {
                "under best_effort": self.policy == "best_effort",
                "past its deadline": is_timed and self.deadlines.is_overdue(name) and name not in renewed,
                "although none is under way": not is_fetching,
            }
            for reason in (reason for reason, holds in reasons.items() if holds and not call.done):
                yield contract(CHECK, "needless wait", f"request {name} waits for a prefetch {reason}")
        for stranded in step.of(on.PrefetchStranded):
            yield contract(
                "staging", "stranded", f"the prefetch of request {stranded.request} is open, and in no queue"
            )


def _is_evicted_at_once(step: Step, fetched: InsertHost) -> bool:
    """Another prefetch of the same step may take its room before the state is read."""
    return any(
        call.result.freed_on_host for call in step.calls[step.calls.index(fetched) :] if isinstance(call, EvictHost)
    )
