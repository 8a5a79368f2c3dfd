"""storage: what was backed up gets stored, and what is stored gets restored."""

from collections.abc import Iterator

from radixspec.models.tree import DEVICE, FULL, HOST, MAMBA, Prefix

from .history import Step
from .hits import cached_positions, usable_length
from .observation import Snapshot, describe
from .stamps import stamps_of
from .violation import LABELS, Violation

CHECK = "storage"


def stored_positions(state: Snapshot, key: Prefix, page: int) -> dict[str, set[int]]:
    """Per component, the positions of `key` whose page is in storage."""
    own, held = stamps_of(key), cached_positions(Snapshot(), key, ())
    ends = {stamp: position for position, stamp in enumerate(own) if (position + 1) % page == 0}
    for stored in state.stored.values():
        for stamp in stored.stamps & ends.keys():
            last = ends[stamp]
            held[stored.component].update([last] if stored.component == MAMBA else range(last + 1 - page, last + 1))
    return held


class StorageDuties:
    """Both duties span steps: a backup is stored, and a prefetch ends, some polls after it starts."""

    def __init__(self) -> None:
        self.disturbed = False  # a failure or a loss was injected, so pages may be missing by right
        self.owed: list[tuple[Prefix, str, set[int]]] = []
        self.prefetch: tuple[str, Prefix, int] | None = None  # the request, its key, the length that it is owed
        self.settled = False

    def check(self, step: Step) -> Iterator[Violation]:
        self.disturbed |= step.operation in ("fail_storage", "lose_page")
        yield from self._backups_are_stored(step)
        yield from self._prefetch_restores(step)

    def _backups_are_stored(self, step: Step) -> Iterator[Violation]:
        settings = step.serving.tree
        for call in step.named("commit_backup"):
            end = len(call.args["node"].units)
            for component, slots in call.args["slots"].items():
                self.owed.append(
                    (
                        call.args["node"],
                        component,
                        {end - 1} if component != FULL else set(range(end - len(slots), end)),
                    )
                )
        if settings.buffer_only:
            # A queued write is dropped if its node is evicted or split first, so only undisturbed ones are owed.
            if step.before.nodes != step.after.nodes or step.named("reset"):
                self.owed.clear()
            for insert in (
                step.named("insert")[-1:] if not step.before.pending and len(step.named("insert")) == 1 else ()
            ):
                self.owed += [(node, FULL, {len(node.units) - 1}) for node in insert.result["backups"]]
        if step.after.pending:
            return
        owed, self.owed = self.owed, []
        for key, component, positions in () if self.disturbed else owed:
            if missing := positions - stored_positions(step.after, key, settings.page)[component]:
                label = LABELS[component]
                summary = f"{label} at position {min(missing)} of {describe(key)} was backed up but never stored"
                yield Violation(CHECK, f"{label} not stored", summary)
                return

    def _prefetch_restores(self, step: Step) -> Iterator[Violation]:
        """Judged where nothing interferes: a request arrives, everything settles, and it is admitted."""
        waiting, self.prefetch = self.prefetch, None
        settled, self.settled = self.settled, False
        if step.operation == "arrive" and not step.before.pending:
            self.prefetch = self._owed_to_arrival(step)
        elif waiting and step.operation == "settle" and not step.named("evict_host"):
            self.prefetch, self.settled = waiting, True
        elif waiting and settled and step.operation == "admit":
            name, key, length = waiting
            first = next(iter(step.named("admission")), None)
            if first and first.args["request"] == name and first.result["admitted"] and first.result["hit"] < length:
                lookup = step.lookups[0][0]
                found = next(call for call in lookup.inner if call.name == "match")
                if step.serving.tree.buffer_only or len(found.result["best"].units) < length:
                    summary = (
                        f"request {name} hits {first.result['hit']} tokens of {describe(key)}; {length} are stored"
                    )
                    yield Violation(CHECK, "not restored", summary)

    def _owed_to_arrival(self, step: Step) -> tuple[str, Prefix, int] | None:
        prefetch = next(iter(step.named("prefetch")), None)
        if prefetch is None or prefetch.result["throttled"] or step.after.storage_will_fail:
            return None
        settings, key = step.serving.tree, step.lookups[0][1]
        start = prefetch.args["start"]
        stored = stored_positions(step.after, key, settings.page)
        cached = cached_positions(step.after, key.cut(start), (DEVICE, HOST))
        held = {name: cached[name] | {at for at in stored[name] if at >= start} for name in stored}
        return prefetch.args["request"], key, usable_length(held, settings, len(key.units))
