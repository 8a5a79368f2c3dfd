"""event-mirror: a router that hears only the KV events knows what the tree holds, per tier."""

from collections import Counter
from collections.abc import Iterator

from radixspec.invariants import causes
from radixspec.invariants.history import Step
from radixspec.invariants.observation import KvEvent, describe
from radixspec.invariants.violation import Violation, contract
from radixspec.models.state import DEVICE, FULL, HOST, Prefix, Unit

CHECK = "event-mirror"
Page = int  # a number for each distinct salt and whole prefix that a page ends


class EventMirror:
    def __init__(self) -> None:
        self.numbers: dict[tuple[Page | str | None, tuple[Unit, ...]], Page] = {}  # by the page before, or the salt
        self.meaning: dict[int, Page] = {}
        self.salts: dict[int, str | None] = {}
        self.blocks: dict[str, set[int]] = {DEVICE: set(), HOST: set()}
        self.announced: Counter[tuple[str, Page]] = Counter()  # how often, less the removals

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
            self.announced.clear()
        elif event.action == "removed":
            page = self.meaning.get(event.block, -1)
            if event.block not in self.blocks[event.tier]:
                summary = f"a {event.tier} page was removed while it was not announced"
                yield contract(CHECK, f"{event.tier} removal", summary, facts=self._causes(step, event.tier, page))
            self.announced[event.tier, page] -= 1
            self.blocks[event.tier].discard(event.block)
        elif event.parent is not None and event.parent not in self.meaning:
            yield contract(CHECK, "parent", "a page was announced under a parent that never was")
        else:
            before = event.salt if event.parent is None else self.meaning[event.parent]
            if event.parent is not None and event.salt != self.salts[event.parent]:
                yield contract(CHECK, "salt", "a page was announced under a parent with another salt")
            self.meaning[event.block], self.salts[event.block] = self._page(before, event.units), event.salt
            self.blocks[event.tier].add(event.block)
            self.announced[event.tier, self.meaning[event.block]] += 1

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
        for page in sorted(due - mirror):
            summary = f"the page that ends {describe(self._prefix(page))} is on the {tier} but was never announced"
            facts = list(self._causes(step, tier, page))
            yield contract(CHECK, f"{tier} missing", summary, facts=facts)
            if not facts:
                break
        if stale := mirror - held:
            summary = f"the page that ends {describe(self._prefix(min(stale)))} left the {tier} but is still announced"
            yield contract(CHECK, f"{tier} stale", summary)

    def _causes(self, step: Step, tier: str, page: Page) -> Iterator[str]:
        """A router that counted the announcements would still know the page."""
        if self.announced[tier, page] > 0:
            yield from causes.of_a_forgotten_page(step, self._prefix(page))
