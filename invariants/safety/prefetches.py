"""storage: what is stored gets restored, and a request waits for its prefetch as long as the prefetch policy says."""

from collections import Counter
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
    may_be_queried: bool = False  # so a page that is lost now goes unnoticed until the read
    is_staged: bool = False  # it has its host slots
    has_ended: bool = False
    facts: tuple[str, ...] = ()

    def is_cached_in(self, state: Snapshot, step: Step) -> bool:
        held, length = cached_positions(state, self.key, (DEVICE, HOST)), len(self.key.units)
        return usable_length(held, step.serving.tree, length) == length


class Prefetches:
    def __init__(self, prefetch_policy: str) -> None:
        self.policy = prefetch_policy
        self.owed: dict[str, Owed] = {}
        self.attempts: Counter[str] = Counter()
        self.deadlines = Deadlines()

    def check(self, step: Step) -> Iterator[Violation]:
        yield from self._waits(step)
        self.deadlines.follow(step)
        for call in step.calls:
            if isinstance(call, on.Prefetch):
                self.attempts[call.request] += 1
                self._promise(step, call)
            elif self.owed:
                yield from self._follow(step, call)
        for name, owed in list(self.owed.items()):
            if not step.serving.tree.buffer_only and owed.is_cached_in(step.after, step):
                self._settle(step, name, is_judged=True)  # hits-kept judges the rest
            elif step.operation == "settle" and "prefetches" not in step.after.pending:
                owed.has_ended = True
            else:
                self._lower(step, name, self._still_owed(step, owed))

    def _settle(self, step: Step, name: str, is_judged: bool) -> None:
        del self.owed[name]
        step.history.tally.count(RULE, is_judged)

    def _lower(self, step: Step, name: str, length: int) -> None:
        self.owed[name].key = self.owed[name].key.cut(length)
        if length <= self.owed[name].start:
            self._settle(step, name, is_judged=False)

    def _promise(self, step: Step, prefetch: on.Prefetch) -> None:
        key, start = step.history.keys[prefetch.request], prefetch.start
        # A retry reads as far as an earlier query found, without asking again, and gets all of it or nothing.
        if is_trusting := start < (prefetch.trusted_end or 0) <= len(key.units):
            key = key.cut(prefetch.trusted_end or 0)
        length = restorable(step, step.before, key, start)
        pool = step.after.pools[HOST, FULL]
        can_be_staged = not step.serving.tree.buffer_only or length - start <= len(pool.pages) * pool.page
        # SGLang says itself whether it holds prefetches back. That is believed only while there are others.
        has_others = bool(step.before.pending) or prefetch is not step.of(on.Prefetch)[0]
        is_whole = length == len(key.units) or not is_trusting
        least = step.serving.scheduling.least_prefetched if step.serving.scheduling else 1
        if length - start >= least and is_whole and can_be_staged and not (prefetch.throttled and has_others):
            facts = tuple(causes.of_a_misplaced_prefetch(step, prefetch))
            self.owed.setdefault(prefetch.request, Owed(key.cut(length), start, is_trusting, facts=facts))

    def _follow(self, step: Step, call: object) -> Iterator[Violation]:
        match call:
            case on.Lookup() if call.request in self.owed and not step.serving.tree.buffer_only:
                if any(leads_to(self.owed[call.request].key, match.result.best) for match in call.within(Match)):
                    self._settle(step, call.request, is_judged=True)
            case on.Lookup() if call.request in self.owed and call.on_device >= len(self.owed[call.request].key.units):
                self.owed[call.request].facts += (
                    "another request brought the prefix to the device, and it left again",
                )
            case on.PrefetchProgress(done=True, was_fetching=True) if call.request in self.owed:
                if self.policy == "best_effort":
                    del self.owed[call.request]  # a request that does not wait is owed nothing
                elif self.policy == "timeout" and call.request in self.deadlines.may_be_late:
                    self._settle(step, call.request, is_judged=False)
            case on.Admission(admitted=True) if call.request in self.owed:
                yield from self._collect(step, call, self.owed[call.request])
            case on.PrefetchDropped(is_retried=True) if call.request in self.owed:
                most = step.serving.scheduling.most_retries if step.serving.scheduling else None
                if most is not None and self.attempts[call.request] > most:
                    self._settle(step, call.request, is_judged=False)
            case on.Abort():
                self.owed.pop(call.request, None)
            case on.StorageFailure(access="read"):
                reading = [name for name, owed in self.owed.items() if owed.is_staged]
                self._lose_page(step, step.page_of(call.stamps), reading)
            case on.StorageWork(worker="query"):
                for owed in self.owed.values():
                    owed.may_be_queried = True
            case on.PageLost():
                for name, owed in [(name, owed) for name, owed in self.owed.items() if not owed.may_be_queried]:
                    self._lower(step, name, restorable(step, step.after, owed.key, owed.start))
                for file in step.before.stored.keys() - step.after.stored.keys():
                    queried = [name for name, owed in self.owed.items() if owed.may_be_queried]
                    self._lose_page(step, step.page_of(step.before.stored[file].stamps), queried)
            case on.Poll() if any(eviction.fell_short for eviction in call.within(EvictHost)):
                # The host had no room for all of them.
                ends = {staged.request: staged.end for staged in call.within(on.StagePrefetch)}
                for name in [name for name, owed in self.owed.items() if not owed.is_staged]:
                    self._lower(step, name, ends.get(name, 0))
            case on.StagePrefetch() if call.request in self.owed:
                self.owed[call.request].is_staged = True
            case InsertHost():
                for name in [name for name, owed in self.owed.items() if leads_to(owed.key, call.key)]:
                    self.owed[name].facts += tuple(causes.of_a_wasted_fetch(step, call))
                    if _is_evicted_at_once(step, call):
                        self._settle(step, name, is_judged=False)

    def _lose_page(self, step: Step, page: Prefix | None, requests: list[str]) -> None:
        """Full KV alone is of use up to the page before. With a window or a state, a read is all or nothing."""
        settings = step.serving.tree
        for name in requests:
            owed = self.owed[name]
            is_read = page is None or (len(page.units) > owed.start and leads_to(page, step.history.keys[name]))
            if is_read and not owed.has_ended:
                is_divisible = len(settings.components) == 1
                self._lower(step, name, len(page.units) - settings.page if page and is_divisible else 0)

    def _collect(self, step: Step, admission: on.Admission, owed: Owed) -> Iterator[Violation]:
        name, length = admission.request, len(owed.key.units)
        if admission.hit >= length:
            self._settle(step, name, is_judged=True)
        elif any(it.shortfall for it in admission.within(on.Eviction)) or self._still_owed(step, owed) < length:
            self._settle(step, name, is_judged=False)
        else:
            self._settle(step, name, is_judged=True)
            summary = f"request {name} hits {admission.hit} tokens of {describe(owed.key)}; {length} are stored"
            yield contract(CHECK, "not restored", summary, facts=owed.facts)

    def _still_owed(self, step: Step, owed: Owed) -> int:
        """The tree may lose a part of this very prefix. Only buffer_only then reads it again, if storage has it."""
        if step.before.nodes != step.after.nodes:
            before, after = (cached_positions(it, owed.key, (DEVICE, HOST)) for it in (step.before, step.after))
            if any(before[component] - after[component] for component in before):
                start = usable_length(after, step.serving.tree, len(owed.key.units))
                return restorable(step, step.after, owed.key, start) if step.serving.tree.buffer_only else 0
        return len(owed.key.units)

    def _waits(self, step: Step) -> Iterator[Violation]:
        is_fetching = "prefetches" in step.before.pending or step.has(on.Prefetch)
        renewed = {call.request for call in step.of(on.Prefetch)}
        for call in step.of(on.PrefetchProgress):
            name, is_timed = call.request, self.policy == "timeout"
            may_stop = self.policy == "best_effort" or (is_timed and name in self.deadlines.may_be_late)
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
