"""storage: what was backed up gets stored, and what is stored gets restored.

Both duties span steps. Each is a debt that is taken on, called off by whatever may rightly defeat it, and collected.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, Prefix

from .history import Step
from .hits import cached_positions, usable_length
from .observation import HASH_DIGITS, Call, Snapshot, StoredPage, describe
from .stamps import stamps_of
from .violation import LABELS, Owed, Violation

CHECK = "storage"
WINDOW_GAP = "stored Full without a window"
STORAGE_LOSSES = ("storage_failure", "page_lost")
DEVICE_LOSSES = ("next_victim", "path_cap", "reset")


def stored_positions(pages: list[StoredPage], key: Prefix, page: int) -> dict[str, set[int]]:
    """Per component, the positions of `key` that `pages` hold."""
    held = cached_positions(Snapshot(), key, ())
    ends = {stamp: position for position, stamp in enumerate(stamps_of(key)) if (position + 1) % page == 0}
    for stored in pages:
        for stamp in stored.stamps & ends.keys():
            last = ends[stamp]
            held[stored.component].update([last] if stored.component == MAMBA else range(last + 1 - page, last + 1))
    return held


class Write(NamedTuple):
    key: Prefix
    component: str
    positions: set[int]
    facts: frozenset[str] = frozenset()


@dataclass
class Prefetch:
    key: Prefix
    start: int
    owed: int
    full_end: int  # where the stored Full KV ends, with or without a window or a state
    has_ended: bool = False
    facts: frozenset[str] = frozenset()


class StorageDuties:
    def __init__(self, prefetch_policy: str) -> None:
        self.policy, self.waits_for_prefetch = prefetch_policy, prefetch_policy != "best_effort"
        self.waits: dict[str, str] = {}  # by request: begun, waiting, late, or seen late by a poll
        self.writes: list[Write] = []
        self.queued: set[tuple[Prefix, int]] = set()  # each node with its length, since staging was last idle
        self.prefetches: dict[str, Prefetch] = {}
        self.believed_stored: list[StoredPage] = []  # lost, and no query has shown that yet
        self.beliefs_may_be_stale = False

    def check(self, step: Step) -> Iterator[Violation]:
        yield from self._backups_are_stored(step)
        yield from self._prefetches_restore(step)
        yield from self._admission_waits_no_longer_than_it_must(step)
        yield from _key_chains_start_at_the_root(step)

    def _staged_within_the_backlog(self, step: Step) -> Iterator[Write]:
        """Between polls the queue holds twice the device pool, evicted nodes included, and drops what comes beyond."""
        for key in (key for insert in step.named("insert") for key in insert.result["backups"]):
            self.queued.add((key, step.after.nodes[key].length if key in step.after.nodes else len(key.units)))
        pool = step.after.pools[DEVICE, FULL]
        if sum(length for _, length in self.queued) < 2 * len(pool.pages) * pool.page:
            yield from _staged_writes(step)
        if "staging" not in step.after.pending:
            self.queued.clear()

    def _backups_are_stored(self, step: Step) -> Iterator[Violation]:
        settings = step.serving.tree
        for write in self._staged_within_the_backlog(step) if settings.buffer_only else _host_writes(step):
            # A query may yet show that a page above it is gone, and a write below a gap is dropped.
            if not stored_positions(self.believed_stored, write.key, settings.page)[FULL]:
                self.writes.append(write)
        # Under buffer_only a queued write reads from the device, so it goes when its node does.
        if step.named(*STORAGE_LOSSES, *(DEVICE_LOSSES if settings.buffer_only else ())):
            self.writes.clear()
        if settings.buffer_only and step.named("page_lost"):
            self.believed_stored += [page for name, page in step.before.stored.items() if name not in step.after.stored]
        # buffer_only takes a window or a state for stored once its Full page is, and calls that belief advisory.
        failed = any(call.args["access"] == "write" for call in step.named("storage_failure"))
        self.beliefs_may_be_stale |= settings.buffer_only and failed
        if self.beliefs_may_be_stale:
            self.writes = [write for write in self.writes if write.component == FULL]
        if step.after.pending:
            return
        writes, self.writes = self.writes, []
        pages = [*step.after.stored.values(), *self.believed_stored]
        for key, component, positions, facts in writes:
            if missing := positions - stored_positions(pages, key, settings.page)[component]:
                label = LABELS[component]
                summary = f"{label} at position {min(missing)} of {describe(key)} was backed up but never stored"
                count = sum(component in (FULL, page.component) for page in step.after.stored.values())
                yield Violation(CHECK, f"{label} not stored", summary, facts=facts, owed=Owed(key, component, count))

    def _prefetches_restore(self, step: Step) -> Iterator[Violation]:
        keys = {lookup.args["request"]: key for lookup, key in step.lookups}
        found: dict[str, int] = {}  # by request: what its last lookup found, on the device or the host
        disturbing = (*STORAGE_LOSSES, *DEVICE_LOSSES, "evict_host")
        for call in step.calls:
            name = call.args.get("request", "")
            if call.name in disturbing:
                self.prefetches.clear()
            elif call.name == "prefetch" and not step.named(*disturbing, "insert"):
                self._promise(step, call, keys[name])
            elif call.name == "lookup":
                found[name] = max((len(c.result["best"].units) for c in call.inner if c.name == "match"), default=0)
            elif call.name == "admission" and (prefetch := self.prefetches.pop(name, None)):
                hit = call.result["hit"]
                if not step.serving.tree.buffer_only:
                    # The prefetch has done its part once the tree holds the pages. hits-kept judges the rest.
                    held = cached_positions(step.before, prefetch.key, (DEVICE, HOST))
                    hit = max(found[name], usable_length(held, step.serving.tree, len(prefetch.key.units)))
                if call.result["admitted"] and (prefetch.has_ended or self.waits_for_prefetch) and hit < prefetch.owed:
                    summary = (
                        f"request {name} hits {hit} tokens of {describe(prefetch.key)}; {prefetch.owed} are stored"
                    )
                    yield Violation(
                        CHECK,
                        "not restored",
                        summary,
                        facts=prefetch.facts,
                        owed=Owed(prefetch.key, FULL, prefetch.owed),
                    )
                elif call.result["admitted"] and prefetch.has_ended:
                    yield from _window_gap_is_mended(step, call, prefetch)
            elif call.name == "insert_host" and _finds_only_device_full(call):
                for prefetch in self.prefetches.values():
                    if prefetch.key.cut(len(call.args["key"].units)) == call.args["key"]:
                        prefetch.facts = frozenset(["fetched Full is already on the device"])
            elif call.name == "abort":
                self.prefetches.pop(name, None)
        if step.operation == "wait":
            self.prefetches.clear()
        elif step.operation == "settle" and "prefetches" not in step.after.pending:  # one may wait for staging room
            for prefetch in self.prefetches.values():
                self._end(prefetch)

    def _admission_waits_no_longer_than_it_must(self, step: Step) -> Iterator[Violation]:
        is_fetching = "prefetches" in step.before.pending
        for name in (call.args["request"] for call in step.named("stage_prefetch")):
            if self.policy == "timeout" and self.waits.get(name) == "seen late" and not step.named("prefetch"):
                yield Violation(CHECK, "late prefetch", f"request {name} starts to read past its deadline", kind="spec")
        if step.operation == "wait" or step.named("poll"):
            moves = {"waiting": "late"} if step.operation == "wait" else {"late": "seen late"}
            self.waits = {name: moves.get(stage, stage) for name, stage in self.waits.items()}
        for call in step.named("prefetch", "prefetch_progress"):
            name = call.args["request"]
            if call.name == "prefetch":
                self.waits[name], is_fetching = "begun", True
            elif not call.result["done"]:
                if (stage := self.waits.get(name)) == "begun":
                    self.waits[name] = "waiting"
                reasons = {
                    "under best_effort": not self.waits_for_prefetch,
                    "past its deadline": self.policy == "timeout" and stage == "seen late",
                    "although none is under way": not is_fetching,
                }
                for reason in (reason for reason, holds in reasons.items() if holds):
                    yield Violation(CHECK, "needless wait", f"request {name} waits for a prefetch {reason}")
        if any(call.args["worker"] == "read" for call in step.named("storage_work")):
            self.waits.clear()  # a prefetch that has been read is let finish

    def _promise(self, step: Step, call: Call, key: Prefix) -> None:
        if call.result["throttled"]:
            return
        settings, start = step.serving.tree, call.args["start"]
        # A retry reads as far as an earlier query found, without asking again, and gets all of it or nothing.
        if is_trusting := start < (call.args["trusted_end"] or 0) <= len(key.units):
            key = key.cut(call.args["trusted_end"])
        stored = stored_positions(list(step.after.stored.values()), key, settings.page)
        cached = cached_positions(step.after, key.cut(start), (DEVICE, HOST))
        held = {name: cached[name] | {at for at in stored[name] if at >= start} for name in stored}
        owed, limit = usable_length(held, settings, len(key.units)), len(key.units)
        if is_trusting and owed < limit:
            return
        full_end = next((position for position in range(limit) if position not in held[FULL]), limit)
        staging = step.after.pools[HOST, FULL]
        if settings.buffer_only and owed - start > len(staging.pages) * staging.page:
            return  # it can never be staged
        self.prefetches.setdefault(call.args["request"], Prefetch(key, start, owed, full_end))

    def _end(self, prefetch: Prefetch) -> None:
        """Its query has shown which Full pages are gone, so the next backup must write them again."""
        prefetch.has_ended = True
        asked = set(stamps_of(prefetch.key)[prefetch.start :])
        self.believed_stored = [
            page for page in self.believed_stored if page.component != FULL or not page.stamps <= asked
        ]


def _window_gap_is_mended(step: Step, admission: Call, prefetch: Prefetch) -> Iterator[Violation]:
    """Under buffer_only, a request stops where stored Full KV lacks a window, so that the next one finds it."""
    settings, hit = step.serving.tree, admission.result["hit"]
    lacks_window = settings.buffer_only and settings.window and not settings.state_grid and prefetch.full_end > hit
    step.marks |= {WINDOW_GAP} if lacks_window else set()
    if lacks_window and admission.result["storage_branch"] is None:
        summary = f"storage has Full KV without a window up to {prefetch.full_end}, and the request will not store one"
        yield Violation(CHECK, "window gap", summary, kind="spec")


def _key_chains_start_at_the_root(step: Step) -> Iterator[Violation]:
    """With prefix keys, a backend is told every page's hash from the first on. A stored page shows where it belongs."""
    chains = step.named("key_chain")
    places: dict[str, set[int]] = {}  # by hash: the page numbers that its stamps were computed for
    for name, page in step.after.stored.items() if chains else ():
        positions = (step.writers[stamp][1] for stamp in page.stamps if stamp in step.writers)
        places.setdefault(name[:HASH_DIGITS], set()).update(at // step.serving.tree.page for at in positions)
    for call in chains:
        for number, digest in enumerate(call.args["before"] + call.args["own"]):
            if wrong := places.get(digest, set()) - {number}:
                summary = f"the prefix keys put page {min(wrong)} of a prefix in place {number}"
                is_short = min(wrong) > number >= len(call.args["before"])
                facts = frozenset(["the keys stop above the node that the query starts at"] if is_short else [])
                yield Violation(CHECK, f"prefix keys of a {call.args['access']}", summary, facts=facts)
                return


def _finds_only_device_full(insert: Call) -> bool:
    return bool(insert.result["filled"] is None and insert.result["already_cached"] == insert.result["length"] > 0)


def _host_writes(step: Step) -> Iterator[Write]:
    for call in step.named("commit_backup"):
        key = call.args["node"]
        end = len(key.units)
        for component, slots in call.args["slots"].items():
            yield Write(key, component, set(range(end - len(slots), end)) if component == FULL else {end - 1})


def _adds_state(insert: Call, key: Prefix) -> bool:
    return (
        insert.args["key"] == key and insert.result["overlap"] == len(key.units) and not insert.result["state_existed"]
    )


def _staged_writes(step: Step) -> Iterator[Write]:
    """A node that would crowd a staging pool is skipped, and its descendants with it."""
    room = {
        component: len(view.pages) * view.page for (tier, component), view in step.after.pools.items() if tier == HOST
    }
    for key in (key for insert in step.named("insert") for key in insert.result["backups"]):
        end, node = len(key.units), step.after.nodes.get(key)
        if node is None or end > room[FULL]:
            continue
        for component in (component for tier, component in node.slots if tier == DEVICE):
            margin = (step.serving.tree.window or 0) + step.serving.tree.page + room[component] // 10
            if component == MAMBA:
                added = any(_adds_state(insert, key) for insert in step.named("insert"))
                yield Write(key, MAMBA, {end - 1}, frozenset(["state added to a cached node"] if added else []))
            elif component == FULL or end + margin <= room[component]:
                yield Write(key, component, set(range(end - node.length, end)))
