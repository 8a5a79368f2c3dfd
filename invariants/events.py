"""event-mirror: a router that hears only the KV events knows what the tree holds, per tier."""

from collections.abc import Iterator
from dataclasses import replace

from radixspec.models.state import DEVICE, FULL, HOST, Prefix, Unit

from .history import Step
from .observation import KvEvent, describe
from .violation import Violation

CHECK = "event-mirror"
Page = int  # a number for each distinct salt and whole prefix that a page ends


class EventMirror:
    def __init__(self) -> None:
        self.numbers: dict[tuple[Page | str | None, tuple[Unit, ...]], Page] = {}  # by the page before, or the salt
        self.meaning: dict[int, Page] = {}
        self.salts: dict[int, str | None] = {}
        self.blocks: dict[str, set[int]] = {DEVICE: set(), HOST: set()}

    def check(self, step: Step) -> Iterator[Violation]:
        for event in step.seen.events:
            yield from self._hear(step, event)
        pages = self._pages_of_nodes(step)
        for tier in self.blocks:
            yield from self._compare(step, tier, pages)

    def _page(self, before: Page | str | None, units: tuple[Unit, ...]) -> Page:
        return self.numbers.setdefault((before, units), len(self.numbers))

    def _prefix(self, page: Page) -> Prefix:
        links = list(self.numbers)
        place: Page | str | None = page
        parts = []
        while isinstance(place, int):
            place, units = links[place]
            parts.append(units)
        return Prefix((None, place), tuple(unit for units in reversed(parts) for unit in units))

    def _hear(self, step: Step, event: KvEvent) -> Iterator[Violation]:
        if event.action == "cleared":
            self.blocks = {DEVICE: set(), HOST: set()}
        elif event.action == "removed":
            if event.block not in self.blocks[event.tier]:
                summary = f"a {event.tier} page was removed while it was not announced"
                violation, page = Violation(CHECK, f"{event.tier} removal", summary), self.meaning.get(event.block)
                yield violation if page is None else replace(violation, facts=_facts(step, self._prefix(page)))
            self.blocks[event.tier].discard(event.block)
        elif event.parent is not None and event.parent not in self.meaning:
            yield Violation(CHECK, "parent", "a page was announced under a parent that never was")
        else:
            before = event.salt if event.parent is None else self.meaning[event.parent]
            if event.parent is not None and event.salt != self.salts[event.parent]:
                yield Violation(CHECK, "salt", "a page was announced under a parent with another salt")
            self.meaning[event.block], self.salts[event.block] = self._page(before, event.units), event.salt
            self.blocks[event.tier].add(event.block)

    def _pages_of_nodes(self, step: Step) -> dict[Prefix, list[Page]]:
        size = step.serving.tree.page
        pages: dict[Prefix, list[Page]] = {}
        for prefix, node in sorted(step.after.nodes.items(), key=lambda item: len(item[0].units)):
            start = max(len(prefix.units) - node.length, 0)
            above = pages.get(prefix.cut(start))
            before: Page | str | None = above[-1] if above else prefix.namespace[1]
            own = pages[prefix] = []
            for at in range(start, len(prefix.units), size):
                own.append(before := self._page(before, prefix.units[at : at + size]))
        return pages

    def _compare(self, step: Step, tier: str, pages: dict[Prefix, list[Page]]) -> Iterator[Violation]:
        state = step.after
        arriving = state.pools[tier, FULL].arriving if tier == HOST and (tier, FULL) in state.pools else frozenset()
        held: set[Page] = set()
        due: set[Page] = set()
        for prefix, node in state.nodes.items():
            if slots := node.slots.get((tier, FULL)):
                held.update(pages[prefix])
                # A host copy is announced when its ack is seen.
                due.update(() if slots[0] in arriving else pages[prefix])
        mirror = {self.meaning[block] for block in self.blocks[tier]}
        for wrong, field, problem in (
            (due - mirror, "missing", "is on the {} but was never announced"),
            (mirror - held, "stale", "left the {} but is still announced"),
        ):
            if wrong:
                prefix = self._prefix(min(wrong))
                summary = f"the page that ends {describe(prefix)} {problem.format(tier)}"
                yield Violation(CHECK, f"{tier} {field}", summary, facts=_facts(step, prefix))


def _facts(step: Step, page: Prefix) -> frozenset[str]:
    extra_keys = {
        request.namespace[0]
        for request in step.requests.values()
        if request.namespace[1] == page.namespace[1]
        and request.text(step.serving).units[: len(page.units)] == page.units
    }
    return frozenset(["same page under two extra keys"] if len(extra_keys) > 1 else [])
