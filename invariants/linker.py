"""linker: what the tree asks to offload is stored, and what the external store holds is restored."""

from collections.abc import Iterator

from radixspec.models.state import Prefix
from radixspec.models.tree.insert import whole_pages

from .history import Step
from .hits import fell_short, usable_length
from .observation import Call, describe
from .storage import STORAGE_LOSSES, Write, stored_positions
from .violation import LABELS, Violation

CHECK = "linker"


class LinkerDuties:
    def __init__(self, mode: str, prefetch_policy: str) -> None:
        self.mode, self.waits_for_prefetch = mode, prefetch_policy == "wait_complete"
        self.writes: list[Write] = []
        self.promised: dict[str, int] = {}  # by request: the hit that it is owed
        self.waiting: set[str] = set()  # the requests that still want their prefetch
        self.fetching: dict[str, Prefix] = {}  # by request: the prefix that its prefetch must put in the tree

    def check(self, step: Step) -> Iterator[Violation]:
        yield from self._offloads_are_stored(step)
        if self.mode == "layer_wise":
            yield from self._loads_restore(step)
        else:
            yield from self._prefetches_restore(step)
            yield from self._fetched_prefixes_are_wanted(step)

    def _offloads_are_stored(self, step: Step) -> Iterator[Violation]:
        offloaded = {call.args["node"] for call in step.named("start_offload")}
        for key in (key for insert in step.named("insert") for key in insert.result["backups"]):
            if key not in offloaded:
                yield Violation(CHECK, "not offloaded", f"the tree asked to offload {describe(key)}, in vain")
        for call in step.named("plan_offload"):
            end = len(call.args["node"].units)
            for component, slots in call.result["sources"].items():
                if component in step.serving.tree.stored_components:
                    self.writes.append(Write(call.args["node"], component, set(range(end - len(slots), end))))
        if step.named(*STORAGE_LOSSES, "reset"):
            self.writes.clear()
        if "storage items" in step.after.pending:
            return
        writes, self.writes = self.writes, []
        for key, component, positions, _ in writes:
            stored = stored_positions(list(step.after.stored.values()), key, step.serving.tree.page)
            if missing := positions - stored[component]:
                summary = f"{LABELS[component]} at position {min(missing)} of {describe(key)} was never stored"
                yield Violation(CHECK, f"{LABELS[component]} not stored", summary)

    def _loads_restore(self, step: Step) -> Iterator[Violation]:
        keys = {id(lookup): key for lookup, key in step.lookups}
        for call in step.named("lookup", "admission"):
            name = call.args["request"]
            if call.name == "lookup":
                start, key = call.result["on_device"], keys[id(call)]
                offered = self.promised[name] = start + call.result["host_hit"]
                if offered != (owed := _restorable(step, key, start)):
                    summary = f"request {name} is offered {offered} tokens of {describe(key)}; {owed} can be restored"
                    yield Violation(CHECK, "offer", summary)
            elif call.result["admitted"] and call.result["hit"] != self.promised[name] and not _lacked_room(call):
                summary = f"request {name} was promised {self.promised[name]} tokens and got {call.result['hit']}"
                yield Violation(CHECK, "load", summary)

    def _prefetches_restore(self, step: Step) -> Iterator[Violation]:
        for call in step.calls:
            name = call.args.get("request", "")
            if call.name == "linked_prefetch" and not call.args["was_fetching"]:
                yield from self._promise(step, call)
            elif call.name == "insert":
                inserted = call.args["key"]
                self.fetching = {who: key for who, key in self.fetching.items() if inserted.cut(len(key.units)) != key}
            elif call.name == "prefetch_progress" and call.result["done"] and name in self.fetching:
                key = self.fetching.pop(name)
                if self.waits_for_prefetch:
                    yield Violation(
                        CHECK, "not restored", f"request {name} goes on without {describe(key)}, which is stored"
                    )
            elif call.name == "prefetch_progress" and not (
                call.result["done"] or "prefetches" in step.before.pending or step.named("linked_prefetch")
            ):
                yield Violation(
                    CHECK, "needless wait", f"request {name} waits for a prefetch although none is under way"
                )
            elif call.name == "abort":
                self.fetching.pop(name, None)
            if call.name in STORAGE_LOSSES or (call.name == "eviction" and fell_short(call)):
                self.fetching.clear()

    def _fetched_prefixes_are_wanted(self, step: Step) -> Iterator[Violation]:
        settings, gone_on = step.serving.tree, set()
        published = {id(call) for checkpoint in step.named("checkpoint") for call in checkpoint.inner}
        noted = {call.args["node"] for call in step.named("note_fetched")}
        for call in step.calls:
            if call.name == "linked_prefetch":
                self.waiting.add(call.args["request"])
                gone_on.discard(call.args["request"])
            elif call.name == "abort":
                self.waiting.discard(call.args["request"])
            elif call.name == "prefetch_progress" and call.result["done"]:
                gone_on.add(call.args["request"])
            elif call.name == "insert" and id(call) not in published:
                key, end = call.args["key"], len(call.args["key"].units)
                floor = max(end - whole_pages(settings.window or end, settings.page) * settings.gated, 0)
                problems = {
                    "wanted by no request": all(
                        step.requests[it].text(step.serving).cut(end) != key for it in self.waiting
                    ),
                    "not noted as stored": key not in noted,
                    "given the wrong floor": call.args["floor"] != floor,
                }
                for problem in (problem for problem, holds in problems.items() if holds):
                    yield Violation(CHECK, problem, f"the fetched prefix {describe(key)} is {problem}", kind="spec")
        self.waiting -= gone_on

    def _promise(self, step: Step, prefetch: Call) -> Iterator[Violation]:
        name, found = prefetch.args["request"], next((it for it in prefetch.inner if it.name == "match"), None)
        if found is None:
            yield Violation(CHECK, "no prefetch", f"request {name} joins the queue without being looked up")
            return
        key, start = found.args["key"], found.result["device_length"]
        if (owed := _restorable(step, key, start)) > start:
            self.fetching[name] = key.cut(owed)


def _lacked_room(call: Call) -> bool:
    return any(inner.name == "eviction" and fell_short(inner) for inner in call.inner)


def _restorable(step: Step, key: Prefix, start: int) -> int:
    """A device hit ends with a whole window and a state, so all that lies before `start` counts as held."""
    settings = step.serving.tree
    stored = stored_positions(list(step.after.stored.values()), key, settings.page)
    held = {component: set(range(start)) | {at for at in own if at >= start} for component, own in stored.items()}
    return usable_length(held, settings, len(key.units))
