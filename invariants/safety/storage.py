"""storage: what was backed up gets stored, under the prefix keys of its own path."""

from collections.abc import Iterator
from dataclasses import dataclass

from radixspec.invariants import causes
from radixspec.invariants.activities import KeyChain, PageLost, Prefetch, StorageFailure, WriteToStorage
from radixspec.invariants.doubts import Reads, share_a_path
from radixspec.invariants.history import Step
from radixspec.invariants.observation import HASH_DIGITS, StoredPage, describe
from radixspec.invariants.positions import cached_positions, stored_positions
from radixspec.invariants.stamps import stamps_of
from radixspec.invariants.violation import LABELS, Violation, contract
from radixspec.models.events import FREES_ON_DEVICE, CommitBackup, Insert, PathCap, Reset
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, Prefix, Slots
from radixspec.models.tiers import staging

CHECK = "storage"
RULE = "storage: a backup is stored"


@dataclass
class Write:
    """Positions of one node that are owed to storage."""

    key: Prefix
    component: str
    positions: set[int]
    source: Slots = ()  # under buffer_only, the device slots that it is to read
    facts: tuple[str, ...] = ()


class Writes:
    def __init__(self) -> None:
        self.owed: list[Write] = []
        self.anchors: set[tuple[int, int]] = set()  # the pages that each node which a prefetch continued spans
        # The rest is for buffer_only, which remembers what it has stored and does not write that again.
        self.queued: set[tuple[Prefix, int]] = set()  # each node with its length, since staging was last idle
        self.lost: list[StoredPage] = []  # and no query has shown that yet
        self.failed: list[Prefix | None] = []
        self.reads = Reads()
        self.doubted: list[Prefix] = []  # since the pipelines were last idle
        self.queries: dict[str, set[int]] = {}  # by request: the stamps that its prefetch asks for

    def check(self, step: Step) -> Iterator[Violation]:
        if step.serving.tree.buffer_only:
            self._follow_staging(step)
        else:
            self.owed += _host_writes(step)
        for failure in step.of(StorageFailure):
            if failure.access == "write":
                self.failed.append(page := step.page_of(failure.stamps))
                self._call_off(step, [write for write in self.owed if share_a_path(page, write.key)])
        # A page is known by its stamps, so a wrong state cannot be found among the stored ones.
        self._call_off(step, [it for it in self.owed if it.component == MAMBA and it.key in step.history.wrong_states])
        yield from self._collect(step)
        yield from self._key_chains_start_at_the_root(step)
        for write in step.of(WriteToStorage):
            if write.written not in (None, len(write.hashes) * step.serving.tree.page) and not step.has(StorageFailure):
                summary = f"{len(write.hashes)} pages were stored, and {write.written} tokens reported"
                yield contract("staging", "write count", summary)

    def _call_off(self, step: Step, writes: list[Write]) -> None:
        for write in writes:
            self.owed.remove(write)
            step.history.tally.count(RULE, False)

    def _collect(self, step: Step) -> Iterator[Violation]:
        if step.after.pending and not step.has(PageLost):
            return
        # A page that is lost after its write was stored all the same.
        pages = [*step.before.stored.values(), *step.after.stored.values(), *self.lost]
        for write in self.owed:
            write.positions -= stored_positions(pages, write.key, step.serving.tree.page)[write.component]
        if step.after.pending:
            if not step.serving.tree.gated:
                self._call_off(step, list(self.owed))  # a ring's page is several files, and its loss does not show
            return
        owed, self.owed = self.owed, []
        for write in owed:
            step.history.tally.count(RULE, True)
            if write.positions:
                label, place = LABELS[write.component], f"position {min(write.positions)} of {describe(write.key)}"
                summary = f"{label} at {place} was backed up but never stored"
                yield contract(CHECK, f"{label} not stored", summary, facts=write.facts)

    def _follow_staging(self, step: Step) -> None:
        page = step.serving.tree.page
        for write in self._within_the_backlog(step):
            self.owed.append(write)
            # A query may yet show that a page above it is gone, and a write below a gap is dropped.
            is_below_a_gap = stored_positions(self.lost, write.key, page)[FULL]
            # A window or a state is taken for stored once its Full page is, also if its own write failed.
            is_taken_for_stored = write.component != FULL and any(share_a_path(it, write.key) for it in self.failed)
            self._call_off(step, [write] if is_below_a_gap or is_taken_for_stored else [])
        self._call_off(step, [write for write in self.owed if _lost_its_source(step, write)])
        self.doubted += self.reads.broken_off(step)
        self._call_off(step, [write for write in self.owed if any(share_a_path(it, write.key) for it in self.doubted)])
        if not step.after.pending:
            self.doubted.clear()
        if step.has(PageLost):
            gone = [it for name, it in step.before.stored.items() if name not in step.after.stored]
            self.lost += gone
            self._call_off(step, [write for write in self.owed if stored_positions(gone, write.key, page)[FULL]])
        self._forget_what_queries_missed(step)

    def _forget_what_queries_missed(self, step: Step) -> None:
        """Such a Full page is known to be gone, so the next backup must write it again."""
        for prefetch in step.of(Prefetch):
            if not (prefetch.throttled or prefetch.trusted_end):
                self.queries[prefetch.request] = set(stamps_of(step.history.keys[prefetch.request])[prefetch.start :])
        if step.operation == "settle" and "prefetches" not in step.after.pending:
            for asked in self.queries.values():
                self.lost = [page for page in self.lost if page.component != FULL or not page.stamps <= asked]
        if step.operation not in ("arrive", "land"):
            self.queries.clear()

    def _within_the_backlog(self, step: Step) -> Iterator[Write]:
        """Between polls the queue holds twice the device pool, evicted nodes included, and drops what comes beyond."""
        keys = [key for insert in step.of(Insert) for key in insert.result.backups]
        nodes, pool = step.after.nodes, step.after.pools[DEVICE, FULL]
        self.queued.update((key, nodes[key].length if key in nodes else len(key.units)) for key in keys)
        if sum(length for _, length in self.queued) < 2 * len(pool.pages) * pool.page:
            yield from (write for key in keys if key in nodes for write in _staged_writes(step, key))
        if "staging" not in step.after.pending:
            self.queued.clear()

    def _key_chains_start_at_the_root(self, step: Step) -> Iterator[Violation]:
        """A backend is told every page's hash from the first on. A stored page shows where it belongs."""
        page, writers = step.serving.tree.page, step.history.writers
        self.anchors.update((it.anchor[0] // page, it.anchor[1] // page) for it in step.of(Prefetch) if it.anchor)
        places: dict[str, set[int]] = {}  # by hash: the page numbers that its stamps were computed for
        for name, stored in step.after.stored.items() if step.has(KeyChain) else ():
            stamps = stored.stamps if stored.component != MAMBA else ()  # a wrong state is a matter of content
            numbers = (writers[stamp][1] // page for stamp in stamps if stamp in writers)
            places.setdefault(name[:HASH_DIGITS], set()).update(numbers)
        for chain in step.of(KeyChain):
            for number, digest in enumerate(chain.before + chain.own):
                if wrong := places.get(digest, set()) - {number}:
                    summary = f"the prefix keys put page {min(wrong)} of a prefix in place {number}"
                    facts = causes.of_a_gap_in_the_keys(self.anchors, len(chain.before), number, min(wrong))
                    yield contract(CHECK, f"prefix keys of a {chain.access}", summary, facts=facts)
                    break


def _lost_its_source(step: Step, write: Write) -> bool:
    """A queued write reads from the device, so it goes when its slots do."""
    frees = [call.result.freed for call in step.calls if isinstance(call, (*FREES_ON_DEVICE, PathCap))]
    if not (any(freed.get(write.component) for freed in frees) or step.has(Reset)):
        return False
    was_freed = any(not set(write.source).isdisjoint(freed.get(write.component, ())) for freed in frees)
    return was_freed or not write.positions <= cached_positions(step.after, write.key, (DEVICE,))[write.component]


def _host_writes(step: Step) -> Iterator[Write]:
    for commit in step.of(CommitBackup):
        end = len(commit.node.units)
        for component, slots in commit.slots.items():
            yield Write(commit.node, component, set(range(end - (len(slots) if component == FULL else 1), end)))


def _staged_writes(step: Step, key: Prefix) -> Iterator[Write]:
    """A node that would crowd a staging pool is skipped, and its descendants with it."""
    settings, end, node = step.serving.tree, len(key.units), step.after.nodes[key]
    room = {part: len(view.pages) * view.page for (tier, part), view in step.after.pools.items() if tier == HOST}
    for (tier, component), slots in node.slots.items() if end <= room[FULL] else ():
        if tier == DEVICE and component == MAMBA:
            yield Write(key, MAMBA, {end - 1}, slots, tuple(causes.of_a_missing_state(step, key)))
        elif component == FULL or end + staging.reserve(settings, component, room[component]) <= room[component]:
            yield Write(key, component, set(range(end - node.length, end)), node.slots[DEVICE, FULL])
