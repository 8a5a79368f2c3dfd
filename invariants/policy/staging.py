"""staging: prefetches and staged writes take the host room that they need, no more, and as soon as it is there."""

from collections.abc import Iterator

from radixspec.invariants import activities as on
from radixspec.invariants.deadlines import Deadlines
from radixspec.invariants.doubts import Reads, share_a_path
from radixspec.invariants.history import Step
from radixspec.invariants.observation import describe
from radixspec.invariants.positions import after_a_hit, cached_positions, full_reach, stored_positions, usable_length
from radixspec.invariants.violation import LABELS, Violation, policy
from radixspec.models.events import EvictHost, Reset
from radixspec.models.state import DEVICE, FULL, HOST, Prefix
from radixspec.models.tiers import staging

CHECK = "staging"
WINDOW_GAP = "stored Full without a window"


class Staging:
    def __init__(self, prefetch_policy: str) -> None:
        self.is_timed, self.deadlines = prefetch_policy == "timeout", Deadlines()
        self.starts: dict[str, int] = {}  # by request: where its staged tokens begin
        self.parked: set[str] = set()  # the requests whose hits have waited for room
        self.reads = Reads()
        self.disturbed: set[Prefix | None] = set()  # the pages of which SGLang may not know whether they are stored
        self.written: set[str] = set()
        self.queried: set[Prefix] = set()  # since the first write
        self.stored_full: dict[str, int] = {}  # by request: how far storage had its Full KV when its prefetch began
        self.answered: set[str] = set()  # those of them whose prefetch has ended

    def check(self, step: Step) -> Iterator[Violation]:
        self.disturbed.update(self.reads.broken_off(step), _failed_or_lost(step))
        if step.has(Reset):
            self.written.clear()
        for call in step.calls:
            match call:
                case on.Admission() if call.fetches_again:
                    if step.history.on_device[call.request] >= self.starts[call.request]:
                        summary = f"request {call.request} fetches again what it has staged and can use"
                        yield policy(CHECK, "needless refetch", summary)
                case on.StagePrefetch():
                    self.starts[call.request] = call.start
                    yield from self._stages_what_is_missing(step, call)
                case on.PrefetchDropped() if not (
                    call.is_retried or (self.is_timed and call.request in self.deadlines.may_be_late)
                ):
                    yield from _is_not_worth_a_retry(step, call)
                case on.Prefetch() if self.written:
                    self.queried.add(step.history.keys[call.request])
                case on.PrefetchParked():
                    self.parked.add(call.request)
                case on.Poll() if not call.within(on.StagePrefetch):
                    yield from _hits_wait_for_a_reason(step, call)
                case on.LoadStaged(deferred=True):
                    yield from _is_deferred_for_room(call)
                case on.StagedWrite():
                    yield from _keeps_its_budget(step, call)
                case on.WriteToStorage() if step.serving.tree.buffer_only and call.hashes:
                    yield from self._is_wanted(step, call.hashes)
        self.deadlines.follow(step)
        if step.serving.tree.buffer_only and step.serving.tree.window and not step.serving.tree.state_grid:
            yield from self._window_gaps_are_mended(step)

    def _stages_what_is_missing(self, step: Step, staged: on.StagePrefetch) -> Iterator[Violation]:
        settings, (first, last) = step.serving.tree, staged.found
        if self.is_timed and self.deadlines.is_overdue(staged.request) and not step.has(on.Prefetch):
            yield policy("storage", "late prefetch", f"request {staged.request} starts to read past its deadline")
        for component, size in staged.slots.items():
            needed = staging.fetch_size(
                settings, component, staged.end - (staged.start if component == FULL else first)
            )
            if size != needed:
                summary = f"a prefetch takes {size} host {LABELS[component]} slots and needs {needed}"
                yield policy(CHECK, "prefetch size", summary)
        if staged.end != last and (settings.buffer_only or not step.has(EvictHost)):
            yield policy(CHECK, "partial prefetch", f"storage has {last} tokens, and {staged.end} are fetched")
        # Only the poll of a settle or a poll leaves the device as the snapshot shows it.
        if settings.buffer_only and step.operation in ("poll", "settle"):
            yield from self._continues_the_device(step, staged)

    def _continues_the_device(self, step: Step, staged: on.StagePrefetch) -> Iterator[Violation]:
        settings, key = step.serving.tree, step.history.keys[staged.request].cut(staged.end)
        held = cached_positions(step.after, key, (DEVICE,))
        # A hit that has waited, and has no Full KV left to read, is not compared with the device again.
        is_compared = staged.request not in self.parked or staged.start < staged.end
        if is_compared and usable_length(held, settings, staged.end) == staged.end:
            yield policy(CHECK, "needless prefetch", f"{describe(key)} is fetched although the device has it")
        elif staged.start != (on_device := len(held[FULL]) // settings.page * settings.page):
            summary = f"the device has {on_device} tokens of {describe(key)}, and a prefetch reads from {staged.start}"
            yield policy(CHECK, "prefetch start", summary)
        cap = staging.pin_cap(len(step.after.pools[DEVICE, FULL].pages) * settings.page)
        # A pin takes the whole node that the key ends in.
        start, anchor = 0, 0
        for end, node in step.before.path(key):
            start, anchor = end, start + node.length if end - start >= settings.page else anchor
        if staged.all_pinned > cap or (not staged.pinned and 0 < anchor <= cap):
            summary = f"a prefetch pins {staged.pinned} of its {anchor} tokens; {staged.all_pinned} are pinned"
            yield policy(CHECK, "pin", f"{summary}, and the cap is {cap}")

    def _forgotten_drafts(self, step: Step, key: Prefix | None) -> Iterator[str]:
        its, is_hybrid = step.serving.scheduling, len(step.serving.tree.components) > 1
        if its and its.drafts and is_hybrid and key and any(share_a_path(it, key) for it in self.queried):
            yield "with drafts, a query has met stored Full KV that needs a state or a window"

    def _is_wanted(self, step: Step, hashes: list[str]) -> Iterator[Violation]:
        stored, page = step.after.stored, step.serving.tree.page
        first = (it for name, it in stored.items() if name.startswith(hashes[0]) and it.component == FULL)
        key = step.page_of(stamp for it in first for stamp in it.stamps)
        is_judged = not any(key is None or share_a_path(it, key) for it in self.disturbed)
        step.history.tally.count("staging: a write is needed", is_judged)
        if is_judged:
            if self.written.issuperset(hashes):
                summary = f"{len(hashes)} Full pages are stored a second time"
                yield policy(CHECK, "needless write", summary, facts=self._forgotten_drafts(step, key))
            elif key and full_reach(stored_positions(stored.values(), key, page), len(key.units)) < len(key.units):
                yield policy(CHECK, "write below a gap", f"{describe(key)} is stored without a page before its last")
        self.written.update(hashes)

    def _window_gaps_are_mended(self, step: Step) -> Iterator[Violation]:
        """A request stops where stored Full KV lacks a window, so that the next one finds it."""
        for prefetch in step.of(on.Prefetch):
            key = step.history.keys[prefetch.request]
            stored = stored_positions(step.before.stored.values(), key, step.serving.tree.page)
            reach = full_reach(after_a_hit(stored, prefetch.start), len(key.units))
            if not (prefetch.throttled or prefetch.trusted_end) and reach > prefetch.start:
                self.stored_full.setdefault(prefetch.request, reach)
        for admission in step.of(on.Admission):
            end = self.stored_full.pop(admission.request, 0)
            if admission.admitted and admission.request in self.answered and end > admission.hit:
                step.marks.add(WINDOW_GAP)
                if admission.storage_branch is None:
                    summary = f"storage has Full KV without a window up to {end}, and the request will not store one"
                    yield policy("storage", "window gap", summary)
        if step.has(on.StorageFailure, on.PageLost, on.Eviction, Reset) or step.operation == "wait":
            self.stored_full.clear()
        if step.operation == "settle" and "prefetches" not in step.after.pending:
            self.answered.update(self.stored_full)
        self.answered &= self.stored_full.keys()


def _failed_or_lost(step: Step) -> Iterator[Prefix | None]:
    yield from (step.page_of(failure.stamps) for failure in step.of(on.StorageFailure))
    if step.has(on.PageLost):
        # A ring's page is several files, and the loss of one does not show.
        lost = [step.page_of(it.stamps) for name, it in step.before.stored.items() if name not in step.after.stored]
        yield from lost if step.serving.tree.gated else [None]


def _is_not_worth_a_retry(step: Step, dropped: on.PrefetchDropped) -> Iterator[Violation]:
    settings, pool = step.serving.tree, step.after.pools[HOST, FULL]
    held = cached_positions(step.after, step.history.keys[dropped.request].cut(dropped.end), (DEVICE,))
    is_covered = usable_length(held, settings, dropped.end) == dropped.end
    if not (settings.buffer_only and (is_covered or dropped.end - len(held[FULL]) > len(pool.pages) * pool.page)):
        summary = f"the prefetch of request {dropped.request} was dropped, and will not be tried again"
        yield policy(CHECK, "no retry", summary)


def _hits_wait_for_a_reason(step: Step, poll: on.Poll) -> Iterator[Violation]:
    settings = step.serving.tree
    for hit in poll.within(on.PrefetchParked):
        tokens = hit.found[1] - hit.found[0] if hit.found else 0
        fits = all(staging.fetch_size(settings, name, tokens) <= free for name, free in hit.free.items())
        if hit.found and fits and not hit.is_busy:
            yield policy(CHECK, "prefetch waits", f"the prefetch of request {hit.request} waits although there is room")
    # Full KV alone is of use up to any page, so a hit that is too large for the host is fetched in part.
    first = poll.inner[0] if settings.components == (FULL,) and poll.within(on.PrefetchDropped) else None
    if isinstance(first, EvictHost) and (room := first.host_room + first.result.counted.get(FULL, 0)) >= settings.page:
        yield policy(CHECK, "no partial prefetch", f"a prefetch is dropped although {room} host slots are free")


def _is_deferred_for_room(load: on.LoadStaged) -> Iterator[Violation]:
    if not (load.within(on.QueueLoad) or any(eviction.shortfall for eviction in load.within(on.Eviction))):
        yield policy(CHECK, "load deferred", "a staged prefetch is put off although the device has room")
    elif not load.is_kept:
        yield policy(CHECK, "staged prefetch lost", "a staged prefetch is dropped as soon as the device lacks room")


def _keeps_its_budget(step: Step, write: on.StagedWrite) -> Iterator[Violation]:
    pool = write.pool
    if write.started != staging.write_may_start(step.serving.tree, pool, write.size):
        verb = "starts" if write.started else "waits"
        summary = f"a write of {write.size} {LABELS[pool.component]} slots {verb} with {pool.free} of {pool.size} free"
        yield policy(CHECK, f"write {verb}", summary)
