"""linker: what the tree asks to offload is stored, and what the external store holds is offered or fetched."""

from collections.abc import Iterator

from radixspec.invariants import activities as on
from radixspec.invariants.history import Step
from radixspec.invariants.observation import describe
from radixspec.invariants.positions import leads_to, restorable, stored_positions
from radixspec.invariants.violation import LABELS, Violation, contract
from radixspec.models.events import Insert, Match, PlanOffload, StartOffload
from radixspec.models.state import Prefix

CHECK = "linker"
RULE = "linker: a stored prefix is restored"


class LinkedStore:
    def __init__(self, mode: str | None, prefetch_policy: str) -> None:
        self.mode, self.policy = mode, prefetch_policy
        self.offloads: list[PlanOffload] = []
        self.fetching: dict[str, Prefix] = {}  # by request: the prefix that its prefetch must put in the tree
        self.late: set[str] = set()  # those of them whose deadline has passed

    def check(self, step: Step) -> Iterator[Violation]:
        yield from self._offloads_are_stored(step)
        yield from _offers_are_whole(step) if self.mode == "layer_wise" else self._prefetches_restore(step)

    def _offloads_are_stored(self, step: Step) -> Iterator[Violation]:
        settings, started = step.serving.tree, {call.node for call in step.of(StartOffload)}
        for key in (key for insert in step.of(Insert) for key in insert.result.backups if key not in started):
            yield contract(CHECK, "not offloaded", f"the tree asked to offload {describe(key)}, in vain")
        self.offloads += step.of(PlanOffload)
        for failure in step.of(on.StorageFailure):
            page = step.page_of(failure.stamps) if failure.access == "write" else None
            self.offloads = [plan for plan in self.offloads if plan.node != page]
        if step.has(on.PageLost):
            self._forget_what_is_stored(step)
        if "storage items" in step.after.pending:
            return
        offloads, self.offloads = self.offloads, []
        for plan in offloads:
            stored, end = stored_positions(step.after.stored.values(), plan.node, settings.page), len(plan.node.units)
            for component in plan.result.sources.keys() & settings.stored_components:
                if missing := set(range(end - len(plan.result.sources[component]), end)) - stored[component]:
                    summary = (
                        f"{LABELS[component]} at position {min(missing)} of {describe(plan.node)} was never stored"
                    )
                    yield contract(CHECK, f"{LABELS[component]} not stored", summary)

    def _forget_what_is_stored(self, step: Step) -> None:
        """An offload that had landed is not to blame for a page that is lost afterwards."""
        gone = [page for name, page in step.before.stored.items() if name not in step.after.stored]
        page = step.serving.tree.page
        self.offloads = [it for it in self.offloads if not any(stored_positions(gone, it.node, page).values())]

    def _prefetches_restore(self, step: Step) -> Iterator[Violation]:
        if step.operation == "wait" and self.policy == "timeout":
            self.late.update(self.fetching)
        for call in step.calls:
            match call:
                case on.LinkedPrefetch(was_fetching=False):
                    yield from self._promise(step, call)
                case Insert():
                    self._settle(step, [name for name, key in self.fetching.items() if leads_to(key, call.key)], True)
                case on.PrefetchProgress(done=True) if self.policy == "best_effort":
                    self.fetching.pop(call.request, None)  # a request that does not wait is owed nothing
                case on.PrefetchProgress(done=True) if call.request in self.fetching:
                    key, is_in_time = self.fetching[call.request], call.request not in self.late
                    self._settle(step, [call.request], is_in_time)
                    if is_in_time:
                        summary = f"request {call.request} goes on without {describe(key)}, which is stored"
                        yield contract(CHECK, "not restored", summary)
                case on.PrefetchProgress(done=False):
                    if not ("prefetches" in step.before.pending or step.has(on.LinkedPrefetch)):
                        summary = f"request {call.request} waits for a prefetch although none is under way"
                        yield contract(CHECK, "needless wait", summary)
                case on.Abort():
                    self.fetching.pop(call.request, None)
                case on.StorageFailure(access="read"):
                    page = step.page_of(call.stamps)
                    self._settle(
                        step, [it for it in self.fetching if page is None or leads_to(page, step.text(it))], False
                    )
                case on.PageLost():
                    lost = [
                        it for it, key in self.fetching.items() if restorable(step, step.after, key, 0) < len(key.units)
                    ]
                    self._settle(step, lost, False)
                case on.Eviction() if call.shortfall and step.operation != "evict":
                    self._settle(step, list(self.fetching), False)  # it does not show whose slots were refused

    def _settle(self, step: Step, names: list[str], is_judged: bool) -> None:
        for name in names:
            del self.fetching[name]
            step.history.tally.count(RULE, is_judged)

    def _promise(self, step: Step, prefetch: on.LinkedPrefetch) -> Iterator[Violation]:
        if not (matches := prefetch.within(Match)):
            yield contract(CHECK, "no prefetch", f"request {prefetch.request} joins the queue without being looked up")
            return
        key, start = matches[0].key, matches[0].result.device_length
        if (owed := restorable(step, step.after, key, start)) > start:
            self.fetching[prefetch.request] = key.cut(owed)
            self.late.discard(prefetch.request)


def _offers_are_whole(step: Step) -> Iterator[Violation]:
    for lookup, key in step.lookups:
        offered, owed = lookup.on_device + lookup.host_hit, restorable(step, step.after, key, lookup.on_device)
        if offered != owed:
            summary = f"request {lookup.request} is offered {offered} tokens of {describe(key)}; {owed} can be restored"
            yield contract(CHECK, "offer", summary)
